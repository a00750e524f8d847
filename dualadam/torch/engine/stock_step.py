"""Sharing one step with a stock optimizer: keeping it off some parameters, and tidying after it."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from dualadam import interrupts
from dualadam.torch.engine.stock_code import GATHERING


class _Gathering:
    """Takes the place of the method with which a stock step gathers a group's parameters."""

    def __init__(self, stock: Callable[..., object], passed_over: Container[int]) -> None:
        self._stock = stock
        self._passed_over = passed_over

    def __call__(self, group: Mapping[str, Any], *lists: list[Tensor]) -> object:
        params = [x for x in group["params"] if id(x) not in self._passed_over]
        return self._stock({**group, "params": params}, *lists)

    def __reduce__(self) -> tuple[object, ...]:
        """A step that raises leaves this behind, and some optimizers pickle every attribute."""
        return self._stock.__reduce__()  # type: ignore[return-value]


def restrict(optimizer: Optimizer, passed_over: Container[int]) -> None:
    """Make the stock step pass over the parameters with these ids.

    Their gradients stay where they are, so a step that raises leaves nothing to be put back.
    """
    vars(optimizer)[GATHERING] = _Gathering(getattr(optimizer, GATHERING), passed_over)


def lift_restriction(optimizer: Optimizer) -> None:
    if isinstance(vars(optimizer).get(GATHERING), _Gathering):
        del vars(optimizer)[GATHERING]


def order_state(
    optimizer: Optimizer, had_state: set[int], names: Mapping[Tensor, Iterable[str]]
) -> None:
    """Programs zip and unpack an optimizer's state, so new entries take the stock step's order.

    `had_state` has the ids of the parameters that had an entry before this step. `names` gives
    the order within each table's entry.
    """
    state = optimizer.state
    params = (param for group in optimizer.param_groups for param in group["params"])
    new = [param for param in params if id(param) not in had_state and param in state]
    if new:
        with interrupts.Deferred():
            _move_to_end(state, new)
            for table, order in names.items():
                _move_to_end(state.get(table, {}), order)


def _move_to_end(entries: dict[Any, object], keys: Iterable[object]) -> None:
    for key in keys:
        if key in entries:
            entries[key] = entries.pop(key)
