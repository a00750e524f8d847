"""What an optimizer keeps for one of its parameters, besides the state that it saves."""

import dataclasses
import operator
from typing import Any

import torch

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract import Executor, Lag, Table
from dualadam.kernels.layout import Layout, describe
from dualadam.torch import dtensors, guard, state_files
from dualadam.torch.catch_up import Follower
from dualadam.torch.groups import Kernel, Settings
from dualadam.torch.state import (
    filled,
    keep_batches_on_the_heap,
    move_to_huge_pages,
    plan_for,
    usable_state,
)
from dualadam.torch.usage import Usage

_LAST = spec.Slot("last", "int32", per_row=True)
Executors = dict[tuple[Kernel, spec.Plan, Layout], Executor]
# What a binding needs to know of a gradient: the dimensions that an id stands for (None if it is
# dense), the dtype of its vectors, and the shape and device of the whole.
Form = tuple[int | None, torch.dtype, torch.Size, torch.device]


@dataclasses.dataclass(slots=True)
class Binding:
    """The outcome of the thorough checks, and of the choice of executor.

    A small step takes less time than those, so later steps only compare the `signature`.
    """

    table: Table
    executor: Executor
    settings: Settings
    slot_names: tuple[str, ...]
    signature: list[Any]
    new_state: dict[str, Any]  # entries that the first step with this binding adds to the state


class Member:
    """One parameter of an optimizer. `whole` is the user's tensor, and `param` the one to update.

    They are the same, unless `whole` is a DTensor and `param` its local tensor.
    """

    __slots__ = ("binding", "first_row", "follower", "param", "position", "start", "usage", "whole")

    def __init__(self, whole: torch.Tensor) -> None:
        self.whole, self.usage = whole, Usage()
        self.position = 0  # among the optimizer's parameters; it keys the rounding noise
        self._take(dtensors.local(whole))

    def _take(self, param: torch.Tensor) -> None:
        self.param, self.follower = param, Follower(param, self.usage)
        self.binding: Binding | None = None
        self.first_row = self.start = 0  # where `param` begins in `whole`: its row and its element
        if param is self.whole:
            guard.add(param, self)
        else:
            self.follower.on_trial = False  # a sharded layer gives row gradients by itself
            corner = dtensors.corner(self.whole)
            self.first_row = corner[0] if corner else 0
            self.start = sum(map(operator.mul, corner, self.whole.stride()))

    def follow_local_tensor(self) -> None:
        """FSDP, and moving a model, may give a DTensor another one."""
        if (param := dtensors.local(self.whole)) is not self.param:
            self.release()
            self._take(param)

    def release(self) -> None:
        """Leave the parameter as if it had never met the optimizer."""
        guard.remove(self.param, self)
        self.follower.release()

    def bind(
        self, settings: Settings, state: dict[str, Any], form: Form, executors: Executors
    ) -> Binding:
        """The table and the executor for a gradient of this form. No state changes."""
        binding = self.binding
        if not binding or binding.signature != self._signature(form, state, binding.slot_names):
            return self._bind_anew(settings, state, form, executors)
        if (old := binding.settings) is settings:
            return binding
        # A scheduler may change the betas at every step, which needs no new table.
        same = (old.kernel, old.state_dir) == (settings.kernel, settings.state_dir)
        same = same and old.rule.catch_up == settings.rule.catch_up
        if same and plan_for(settings.rule, self.whole, self.usage.label) is binding.table.plan:
            return dataclasses.replace(binding, settings=settings)
        return self._bind_anew(settings, state, form, executors)

    def _signature(self, form: Form, state: dict[str, Any], names: tuple[str, ...]) -> list[Any]:
        """All that a binding rests on. Users replace tensors, and assign to their `.data`."""
        x: Any = self.param
        signature = [form, "step" in state, x.data_ptr(), x.shape, x.stride(), x.dtype]
        try:
            for name in names:
                x = state[name]
                signature += id(x), x.data_ptr(), x.nbytes
        except (KeyError, AttributeError, RuntimeError):
            pass  # a slot is missing, or is no dense tensor, so this matches no binding
        return signature

    def _bind_anew(
        self, settings: Settings, state: dict[str, Any], form: Form, executors: Executors
    ) -> Binding:
        param, label, rule, kernel = self.param, self.usage.label, settings.rule, settings.kernel
        index_dims, grad_dtype, grad_shape, grad_device = form
        self.follower.forget_table()
        plan = plan_for(rule, self.whole, label)
        if kernel.capturable and param is not self.whole:
            raise ValueError(
                f"The {label} is a DTensor, whose step a CUDA graph cannot replay. Put it in a "
                "group with capturable=False."
            )
        folder = state_files.folder_at(settings.state_dir)
        new_state = usable_state(rule, plan, param, state, label, folder)
        if (grad_shape, grad_device) != (param.shape, param.device):
            raise ValueError(
                f"The {label} is on {param.device}, but its gradient has shape {tuple(grad_shape)} "
                f"on {grad_device}. Call `zero_grad()` after resizing or moving a parameter."
            )
        if index_dims not in (None, 1) and not plan.elementwise:
            raise ValueError(
                f"The gradient of the {label} lists single elements, but its state is per row. "
                'Put it in a group with rowwise=False and bias_correction="global".'
            )
        state, names = {"step": 0} | state | new_state, tuple(slot.name for slot in plan.slots)
        buffers = [param, *(state[name] for name in names)]
        layout, rows = describe(plan, buffers, index_dims, grad_dtype)
        table = Table(buffers, plan, layout, rows)
        if layout.sparse and not folder:
            move_to_huge_pages(param)
            keep_batches_on_the_heap()
        if rule.catch_up and layout.sparse:
            table.lag = Lag(filled(_LAST, param, 0, folder))
        # Tables that share an executor share its launches.
        if not kernel.grouped or (executor := executors.get((kernel, plan, layout))) is None:
            executor = executors[kernel, plan, layout] = _choose(kernel, plan, layout)
        signature = self._signature(form, state, names)
        return Binding(table, executor, settings, names, signature, new_state)


def _choose(kernel: Kernel, plan: spec.Plan, layout: Layout) -> Executor:
    cure = "pass capturable=False for this parameter's group" if kernel.capturable else None
    return choice.choose(kernel.name, plan, layout, cure)
