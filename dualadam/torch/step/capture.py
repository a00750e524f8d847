"""Steps that a CUDA graph can replay, and refusing those that it cannot.

A replay runs no Python. Under `capturable`, a parameter's step count and its group's learning rate
therefore live on the device, which works out each step's coefficients from them.
Under catch-up, so do its history and the count that its rows' ages go by.
"""

import warnings
from collections.abc import Iterable, MutableMapping
from typing import Any

import torch

from dualadam import spec
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Clock, Table
from dualadam.kernels.eager.namespace import Namespace
from dualadam.spec.catch_up import sweep
from dualadam.torch._private import internals
from dualadam.torch.gradients import guard
from dualadam.torch.state.slots import step_tensor
from dualadam.torch.step import groups
from dualadam.torch.step.member import Binding, Member, needs_warm_up


class CapturableGroup(dict[str, Any]):
    """A param group that passes each new `lr` on to the device, where a replay finds it."""

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__(options)
        self._rates: dict[torch.device, torch.Tensor] = {}
        self.captured: dict[str, Any] = {}  # the options as of the last capture

    def __reduce__(self) -> Any:
        return dict, (dict(self),)  # what is stored stays plain

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr" and not torch.is_tensor(value):
            self._fill(spec.check_learning_rate(value))
        old = self.captured.get(name, value)
        if value is not old and (torch.is_tensor(value) or torch.is_tensor(old) or value != old):
            warn_of_stale_graph(f"`{name}` was changed", stacklevel=3)
        super().__setitem__(name, value)

    update: Any = MutableMapping.update  # unlike that of `dict`, it goes through `__setitem__`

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
            self._rates[device].fill_(lr.detach().reshape(()))  # a replay repeats this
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
        self.captured = fixed | ({"lr": self["lr"]} if torch.is_tensor(self["lr"]) else {})


def warn_of_stale_graph(change: str, stacklevel: int) -> None:
    warnings.warn(
        f"{change} after dualadam's step was captured in a CUDA graph, and replays of that graph "
        "will not follow. Capture it again. (They do follow a new number for `lr`, or, if that was "
        "a tensor, changes to it in place.)",
        stacklevel=stacklevel,
    )


def check_group(group: dict[str, Any], settings: groups.Settings, members: list[Member]) -> None:
    """Raise unless a graph that is being captured would repeat this group's step correctly."""
    for member in members:
        if (grad := member.param.grad) is None:
            continue
        if not (isinstance(group, CapturableGroup) or member.tracker.is_stock):
            raise RuntimeError(
                f"A CUDA graph would replay the step of the {member.usage.label} with a frozen "
                "step count and learning rate. Build the optimizer with capturable=True."
            )
        if guard.was_captured(grad) is False:
            raise RuntimeError(
                f"The gradient of the {member.usage.label} is sparse, so each backward pass puts "
                "it in new memory, which a graph of the step alone would not read. Capture the "
                "backward pass too, after `zero_grad()`."
            )
    if isinstance(group, CapturableGroup):
        group.before_capture(groups.to_options(settings.declared))


def set_clock(
    group: dict[str, Any],
    member: Member,
    binding: Binding,
    table: Table,
    state: dict[str, Any],
    shared: Any,
) -> spec.Coefficients:
    """Give the table its `Clock` for this step, and return the coefficients that go with that.

    `shared` is a dict that lasts for the group's share of one step.
    """
    rule = binding.settings.rule
    device, steps = table.layout.device, state.get("step", 0)
    is_stock = member.tracker.is_stock
    if not (is_stock or isinstance(group, CapturableGroup)):
        raise ValueError(
            "`capturable` was switched on in a param group that exists. Pass it to the "
            "constructor, or to `add_param_group`."
        )
    if (common := shared.get((table.plan, device))) is None:
        at_one = rule.biased_coefficients(1.0)
        rest = _proportional(rule), rule.debias_for(table.plan), len(at_one.update)
        rate = _stock_rate(group, member) if is_stock else group.rate_on(device)  # type: ignore[attr-defined]
        common = shared[table.plan, device] = at_one, rate, rest
    if binding.new_state:
        needs_warm_up()
    dtypes = (torch.float32, torch.float64) if is_stock else (torch.float64,)
    if not (torch.is_tensor(steps) and steps.device == device and steps.dtype in dtypes):
        needs_warm_up()
        taken = int(steps)
        steps = (
            internals.new_stock_count(taken, group, member.param)
            if is_stock
            else step_tensor(taken, device)
        )
    at_one, rate, rest = common
    table.clock = Clock(steps, rate, rule.seed, member.position, *rest)
    return at_one  # type: ignore[no-any-return]


def _stock_rate(group: dict[str, Any], member: Member) -> torch.Tensor:
    """As in torch, a replay follows an `lr` that is a tensor, and keeps one that is a number."""
    if member.rate is None or member.rate.device != member.param.device:
        needs_warm_up()
        member.rate = step_tensor(0, member.param.device)
    lr = group["lr"]
    return member.rate.fill_(lr.detach().reshape(()) if torch.is_tensor(lr) else lr)  # type: ignore[no-any-return]


def swept_rows(table: Table, period: int) -> torch.Tensor:
    """The rows that the sweep reaches at this step. Some may be beyond the table."""
    assert table.lag and table.lag.on_device  # noqa: PT018
    first, count = sweep(table.lag.on_device.now, table.rows, period)
    return first + torch.arange(count, device=table.layout.device)  # type: ignore[no-any-return]


def next_history(table: Table, binding: Binding) -> torch.Tensor:
    """The scalars of the table's history after this step, worked out on the device."""
    assert table.clock and table.lag and table.lag.on_device  # noqa: PT018
    history, step = table.lag.on_device.history, table.clock.steps.double() + 1
    coefficients = binding.settings.rule.coefficients(table.plan, table.clock.rate, step, Namespace)
    if torch.is_tensor(follows := history.idle_steps.follows(coefficients.decay[1])):
        problem = "dualadam: with capturable=True, keep the rate times the weight decay below 1."
        internals.assert_on_device(follows, problem)
    scalars = history.idle_steps.step_scalars(coefficients)
    return binding.executor.age(history.idle_steps, history.scalars, scalars)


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
