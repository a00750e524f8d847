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
from tests.support.tensors import counts, largest_allocation

ROWS, WIDTH = 100_000, 16
INITIAL = torch.randn(ROWS, WIDTH, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
IS_OLD = torch.arange(ROWS) % 3 > 0
OLD_IDS, ROW_MASK = IS_OLD.nonzero().view(-1), (~IS_OLD)[:, None].double()
FULL_MASK = ROW_MASK.expand(ROWS, WIDTH).clone()


class Script:
    """A loop with a place for each habit. A habit's result is compared too."""

    def __init__(self, convert, **habits):
        self.model = nn.Embedding.from_pretrained(INITIAL.clone(), freeze=False)
        self.weight, self.habits, self.seen, self.steps = self.model.weight, habits, [], 0
        self.optimizer = convert(optim.AdamW([self.weight], lr=0.01))
        self.do("at_the_start")

    def do(self, place):
        if habit := self.habits.get(place):
            result = habit(self)
            if torch.is_tensor(result) and result.numel() < 999:
                self.seen.append(result.detach().clone())

    def backward(self):
        ids = torch.randint(12, (6,), generator=torch.Generator().manual_seed(self.steps))
        with self.habits.get("within", contextlib.nullcontext)():
            (self.model(ids) * self.model(ids + 1) - 1).square().sum().backward()

    def train(self, steps=4):
        for _ in range(steps):
            self.steps += 1
            self.optimizer.zero_grad(self.habits.get("set_to_none", True))
            self.backward()
            self.do("before_step")
            self.optimizer.step()
            self.do("after_step")
        return self


def compare(expected_counts, steps=4, **habits):
    ours, expected = (Script(x, **habits).train(steps) for x in (lazify, lambda x: x))
    assert counts(ours.optimizer) == expected_counts
    if not any(expected_counts[1:]):
        assert largest_allocation(lambda: ours.train(1)) < INITIAL.nbytes / 10
        expected.train(1)
    results = ((x.seen, x.weight) for x in (ours, expected))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7)
    return ours


def code(place, line):
    """A habit that runs one line, or gives the value of one expression."""

    def habit(script):
        names = globals() | {"w": script.weight, "g": script.weight.grad, "script": script}
        with torch.no_grad():
            return (exec if re.search(r" [*+-]?= ", line) else eval)(line, names)

    return pytest.param({place: habit}, id=line)


def perturb(script):
    """As SAM and FGM do."""
    grad = script.weight.grad
    change = 0.05 * grad / (grad.norm() + 1e-12)
    script.weight.data.add_(change)
    script.backward()
    with torch.no_grad():
        script.weight.sub_(change)


ON_THE_TABLE = [
    "w.data[0] = 0",
    "w[-ROWS + 2, :].zero_()",
    "w.data[1:3] *= 0.5",
    "w.index_fill_(0, torch.tensor([3, 500]), 0.25)",
    "w.data[torch.arange(ROWS) < 3] = 0.5",
    "w[5].norm()",
    "script.model.to('cpu', torch.float64)",
]
ON_THE_GRADIENT = [
    "g[0].zero_()",
    "g[1] *= 2",
    "g.data[:5] = 0",
    "g[4:] = 0",
    "g[4:].mul_(0.5)",
    "g[torch.tensor([3, 4, -1])] = 0",
    "g[torch.tensor([3, 70])] += 1",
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
    compare((4, 0, 0), **habits)


def test_one_dense_gradient_does_not_stay_for_good():
    def once(script):
        if script.steps == 1:
            script.weight.grad = script.weight.grad.to_dense() + 0.1

    compare((4, 2, 0), steps=6, before_step=once, set_to_none=False)


def test_a_view_that_is_kept_follows_the_steps():
    def keep(script):
        if script.steps == 2:
            script.view = script.weight.data[50:53]
        return script.view.clone() if script.steps >= 2 else None

    ours = compare((2, 2, 0), after_step=keep)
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

    def run(make):
        factor = nn.Parameter(INITIAL.T.contiguous().to(executor.device))
        optimizer, scaler, seen = make([factor], lr=0.01), torch.GradScaler(executor.device), []
        for ids in torch.tensor([[1, 2], [3, 3], [1, 5], [2, 9]], device=executor.device):
            optimizer.zero_grad(set_to_none=len(seen) % 2)
            with torch.autograd.set_detect_anomaly(True):
                for part in (ids, ids + 1):
                    scaler.scale(
                        functional.embedding(part, transpose(factor)).sin().sum()
                    ).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_([factor], 1.0)
            scaler.step(optimizer), scaler.update()
            with torch.no_grad():
                seen.append([norm, factor.grad.abs().max(), transpose(factor)[ids - 1]])
        assert make is optim.AdamW or counts(optimizer) == (0, 4, 0)
        return seen, factor[[0, 3]], factor, optimizer.state[factor]["exp_avg"]

    options = {"eps_mode": "torch", "catch_up": True, "auto_sparse": True}
    ours = run(lambda *args, lr: LazyAdamW(*args, lr, kernel=executor.kernel, **options))
    torch.testing.assert_close(ours, run(optim.AdamW), rtol=1e-6, atol=1e-7)


def test_rows_and_columns_in_turn():
    def run(convert):
        matrix = nn.Parameter(INITIAL.view(1000, -1).clone())
        optimizer = convert(optim.AdamW([matrix], lr=0.01))
        for ways in ("r", "r", "c", "c", "rc", "c", "r"):
            optimizer.zero_grad()
            for way in ways:
                (matrix if way == "r" else matrix.T)[
                    torch.tensor([len(ways), 7])
                ].sin().sum().backward()
            optimizer.step()
        return matrix

    torch.testing.assert_close(run(lazify), run(lambda x: x), rtol=1e-6, atol=1e-7)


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


def test_the_report_has_the_models_own_names():
    made = nn.ModuleDict({"tower": nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 1, bias=False))})
    for model in (made, copy.deepcopy(made)):
        lines = lazify(optim.SGD([*model.parameters(), nn.Parameter(torch.ones(3))])).report()
        names = [line.partition(" (")[0] for line in lines.splitlines()[1:]]
        assert names == ["'tower.0.weight'", "'tower.1.weight'", "2 of group 0"]


def add_noise(script):
    script.weight.register_hook(lambda grad: grad + INITIAL)


def assign(script):
    script.weight.grad = INITIAL.clone()


def sort(script):
    script.weight.register_hook(lambda grad: grad.sort().values)


def normalize(script):
    functional.normalize(script.weight.grad, dim=0, eps=1.0, out=torch.empty_like(INITIAL))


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
    report = Script(lazify, **{place: habit}).train(2).optimizer.report()
    assert f"`{operation}` at {__file__}:{habit.__code__.co_firstlineno + 1} " in report
