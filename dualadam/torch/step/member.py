"""What an optimizer keeps for one of its parameters, besides the state that it saves."""

import dataclasses
import operator
from typing import Any, NamedTuple

import torch

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract import cuda, records
from dualadam.kernels.contract.executor import Executor, Lag, OnDevice, Table
from dualadam.kernels.contract.layout import Layout, describe
from dualadam.torch._private import dtensors, internals
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.state import files, slots
from dualadam.torch.step.groups import Settings
from dualadam.torch.tables.tensor import class_for
from dualadam.torch.tables.tracker import LINK, State, Tracker, make_current, tracker_of
from dualadam.torch.tables.usage import Usage

_LAST = spec.Slot("last", "int32", per_row=True)
_BEHIND = State.BEHIND  # reading it from the enum costs as much as a call
_flags = operator.attrgetter(
    *("is_small", "tracker.state", "tracker.is_viewed", "usage.looked_up", "usage.given_up"),
    *("usage.flushed_by", "usage.differentiated_by", "usage.read_by"),
)
Executors = dict[tuple[choice.Kernel, spec.Plan, Layout], Executor]


class Form(NamedTuple):
    """What a binding needs to know of a gradient."""

    index_dims: int | None  # the dimensions that an id stands for. None if it is dense
    dtype: torch.dtype  # of its vectors
    shape: torch.Size
    device: torch.device
    penalized: bool


@dataclasses.dataclass(slots=True)
class Binding:
    """The outcome of the thorough checks, and of the choice of executor.

    A small step takes less time than those, so later steps only compare the `signature`. It holds
    no slot, so that one which the user replaces is freed.
    """

    table: Table  # without its slots
    executor: Executor
    settings: Settings
    form: Form
    slot_names: tuple[str, ...]
    signature: list[Any]
    new_state: dict[str, Any]  # entries that the first step with this binding adds to the state


class Verdict(NamedTuple):
    """What the self-test has learnt of the stock step, for one table and its group's options."""

    objection: str | None  # why our step cannot take its place, if it cannot
    state_names: tuple[str, ...]  # in the order in which the stock step makes them


class Tested(NamedTuple):
    """A table's latest self-test."""

    case: tuple[object, ...]  # the options, dtype and device that it was for
    verdict: Verdict


class Member:
    """One parameter of an optimizer. `whole` is the user's tensor, and `param` the one to update.

    They are the same, unless `whole` is a DTensor and `param` its local tensor.
    """

    def __init__(self, whole: torch.Tensor, lock: Any) -> None:
        self.whole, self.usage = whole, Usage(lock=lock)
        self.position = 0  # among the optimizer's parameters; it keys the rounding noise
        self.is_small = False  # whether catch-up would cost more than a dense step
        self.ignores_costs = False  # whether it is to be lazy even where that is slower
        self.tested: Tested | None = None
        self._guard: Any = None
        self.rate: Any = None  # under `lazify` and `capturable`, its learning rate on the device
        self.count: Any = None, 0, 0  # a step count on a GPU, its version and its value
        self._take(dtensors.local(whole), lock)

    def _take(self, param: torch.Tensor, lock: Any) -> None:
        self.param, self.tracker = param, Tracker(param, self.usage, lock, class_for)
        self.binding: Binding | None = None
        self.routine: Any = None  # see `planning`
        self.first_row = self.start = 0  # where `param` begins in `whole`: its row and its element
        if param is not self.whole:
            corner = dtensors.corner(self.whole)
            self.first_row = corner[0] if corner else 0
            self.start = sum(map(operator.mul, corner, self.whole.stride()))

    def guard(self) -> None:
        if not self._guard and self.param is self.whole:
            self._guard = guard.add(self.param)

    def follow_local_tensor(self) -> None:
        """FSDP, and moving a model, may give a DTensor another one."""
        if (param := dtensors.local(self.whole)) is not self.param:
            self.release()
            self._take(param, self.tracker.lock)

    def release(self) -> None:
        """Leave the parameter as if it had never met the optimizer."""
        if self._guard:
            self._guard.remove()
        self._guard = self.binding = None
        self.tracker.wants_row_gradients = self.tracker.may_fall_behind = False
        self.tracker.release()

    def make_ordinary(self) -> None:
        """Release the parameter, and give it an ordinary gradient too."""
        self.release()
        if isinstance(grad := self.whole.grad, RowGradient):
            self.whole.grad = grad.to_dense()

    def steps_taken(self, count: Any) -> int:
        """`int(count)`. A fused stock optimizer counts on the GPU, where reading would wait."""
        if not isinstance(count, torch.Tensor):
            return int(count)
        if count.is_cpu:
            return int(count.item())
        known, version, value = self.count
        return value if known is count and version == internals.version(count) else int(count)

    def note_count(self, count: Any, value: int) -> None:
        if not getattr(count, "is_cpu", True):
            self.count = count, internals.version(count), value

    def facts(self, state: dict[str, Any]) -> tuple[Any, ...]:
        """All that decides how it takes a step, besides its options and its gradient."""
        names = self.binding.slot_names  # type: ignore[union-attr]
        if self.tracker.state is _BEHIND:  # then any change to a tensor would have flushed it
            memory = [*map(id, map(state.get, names))]
        else:
            memory = self._signature(state, names)
        return memory, _flags(self), id(self.param.__dict__.get(LINK)), "step" in state

    def has_new_slots(self, state: dict[str, Any]) -> bool:
        """Whether the user has replaced a slot since the last step."""
        last, binding = self.tracker.last, self.binding
        now = map(state.get, binding.slot_names if binding else ())
        return not (binding and last and all(map(operator.is_, now, last.tensors[1:])))

    def bind(
        self, settings: Settings, state: dict[str, Any], form: Form, executors: Executors
    ) -> Binding:
        """The table and the executor for a gradient of this form. No state changes."""
        binding, tracker, rule = self.binding, self.tracker, settings.rule
        if not binding or binding.form != form or ("step" not in state and rule.needs_step_count):
            return self._bind_anew(settings, state, form, executors)
        if tracker.state is State.BEHIND:  # then any change to a tensor would have flushed it
            unchanged = tracker.last and tracker.last.table.layout is binding.table.layout
        else:
            unchanged = binding.signature == self._signature(state, binding.slot_names)
        if not unchanged:
            return self._bind_anew(settings, state, form, executors)
        if (old := binding.settings) is settings:
            return binding
        # A scheduler may change the betas at every step, which needs no new table.
        same = (old.kernel, old.state_dir) == (settings.kernel, settings.state_dir)
        same = same and old.rule.catch_up == rule.catch_up
        if (lag := binding.table.lag) and lag.on_device and settings.idle_steps:
            same = same and lag.on_device.history.idle_steps.covers(settings.idle_steps)
            same = same and old.rule.history_key == rule.history_key
        if same and self._plan(rule, form) is binding.table.plan:
            return dataclasses.replace(binding, settings=settings)
        return self._bind_anew(settings, state, form, executors)

    def table_for(self, binding: Binding, state: dict[str, Any]) -> Table:
        """The parameter and its slots, as the executor is to find them in this step."""
        if self.tracker.state is State.BEHIND and (last := self.tracker.last):
            return last.table
        blank, state = binding.table, state | binding.new_state if binding.new_state else state
        buffers = [self.param, *map(state.__getitem__, binding.slot_names)]
        return Table(buffers, blank.plan, blank.layout, blank.rows, blank.lag, None, blank.record)

    def _plan(self, rule: spec.Rule, form: Form) -> spec.Plan:
        plan = slots.plan_for(rule, self.whole, self.usage.label)
        return plan.with_penalty if form.penalized else plan

    def _signature(self, state: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
        """All that a binding rests on. Users replace tensors, and assign to their `.data`."""
        signature: list[Any] = []
        try:
            for x in (self.param, *map(state.__getitem__, names)):
                signature += x.data_ptr(), x.shape, x.stride(), x.dtype
        except (KeyError, AttributeError, RuntimeError):
            pass  # a slot is missing, or is no dense tensor, so this matches no binding
        return signature

    def _bind_anew(
        self, settings: Settings, state: dict[str, Any], form: Form, executors: Executors
    ) -> Binding:
        param, label, rule, kernel = self.param, self.usage.label, settings.rule, settings.kernel
        index_dims, grad_dtype, grad_shape, grad_device, _ = form
        guard.has(param)  # which reattaches the hook if `swap_tensors` has cut it off
        self.tracker.forget_last_step()
        for tensor in filter(torch.is_tensor, state.values()):
            if tracker_of(tensor) is not self.tracker:
                make_current(tensor, "another optimizer's step")
        plan = self._plan(rule, form)
        if kernel.capturable and param is not self.whole:
            raise ValueError(
                f"The {label} is a DTensor, whose step a CUDA graph cannot replay. Put it in a "
                "group with capturable=False."
            )
        folder = files.folder_at(settings.state_dir)
        new_state = slots.usable_state(rule, plan, param, state, label, folder)
        if (grad_shape, grad_device) != (param.shape, param.device):
            raise ValueError(
                f"The {label} is on {param.device}, but its gradient has shape {tuple(grad_shape)} "
                f"on {grad_device}. Call `zero_grad()` after resizing or moving a parameter."
            )
        if index_dims not in (None, 1) and not plan.elementwise:
            raise ValueError(
                f"The gradient of the {label} holds single elements, but its state is per row. "
                'Put it in a group with rowwise=False and bias_correction="global".'
            )
        state, names = state | new_state, tuple(slot.name for slot in plan.slots)
        buffers = [param, *(state[name] for name in names)]
        layout, rows = describe(plan, buffers, index_dims, grad_dtype)
        table = Table([param], plan, layout, rows, record=records.pack_table(buffers, rows))
        if layout.sparse and not folder:
            slots.move_to_huge_pages(param)
        if rule.catch_up and layout.sparse:
            table.lag = Lag(slots.filled(_LAST, param, 0, folder))
        # Tables that share an executor share its launches.
        if not kernel.grouped or (kernel, plan, layout) not in executors:
            fix = "pass capturable=False for this parameter's group" if kernel.capturable else None
            executors[kernel, plan, layout] = choice.choose(kernel.name, plan, layout, fix)
        executor, signature = executors[kernel, plan, layout], self._signature(state, names)
        if table.lag and kernel.capturable and settings.idle_steps:
            needs_warm_up()
            with torch.inference_mode(False):
                now = torch.zeros((), dtype=torch.int64, device=param.device)
                history = executor.blank_history(settings.idle_steps, grows=False)
            table.lag.on_device = OnDevice(now, history)
        return Binding(table, executor, settings, form, names, signature, new_state)


def needs_warm_up() -> None:
    if cuda.is_capturing():
        raise RuntimeError(
            "This step has to set up the optimizer's state, which each replay of a CUDA graph "
            "would do again. Take a step with every parameter before capturing."
        )
