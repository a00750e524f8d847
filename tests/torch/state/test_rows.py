"""Restricting a gradient to some rows, and pruning and growing a table."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn

from dualadam.torch import EmbeddingBags, LazyAdam, LazyFtrl, LazyRMSprop, lazify, restrict_grad_
from tests.support.cases import CASES, LR, TOLERANCE
from tests.support.oracles import Textbook
from tests.support.tensors import assert_same, counts, error, sparse, table, train, twin


@pytest.mark.parametrize("as_mask", [True, False])
def test_only_visible_rows_move(as_mask, executor):
    params = [table(12, *x, device=executor.device) for x in ((3,), (), (2, 4))]
    oracles = [Textbook(x.detach().cpu()) for x in params]
    initial, optimizer = list(map(twin, params)), LazyAdam(params, LR, kernel=executor.kernel)
    for seed in range(4):
        ids = torch.randint(12, (5,), generator=torch.Generator().manual_seed(seed))
        optimizer.zero_grad()
        sum((x - 1).square().sum() for x in params).backward()
        for param, oracle in zip(params, oracles, strict=True):
            oracle.step(ids.unique(), param.grad[ids.unique()].cpu().numpy(), LR)
        restrict_grad_(iter(params), torch.isin(torch.arange(12), ids) if as_mask else ids)
        optimizer.step()
    for param, oracle, start in zip(params, oracles, initial, strict=True):
        assert error(param, oracle.table, start) <= TOLERANCE


def test_a_restricted_gradient_is_not_copied_and_clips_by_its_rows():
    param = table(100_000, 4)
    dense = param.grad = torch.ones_like(param)
    restrict_grad_(param, [3, 5])
    dense[3] = 2
    assert torch.nn.utils.clip_grad_norm_(param, 1) == pytest.approx(20**0.5)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([True] * 5, "each of the 6 rows"),
        ([0, 6], "id 6"),
        ([-1], "id -1"),
        ([0.0], "bools or"),
        (torch.ones(6, dtype=torch.uint8), "bools or"),
        ([[0]], "flat list"),
    ],
)
def test_bad_rows_are_refused(rows, message):
    optimizer = LazyAdam([param := table(6, 2)])
    train(optimizer, [0], dense=True)
    grad, before = param.grad, copy.deepcopy((param.detach(), optimizer.state_dict()["state"]))
    for call in (restrict_grad_, optimizer.resize):
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            call(param, rows)
    assert param.grad is grad
    assert_same((param.detach(), optimizer.state_dict()["state"]), before)


def test_restricting_refuses_other_heights_and_sparse_gradients():
    a, b = table(6, 2), table(5, 2)
    a.grad, b.grad = torch.ones(6, 2), torch.ones(5, 2)
    with pytest.raises(ValueError, match="same number of rows"):
        restrict_grad_([a, b], [0])
    a.grad = sparse(a, [1])
    with pytest.raises(TypeError, match="only some rows already"):
        restrict_grad_(a, [0])


OPTIONS = {
    "amsgrad-all-per-row": {},
    "adagrad-warm-l2": {},
    "ftrl": {},
    "sgd-l2": {},
    "adam": {"state_dtype": torch.bfloat16},
}


@pytest.mark.parametrize("in_files", [False, True])
@pytest.mark.parametrize("name", OPTIONS)
def test_rows_take_their_state_along_and_new_ones_start_afresh(name, in_files, tmp_path):
    keep, added = [5, 0, 3], table(2, 3, seed=1).detach()
    options = OPTIONS[name] | {"state_dir": tmp_path if in_files else None}
    optimizer = CASES[name].torch([param := table(6, 3)], **options)
    fresh = CASES[name].torch([new := twin(added)], **options)
    new.grad = sparse(new, [])
    train(optimizer, range(3)), fresh.step()
    expected = {
        slot: torch.cat([x[keep], fresh.state[new][slot]]) if torch.is_tensor(x) else x
        for slot, x in optimizer.state[param].items()
    }
    weights = torch.cat([param.detach()[keep], added])
    optimizer.resize(param, keep, added)
    assert_same((param.detach(), optimizer.state[param]), (weights, expected))
    train(optimizer, [3])
    assert counts(optimizer) == (4, 0, 0)


@pytest.mark.parametrize("way", ["sparse", "lazify", "dense"])
@pytest.mark.usefixtures("any_size")
def test_a_vocabulary_changes_between_backward_and_step_under_catch_up(way):
    """The oracle keeps all rows that ever exist. New ones are zero, and so rest until they join."""
    start = torch.cat([table(90, 2).detach(), torch.zeros(10, 2)]).double()
    whole = nn.Embedding.from_pretrained(start.clone(), False, padding_idx=7)
    layer = nn.Embedding.from_pretrained(start[:90].clone(), False, 7, sparse=way == "sparse")
    stock, names = torch.optim.Adam(whole.parameters(), 0.1), torch.arange(90)
    optimizer = LazyAdam(layer.parameters(), 0.1, eps_mode="torch", catch_up=True)
    if way == "lazify":
        optimizer.detach()
        optimizer = lazify(torch.optim.Adam(layer.parameters(), 0.1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dualadam.torch.core.complaints._PATIENCE", 99)
        for step in range(12):
            ids = torch.tensor([step * 7, -1 - step % 3, 5]) % layer.num_embeddings
            optimizer.zero_grad(), stock.zero_grad()
            loss = (layer(ids) - 1).square().sum()  # it stays alive through the resizing
            loss.backward(), (whole(names[ids]) - 1).square().sum().backward()
            if step == 6:
                optimizer.resize(layer.weight, names % 5 > 0, start[90:])
                names = torch.cat([names[names % 5 > 0], torch.arange(90, 100)])
            optimizer.step(), stock.step()
    assert (layer.num_embeddings, layer.padding_idx) == (82, 5)
    # The old loss's graph still holds the table at the step of the resizing, which makes it dense.
    assert counts(optimizer)[0] == (0 if way == "dense" else 11)
    assert error(layer.weight, whole.weight[names], start[names]) <= 1e-5


@pytest.mark.parametrize("source", ["built", "copied", "unpickled", "older than dualadam"])
def test_a_layer_is_found_however_it_came_about(source):
    layer = nn.EmbeddingBag(6, 2, padding_idx=4)
    if source == "older than dualadam":  # then no hook has seen it, so it must be passed itself
        built, layer = layer, object.__new__(nn.EmbeddingBag)
        vars(layer).update(vars(built))
    layer = {"copied": copy.deepcopy, "unpickled": lambda x: pickle.loads(pickle.dumps(x))}.get(
        source, lambda x: x
    )(layer)
    gc.freeze()
    try:
        given = layer if source == "older than dualadam" else layer.weight
        LazyAdam(layer.parameters()).resize(given, keep=[1, 4, 5])
    finally:
        gc.unfreeze()
    assert (layer.num_embeddings, layer.padding_idx) == (3, 1)


def test_merged_tables_get_their_new_heights():
    bags = EmbeddingBags([3, 4], 2)
    optimizer, before = LazyAdam(bags.parameters()), bags(torch.tensor([[2, 3]]))
    with pytest.raises(ValueError, match="each must keep a row"):
        optimizer.resize(bags.weight, [3, 4])
    optimizer.resize(bags.weight, [0, 2, 6], torch.ones(2, 2))
    assert bags.num_embeddings == (2, 3)
    assert_same(bags(torch.tensor([[1, 0]])), before)


def test_what_resize_refuses():
    layer = nn.Embedding(6, 2, padding_idx=1)
    optimizer = LazyAdam(layer.parameters())
    for arguments, message in [
        ((layer.weight, [1, 1]), "twice"),
        ((layer.weight, [0]), "padding row"),
        ((layer.weight, None, torch.ones(2)), "same shape"),
        ((layer.weight, None, 3), "tensor of new rows"),
        ((layer.weight.data,), "not one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            optimizer.resize(*arguments)
    assert layer.weight.shape == (layer.num_embeddings, 2) == (6, 2)


def test_l1_gives_exact_zeros_and_a_rate_of_zero_changes_no_weight(executor):
    param = table(3, 2, device=executor.device, dtype=torch.bfloat16)
    initial, optimizer = twin(param), LazyFtrl([param], 0.0, l1=1, kernel=executor.kernel)
    param.grad = sparse(param, [0, 1], [[0.5, -0.5], [9, -9]])
    optimizer.step()
    assert_same(param, initial)
    optimizer.param_groups[0]["lr"] = 0.5
    optimizer.step()
    assert param.sign().tolist() == [[0, 0], [-1, 1], initial[2].sign().tolist()]


def test_rowwise_rmsprop_keeps_one_number_a_row_and_lazified_sgd_none(any_size):
    param = table(100, 384)
    train(optimizer := LazyRMSprop([param], rowwise=True), [0])
    assert [x.shape for x in optimizer.state[param].values() if torch.is_tensor(x)] == [(100,)]
    train(optimizer := lazify(torch.optim.SGD([param])), [0])
    assert (dict(optimizer.state), counts(optimizer)[2]) == ({}, 0)
    assert optimizer.kernel_used(param) == "numba"
