"""Steps that a CUDA graph can replay, and refusing those that it cannot.

A replay runs no Python. Under `capturable`, a parameter's step count and its group's learning rate
therefore live on the device, which works out each step's coefficients from them.
Under catch-up, so do its history and the count that its rows' ages go by.
"""

import warnings
import weakref
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import torch

from dualadam import spec
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Clock, Operand
from dualadam.kernels.eager.namespace import Namespace
from dualadam.spec.catch_up import sweep
from dualadam.torch._private import internals
from dualadam.torch.core import groups
from dualadam.torch.core.binding import ParamState, needs_warm_up
from dualadam.torch.core.groups import Group
from dualadam.torch.core.table import Table
from dualadam.torch.core.update import TableUpdate
from dualadam.torch.gradients import guard
from dualadam.torch.state.slots import step_tensor

# Under `lazify`, each table's learning rate on its device.
_stock_rates: "weakref.WeakKeyDictionary[Table, torch.Tensor]" = weakref.WeakKeyDictionary()


class CapturableGroup(dict[str, Any]):
    """A param group that passes each new `lr` on to the device, where a replay finds it."""

    def __init__(self, options: Group) -> None:
        super().__init__(options)
        self._rates: dict[torch.device, torch.Tensor] = {}
        self.captured: dict[str, object] = {}  # the options as of the last capture

    def __reduce__(self) -> tuple[object, ...]:
        return dict, (dict(self),)  # A pickle or a copy is a plain dict.

    def __setitem__(self, name: str, value: object) -> None:
        if name == "lr" and not torch.is_tensor(value):
            self._fill(spec.check_learning_rate(value))
        old = self.captured.get(name, value)
        if value is not old:
            involves_tensor = torch.is_tensor(value) or torch.is_tensor(old)
            if involves_tensor or value != old:
                warn_of_stale_graph(f"`{name}` was changed", stacklevel=3)
        super().__setitem__(name, value)

    # Unlike `dict.update`, this one goes through `__setitem__`.
    update: Any = MutableMapping.update

    def __ior__(self, other: Any) -> Any:  # type: ignore[misc]
        self.update(other)
        return self

    def _fill(self, lr: float) -> None:
        if cuda.is_capturing():
            raise RuntimeError(
                "The learning rate was set while a CUDA graph was being captured, so each replay "
                "would set it to that again. Step the scheduler between replays."
            )
        for rate in self._rates.values():
            rate.fill_(lr)

    def rate_on(self, device: torch.device) -> torch.Tensor:
        lr = self["lr"]
        if device not in self._rates:
            needs_warm_up()
            with torch.inference_mode(False):
                self._rates[device] = torch.empty((), dtype=torch.float64, device=device)
            if not torch.is_tensor(lr):
                self._fill(lr)
        if torch.is_tensor(lr):
            self._rates[device].fill_(lr.detach().reshape(()))  # A replay repeats this.
        return self._rates[device]

    def before_capture(self, options: Iterable[str]) -> None:
        fixed = {name: self[name] for name in options}
        values = (y for x in fixed.values() for y in (x if isinstance(x, tuple | list) else (x,)))
        on_the_host = torch.is_tensor(self["lr"]) and not cuda.is_gpu(self["lr"].device)
        if on_the_host or any(map(torch.is_tensor, values)):
            raise RuntimeError(
                "A CUDA graph would not see changes to an option that is a tensor, unless that is "
                "`lr` on the GPU. Pass numbers."
            )
        if torch.is_tensor(self["lr"]):
            fixed["lr"] = self["lr"]
        self.captured = fixed


def warn_of_stale_graph(change: str, stacklevel: int) -> None:
    warnings.warn(
        f"{change} after dualadam's step was captured in a CUDA graph, and replays of that graph "
        "will not follow. Capture it again. (They do follow a new number for `lr`, or, if that was "
        "a tensor, changes to it in place.)",
        stacklevel=stacklevel,
    )


def check_group(group: Group, settings: groups.Settings, tables: list[Table]) -> None:
    """Raise unless a graph that is being captured would repeat this group's step correctly."""
    for table in tables:
        grad = table.param.grad
        if grad is None:
            continue
        if not (isinstance(group, CapturableGroup) or table.shared.is_stock):
            raise RuntimeError(
                f"A CUDA graph would replay the step of the {table.label} with a frozen "
                "step count and learning rate. Build the optimizer with capturable=True."
            )
        if guard.was_captured(grad) is False:
            raise RuntimeError(
                f"The gradient of the {table.label} is sparse, so each backward pass puts "
                "it in new memory, which a graph of the step alone would not read. Capture the "
                "backward pass too, after `zero_grad()`."
            )
    if isinstance(group, CapturableGroup):
        group.before_capture(groups.to_options(settings.declared))


class _Scalars(NamedTuple):
    """What the clocks of a group's like tables have in common."""

    at_one: spec.Coefficients  # for a rate of one
    rate: torch.Tensor
    proportional: int


def set_clock(
    group: Group, update: TableUpdate, state: ParamState, known: dict[object, object]
) -> spec.Coefficients:
    """Give the table its `Clock` for this step, and return the coefficients that go with that.

    `known` is a dict that lasts for one step.
    """
    table = update.table
    operand = update.operand
    rule = update.binding.settings.rule
    device = operand.layout.device
    is_stock = table.shared.is_stock
    key = id(group), operand.plan, device
    scalars = known.get(key)
    if not isinstance(scalars, _Scalars):
        scalars = _Scalars(rule.biased_coefficients(1.0), _rate(group, table), _proportional(rule))
        known[key] = scalars
    if update.binding.new_state:
        needs_warm_up()
    steps = state.get("step", 0)
    dtypes = (torch.float32, torch.float64) if is_stock else (torch.float64,)
    counts_on_device = torch.is_tensor(steps) and steps.device == device and steps.dtype in dtypes
    if not counts_on_device:
        needs_warm_up()
        if is_stock:
            steps = internals.new_stock_count(int(steps), group, table.param)
        else:
            steps = step_tensor(int(steps), device)
    operand.clock = Clock(
        steps,
        scalars.rate,
        rule.seed,
        table.place.position,
        scalars.proportional,
        rule.debias_for(operand.plan),
        len(scalars.at_one.update),
    )
    return scalars.at_one


def _rate(group: Group, table: Table) -> torch.Tensor:
    device = table.param.device
    if isinstance(group, CapturableGroup):
        return group.rate_on(device)
    if not table.shared.is_stock:
        raise ValueError(
            "`capturable` was switched on in a param group that exists. Pass it to the "
            "constructor, or to `add_param_group`."
        )
    # As in torch, a replay follows an `lr` that is a tensor, and keeps one that is a number.
    rate = _stock_rates.get(table)
    if rate is None or rate.device != device:
        needs_warm_up()
        rate = step_tensor(0, device)
        _stock_rates[table] = rate
    lr = group["lr"]
    return rate.fill_(lr.detach().reshape(()) if torch.is_tensor(lr) else lr)


def swept_rows(operand: Operand, period: int) -> torch.Tensor:
    """The rows that the sweep reaches at this step. Some may be beyond the table."""
    assert operand.lag and operand.lag.on_device  # noqa: PT018
    first, count = sweep(operand.lag.on_device.now, operand.rows, period)
    rows: torch.Tensor = first + torch.arange(count, device=operand.layout.device)
    return rows


def next_history(update: TableUpdate) -> torch.Tensor:
    """The scalars of the table's history after this step, worked out on the device."""
    operand = update.operand
    assert operand.clock and operand.lag and operand.lag.on_device  # noqa: PT018
    history = operand.lag.on_device.history
    rule = update.binding.settings.rule
    step = operand.clock.steps.double() + 1
    coefficients = rule.coefficients(operand.plan, operand.clock.rate, step, Namespace)
    follows = history.idle_steps.follows(coefficients.decay[1])
    if torch.is_tensor(follows):
        problem = "dualadam: with capturable=True, keep the rate times the weight decay below 1."
        internals.assert_on_device(follows, problem)
    scalars = history.idle_steps.step_scalars(coefficients)
    return update.binding.executor.age(history.idle_steps, history.scalars, scalars)


def _proportional(rule: spec.Rule) -> int:
    """A bit for each coefficient that is proportional to the rate. The others must be constant."""
    bits = 0
    samples = (sum(rule.biased_coefficients(lr), ()) for lr in (1.0, 2.0**-3, 2.0**-20))
    for bit, (whole, eighth, millionth) in enumerate(zip(*samples, strict=True)):
        if whole == eighth == millionth:
            continue
        if not whole == eighth * 2**3 == millionth * 2**20:
            raise ValueError(
                f"capturable=True needs each of the `scalars` of the rule {rule.name} to be "
                "constant or proportional to `lr`. Move other arithmetic into the formula."
            )
        bits |= 1 << bit
    return bits
