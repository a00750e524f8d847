"""What training scripts ordinarily do stays lazy, at a size that users have."""

import contextlib
import copy
import re

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from dualadam.torch import LazyAdamW, lazify
from tests.support.harness import AtLeast, Run, both_ways
from tests.support.setups import LARGE, LARGE_WEIGHTS, random_ids
from tests.support.tensors import counts, largest_allocation

ROWS, WIDTH = LARGE_WEIGHTS.shape
IS_OLD = torch.arange(ROWS) % 3 > 0
OLD_IDS, ROW_MASK = IS_OLD.nonzero().view(-1), (~IS_OLD)[:, None].double()
FULL_MASK = ROW_MASK.expand(ROWS, WIDTH).clone()


def neighbours_loss(model, ids):
    return (model(ids) * model(ids + 1) - 1).square().sum()


SETUP = LARGE.but(
    batch=random_ids(12, 6, first_seed=1),
    loss=neighbours_loss,
    steps=4,
    rtol=1e-6,
    atol=1e-7,
    max_error=None,
)


def with_habits(
    at_the_start=None,
    before_step=None,
    after_step=None,
    within=contextlib.nullcontext,
    set_to_none=True,
):
    """A setup whose loop has a place for each habit. A habit's result is compared too."""

    def do(habit, run):
        result = habit(run) if habit else None
        if torch.is_tensor(result) and result.numel() < 999:
            run.seen.append(result.detach().clone())

    def step(run):
        if run.steps == 0:
            do(at_the_start, run)
        run.optimizer.zero_grad(set_to_none)
        with within():
            run.loss(run.batch()).backward()
        do(before_step, run)
        run.optimizer.step()
        do(after_step, run)

    return SETUP.but(step=step)


def bare_parameter(weights):
    """A setup's `model`, whose table belongs to no embedding layer."""
    return lambda: nn.ParameterDict({"weight": nn.Parameter(weights.clone())})


def code(place, line):
    """A habit that runs one line, or gives the value of one expression."""

    def habit(run):
        names = globals() | {"w": run.table, "g": run.table.grad, "run": run}
        with torch.no_grad():
            return (exec if re.search(r" [*+-]?= ", line) else eval)(line, names)

    return pytest.param({place: habit}, id=line)


def perturb(run):
    """As SAM and FGM do."""
    grad = run.table.grad
    change = 0.05 * grad / (grad.norm() + 1e-12)
    run.table.data.add_(change)
    same_ids = SETUP.batch(run.steps - 1)
    run.loss(same_ids).backward()
    with torch.no_grad():
        run.table.sub_(change)


ON_THE_TABLE = [
    "w.data[0] = 0",
    "w[-ROWS + 2, :].zero_()",
    "w.data[1:3] *= 0.5",
    "w.index_fill_(0, torch.tensor([3, 500]), 0.25)",
    "w.data[torch.arange(ROWS) < 3] = 0.5",
    "w.data.masked_fill_(torch.arange(ROWS)[:, None] < 3, 0.5)",
    "w[5].norm()",
    "run.model.to('cpu', torch.float64)",
]
ON_THE_GRADIENT = [
    "g[0].zero_()",
    "g[1] *= 2",
    "g.data[:5] = 0",
    "g[4:] = 0",
    "g[4:].mul_(0.5)",
    "g[torch.tensor([3, 4, -1])] = 0",
    "g[torch.tensor([3, 70])] += 1",
    "g.index_fill_(0, torch.tensor([3, -1, -ROWS + 4]), 0.5)",
    "g[OLD_IDS] = 0",
    "g[IS_OLD] = 0",
    "g[g.isnan()] = 0",
    "g.mul_(ROW_MASK)",
    "g.nan_to_num_()",
    "g[[2, 3, 99]]",
    "torch.isnan(g).any()",
    "torch.isfinite(g).all()",
    "g.abs().max()",
    "g.pow(2).sum()",
    "g.std() + g.mean()",
    "(g.norm(dim=1) > 0).sum()",
    "nn.utils.clip_grad_norm_([w], 0.1, norm_type=torch.inf)",
]


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize(
    "habits",
    [
        *(code("after_step", line) for line in ON_THE_TABLE),
        *(code("before_step", line) for line in ON_THE_GRADIENT),
        code("at_the_start", "w.register_hook(lambda grad: grad * ROW_MASK)"),
        code("at_the_start", "w.register_hook(lambda grad: FULL_MASK * grad)"),
        code("at_the_start", "w.register_hook(lambda x: torch.where(IS_OLD[:, None], 0, x))"),
        pytest.param({"before_step": perturb}, id="SAM"),
        pytest.param({"within": torch.autograd.detect_anomaly}, id="anomaly mode"),
        pytest.param({"set_to_none": False}, id="zeros"),
    ],
)
def test_a_habit_stays_lazy(habits):
    def program(run):
        run.train()
        if run.way == "stock":
            run.train(1)
        else:
            assert largest_allocation(lambda: run.train(1)) < LARGE_WEIGHTS.nbytes / 10

    both_ways(with_habits(**habits), program, counts=(5, 0, 0))


def test_one_dense_gradient_does_not_stay_for_good():
    def once(run):
        if run.steps == 1:
            run.table.grad = run.table.grad.to_dense() + 0.1

    setup = with_habits(before_step=once, set_to_none=False)
    both_ways(setup.but(steps=6), counts=(4, 2, 0))


@pytest.mark.filterwarnings("ignore:dualadam visits all")
def test_a_dense_gradient_that_is_kept_stays_in_use_and_is_named():
    def keep(run):
        if run.steps == 1:
            run.kept = run.table.grad = run.table.grad.to_dense()
        run.kept.mul_(0.5)

    ours = both_ways(with_habits(before_step=keep, set_to_none=False), counts=(0, 4))
    assert "keeps its dense gradient" in ours.optimizer.report()


def test_a_view_that_is_kept_follows_the_steps():
    def keep(run):
        if run.steps == 2:
            run.view = run.table.data[50:53]
        return run.view.clone() if run.steps >= 2 else None

    ours = both_ways(with_habits(after_step=keep), counts=(2, 2, 0))
    assert "shares its memory" in ours.optimizer.report()


def test_tables_in_groups_of_their_own_count_together():
    tables = [nn.Embedding(90_000, 16) for _ in range(2)]
    optimizer = lazify(optim.Adam([{"params": x.parameters()} for x in tables]))
    sum(x(torch.tensor([3])).sum() for x in tables).backward()
    optimizer.step()
    assert counts(optimizer, 0) == counts(optimizer, 1) == (1, 0, 0)


@pytest.mark.parametrize("transpose", [lambda x: x.T, torch.t], ids=[".T", "t"])
@pytest.mark.usefixtures("any_size")  # on a GPU, this table would count as small
def test_a_lookup_of_columns(transpose, executor):
    """As PEFT's LoRA does. Its steps are dense."""

    def program(run):
        factor = run.table
        scaler = torch.GradScaler(executor.device)
        for ids in torch.tensor([[1, 2], [3, 3], [1, 5], [2, 9]], device=executor.device):
            run.optimizer.zero_grad(set_to_none=len(run.seen) % 2)
            with torch.autograd.set_detect_anomaly(True):
                for part in (ids, ids + 1):
                    loss = functional.embedding(part, transpose(factor)).sin().sum()
                    scaler.scale(loss).backward()
            scaler.unscale_(run.optimizer)
            norm = nn.utils.clip_grad_norm_([factor], 1.0)
            scaler.step(run.optimizer)
            scaler.update()
            with torch.no_grad():
                run.seen.append([norm, factor.grad.abs().max(), transpose(factor)[ids - 1]])
        assert run.way == "stock" or run.counts == (0, 4, 0)
        return factor[[0, 3]], run.state["exp_avg"]

    options = {"eps_mode": "torch", "catch_up": True, "auto_sparse": True}
    setup = SETUP.but(
        model=bare_parameter(LARGE_WEIGHTS.T.contiguous().to(executor.device)),
        our_class=lambda params: LazyAdamW(params, 0.01, kernel=executor.kernel, **options),
    )
    both_ways(setup, program, counts=(0, 4), way="our class")


def test_rows_and_columns_in_turn():
    def program(run):
        for lookups in ("r", "r", "c", "c", "rc", "c", "r"):
            run.optimizer.zero_grad()
            for lookup in lookups:
                matrix = run.table if lookup == "r" else run.table.T
                matrix[torch.tensor([len(lookups), 7])].sin().sum().backward()
            run.optimizer.step()

    setup = SETUP.but(model=bare_parameter(LARGE_WEIGHTS.view(1000, -1)))
    both_ways(setup, program, counts=(AtLeast(2),))


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        self.calls += 1
        return func(*args, **kwargs or {})


def test_clipping_and_unscaling_take_the_other_gradients_together():
    def operations(layers):
        model = nn.Sequential(
            nn.Embedding(ROWS, WIDTH), *(nn.Linear(16, 16) for _ in range(layers))
        )
        optimizer, scaler = lazify(optim.AdamW(model.parameters())), torch.GradScaler("cpu")
        scaler.scale(model(torch.tensor([1, 2])).sum()).backward()
        with Counting() as counting:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return counting.calls

    assert operations(40) == operations(1) > 0


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_by_a_norm_that_is_nan_reaches_every_row_as_in_torch(foreach):
    tables = []
    for way in ("stock", "lazify"):
        run = Run(SETUP, way).train(3)
        run.optimizer.zero_grad()
        (run.loss(run.batch()) * torch.nan).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0, foreach=foreach)
        run.optimizer.step()
        tables.append(run.table.detach())
    assert run.counts[0] >= 2
    assert [bool(x.isnan().all()) for x in tables] == [True, True]


def test_the_report_has_the_models_own_names():
    made = nn.ModuleDict({"tower": nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1, bias=False))})
    for model in (made, copy.deepcopy(made)):
        lines = lazify(optim.SGD([*model.parameters(), nn.Parameter(torch.ones(3))])).report()
        names = [line.partition(" (")[0] for line in lines.splitlines()[1:]]
        assert names == ["'tower.0.weight'", "'tower.1.weight'", "2 of group 0"]


def add_noise(run):
    run.table.register_hook(lambda grad: grad + LARGE_WEIGHTS)


def assign(run):
    run.table.grad = LARGE_WEIGHTS.clone()


def sort(run):
    run.table.register_hook(lambda grad: grad.sort().values)


def normalize(run):
    functional.normalize(run.table.grad, dim=0, eps=1.0, out=torch.empty_like(LARGE_WEIGHTS))


@pytest.mark.parametrize(
    ("place", "habit", "operation"),
    [
        ("at_the_start", add_noise, "add"),
        ("at_the_start", sort, "sort"),
        ("before_step", assign, ".grad = ..."),
        ("before_step", normalize, "normalize"),
    ],
)
def test_the_report_names_the_users_line_and_what_it_called(place, habit, operation):
    report = Run(with_habits(**{place: habit}), "lazify").train(2).optimizer.report()
    assert f"`{operation}` at {__file__}:{habit.__code__.co_firstlineno + 1} " in report
