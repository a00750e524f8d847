"""Checking a parameter and its state thoroughly, and choosing the executor for them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract import cuda, records
from dualadam.kernels.contract.executor import Executor, Gather, Lag, OnDevice, Operand
from dualadam.kernels.contract.layout import Layout, describe
from dualadam.torch.core.groups import Settings
from dualadam.torch.state import files, slots

ParamState = dict[str, Any]  # a parameter's entry in `optimizer.state`: its slots and its count
Executors = dict[tuple[choice.Kernel, spec.Plan, Layout], Executor]
_LAST = spec.Slot("last", "int32", per_row=True)


class Form(NamedTuple):
    """What a binding needs to know of a gradient."""

    index_dims: int | None  # the dimensions that an id stands for. None if it is dense
    dtype: torch.dtype  # of its vectors
    shape: torch.Size
    device: torch.device
    is_penalized: bool


class Subject(NamedTuple):
    """What a binding needs to know of a table."""

    whole: Tensor
    param: Tensor
    label: str

    def plan(self, rule: spec.Rule, form: Form) -> spec.Plan:
        plan = slots.plan_for(rule, self.whole, self.label)
        return plan.with_penalty if form.is_penalized else plan


@dataclasses.dataclass(frozen=True, slots=True)
class Binding:
    """The outcome of the checks. A small step takes less time than they do, so it is kept.

    Later steps only compare the `signature`. It holds no slot, so that one which the user replaces
    is freed.
    """

    operand: Operand  # without its slots
    executor: Executor
    gather: Gather | None
    settings: Settings
    form: Form
    slot_names: tuple[str, ...]
    signature: list[object]
    new_state: ParamState  # entries that the first step with this binding adds to the state

    def serves(self, settings: Settings) -> bool:
        """Whether these options differ from its own at most in numbers that shape no kernel."""
        return settings.kind == self.settings.kind

    def with_settings(self, settings: Settings, subject: Subject) -> "Binding | None":
        """The binding for other options, unless they need the checks again.

        A scheduler may change the betas at every step.
        """
        old = self.settings
        rule = settings.rule
        if (old.kernel, old.state_dir) != (settings.kernel, settings.state_dir):
            return None
        if (old.rule.catch_up, old.auto_sparse) != (rule.catch_up, settings.auto_sparse):
            return None
        lag = self.operand.lag
        if lag and lag.on_device and settings.idle_steps:
            is_covered = lag.on_device.history.idle_steps.covers(settings.idle_steps)
            if not is_covered or old.rule.history_key != rule.history_key:
                return None
        if subject.plan(rule, self.form) is not self.operand.plan:
            return None
        return dataclasses.replace(self, settings=settings)

    def with_slots(self, state: ParamState) -> Operand:
        """The parameter and its slots, as the executor is to find them in this step."""
        state = state | self.new_state
        buffers = [*self.operand.buffers, *(state[name] for name in self.slot_names)]
        return dataclasses.replace(self.operand, buffers=buffers)


def signature(param: Tensor, state: Mapping[str, Tensor], names: tuple[str, ...]) -> list[object]:
    """All that a binding rests on. Users replace tensors, and assign to their `.data`."""
    found: list[object] = []
    try:
        found += param.data_ptr(), param.shape, param.stride(), param.dtype
        for name in names:
            slot = state[name]
            found += slot.data_ptr(), slot.shape, slot.stride(), slot.dtype
    except (KeyError, AttributeError, RuntimeError):
        pass  # a slot is missing, or is no dense tensor, so this matches no binding
    return found


def bind(
    subject: Subject, settings: Settings, state: ParamState, form: Form, executors: Executors
) -> Binding:
    """The binding for a gradient of this form. No state changes."""
    param = subject.param
    rule = settings.rule
    plan = subject.plan(rule, form)
    if settings.kernel.capturable and param is not subject.whole:
        raise ValueError(
            f"The {subject.label} is a DTensor, whose step a CUDA graph cannot replay. Put it in "
            "a group with capturable=False."
        )
    folder = files.folder_at(settings.state_dir)
    new_state = slots.usable_state(rule, plan, param, state, subject.label, folder)
    _check_gradient(subject, plan, form)

    state = state | new_state
    names = tuple(slot.name for slot in plan.slots)
    buffers = [param, *(state[name] for name in names)]
    layout, rows = describe(plan, buffers, form.index_dims, form.dtype)
    operand = Operand([param], plan, layout, rows, record=records.pack_table(buffers, rows))
    if layout.sparse and not folder:
        slots.move_to_huge_pages(param)
    executor = _executor(settings.kernel, plan, layout, executors)
    if rule.catch_up and layout.sparse:
        operand.lag = Lag(slots.filled(_LAST, param, 0, folder))
        if settings.kernel.capturable and settings.idle_steps:
            needs_warm_up()
            with torch.inference_mode(False):
                now = torch.zeros((), dtype=torch.int64, device=param.device)
                history = executor.blank_history(settings.idle_steps, grows=False)
            operand.lag.on_device = OnDevice(now, history)
    gather = executor.prepare_gather(operand) if settings.auto_sparse or operand.lag else None
    checked = signature(param, state, names)
    return Binding(operand, executor, gather, settings, form, names, checked, new_state)


def _check_gradient(subject: Subject, plan: spec.Plan, form: Form) -> None:
    param = subject.param
    if (form.shape, form.device) != (param.shape, param.device):
        raise ValueError(
            f"The {subject.label} is on {param.device}, but its gradient has shape "
            f"{tuple(form.shape)} on {form.device}. Call `zero_grad()` after resizing or moving a "
            "parameter."
        )
    if form.index_dims not in (None, 1) and not plan.elementwise:
        raise ValueError(
            f"The gradient of the {subject.label} holds single elements, but its state is per row. "
            'Put it in a group with rowwise=False and bias_correction="global".'
        )


def _executor(kernel: choice.Kernel, plan: spec.Plan, layout: Layout, known: Executors) -> Executor:
    """Tables that share an executor share its launches."""
    key = kernel, plan, layout
    if not kernel.grouped or key not in known:
        fix = "pass capturable=False for this parameter's group" if kernel.capturable else None
        known[key] = choice.choose(kernel.name, plan, layout, fix)
    return known[key]


def needs_warm_up() -> None:
    if cuda.is_capturing():
        raise RuntimeError(
            "This step has to set up the optimizer's state, which each replay of a CUDA graph "
            "would do again. Take a step with every parameter before capturing."
        )
