"""`lazify` as users have it: default settings, and a table that is large enough to be lazy."""

import copy
import functools
import gc
import inspect
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn, optim
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.utils.dlpack import from_dlpack, to_dlpack

from dualadam.torch import lazify
from tests.support.tensors import assert_same, counts, error

ROWS, WIDTH = 100_000, 16
INITIAL = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def stock(optimizer):
    return optimizer


def new_model():
    return nn.Embedding.from_pretrained(INITIAL.clone(), freeze=False)


def loss(model, step):
    ids = torch.randint(40, (8,), generator=torch.Generator().manual_seed(step))
    return (model(ids) - 1).square().sum()


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        loss(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def trained(convert, kind=optim.AdamW, steps=6):
    model = new_model()
    optimizer = convert(kind(model.parameters(), lr=0.01))
    train(model, optimizer, range(steps))
    return model, optimizer


def assert_close(ours, expected):
    assert error(ours, expected, INITIAL) <= 1e-5


def compare(run, lazy_and_dense_steps):
    """`run` takes `lazify` or `stock`, and returns a model and its optimizer."""
    (ours, optimizer), (expected, _) = run(lazify), run(stock)
    assert counts(optimizer)[:2] == lazy_and_dense_steps
    assert_close(ours.weight, expected.weight)
    return optimizer


def assigned(tensor):
    other = torch.zeros(1, dtype=tensor.dtype)
    other.data = tensor
    return other


def copy_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * 1


READS = {
    "tensor": torch.tensor,
    "as_tensor": lambda x: torch.as_tensor(x, dtype=torch.float32),
    "asarray": lambda x: torch.asarray(x, copy=True, requires_grad=False),
    "new_tensor": INITIAL.new_tensor,
    "from_dlpack": lambda x: from_dlpack(x.detach()),
    "other.data": assigned,
    "torchscript": lambda x: torch.jit.script(copy_of)(x),
}


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*torch.jit")
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_read_that_passes_no_python_hook(read):
    (ours, optimizer), (expected, _) = trained(lazify), trained(stock)
    assert counts(optimizer) == (6, 0, 0)
    torch.testing.assert_close(read(ours.weight), read(expected.weight), rtol=1e-7, atol=1e-7)


def test_a_reader_of_raw_memory_gets_current_rows():
    (ours, optimizer), (expected, _) = trained(lazify), trained(stock)
    kept = from_dlpack(to_dlpack(ours.weight))
    assert_close(kept, expected.weight)
    train(ours, optimizer, range(6, 9))
    assert_close(kept, trained(stock, steps=9)[0].weight)
    assert error(kept, expected.weight, INITIAL) > 0.1


def test_the_array_that_a_table_was_made_from_stays_current():
    array = np.array(INITIAL)
    model = nn.Embedding.from_pretrained(torch.from_numpy(array), freeze=False)
    with pytest.warns(UserWarning, match="from_numpy"):
        train(model, optimizer := lazify(optim.AdamW(model.parameters(), 0.01)), range(6))
    assert counts(optimizer)[:2] == (0, 6)
    assert_close(array, trained(stock)[0].weight)


def assigned_gradient(model):
    loss(model, 0).backward()
    return assigned(model.weight.grad)


def batched_gradients(model, by_vmap):
    losses, picks = model(torch.arange(3)).square().sum(1), torch.eye(3, dtype=torch.float64)
    grad = functools.partial(torch.autograd.grad, losses, model.weight, retain_graph=True)
    return torch.vmap(grad)(picks) if by_vmap else grad(picks, is_grads_batched=True)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "gradient",
    [assigned_gradient, *(functools.partial(batched_gradients, by_vmap=x) for x in (False, True))],
    ids=["other.data", "is_grads_batched", "vmap"],
)
def test_gradients_that_need_memory(gradient):
    (ours, optimizer), (expected, _) = trained(lazify), trained(stock)
    assert counts(optimizer) == (6, 0, 0)
    torch.testing.assert_close(gradient(ours), gradient(expected))


def with_an_option_for_a_while(convert, kind, option, value, meanwhile=lambda *_: None):
    model, optimizer = trained(convert, kind)
    group, before = optimizer.param_groups[0], optimizer.param_groups[0][option]
    group[option] = value
    train(model, optimizer, range(6, 10))
    meanwhile(model, optimizer)
    group[option] = before
    train(model, optimizer, range(10, 14))
    return model, optimizer


@pytest.mark.parametrize(
    "change",
    [
        (functools.partial(optim.SGD, momentum=0.9), "dampening", 0.5),
        (optim.Adagrad, "lr_decay", 0.5),
        (optim.AdamW, "betas", (0.95, 0.5)),
        (optim.Adam, "weight_decay", 0.1),
    ],
    ids=lambda change: change[1],
)
def test_steps_stay_lazy_while_an_option_changes(change):
    compare(lambda convert: with_an_option_for_a_while(convert, *change), (14, 0))


def test_the_stock_step_takes_over_while_an_option_cannot_be_matched():
    def check(model, optimizer):
        if hasattr(optimizer, "report"):
            assert optimizer.kernel_used(model.weight) == "torch"
            assert "`eps` must be" in optimizer.report()

    change = functools.partial(optim.Adagrad, initial_accumulator_value=0.1), "eps", 0.0, check
    with pytest.warns(UserWarning, match="leaves the .* to the stock step") as seen:
        # The first gradient afterwards is still dense.
        compare(lambda convert: with_an_option_for_a_while(convert, *change), (9, 5))
    assert len(seen) == 1


def test_adams_checkpoint_in_adamw():
    def run(convert):
        model, adam = trained(stock, optim.Adam)
        optimizer = convert(optim.AdamW(model.parameters()))
        optimizer.load_state_dict(adam.state_dict())
        optimizer.param_groups[0]["weight_decay"] = 0.1
        train(model, optimizer, range(6, 12))
        return model, optimizer

    compare(run, (6, 0))


def test_a_scheduler_that_came_first_and_a_frozen_heap():
    def run(convert):
        model, optimizer = trained(stock)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        gc.freeze()
        try:
            assert convert(optimizer) is optimizer
        finally:
            gc.unfreeze()
        with warnings.catch_warnings(action="error"):
            train(model, optimizer, range(6, 12), scheduler)
        return model, optimizer

    compare(run, (6, 0))


def train_scaled(model, optimizer, steps):
    scaler = torch.GradScaler("cpu")
    for step in steps:
        scaler.scale(loss(model, step) * (torch.inf if step == 8 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    "order", [(lazify, stock), (stock, lazify)], ids=["to stock", "from stock"]
)
@pytest.mark.parametrize(
    "kind",
    [
        *(optim.Adam, optim.Adamax, optim.SGD, optim.Adagrad, optim.RMSprop),
        functools.partial(optim.SGD, momentum=0.9, fused=True),
        functools.partial(optim.AdamW, fused=True),
    ],
)
def test_a_checkpoint_resumes_with_a_scaler(kind, order):
    def run(first, second):
        saved = copy.deepcopy([x.state_dict() for x in trained(first, kind)])
        model, optimizer = trained(second, kind, steps=0)
        model.load_state_dict(saved[0]), optimizer.load_state_dict(saved[1])
        train_scaled(model, optimizer, range(6, 12))
        assert second is stock or counts(optimizer)[:2] == (5, 0)
        return model.weight, saved[1]

    (ours, saved), (expected, stock_saved) = run(*order), run(stock, stock)
    assert saved["param_groups"] == stock_saved["param_groups"]
    torch.testing.assert_close(saved["state"], stock_saved["state"], rtol=1e-5, atol=1e-7)
    assert_close(ours, expected)


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(("first", "second"), [(lazify, stock), (stock, lazify), (lazify, lazify)])
def test_a_distributed_checkpoint_resumes(first, second, tmp_path):
    dcp.save(state_of(*trained(first)), checkpoint_id=tmp_path)
    pair = trained(second, steps=0)
    dcp.load(state := state_of(*pair), checkpoint_id=tmp_path)
    set_state_dict(*pair, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(*pair, range(6, 12))
    assert second is stock or counts(pair[1])[0] == 6
    assert_close(pair[0].weight, trained(stock, steps=12)[0].weight)


def test_one_cycle_moves_the_betas_out_of_the_closed_forms_reach_and_back():
    def run(convert):
        model = new_model()
        optimizer = convert(optim.AdamW(model.parameters(), betas=(0.9, 0.95)))
        train(model, optimizer, range(20), optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 20))
        return model, optimizer

    compare(run, (20, 0))


@pytest.mark.parametrize("with_a_table", [False, True])
@pytest.mark.parametrize("options", [{}, {"foreach": True}], ids=str)
def test_all_other_parameters_keep_the_stock_bits(options, with_a_table):
    def run(convert):
        torch.manual_seed(0)
        model, head = new_model(), nn.Linear(2000, 1000)  # as large as a table
        odd = [torch.ones(4, dtype=x) for x in (torch.complex64, torch.bfloat16, torch.uint8)]
        odd = [nn.Parameter(x, x.dtype is not torch.uint8) for x in odd]
        others = [*head.parameters(), *odd]
        params = [model.weight] * with_a_table + others
        optimizer = convert(optim.AdamW(params, betas=(0.9, 0.95), **options))
        cycle = None if with_a_table else optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 20)
        for step in range(4):
            (head(torch.randn(2000)).sin().sum() + (odd[0] * odd[1]).abs().sum()).backward()
            train(model, optimizer, [step], cycle)
        assert {type(x) for x in others} == {nn.Parameter}
        assert convert is stock or counts(optimizer)[0] == 4 * with_a_table
        return others, [optimizer.state[x] for x in others]

    with warnings.catch_warnings(action="error"):
        assert_same(run(lazify), run(stock))


@pytest.mark.parametrize("beside_a_large_one", [False, True])
@pytest.mark.parametrize("with_a_closure", [False, True])
def test_a_small_table_may_be_sparse_too(beside_a_large_one, with_a_closure):
    def run(convert, sparse):
        small = nn.Embedding.from_pretrained(INITIAL[:40].clone(), freeze=False, sparse=sparse)
        large = new_model()
        optimizer = convert(optim.Adam([small.weight, *[large.weight] * beside_a_large_one]))
        for step in range(3):
            optimizer.zero_grad()
            backward = (loss(small, step) + loss(large, step)).backward
            optimizer.step(backward if with_a_closure else backward())
        assert small.weight.grad.is_sparse == sparse
        return small.weight

    torch.testing.assert_close(run(lazify, True), run(stock, False))


class Logged(optim.AdamW):
    def zero_grad(self):
        self.cleared = getattr(self, "cleared", 0) + 1
        super().zero_grad()


class Halved(optim.AdamW):
    def step(self):
        self.param_groups[0]["params"][0].grad.mul_(0.5)
        super().step()


class Wrapper:
    def __init__(self, *args, **kwargs):
        self.inner = optim.AdamW(*args, **kwargs)
        self.step, self.zero_grad = self.inner.step, self.inner.zero_grad


@pytest.mark.parametrize("kind", [Logged, Wrapper])
def test_a_subclass_or_a_wrapper_with_torchs_step_is_lazy(kind):
    optimizer = compare(lambda convert: trained(convert, kind), (6, 0))
    assert isinstance(optimizer, kind)
    assert kind is Wrapper or optimizer.cleared == 6


@pytest.mark.parametrize("kind", [Halved, optim.NAdam, optim.Adadelta])
def test_any_other_step_is_left_alone_and_named(kind):
    with pytest.warns(UserWarning, match=f"the step of {kind.__name__} is not") as seen:
        ours, optimizer = trained(lazify, kind)
    assert (len(seen), counts(optimizer)) == (1, (0, 6, 0))
    assert f"the step of {kind.__name__}" in optimizer.report()
    assert_same(ours.weight, trained(stock, kind)[0].weight)


def test_hooks_and_closures_see_what_they_would_see():
    def run(convert):
        model, seen = new_model(), []
        optimizer = optim.AdamW(model.parameters(), 0.01)

        def look(*_):
            grad = model.weight.grad
            seen.extend([None if grad is None else grad.norm(), model(torch.arange(40)).detach()])

        def closure(step):
            optimizer.zero_grad()
            (value := loss(model, step)).backward()
            return value.detach()

        optimizer.register_step_pre_hook(look), optimizer.register_step_post_hook(look)
        convert(optimizer)
        optimizer.register_step_pre_hook(look), optimizer.register_step_post_hook(look)
        seen.extend([optimizer.step(functools.partial(closure, step)) for step in range(6)])
        assert convert is stock or counts(optimizer) == (6, 0, 0)
        return seen

    torch.testing.assert_close(run(lazify), run(stock), rtol=1e-6, atol=1e-7)


def test_a_backward_pass_that_follows_another_step_in_float32():
    """Its rows were current when they were looked up, and are so no longer."""

    def run(convert):
        model = new_model().float()
        train(model, optimizer := convert(optim.AdamW(model.parameters(), 0.01)), range(6))
        for value in [loss(model, 6), loss(model, 7)]:
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
        assert convert is stock or counts(optimizer) == (8, 0, 0)
        return model.weight

    torch.testing.assert_close(run(lazify), run(stock))


def test_a_compiled_step():
    def run(convert):
        torch.compiler.reset()
        model, optimizer = trained(convert, steps=1)
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for number in range(1, 6):
            loss(model, number).backward()
            step()
            optimizer.zero_grad()
        return model, optimizer

    compare(run, (6, 0))


def test_a_dropped_model_is_freed_though_its_hook_leads_to_the_optimizer():
    model, model.optimizer = trained(lazify)
    model.weight.register_hook(lambda grad, owner=model: grad * 0.5)
    train(model, model.optimizer, [6])
    assert counts(model.optimizer) == (7, 0, 0)
    held = [weakref.ref(x) for x in (model.weight, model.optimizer.state[model.weight]["exp_avg"])]
    del model
    gc.collect(), gc.collect()
    assert [x() for x in held] == [None, None]


def test_a_decay_that_flips_the_weights_for_a_while():
    def run(convert):
        model, optimizer = trained(convert)
        for start, decay in ((6, 150), (9, 0.01), (12, 120), (13, 0.01)):
            optimizer.param_groups[0]["weight_decay"] = decay
            train(model, optimizer, range(start, start + 3))
        return model, optimizer

    compare(run, (18, 0))


KINDS = {
    "adam": optim.Adam,
    "amsgrad": functools.partial(optim.AdamW, amsgrad=True),
    "adamax": optim.Adamax,
    "adagrad": optim.Adagrad,
    "rmsprop": optim.RMSprop,
    "centered": functools.partial(optim.RMSprop, centered=True, momentum=0.5),
    "momentum": functools.partial(optim.SGD, momentum=0.9),
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_huge_gradients_and_infinite_weights_in_float32(kind):
    def run(convert):
        model = new_model().float()
        model.weight.data[[0, 50], :2] = torch.tensor([torch.inf, -torch.inf])
        optimizer = convert(kind(model.parameters(), lr=0.01))
        for row, size in ((0, 1), (1, 1e20), (2, 1e30), (3, 1), (1, 1), (2, 1), (0, 1)):
            model(torch.tensor([row])).backward(torch.full((1, WIDTH), float(size)))
            optimizer.step(), optimizer.zero_grad()
        return model.weight, optimizer

    (ours, optimizer), (expected, _) = run(lazify), run(stock)
    assert counts(optimizer)[:2] == (7, 0)
    assert (expected[:2].isnan().sum(), expected.isinf().sum()) == (0, 4)
    torch.testing.assert_close(ours, expected, equal_nan=True)


def test_an_overflowed_average_stays_infinite_through_a_long_gap():
    def run(convert):
        model = new_model().float()
        optimizer = convert(optim.RMSprop(model.parameters(), alpha=0.01))
        for row, size in ((0, 1e30), *[(1, 1.0)] * 30, (0, 1.0)):
            model(torch.tensor([row])).backward(torch.full((1, WIDTH), size))
            optimizer.step(), optimizer.zero_grad()
        return model.weight

    torch.testing.assert_close(run(lazify), run(stock))


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_layer_keeps_its_sparse_gradient(layer):
    def run(convert):
        model = layer.from_pretrained(INITIAL.clone(), freeze=False, sparse=True)
        optimizer = convert(optim.Adagrad(model.parameters()))
        for step in range(3):
            optimizer.zero_grad()
            model(torch.tensor([[4, 4, step]])).square().sum().backward()
            assert model.weight.grad.coalesce().indices().tolist() == [[step, 4]]
            optimizer.step()
        return model, optimizer

    compare(run, (3, 0))


def test_a_fused_optimizer_unscales_float16_gradients_itself():
    def run(convert):
        model, scaler = new_model().half(), torch.GradScaler("cpu", init_scale=8.0)
        optimizer = convert(optim.AdamW(model.parameters(), 0.1, eps=1e-4, fused=True))
        scaler.scale(loss(model, 0).float()).backward()
        scaler.step(optimizer)
        return model.weight

    with pytest.warns(UserWarning, match="it is torch.float16"):
        assert_same(run(lazify), run(stock))


def test_the_param_groups_are_the_optimizers_own_list():
    optimizer = optim.AdamW(new_model().parameters())
    groups = optimizer.param_groups
    assert inspect.getattr_static(lazify(optimizer), "param_groups") is groups
