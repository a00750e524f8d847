"""Train a PyTorch model both ways: with dualadam, and with the stock optimizer that it must match.

A `Setup` says what is trained, a `Run` is one side in training, and `both_ways` gives the same
program to both sides and compares them. The setups that files share are in `setups.py`.

    def test_the_rate_may_change():
        def program(run):
            run.train(3)
            run.optimizer.param_groups[0]["lr"] = 0.5
            run.train(3)

        both_ways(LARGE, program, counts=(6, 0, 0))

Only the public interface of dualadam is used here.
"""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from dualadam.torch import lazify
from tests.support import tensors

WAYS = {
    "stock": "The stock optimizer trains the model.",
    "lazify": "The stock optimizer is lazified as soon as it is made.",
    "later": "The stock optimizer trains the model until the program calls `run.lazify()`.",
    "our class": "The setup's `our_class` trains the model.",
    "sparse": "The setup's `our_class` trains the model, whose layers get `sparse=True`.",
}


def clear_first(run):
    """Take a step of a loop that starts by clearing the gradients."""
    run.backward()
    run.optimizer.step()


def clear_last(run):
    """Take a step of a loop that ends by clearing the gradients."""
    run.loss(run.batch()).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


def squared_error(model, ids):
    return (model(ids) - 1).square().sum()


@dataclasses.dataclass(frozen=True)
class Setup:
    """What both sides train, and how closely they must agree."""

    # `model()` makes the model, after the harness has seeded torch.
    model: Callable
    # `batch(number)` gives the same batch whenever it gets the same number, counting from 0.
    batch: Callable
    # `optimizer(params(model))` makes the stock optimizer, and `our_class` likewise one of ours.
    optimizer: Callable
    our_class: Callable | None = None
    params: Callable = nn.Module.parameters
    # `table(model)` finds the table that the tests look at.
    table: Callable = lambda model: model.weight
    # `loss(model, batch)` gives the number to minimise.
    loss: Callable = squared_error
    # `step(run)` is the body of the loop. `Run.train` repeats it `steps` times by default.
    step: Callable = clear_first
    steps: int = 3
    # These go to `torch.testing.assert_close`, which takes `None` for the dtype's usual tolerance.
    rtol: float | None = None
    atol: float | None = None
    # If this is set, weights are judged instead by their error relative to the distance moved.
    max_error: float | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def new_model(self):
        torch.manual_seed(0)
        return self.model()

    def assert_close(self, actual, expected):
        torch.testing.assert_close(actual, expected, rtol=self.rtol, atol=self.atol)


class Run:
    """A model and its optimizer, trained in one of the `WAYS`."""

    def __init__(self, setup, way):
        assert way in WAYS
        self.setup = setup
        self.way = way
        self.model = setup.new_model()
        # This counts the batches drawn. A program that resumes from a checkpoint sets it.
        self.steps = 0
        # A program may put a compiled or wrapped model here, and the loss then calls that.
        self.forward = self.model
        # A program may put a scheduler here, and `train` then steps it.
        self.scheduler = None
        # Whatever a program adds to this list is compared by `both_ways`.
        self.seen = []

        if way == "sparse":
            for layer in self.model.modules():
                if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                    layer.sparse = True
        make = setup.our_class if way in ("our class", "sparse") else setup.optimizer
        self.optimizer = make(setup.params(self.model))
        if way == "lazify":
            self.lazify()

    @property
    def table(self):
        return self.setup.table(self.model)

    @property
    def state(self):
        return self.optimizer.state[self.table]

    @property
    def counts(self):
        """The lazy steps, dense steps and flushes of the optimizer's first parameter."""
        return tensors.counts(self.optimizer)

    def lazify(self):
        """Lazify the optimizer, unless this is the stock side."""
        if self.way != "stock":
            self.optimizer = lazify(self.optimizer)

    def batch(self):
        batch = self.setup.batch(self.steps)
        self.steps += 1
        return batch

    def loss(self, batch):
        return self.setup.loss(self.forward, batch)

    def backward(self):
        """Replace the gradients with those of the next batch."""
        self.optimizer.zero_grad()
        self.loss(self.batch()).backward()
        return self

    def train(self, steps=None, backward=None):
        """Repeat the setup's step or, given `backward(batch)`, a plain step around that."""
        if steps is None:
            steps = self.setup.steps
        for _ in range(steps):
            if backward is None:
                self.setup.step(self)
            else:
                self.optimizer.zero_grad()
                backward(self.batch())
                self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()
        return self


@dataclasses.dataclass
class AtLeast:
    """This stands in `counts` for a number of which the test needs only a lower bound."""

    fewest: int

    def __eq__(self, count):
        return count >= self.fewest


def trained_pair(setup, way="lazify"):
    """Our side and the stock side after the setup's steps, for a test that moves them in turn."""
    return Run(setup, way).train(), Run(setup, "stock").train()


def assert_same_weights(ours, stock):
    """Compare every parameter of two runs. Reading a table whole may flush it."""
    setup = ours.setup
    actual = list(ours.model.parameters())
    expected = list(stock.model.parameters())
    if setup.max_error is None:
        setup.assert_close(actual, expected)
        return
    initial = setup.new_model().parameters()
    for weights in zip(actual, expected, initial, strict=True):
        assert tensors.error(*weights) <= setup.max_error


def both_ways(setup, program=Run.train, *, counts, way="lazify", lines=(0,)):
    """Call `program(run)` on our side and then on the stock side, and return our run.

    Both must return the same, have `seen` the same, and end with the same weights.

    A table that was never lazy would pass all of that, so `counts` is required. It gives the lazy
    steps, dense steps and flushes, or only the first one or two of those, that each of these
    `lines` of `report()` must show when the program ends.
    """
    assert counts
    ours, actual = _outcome(setup, way, program)
    for line in lines:
        found = tensors.counts(ours.optimizer, line)
        assert found[: len(counts)] == counts, f"Not {counts}:\n{ours.optimizer.report()}"
    stock, expected = _outcome(setup, "stock", program)
    setup.assert_close(actual, expected)
    setup.assert_close(ours.seen, stock.seen)
    assert_same_weights(ours, stock)
    return ours


def _outcome(setup, way, program):
    # Neither side may find graphs that were compiled for the other, or for an earlier test.
    torch.compiler.reset()
    run = Run(setup, way)
    result = program(run)
    if result is run:
        result = None
    return run, result
