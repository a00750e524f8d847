"""The methods that the optimizer classes have, and that `lazify` adds to a stock optimizer.

They work on an optimizer that has no engine too, so nothing here is private to torch.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol, Self

import torch
from torch.optim import Optimizer

from dualadam import torch_layers
from dualadam.torch.core.labels import labels
from dualadam.torch.core.report import Tally, report_of
from dualadam.torch.engine import stock_code

ENGINE = "_dualadam"  # the attribute of an optimizer that holds its engine
_NOT_LAZIFIED = "its optimizer was made before `install()`. Call `lazify` on that"


class _Engine(Protocol):
    def tally_of(self, param: torch.Tensor) -> Tally | None: ...

    def flush(self) -> None: ...

    def detach(self) -> None: ...

    def resize(
        self,
        optimizer: Optimizer,
        group: dict[str, object],
        param: torch.Tensor,
        keep: object,
        append: torch.Tensor | None,
    ) -> None: ...


@dataclasses.dataclass(frozen=True)
class Absent:
    """Takes the place of an engine that could not be made."""

    cause: str

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return bool, ()  # Some subclasses of `Optimizer` pickle all their attributes.


def innermost(optimizer: object, outer: tuple[int, ...] = ()) -> list[Any]:
    """The optimizers that a wrapper holds, at any depth, or else `optimizer` itself."""
    attributes = getattr(optimizer, "__dict__", {})
    found = []
    has_own_rule = getattr(attributes.get(ENGINE), "rule_type", None)
    if not (has_own_rule or stock_code.class_with_step_of(type(optimizer))):
        outer = *outer, id(optimizer)
        for held in _optimizers_in(attributes):
            if id(held) not in outer:
                found += innermost(held, outer)
    distinct = {id(x): x for x in found}
    return list(distinct.values()) if distinct else [optimizer]


def _optimizers_in(value: object) -> Iterator[Optimizer]:
    if isinstance(value, Optimizer):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _optimizers_in(item)


def _engines(optimizer: object) -> Iterator[tuple[Optimizer, _Engine]]:
    return ((x, vars(x)[ENGINE]) for x in innermost(optimizer) if vars(x).get(ENGINE))


class LazyMethods:
    """What every lazy optimizer can do, besides the methods of `torch.optim.Optimizer`.

    >>> from dualadam.torch import LazyAdam
    >>> layer = torch.nn.Embedding(5, 2, sparse=True)
    >>> optimizer = LazyAdam(layer.parameters(), catch_up=True)
    >>> layer(torch.tensor([3])).sum().backward()
    >>> optimizer.step()
    >>> optimizer.report()
    parameter                lazy steps  dense steps  stock steps  flushes  cause
    'weight' (shape (5, 2))           1            0            0        0
    >>> optimizer.resize(layer, keep=[0, 4], append=torch.zeros(1, 2))
    >>> optimizer = optimizer.detach()
    >>> layer, type(layer.weight) is torch.nn.Parameter
    (Embedding(3, 2, sparse=True), True)
    """

    __slots__ = ()

    def report(self) -> str:
        """A table of the parameters: their lazy, dense and stock steps, flushes, and the cause.

        The cause is that of the latest step that was not lazy, or of the latest flush after which
        training went on. It names the line of your code behind it.
        """
        lines = []
        for optimizer in innermost(self):
            engine = vars(optimizer).get(ENGINE)
            cause = engine.cause if isinstance(engine, Absent) else _NOT_LAZIFIED
            for param, label in labels(optimizer.param_groups):
                tally = engine.tally_of(param) if engine else Tally(label, cause=cause)
                lines.append(tally or Tally(label))
        return report_of(lines)

    def kernel_used(self, param: torch.Tensor) -> str | None:
        """What last updated `param`: "triton", "numba", "eager", "torch" (stock), or None."""
        tallies = (engine.tally_of(param) for _, engine in _engines(self))
        return next((tally.kernel for tally in tallies if tally), None)

    def flush(self) -> None:
        """Under catch-up: bring every row up to date. Reading a table does that by itself."""
        for _, engine in _engines(self):
            engine.flush()

    def detach(self) -> Self:
        """Flush, and leave the model as if it had never met this optimizer.

        The state stays, and training with the optimizer again takes the parameters up again.
        It returns the optimizer, for code that calls `detach` on whatever has such a method.
        """
        for _, engine in _engines(self):
            engine.detach()
        return self

    def resize(
        self,
        param: torch.Tensor | torch.nn.Module,
        keep: object = None,
        append: torch.Tensor | None = None,
    ) -> None:
        """Prune and grow a parameter in place, together with its state and its gradient.

        Embedding layers that hold it get their new `num_embeddings` and `padding_idx`. If the call
        is refused, nothing has changed.

        Args:
            param: An embedding layer whose weight this optimizer trains, or any of its parameters.
            keep: The rows to keep: a mask, or ids in their new order. By default, all.
            append: The values of new rows, which come last and start with fresh state.
        """
        weight: object = param
        if isinstance(param, torch.nn.Module):
            torch_layers.note(param)  # The layer may be older than the import of dualadam.
            weight = getattr(param, "weight", None)
        for optimizer, engine in _engines(self):
            for group in optimizer.param_groups:
                if isinstance(weight, torch.Tensor) and id(weight) in map(id, group["params"]):
                    return engine.resize(optimizer, group, weight, keep, append)
        raise ValueError("This is not one of the optimizer's parameters. Pass the tensor itself.")
