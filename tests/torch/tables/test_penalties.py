"""A penalty on a whole table, in the loss of a model whose table is large enough to be lazy."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn, optim
from torch.utils.checkpoint import checkpoint

from dualadam.torch import LazyAdam, lazify
from tests.support.tensors import counts, largest_allocation

ROWS, WIDTH = 100_000, 16
INITIAL = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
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
recurring = pytest.mark.filterwarnings("ignore:dualadam visits all")


def stock(optimizer):
    return optimizer


class Run:
    def __init__(self, convert, penalty=L2, kind=optim.Adam, sparse=False):
        self.model = nn.Embedding.from_pretrained(INITIAL.clone(), freeze=False, sparse=sparse)
        self.weight, self.penalty, self.seen = self.model.weight, penalty, []
        self.optimizer = convert(kind([self.weight], lr=0.01))

    def loss(self):
        ids = torch.randint(40, (8,), generator=torch.Generator().manual_seed(len(self.seen)))
        loss = (self.model(ids) - 1).square().sum() + self.penalty(self.weight)
        self.seen.append(loss.detach())
        return loss

    def train(self, steps=3, before_step=lambda _: None):
        for _ in range(steps):
            loss = self.loss()  # while the last gradient is still there, as most loops have it
            self.optimizer.zero_grad()
            loss.backward()
            self.seen.append(before_step(self))
            self.optimizer.step()
        return self


def assert_matches(action, lazy_steps=None, **options):
    """`action` trains a run, and may return more to compare."""
    ours, expected = Run(lazify, **options), Run(stock, **options)
    results = [(action(run), run.seen, run.weight) for run in (ours, expected)]
    results = [(None if isinstance(x, Run) else x, *rest) for x, *rest in results]
    assert lazy_steps in (None, counts(ours.optimizer)[0])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)
    return ours


@pytest.mark.parametrize("penalty", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_is_lazy_and_gives_the_stock_result(penalty):
    ours = assert_matches(Run.train, 3, penalty=penalty)
    assert largest_allocation(ours.train(1).train) < INITIAL.nbytes / 10


def test_the_first_step_and_the_last_flush_allocate_only_the_state():
    run = Run(lazify, BOTH)
    with torch.profiler.profile(profile_memory=True) as profile:
        run.train(2).optimizer.flush()
    assert sum(x.self_cpu_memory_usage >= INITIAL.nbytes for x in profile.events()) == 2
    assert "its penalty in the loss" in run.train(1).optimizer.report()


def clip_norm(run):
    return nn.utils.clip_grad_norm_([run.weight], 0.5, foreach=len(run.seen) % 4 == 1)


def clip_value(run):
    nn.utils.clip_grad_value_([run.weight], 0.5, foreach=len(run.seen) % 4 == 1)


def accumulate(run):
    (run.loss() / 2).backward()


def rescale(run):
    run.weight.grad = run.weight.grad.clone() / 3


@pytest.mark.parametrize("before_step", [clip_norm, clip_value, accumulate, rescale])
def test_what_loops_do_to_the_gradient_needs_no_table(before_step):
    train = functools.partial(Run.train, before_step=before_step)
    ours = assert_matches(train, 3, penalty=BOTH).train(1)
    assert largest_allocation(lambda: train(ours)) < INITIAL.nbytes / 10


@pytest.mark.parametrize("fused", [False, True])
def test_a_scaler_skips_the_steps_that_it_would_skip(fused):
    def train(run):
        scaler = torch.GradScaler("cpu")
        for step in range(4):
            run.optimizer.zero_grad()
            scaler.scale(run.loss() + L2(run.weight) * (torch.inf if step == 1 else 1)).backward()
            scaler.step(run.optimizer), scaler.update()
        return scaler.get_scale()

    assert_matches(train, 3, kind=functools.partial(optim.Adam, fused=fused))


KINDS = {
    "adamw": functools.partial(optim.AdamW, amsgrad=True, weight_decay=2.0),
    "adamax": optim.Adamax,
    "momentum": functools.partial(optim.SGD, momentum=0.9, weight_decay=0.1),
    "adagrad": optim.Adagrad,  # which cannot take its step back
}


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_the_gradient_can_still_be_read_after_the_step(kind):
    def train(run):
        kept = run.train(2).weight.grad
        run.train(1).loss()
        return kept.clone().to_dense(), run.weight.grad.norm(), run.weight.grad[20:70].clone()

    assert_matches(train, 3, penalty=BOTH, kind=kind)


def test_a_sparse_layer():
    assert_matches(Run.train, 3, sparse=True)


@pytest.mark.usefixtures("any_size")  # on a GPU, this table would count as small
def test_every_executor(executor):
    def run(make):
        model = nn.Embedding.from_pretrained(INITIAL.to(executor.device, copy=True), freeze=False)
        optimizer = make(model.parameters(), lr=0.01)
        for ids in torch.arange(6, device=executor.device).view(3, 2):
            optimizer.zero_grad()
            (model(ids).square().sum() + BOTH(model.weight)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
        assert make is optim.Adam or counts(optimizer) == (3, 0, 0)
        return model.weight

    options = {"eps_mode": "torch", "catch_up": True, "auto_sparse": True}
    ours = run(functools.partial(LazyAdam, kernel=executor.kernel, **options))
    torch.testing.assert_close(ours, run(optim.Adam), rtol=1e-9, atol=1e-9)


def assigned(tensor):
    other = torch.zeros(1, dtype=tensor.dtype)
    other.data = tensor
    return other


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
    "torchscript": lambda w: torch.jit.script(doubled)(w.square()).sum(),
    "other.data": lambda w: assigned(w.square()).sum() + w.abs().mean(),
    "pickle": lambda w: pickle.loads(pickle.dumps(w.abs().detach())).sum() + L2(w),
    "tolist": lambda w: L2(w) * w.square()[3].tolist()[0],
    "create_graph": second_order,
    "checkpoint": lambda w: checkpoint(BOTH, w, use_reentrant=False),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("penalty", OTHER_USES.values(), ids=OTHER_USES)
def test_any_other_use_is_right(penalty):
    assert_matches(lambda run: run.train(2), penalty=penalty)


def halve_rows(run):
    run.weight.data[torch.tensor([3, 70])] *= 0.5


CHANGES = {
    "whole": lambda run: run.weight.data.mul_(0.5).numel(),
    "rows": halve_rows,
    "max_norm": lambda run: nn.functional.embedding(torch.tensor([70]), run.weight, max_norm=0.1),
    "state dict": lambda run: run.model.load_state_dict({"weight": INITIAL * 2}) and None,
    "a step": lambda run: run.optimizer.step(),
    "a copy": lambda run: copy.deepcopy(run.model).weight,
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_gradient_keeps_its_values_when_the_table_changes(change):
    assert_matches(lambda run: run.train(1, change).train(2).train(1, change), penalty=BOTH)


def test_a_power_that_is_kept_has_the_values_of_its_time():
    def train(run):
        first = run.weight.square()
        second = 3 * run.train(2).weight.abs()
        run.train(1)
        return first.sum(), second[:70].clone()

    assert_matches(train, 3)


def test_a_backward_pass_after_a_step_raises_as_in_torch():
    for run in (Run(stock), Run(lazify)):
        loss = run.train(1).loss()
        run.optimizer.step()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_norm_of_a_table_of_zeros_has_no_gradient():
    def train(run):
        nn.init.zeros_(run.weight)
        run.train(2)

    assert_matches(train, penalty=torch.norm)


def test_a_norm_that_is_only_logged_counts_as_a_flush():
    run = Run(lazify, penalty=lambda w: w.norm().item())
    with pytest.warns(UserWarning, match=r"`norm` at .*test_penalties.py.* uses it whole"):
        run.train(8)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.slow
def test_a_compiled_penalty_gives_the_table_back(backend):
    def train(run):
        torch.compiler.reset()
        run.penalty = torch.compile(lambda w: L2(w) + BOTH(w), backend=backend)
        run.train()

    with pytest.warns(UserWarning, match="torch.compile"):
        assert_matches(train, 0)
