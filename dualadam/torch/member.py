"""What an optimizer keeps for one of its parameters, besides the state that it saves."""

from typing import Any, NamedTuple

import torch

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract import Executor, Lag, Table
from dualadam.kernels.gradient import Gradient
from dualadam.kernels.layout import Layout, describe
from dualadam.torch import guard, watch
from dualadam.torch.catch_up import Follower
from dualadam.torch.groups import Kernel
from dualadam.torch.state import plan_for, usable_state
from dualadam.torch.usage import Usage

# Below this many elements, a dense step costs less than watching a table and catching it up.
SMALL = 2**19
Executors = dict[tuple[Kernel, spec.Plan, Layout], Executor]


class Binding(NamedTuple):
    """The outcome of the thorough checks, and of the choice of executor.

    A small step takes less time than those, so later steps only compare the `signature`.
    """

    table: Table
    executor: Executor
    rule: spec.Rule
    slot_names: tuple[str, ...]
    signature: list[Any]
    new_state: dict[str, Any]  # entries that the first step with this binding adds to the state


class Member:
    """One parameter of an optimizer."""

    def __init__(self, param: torch.Tensor) -> None:
        self.param, self.usage = param, Usage()
        self.follower = Follower(param, self.usage)
        self.position = 0  # among the optimizer's parameters; it keys the rounding noise
        self.name = ""
        self.binding: Binding | None = None
        self.on_trial = True  # until a step shows that it is never looked up

    @property
    def label(self) -> str:
        """How messages refer to it."""
        return f"parameter {self.name}"

    def admit(self, group: dict[str, Any]) -> None:
        guard.add(self.param, self)
        self.follow_options(group)

    def follow_options(self, group: dict[str, Any]) -> None:
        """Under `auto_sparse`, watch the parameter, to find out whether it is looked up."""
        follower = self.follower
        follower.wants_row_gradients = bool(group.get("auto_sparse"))
        if not follower.wants_row_gradients or not self.on_trial or follower.watched:
            return
        if self.param.dim() and watch.can_watch(self.param) and not self.is_small(group):
            follower.watch([self.param])

    def is_small(self, group: dict[str, Any]) -> bool:
        """Whether to keep it dense, which under catch-up gives the same result."""
        return (
            bool(group.get("catch_up") and group.get("auto_sparse")) and self.param.numel() < SMALL
        )

    def release(self) -> None:
        """Leave the parameter as if it had never met the optimizer."""
        guard.remove(self.param, self)
        self.follower.release()

    def bind(
        self,
        rule: spec.Rule,
        kernel: Kernel,
        state: dict[str, Any],
        gradient: Gradient,
        index_dims: int | None,
        executors: Executors,
    ) -> Binding:
        """The table and the executor for this gradient. No state changes."""
        param, binding = self.param, self.binding
        form = kernel, index_dims, gradient.vectors.dtype, rule.catch_up
        if binding and binding.signature == _signature(form, param, state, binding.slot_names):
            if binding.rule is rule:
                return binding
            if plan_for(rule, param, self.label) is binding.table.plan:  # as when betas change
                return binding._replace(rule=rule)

        self.follower.forget_table()
        plan = plan_for(rule, param, self.label)
        if index_dims not in (None, 1) and not plan.elementwise:
            raise ValueError(
                f"The gradient of the {self.label} lists single elements, but its state is per "
                'row. Put it in a group with rowwise=False and bias_correction="global".'
            )
        new_state = usable_state(rule, plan, param, state, self.label)
        state, names = {"step": 0} | state | new_state, tuple(slot.name for slot in plan.slots)
        buffers = [param, *(state[name] for name in names)]
        layout, rows = describe(plan, buffers, index_dims, gradient.vectors.dtype)
        table = Table(buffers, plan, layout, rows)
        if rule.catch_up and layout.sparse:
            table.lag = Lag(torch.zeros(rows, dtype=torch.int32, device=param.device))
        # Tables that share an executor share its launches.
        if not kernel.grouped or (executor := executors.get((kernel, plan, layout))) is None:
            executor = executors[kernel, plan, layout] = choice.choose(kernel.name, plan, layout)
        return Binding(
            table, executor, rule, names, _signature(form, param, state, names), new_state
        )


def _signature(
    form: tuple[Any, ...], param: torch.Tensor, state: dict[str, Any], names: tuple[str, ...]
) -> list[Any]:
    """All that a binding rests on, but the rule. Users replace tensors, and assign to `.data`."""
    signature: list[Any] = [
        form,
        "step" in state,
        param.data_ptr(),
        param.shape,
        param.stride(),
        param.dtype,
    ]
    for name in names:
        if isinstance(x := state.get(name), torch.Tensor):
            signature += id(x), x.data_ptr(), x.shape, x.stride(), x.dtype
    return signature
