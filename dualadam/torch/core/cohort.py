"""A *cohort* is the tables that take the very same step, so that its scalars are worked out once.

They have one executor, one param group, one step count and, under catch-up, one history.
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from dualadam import spec
from dualadam.kernels.contract.executor import Commit, Operand
from dualadam.spec.rounding import host_noise_key
from dualadam.torch._private import internals
from dualadam.torch.core.binding import ParamState
from dualadam.torch.core.groups import Group, Settings
from dualadam.torch.core.table import Table
from dualadam.torch.core.update import TableUpdate

States = dict[Tensor, ParamState]  # `optimizer.state`
# Makes `state["step"]` from a number of steps. None for an optimizer that keeps no count.
NewCount = Callable[[int, Group, Tensor], int | Tensor] | None
# A fused stock optimizer counts on the GPU, where reading would wait. So this has the version and
# the value of each such count as of our last step.
_counts_on_device = WeakIdKeyDictionary()


class Clocks(Protocol):
    """Under `capturable`, the device counts the steps. `features.capture` implements this."""

    def check_group(self, group: Group, settings: Settings, tables: list[Table]) -> None: ...

    def set_clock(
        self, group: Group, update: TableUpdate, state: ParamState, known: dict[object, object]
    ) -> spec.Coefficients: ...

    def swept_rows(self, operand: Operand, period: int) -> Tensor: ...

    def next_history(self, update: TableUpdate) -> Tensor: ...


@dataclasses.dataclass(slots=True)
class Writes:
    """All that a step changes, gathered so that it can be done with no Python in between."""

    commits: list[Commit]
    counts: list[Tensor]  # each gains one
    # Each target is updated with the change of the same index.
    targets: list[Mapping[str, object]]
    changes: list[Mapping[str, object]]

    def update(self, target: Mapping[str, object], change: Mapping[str, object]) -> None:
        self.targets.append(target)
        self.changes.append(change)

    def update_all(
        self, targets: Sequence[Mapping[str, object]], change: Mapping[str, object]
    ) -> None:
        self.targets += targets
        self.changes += [change] * len(targets)


class Sweeps(NamedTuple):
    """How the sweep of `catch_up` passes over a cohort's tables."""

    period: int
    of_tables: list[tuple[int, int]]  # the rows in one turn, and the table's first row in the sweep


def key_of(update: TableUpdate, state: ParamState, has_count: bool) -> tuple[int, bool, Hashable]:
    """The number of the table's step, whether it is the first, and all else that a cohort shares.

    The number is zero under `capturable`, where only the device knows it.
    """
    binding = update.binding
    lag = update.operand.lag
    if binding.settings.kernel.capturable:
        return 0, False, id(update)
    count = state.get("step", 0)
    lazy_steps = lag.now if lag else 0
    number = 1 + (_steps_taken(count) if has_count else lazy_steps)
    is_first = False
    if number == 1 or binding.new_state:  # it is the first if no step has shaped the slots yet
        lacks_slots = state.keys().isdisjoint(binding.slot_names)
        is_first = lacks_slots or (number == 1 and "step" in state)
    past = (lag.now, lag.history, lag.next_step) if lag else None
    kind_of_count = count.device if isinstance(count, Tensor) else None
    penalty = id(update) if update.penalty else None
    return number, is_first, (binding.executor, past, kind_of_count, penalty)


def _steps_taken(count: int | Tensor) -> int:
    if not isinstance(count, Tensor) or count.is_cpu:
        return int(count)
    version, value = _counts_on_device.get(count, (None, 0))
    return int(value if version == internals.version(count) else count)


class Cohort:
    def __init__(
        self, group: Group, settings: Settings, new_count: NewCount, number: int, is_first: bool
    ) -> None:
        self.group = group
        self.settings = settings
        self.number = number  # of the step that is under way, or of the last one
        self.is_first = is_first
        self.updates: list[TableUpdate] = []
        self.states: list[ParamState] = []  # of each, while a step is under way
        self.sweeps: Sweeps | None = None
        self._new_count = new_count
        self._is_refilled = False
        self._type_of_count: type | None = None  # as the last step left it
        # While a refilled step is under way: the counts, if they are tensors.
        self._counts: list[Tensor] = []

    def refill(self, states: Mapping[int, ParamState]) -> bool:
        """Get ready for the next step. False if a table needs a new decision, or another cohort.

        `states` goes by the id of the parameter.
        """
        found = []
        counts = []
        for update in self.updates:
            state = states.get(id(update.table.param)) or {}
            if not update.refill(state):
                return False
            found.append(state)
            if self._new_count:
                count = state.get("step")
                if type(count) is not self._type_of_count:
                    return False
                if isinstance(count, Tensor):
                    counts.append(count)
                    count = count.item() if count.is_cpu else _steps_taken(count)
                if count != self.number:
                    return False
        self.states = found
        self._counts = counts
        self._is_refilled = True
        if self._new_count or self.updates[0].operand.lag:  # or else nothing numbers the steps
            self.number += 1
            self.is_first = False
        return True

    def set_coefficients(self, writes: Writes) -> None:
        rule = self.settings.rule
        first = self.updates[0]
        plan = first.operand.plan
        lr = spec.check_learning_rate(self.group["lr"])
        coefficients = rule.coefficients(plan, lr, self.number)
        if self.is_first:
            coefficients = rule.at_first_step(coefficients)
        if first.penalty:  # then it is the only table
            state = self.states[0] | first.binding.new_state
            slots = [state[slot.name] for slot in plan.moments]
            writes.update(*first.penalty.weights.before_step(rule, plan, coefficients, slots))
            coefficients = first.penalty.added_to(coefficients)
        for update in self.updates:
            update.coefficients = coefficients
        if plan.rounds:
            for update in self.updates:
                table = update.table
                update.noise_key = host_noise_key(
                    rule.seed, table.place.position, self.number, table.first_element
                )

    def count_step(self, states: States, writes: Writes) -> None:
        """Add each table's new slots and its new step count to `writes`."""
        if self._is_refilled:  # then no slot is new, and the counts are of one kind
            if self._counts:
                writes.counts += self._counts
            elif self._new_count:
                writes.update_all(self.states, {"step": self.number})
            return
        for update, state in zip(self.updates, self.states, strict=True):
            change = update.binding.new_state
            clock = update.operand.clock
            if clock:
                writes.counts.append(clock.steps)
                change = change | {"step": clock.steps}
            elif self._new_count and isinstance(state.get("step"), Tensor):
                writes.counts.append(state["step"])
            elif self._new_count:
                new = self._new_count(self.number, self.group, update.table.param)
                change = change | {"step": new}
            if change:
                writes.update(state, change)
                if not state:  # until the writes it is empty, as if there were none
                    states[update.table.param] = state

    def finish(self) -> None:
        """After the step: note what the counts are, and let go of the state."""
        count = self.states[0].get("step")
        self._type_of_count = type(count)
        if self.number and isinstance(count, Tensor) and not count.is_cpu:
            for state in self.states:
                _counts_on_device[state["step"]] = internals.version(state["step"]), self.number
        self.states = []
        self._counts = []
