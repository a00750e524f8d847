"""A penalty on a whole table, in the loss of a model whose table is large enough to be lazy."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from dualadam.torch import LazyAdam
from tests.support import torchscript
from tests.support.harness import AtLeast, Run, Setup, both_ways, squared_error
from tests.support.setups import LARGE_WEIGHTS, layer_of, random_ids, recurring
from tests.support.tensors import assigned, largest_allocation

INITIAL = LARGE_WEIGHTS.clone()
INITIAL[30:60] = 0  # where the sign, and so the gradient of an L1 penalty, is zero
SPELLINGS = {
    "sum(c * square)": lambda w: torch.sum(1e-3 * torch.square(w)),
    "pow(2).sum": lambda w: 1e-3 * w.pow(2).sum(),
    "(w**2).mean": lambda w: (w**2).mean(),
    "(w * w / 2).sum": lambda w: (w * w / 2e3).sum(),
    "norm": torch.norm,
    "norm**2": lambda w: 1e-3 * w.norm(2) ** 2,
    "linalg": lambda w: torch.linalg.norm(w) + torch.linalg.vector_norm(w, ord=1) / 1e4,
    "sum(c * abs)": lambda w: torch.sum(torch.tensor(1e-3) * torch.abs(w)),
    "abs.mean": lambda w: abs(w).mean(),
    "norm(p=1)": lambda w: 1e-3 * torch.norm(w, p=1),
}
L2, BOTH = SPELLINGS["sum(c * square)"], SPELLINGS["linalg"]


def seen_loss(run):
    loss = run.loss(run.batch())
    run.seen.append(loss.detach())
    return loss


def penalised(penalty=L2, before_step=lambda run: None):
    """A setup with this penalty. Each loss is compared, and so is what `before_step` returns."""

    def step(run):
        loss = seen_loss(run)  # The last gradient is still there, as most loops have it.
        run.optimizer.zero_grad()
        loss.backward()
        run.seen.append(before_step(run))
        run.optimizer.step()

    return Setup(
        model=layer_of(INITIAL),
        batch=random_ids(40, 8),
        optimizer=functools.partial(optim.Adam, lr=0.01),
        loss=lambda model, ids: squared_error(model, ids) + penalty(model.weight),
        step=step,
        rtol=1e-9,
        atol=1e-9,
    )


# So many reads of the whole table in so few steps would make the ledger send it away.
read_whole = pytest.mark.usefixtures("any_size")


@read_whole
@pytest.mark.parametrize("penalty", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_lazy_and_gives_the_stock_result(penalty):
    ours = both_ways(penalised(penalty), counts=(3,))
    assert largest_allocation(ours.train(1).train) < INITIAL.nbytes / 10


def test_the_first_step_and_the_last_flush_allocate_only_the_state():
    run = Run(penalised(BOTH), "lazify")
    with torch.profiler.profile(profile_memory=True) as profile:
        run.train(2).optimizer.flush()
    assert sum(x.self_cpu_memory_usage >= INITIAL.nbytes for x in profile.events()) == 2
    assert "its penalty in the loss" in run.train(1).optimizer.report()


def clip_norm(run):
    return nn.utils.clip_grad_norm_([run.table], 0.5, foreach=run.steps % 2 == 1)


def clip_value(run):
    nn.utils.clip_grad_value_([run.table], 0.5, foreach=run.steps % 2 == 1)


def accumulate(run):
    (seen_loss(run) / 2).backward()


def rescale(run):
    run.table.grad = run.table.grad.clone() / 3


@read_whole
@pytest.mark.parametrize("before_step", [clip_norm, clip_value, accumulate, rescale])
def test_what_loops_do_to_the_gradient_needs_no_table(before_step):
    ours = both_ways(penalised(BOTH, before_step), counts=(3,))
    ours.train(1)
    assert largest_allocation(ours.train) < INITIAL.nbytes / 10


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_steps_that_it_would_skip(fused, always):
    def train(run):
        scaler = torch.GradScaler("cpu")
        for step in range(4):
            run.optimizer.zero_grad()
            scaler.scale(
                seen_loss(run) + L2(run.table) * (torch.inf if step == 1 else 1)
            ).backward()
            scaler.step(run.optimizer)
            scaler.update()
        return scaler.get_scale()

    setup = penalised().but(optimizer=functools.partial(optim.Adam, lr=0.01, fused=fused))
    both_ways(setup, train, counts=(3,))


KINDS = {
    "adamw": functools.partial(optim.AdamW, amsgrad=True, weight_decay=2.0),
    "adamax": optim.Adamax,
    "momentum": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "adagrad": optim.Adagrad,  # which cannot take its step back
}


@read_whole
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_gradient_can_still_be_read_after_the_step(kind):
    def train(run):
        kept = run.train(2).table.grad
        seen_loss(run.train(1))
        return kept.clone().to_dense(), run.table.grad.norm(), run.table.grad[20:70].clone()

    setup = penalised(BOTH).but(optimizer=functools.partial(kind, lr=0.01))
    both_ways(setup, train, counts=(3,))


def test_a_sparse_layer():
    both_ways(penalised().but(model=layer_of(INITIAL, sparse=True)), counts=(3,))


@pytest.mark.usefixtures("any_size")  # on a GPU, this table would count as small
def test_every_executor(executor):
    def program(run):
        def backward(ids):
            (run.model(ids).square().sum() + BOTH(run.table)).backward()
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)

        run.train(3, backward)

    batches = torch.arange(6, device=executor.device).view(3, 2)
    options = {"eps_mode": "torch", "catch_up": True, "auto_sparse": True}
    setup = penalised().but(
        model=layer_of(INITIAL.to(executor.device)),
        batch=lambda number: batches[number],
        our_class=functools.partial(LazyAdam, lr=0.01, kernel=executor.kernel, **options),
    )
    both_ways(setup, program, counts=(3, 0, 0), way="our class")


def doubled(tensor: torch.Tensor) -> torch.Tensor:
    return 2 * tensor


def twice(power):
    return power.sum() + power.mean()


def second_order(w):
    (grad,) = torch.autograd.grad(w.square().sum(), w, create_graph=True)
    return grad.sum()


OTHER_USES = {
    "by row": lambda w: w.square().sum(1)[:9].sqrt().sum(),
    "weighted": lambda w: (w.abs() * INITIAL).sum(),
    "in place": lambda w: (2 * w.square()).add_(1).log().sum(),
    "beside the table": lambda w: (w * w.square()).mean(),
    "twice": lambda w: twice(w**2),
    "cube": lambda w: w.pow(3).mean(),
    "matrix norm": lambda w: torch.linalg.norm(w, 1),
    "torchscript": lambda w: torchscript.script(doubled)(w.square()).sum(),
    "other.data": lambda w: assigned(w.square()).sum() + w.abs().mean(),
    "pickle": lambda w: pickle.loads(pickle.dumps(w.abs().detach())).sum() + L2(w),
    "tolist": lambda w: L2(w) * w.square()[3].tolist()[0],
    "create_graph": second_order,
    "checkpoint": lambda w: checkpoint(BOTH, w, use_reentrant=False),
}


@recurring
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", OTHER_USES)
def test_any_other_use_is_right(name):
    # These three only copy values of the power, and take no gradient through the copy.
    expected = (2, 0) if name in ("other.data", "pickle", "tolist") else (0, 2)
    both_ways(penalised(OTHER_USES[name]).but(steps=2), counts=expected)


def halve_rows(run):
    run.table.data[torch.tensor([3, 70])] *= 0.5


CHANGES = {
    "whole": lambda run: run.table.data.mul_(0.5).numel(),
    "rows": halve_rows,
    "max_norm": lambda run: nn.functional.embedding(torch.tensor([70]), run.table, max_norm=0.1),
    "state dict": lambda run: run.model.load_state_dict({"weight": INITIAL * 2}) and None,
    "a step": lambda run: run.optimizer.step(),
    "a copy": lambda run: copy.deepcopy(run.model).weight,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_gradient_keeps_its_values_when_the_table_changes(change, always):
    def at_the_first_and_last_steps(run):
        return change(run) if run.steps in (1, 4) else None

    setup = penalised(BOTH, at_the_first_and_last_steps).but(steps=4)
    both_ways(setup, counts=(AtLeast(2),))


@read_whole
def test_a_power_that_is_kept_has_the_values_of_its_time():
    def train(run):
        first = run.table.square()
        second = 3 * run.train(2).table.abs()
        run.train(1)
        return first.sum(), second[:70].clone()

    both_ways(penalised(), train, counts=(3,))


def test_a_backward_pass_after_a_step_raises_as_in_torch():
    for run in (Run(penalised(), "stock"), Run(penalised(), "lazify")):
        loss = seen_loss(run.train(1))
        run.optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_norm_of_a_table_of_zeros_has_no_gradient():
    def train(run):
        nn.init.zeros_(run.table)
        run.train(2)

    both_ways(penalised(torch.norm), train, counts=(AtLeast(1),))


def test_a_norm_that_is_only_logged_counts_as_a_flush():
    run = Run(penalised(lambda w: w.norm().item()), "lazify")
    with pytest.warns(UserWarning, match=r"`norm` at .*test_penalties.py.* uses it whole"):
        run.train(8)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.slow
def test_a_compiled_penalty_gives_the_table_back(backend):
    penalty = torch.compile(lambda w: L2(w) + BOTH(w), backend=backend)
    with pytest.warns(UserWarning, match="torch.compile"):
        both_ways(penalised(penalty), counts=(0,))
