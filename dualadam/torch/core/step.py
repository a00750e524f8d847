"""One step, in two phases.

The first checks, compiles and allocates. It may fail, and changes nothing that anyone can see: it
may catch rows up, but so may any read. The second only writes. Both need the optimizer's lock, and
`dispatch.no_torch_function`.

While all its tables are steady, a `Step` is kept, and the next one only refills it.
"""

import collections
import itertools
from collections.abc import Hashable

import torch

from dualadam import interrupts
from dualadam.decisions import Dense
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Executor, IdError, Launch, NativeCommit
from dualadam.torch._private import internals
from dualadam.torch.core import catch_up, update
from dualadam.torch.core.cohort import Clocks, Cohort, NewCount, States, Writes, key_of
from dualadam.torch.core.complaints import id_error
from dualadam.torch.core.groups import Group, Settings
from dualadam.torch.core.shared import Shared
from dualadam.torch.core.table import Table
from dualadam.torch.core.update import NO_GRADIENT, TableUpdate

Work = tuple[Group, Settings, list[Table]]  # tables of one param group, and their options


class Stepper:
    """Takes the steps of one optimizer."""

    def __init__(self, shared: Shared[Table], new_count: NewCount, clocks: Clocks) -> None:
        self._shared = shared
        self._new_count = new_count
        self._clocks = clocks
        self.steps = 0  # it rises together with the writes, so it tells whether a step was taken

    def take(self, work: list[Work], states: States) -> None:
        step = self._shared.step
        self._shared.drop_step()  # a step that fails is not kept
        if cuda.is_capturing():
            for each in work:
                self._clocks.check_group(*each)
            step = None
        if not (isinstance(step, Step) and step.refill(work, states)):
            step = Step(work, states, self._new_count)
        counting = {"steps": self.steps + 1}
        writes = Writes(commits=[], counts=[], targets=[vars(self)], changes=[counting])
        step.prepare(states, self._clocks, writes)
        step.commit(writes)
        if step.finish():
            self._shared.step = step


class Step:
    """The updates of all tables that have a gradient, by cohort and by executor."""

    def __init__(self, work: list[Work], states: States, new_count: NewCount) -> None:
        self._work = work
        self._idle: list[Table] = []  # those without a gradient
        self._cohorts: list[Cohort] = []
        self._updates: list[TableUpdate] = []
        for of_group in work:
            self._add(of_group, states, new_count)
        self._params = [each.table.param for each in self._updates]
        self._lagging = [cohort for cohort in self._cohorts if cohort.updates[0].operand.lag]
        by_executor: dict[Executor, list[TableUpdate]] = {}
        for each in self._updates:
            by_executor.setdefault(each.binding.executor, []).append(each)
        self._launches = {executor: Launch(updates) for executor, updates in by_executor.items()}
        tables = (each.table for each in self._updates)
        self._streams = {x.param.device: x.stream for x in tables if x.stream is not None}

    def _add(self, work: Work, states: States, new_count: NewCount) -> None:
        group, settings, tables = work
        cohorts: dict[Hashable, Cohort] = {}
        for table in tables:
            if internals.get_grad(table.param) is None:
                table.stop_tracking_if_frozen()
                self._idle.append(table)
                continue
            state = states.get(table.param) or {}
            made = update.reuse_decision(table, settings, state)
            if made is None:
                made = update.decide_anew(table, settings, state)
            key = key_of(made, state, has_count=new_count is not None)
            if key not in cohorts:
                number, is_first, _ = key
                cohorts[key] = Cohort(group, settings, new_count, number, is_first)
            cohorts[key].updates.append(made)
            cohorts[key].states.append(state)
            self._updates.append(made)
        self._cohorts += cohorts.values()

    def refill(self, work: list[Work], states: States) -> bool:
        """Get ready to be taken again. False if the next step is not like the last."""
        if len(work) != len(self._work):
            return False
        for number, (group, settings, tables) in enumerate(work):
            old_group, old_settings, old_tables = self._work[number]
            if group is not old_group or tables != old_tables:
                return False
            if settings is not old_settings and not self._reschedule(old_settings, work[number]):
                return False
        self._work = work
        for table in self._idle:
            if internals.get_grad(table.param) is not None:
                return False
            table.stop_tracking_if_frozen()
        for device, stream in self._streams.items():
            if cuda.current_stream(device) != stream:
                return False
        by_id = {}  # hashing a tensor is a call of Python
        for param, state in states.items():
            by_id[id(param)] = state
        for cohort in self._cohorts:  # noqa: SIM110
            if not cohort.refill(by_id):
                return False
        return True

    def _reschedule(self, old: Settings, work: Work) -> bool:
        """Follow a schedule of the betas or the like. False if more than numbers have changed."""
        group, settings, _ = work
        if settings.kind != old.kind:
            return False
        for cohort in self._cohorts:
            if cohort.group is group and cohort.settings is old:
                cohort.settings = settings
        return True

    def prepare(self, states: States, clocks: Clocks, writes: Writes) -> None:
        known: dict[object, object] = {}
        for cohort in self._cohorts:
            if cohort.settings.kernel.capturable:
                (only,) = cohort.updates
                only.coefficients = clocks.set_clock(cohort.group, only, cohort.states[0], known)
            else:
                cohort.set_coefficients(writes)
        if self._lagging:
            catch_up.advance(self._lagging, clocks, writes)
        commits = []
        try:
            for executor, launch in self._launches.items():
                commits.append(executor.prepare(launch))
        except IdError as error:
            table = next(x.table for x in self._updates if x.operand is error.operand)
            raise id_error(table) from None
        writes.commits[:0] = commits
        for cohort in self._cohorts:
            cohort.count_step(states, writes)

    def commit(self, writes: Writes) -> None:
        """All that a reader could see changes here, with no signal handler in between."""
        # The kernels write through pointers, which autograd's in-place check cannot see.
        torch.autograd.graph.increment_version(self._params)
        commits = writes.commits
        if writes.counts:
            commits.append(NativeCommit(internals.adding_one(writes.counts)))
        # A deque of length zero runs all these updates in C, where no signal handler can run.
        changing = map(dict.update, writes.targets, writes.changes)
        commits.append(NativeCommit(collections.deque, changing, 0))
        if all(map(isinstance, commits, itertools.repeat(NativeCommit))):
            interrupts.run_as_one(commits)  # holding handlers back would slow a small step down
        else:
            with interrupts.Deferred():
                interrupts.run_as_one(commits)

    def finish(self) -> bool:
        """Returns whether the step can be refilled. If this is cut short, it is made anew."""
        is_reusable = True
        for each in self._updates:
            table = each.table
            if isinstance(each.decision, Dense):
                table.tally.count_dense_step(each.decision.cause)
            else:
                table.tally.lazy_steps += 1
                counts = table.ledger.counts
                counts.lazy_steps += 1
                counts.entries += each.entries
                counts.rows += each.rows
            each.gradient = NO_GRADIENT
            if not table.is_steady:
                each.finish()
                is_reusable = False  # it holds slots, and perhaps new ones
        for cohort in self._cohorts:
            cohort.finish()
        return is_reusable
