"""`catch_up=True` against torch's dense optimizers, with gradients that come from the model."""

import copy
import pickle

import pytest
import torch

from dualadam.torch import LazyAdam, LazyAdamax, LazyAdamW, LazyMomentum
from tests.torch_backend.helpers import error, sparse, table

ROWS = 60
TORCH_EPS = {"eps_mode": "torch"}
RULES = {
    "adam": (torch.optim.Adam, LazyAdam, {}, TORCH_EPS),
    "adamw": (torch.optim.AdamW, LazyAdamW, {"weight_decay": 0.1}, TORCH_EPS),
    "fast-beta2": (torch.optim.AdamW, LazyAdamW, {"betas": (0.9, 0.95)}, TORCH_EPS),
    "amsgrad": (torch.optim.Adam, LazyAdam, {"amsgrad": True}, TORCH_EPS),
    "adamax": (torch.optim.Adamax, LazyAdamax, {}, TORCH_EPS),
    "nesterov": (torch.optim.SGD, LazyMomentum, {"momentum": 0.9, "nesterov": True}, {}),
}
# Columns whose gradients range from large to well below epsilon.
SCALES = torch.tensor([1, 1, 1e-3, 1e-7, 1e-8, 1e-9], dtype=torch.float64)


class Run:
    def __init__(self, rule, lazy, dtype=torch.float64, kernel="numba", device="cpu", bag=False):
        peer, ours, shared, own = RULES[rule]
        weights = table(ROWS, 6, dtype=dtype, device=device).detach()
        kind = torch.nn.EmbeddingBag if bag else torch.nn.Embedding
        self.model = kind.from_pretrained(weights, freeze=False, sparse=lazy)
        options = shared | (own | {"catch_up": True, "kernel": kernel} if lazy else {})
        self.optimizer = (ours if lazy else peer)(self.model.parameters(), 2e-3, **options)
        if lazy:
            self.optimizer.attach(self.model)

    def train(self, steps, scheduler=None, scaler=None):
        weight = self.model.weight
        scaler = scaler or torch.GradScaler("cpu", enabled=False)
        for step in steps:
            generator = torch.Generator().manual_seed(step)
            # Zipf-like: the last ten rows are never seen, and others rest for hundreds of steps.
            ids = (1 / torch.rand(2, 2, generator=generator)).long() % (ROWS - 10)
            rows = self.model(ids.to(weight.device))
            target = 1 + torch.randn(rows.shape, generator=generator)
            loss = ((rows - target.to(weight)).square() * SCALES.to(weight)).sum()
            self.optimizer.zero_grad()
            overflow = scaler.is_enabled() and step % 100 == 50
            scaler.scale(loss * (torch.inf if overflow else 1)).backward()
            scaler.step(self.optimizer)
            scaler.update()
            if scheduler:
                scheduler.step()
        return self

    def weights(self):
        return self.model.state_dict()["weight"].cpu()


def against(actual, expected):
    return error(actual, expected, table(ROWS, 6))


@pytest.mark.parametrize("kernel", ["numba", "eager"])
@pytest.mark.parametrize("rule", RULES)
def test_a_thousand_steps_equal_the_dense_optimizers(rule, kernel):
    def run(lazy, dtype):
        made = Run(rule, lazy, dtype, kernel)
        cycle = {"cycle_momentum": rule != "fast-beta2"}
        schedule = torch.optim.lr_scheduler.OneCycleLR(made.optimizer, 4e-3, 1001, **cycle)
        return made.train(range(1000), schedule, torch.GradScaler("cpu", init_scale=4)).weights()

    exact = run(False, torch.float64)
    assert against(run(True, torch.float64), exact) <= 1e-5
    if kernel == "numba":
        rounding = against(run(False, torch.float32), exact)
        assert against(run(True, torch.float32), exact) <= 10 * rounding


@pytest.mark.parametrize("rule", ["adamw", "amsgrad", "adamax", "nesterov"])
def test_every_executor_catches_up(rule, executor):
    ours = Run(rule, True, kernel=executor.kernel, device=executor.device, bag=True)
    expected = Run(rule, False, bag=True).train(range(25)).weights()
    assert against(ours.train(range(25)).weights(), expected) <= 1e-5


def test_gaps_longer_than_the_history():
    ours, dense = (Run("adamw", lazy).train(range(30)) for lazy in (True, False))
    for made in (ours, dense):
        for _ in range(4300):
            grad = sparse(made.model.weight, [])
            made.model.weight.grad = grad if made is ours else grad.to_dense()
            made.optimizer.step()
    assert against(ours.weights(), dense.weights()) <= 1e-5


def evaluate(run):
    with torch.inference_mode():
        return run.model.eval()(input=torch.arange(ROWS, dtype=torch.int32))


READERS = {
    "lookup": evaluate,
    "compiled": lambda run: torch.compile(run.model, backend="eager")(torch.arange(ROWS)),
    "flush": lambda run: (run.optimizer.flush(), run.model.weight)[1],
    "optimizer state": lambda run: (run.optimizer.state_dict(), run.model.weight)[1],
    "deepcopy": lambda run: copy.deepcopy(run.model).weight,
    "pickle": lambda run: pickle.loads(pickle.dumps(run.model))(torch.arange(ROWS)),
    "cast": lambda run: run.model.float()(torch.arange(ROWS)),
}


@pytest.mark.parametrize("reader", READERS)
def test_nobody_reads_stale_rows(reader):
    ours, expected = Run("adamw", True).train(range(40)), Run("adamw", False).train(range(40))
    assert against(ours.model.weight, expected.weights()) > 1e-2
    assert against(READERS[reader](ours), expected.weights()) <= 1e-5


@pytest.mark.parametrize("source", [True, False], ids=["from catch-up", "from dense"])
def test_resuming_keeps_the_accuracy(source):
    first, second = Run("adamw", source).train(range(100)), Run("adamw", True).train(range(7))
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    expected = Run("adamw", False).train(range(200)).weights()
    assert against(second.train(range(100, 200)).weights(), expected) <= 1e-5


def test_rows_listed_without_a_lookup_are_caught_up_first():
    """As those of another rank are."""
    runs = [Run("adamw", lazy).train(range(30)) for lazy in (True, False)]
    grad = sparse(runs[0].model.weight, range(20))
    runs[0].model.weight.grad, runs[1].model.weight.grad = grad, grad.to_dense()
    with pytest.warns(UserWarning, match="saw no lookup"):  # since there is no other rank here
        runs[0].optimizer.step()
    runs[1].optimizer.step()
    assert against(*(run.weights() for run in runs)) <= 1e-5


def test_epsilon_may_change():
    runs = [Run("adam", lazy) for lazy in (True, False)]
    for run in runs:
        for turn, eps in enumerate([1e-8, 1e-1, 1e-4, 1e-9]):
            run.optimizer.param_groups[0]["eps"] = eps
            run.train(range(10 * turn, 10 * turn + 10))
    assert against(*(run.weights() for run in runs)) <= 1e-5


def test_two_optimizers_take_turns_on_a_table():
    ours, dense = Run("adam", True), Run("adam", False)
    for run in (ours, dense):
        pair = run.optimizer, type(run.optimizer)(run.model.parameters(), 0.01)
        pair[1].param_groups[0].update(run.optimizer.defaults)
        for step in range(20):
            run.optimizer = pair[step // 3 % 2]
            if run is ours:
                run.optimizer.attach(run.model)
            run.train([step])
    assert against(ours.weights(), dense.weights()) <= 1e-5
    LazyAdam(ours.model.parameters(), catch_up=True).attach(ours.model)
    with pytest.raises(ValueError, match="Another optimizer"):
        ours.train([0])


def test_exporting_needs_a_flush():
    ours, ids = Run("adamw", True).train(range(40)), torch.arange(ROWS)
    with pytest.raises(RuntimeError, match=r"optimizer.flush\(\)"):
        torch.export.export(ours.model, (ids,))
    ours.optimizer.flush()
    served = torch.export.export(ours.model, (ids,)).module()
    assert against(served(ids), Run("adamw", False).train(range(40)).weights()) <= 1e-5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_decay": 0.1}, "L2 weight decay"),
        ({"rowwise": True}, "rowwise"),
        ({"bias_correction": "row"}, "bias_correction"),
        ({"state_dtype": torch.bfloat16}, "bfloat16 state"),
        ({"betas": (0.9, 0.8)}, "cannot follow betas"),
        ({"params": [table(2, 2, dtype=torch.float16)]}, "not float16"),
    ],
)
def test_what_cannot_be_caught_up_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        LazyAdam(**{"params": [table(2, 2)]} | options, catch_up=True)


def test_reads_that_catch_up_cannot_see_are_refused():
    class Shifted(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids + 1)

    model = Shifted(4, 2, sparse=True)
    optimizer = LazyAdam(model.parameters(), catch_up=True)
    with pytest.raises(ValueError, match="overrides `forward`"):
        optimizer.attach(model)
    with pytest.raises(ValueError, match="catch_up=True"):
        LazyAdam(model.parameters()).attach(model)
    model(torch.tensor([0])).sum().backward()
    with pytest.raises(ValueError, match=r"optimizer.attach\(model\)"):
        optimizer.step()

    run = Run("adam", True).train(range(3))
    run.model.weight.sum().backward()
    with pytest.raises(ValueError, match="read whole"):
        run.optimizer.step()
    with pytest.raises(IndexError):
        run.model(torch.tensor([ROWS]))
