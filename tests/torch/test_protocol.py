"""What users of `torch.optim` expect of an optimizer."""

import copy
import gc
import inspect
import io
import pickle
import sys
import tracemalloc

import pytest
import torch
from torch.optim import lr_scheduler as schedulers
from torch.optim.optimizer import register_optimizer_step_post_hook

import dualadam.torch
from dualadam.torch import LazyAdagrad, LazyAdam, LazyAdamax, LazyAdamW, LazyMomentum, lazify
from tests.support.cases import TOLERANCE, cases
from tests.support.oracles import Textbook
from tests.support.own_rule import RowAdam
from tests.support.tensors import assert_same, error, sparse, table, train, twin


@pytest.mark.parametrize("kind", ["embedding", "padded", "sum", "mean", "weighted"])
def test_one_optimizer_trains_a_whole_model(kind, executor):
    def build():
        torch.manual_seed(0)
        if kind in ("embedding", "padded"):
            padding = 3 if kind == "padded" else None
            lookup = torch.nn.Embedding(20, 4, padding_idx=padding, sparse=True)
        else:
            lookup = torch.nn.EmbeddingBag(20, 4, mode=kind.replace("weighted", "sum"), sparse=True)
        return torch.nn.ModuleList([lookup, torch.nn.Linear(4, 1)]).to(executor.device)

    ours, theirs, initial = build(), build(), build()
    groups = [
        {"params": ours[0].parameters()},
        {"params": ours[1].parameters(), "eps_mode": "torch"},
    ]
    optimizers = [
        LazyAdam(groups, 0.05, kernel=executor.kernel),
        torch.optim.SparseAdam(theirs[0].parameters(), 0.05),
        torch.optim.Adam(theirs[1].parameters(), 0.05),
    ]
    for _ in range(8):
        ids = torch.randint(20, (6, 3), dtype=torch.int32, device=executor.device)
        weights = {"per_sample_weights": torch.rand_like(ids.float())} if kind == "weighted" else {}
        for lookup, head in (ours, theirs):
            (head(lookup(ids, **weights)) - 3).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for triple in zip(*(model.parameters() for model in (ours, theirs, initial)), strict=True):
        assert error(*triple) <= TOLERANCE
    assert optimizers[0].kernel_used(ours[0].weight) == executor.kernel


def test_an_empty_gradient_counts_as_a_step_and_a_missing_one_does_not(executor):
    param = table(4, 2, device=executor.device)
    optimizer, initial = LazyAdam([param], kernel=executor.kernel), twin(param)
    optimizer.step()
    assert not optimizer.state
    param.grad = sparse(param, [])
    optimizer.step()
    assert optimizer.state[param]["step"] == 1
    assert_same(param, initial)


def test_a_gradient_may_be_sparse_on_some_steps_and_dense_on_others(executor):
    param = table(6, 3, device=executor.device)
    oracle, initial = Textbook(param.detach().cpu().numpy()), twin(param)
    optimizer = LazyAdam([param], 0.01, kernel=executor.kernel)
    for step in range(6):
        optimizer.zero_grad()
        ids = torch.tensor([step, 1], device=executor.device)
        loss = torch.nn.functional.embedding(ids, param, sparse=True).sum()
        (loss + param.sum() if step % 2 else loss).backward()
        assert param.grad.is_sparse != step % 2
        optimizer.step()
        listed = list(range(6)) if step % 2 else sorted({step, 1})
        oracle.step(listed, param.grad.to_dense()[listed].cpu().numpy(), 0.01)
    assert error(param, oracle.table, initial) <= TOLERANCE


def test_closure_and_hooks():
    param, calls = table(4, 2), []
    optimizer = LazyAdam([param])
    optimizer.register_step_pre_hook(lambda *_: calls.append("pre"))
    optimizer.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7

    with torch.no_grad():
        assert optimizer.step(closure) == 7
    assert calls == ["pre", "closure", "post"]
    assert optimizer.state[param]["step"] == 1


def test_profilers_global_hooks_and_subclasses_see_each_step_once():
    class Subclass(LazyAdam):
        def step(self):
            super().step()

    optimizers, calls = [LazyAdam([table(4, 2)]), Subclass([table(4, 2)])], []
    with torch.profiler.profile() as profile:
        train(optimizers[0], [0])
    assert "Optimizer.step#LazyAdam.step" in [event.name for event in profile.events()]
    with register_optimizer_step_post_hook(lambda optimizer, *_: calls.append(optimizer)):
        for optimizer in optimizers:
            train(optimizer, [0])
    assert calls == optimizers


def test_autograd_sees_the_write(executor):
    param = table(4, 2, device=executor.device)
    loss = param.square().sum()
    train(LazyAdam([param], kernel=executor.kernel), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


SCHEDULERS = {
    "lambda": lambda o: schedulers.LambdaLR(o, lambda t: t / 5),
    "multiplicative": lambda o: schedulers.MultiplicativeLR(o, lambda t: 0.9),
    "step": lambda o: schedulers.StepLR(o, 3),
    "multistep": lambda o: schedulers.MultiStepLR(o, [2, 5]),
    "constant": schedulers.ConstantLR,
    "linear": schedulers.LinearLR,
    "exponential": lambda o: schedulers.ExponentialLR(o, 0.8),
    "polynomial": schedulers.PolynomialLR,
    "cosine": lambda o: schedulers.CosineAnnealingLR(o, 6),
    "restarts": lambda o: schedulers.CosineAnnealingWarmRestarts(o, 4),
    "cyclic": lambda o: schedulers.CyclicLR(o, 0.01, 0.1, 3),
    "one-cycle": lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=12),
    "plateau": lambda o: schedulers.ReduceLROnPlateau(o, patience=1),
    "chained": lambda o: schedulers.ChainedScheduler([schedulers.LinearLR(o)] * 2),
    "sequential": lambda o: schedulers.SequentialLR(
        o, [schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [4]
    ),
    "swa": lambda o: torch.optim.swa_utils.SWALR(o, 0.01),
}


@pytest.mark.parametrize("name", SCHEDULERS)
@pytest.mark.parametrize("momentum", [False, True])
def test_every_stock_scheduler(name, momentum):
    initial = table(6, 3)
    ours, theirs = twin(initial), twin(initial)
    optimizers = (
        (LazyMomentum([ours], 0.05, 0.9), torch.optim.SGD([theirs], 0.05, 0.9))
        if momentum
        else (LazyAdam([ours], 0.05), torch.optim.SparseAdam([theirs], 0.05))
    )
    for optimizer in optimizers:
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(10):
            train(optimizer, [step], dense=momentum)
            scheduler.step(*[1.0] * (name == "plateau"))
    assert error(ours, theirs, initial) <= TOLERANCE


def test_tensor_hyperparameters_are_read_at_every_step():
    ours, expected = table(6, 3), table(6, 3)
    lr, beta = torch.tensor(0.5), torch.tensor(0.5)
    optimizer, plain = LazyAdam([ours], lr, (beta, 0.9)), LazyAdam([expected])
    for step, value in enumerate([0.5, 0.25, 0.0, 0.125]):
        lr.fill_(value), beta.fill_(value)
        plain.param_groups[0].update(lr=value, betas=[value, 0.9])
        train(optimizer, [step]), train(plain, [step])
    assert_same(ours, expected)


def test_a_group_added_later_counts_its_own_steps():
    first, late, expected = (table(6, 3) for _ in range(3))
    optimizer = LazyAdam([first])
    train(optimizer, range(3))
    optimizer.add_param_group({"params": [late], "lr": 0.1})
    train(optimizer, [9]), train(LazyAdam([expected], 0.1), [9])
    assert_same(late, expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_alone(clone):
    param = table(6, 3)
    optimizer = LazyAdam([param])
    train(optimizer, range(2))
    optimizer.zero_grad()
    copied_param, copied = clone((param, optimizer))
    train(copied, range(2, 4))
    assert not copied_param.equal(param)
    train(optimizer, range(2, 4))
    assert_same(copied_param, param)


def through_a_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@cases()
def test_resumes_exactly(case):
    param = table(20, 3)
    optimizer = case.torch([param])
    train(optimizer, range(3))
    resumed_param = twin(param)
    resumed = case.torch([resumed_param], lr=5.0)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    train(optimizer, range(3, 6)), train(resumed, range(3, 6))
    assert_same(resumed_param, param)


@pytest.mark.parametrize(
    ("peer", "lazy", "theirs", "ours"),
    [
        (torch.optim.SparseAdam, LazyAdam, {"betas": (0.7, 0.8)}, {}),
        (torch.optim.Adam, LazyAdam, {"amsgrad": True, "fused": True}, {"eps_mode": "torch"}),
        (torch.optim.AdamW, LazyAdamW, {"weight_decay": 0.5}, {"eps_mode": "torch"}),
        (torch.optim.Adamax, LazyAdamax, {}, {"eps_mode": "torch"}),
        (torch.optim.Adagrad, LazyAdagrad, {}, {}),
        (torch.optim.SGD, LazyMomentum, {"momentum": 0.5}, {}),
    ],
)
def test_takes_over_from_torchs_optimizers(peer, lazy, theirs, ours):
    expected, dense = table(20, 3), peer is not torch.optim.SparseAdam
    original = peer([expected], lr=0.02, **theirs)
    train(original, range(4), dense)
    param, initial = twin(expected), twin(expected)
    optimizer = lazy([param], **ours)
    optimizer.load_state_dict(original.state_dict())  # not through a file: it must not alias
    train(optimizer, range(4, 8), dense), train(original, range(4, 8), dense)
    assert error(param, expected, initial) <= TOLERANCE


def test_loading_runs_the_users_hooks_around_whole_state():
    param, seen = table(6, 3), []
    optimizer = LazyAdam([param])
    train(optimizer, [0])
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [1, 1]


def test_state_replaced_by_hand_is_the_state_that_is_used():
    param, expected = table(6, 3), table(6, 3)
    optimizer = LazyAdam([param])
    train(optimizer, [0])
    state = optimizer.state[param]
    state["exp_avg"] = state["exp_avg"].T.contiguous().T
    param.data = param.data.clone()
    train(optimizer, [1]), train(LazyAdam([expected]), range(2))
    assert_same(param, expected)


@pytest.mark.parametrize("compile_step", [False, True])
def test_torch_compile(compile_step):
    def run(compiled):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(20, 4, sparse=True), torch.nn.Linear(4, 1))
        optimizer, initial = LazyAdam(model.parameters(), 0.05), twin(model[0].weight)
        forward = torch.compile(model, backend="aot_eager") if compiled else model
        step = optimizer.step
        if compiled and compile_step:
            step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
        for ids in torch.randint(20, (5, 8)):
            optimizer.zero_grad()
            forward(ids).square().sum().backward()
            step()
        return model[0].weight, initial

    assert error(run(True)[0], *run(False)) <= TOLERANCE


OPTIMIZER_CLASSES = [x for x in dualadam.torch.__all__ if x.startswith("Lazy")]


@pytest.mark.parametrize("name", [*OPTIMIZER_CLASSES, "a rule of the user's"])
def test_the_signature_lists_every_option_with_its_default(name):
    kind = getattr(dualadam.torch, name, None) or dualadam.torch.optimizer_for(RowAdam)
    listed = {x.name: x.default for x in inspect.signature(kind).parameters.values()}
    del listed["params"]
    defaults = kind([torch.ones(1)]).defaults
    assert listed.keys() >= {*defaults, "capturable"}
    assert {option: listed[option] for option in defaults} == defaults
    assert kind([torch.ones(1)], **listed).defaults == defaults


@pytest.mark.parametrize("make", [dualadam.torch.LazySGD, lambda x: lazify(torch.optim.SGD(x))])
def test_swapping_a_parameter_at_each_step_keeps_no_memory(make):
    optimizer = make([torch.zeros(2, requires_grad=True)])

    def swap(times):
        for _ in range(times):
            optimizer.state.clear()
            param = optimizer.param_groups[0]["params"][0] = torch.zeros(2, requires_grad=True)
            param.grad = torch.ones(2)
            optimizer.step()
        gc.collect()
        sys._clear_type_cache()  # It keeps up to 4,096 of the names that torch makes at each call.
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before, after = swap(50), swap(300)
    finally:
        tracemalloc.stop()
    assert after - before < 300 * 40
