"""One step, in two phases.

The first checks, compiles and allocates. It may fail, and changes nothing that anyone can see: it
may catch rows up, but so may any read. The second only writes. Both need the optimizer's lock, and
`dispatch.no_torch_function`.

With few ids, a step is mostly this code, so the loops over parameters call little.
"""

import collections
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dualadam import interrupts, spec
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Commit, Executor, IdError, NativeCommit, Update
from dualadam.spec.rounding import host_noise_key
from dualadam.torch._private import internals
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.step import capture, lagging, laziness, planning
from dualadam.torch.step.groups import Settings
from dualadam.torch.step.lagging import Cohort
from dualadam.torch.step.member import Binding, Executors, Member
from dualadam.torch.step.planning import Group, Move
from dualadam.torch.tables.snapshot import Undo

Work = list[tuple[Group, Settings, list[Member]]]
# Makes `state["step"]` from a number of steps. None for an optimizer that keeps no count.
NewCount = Callable[[int, Group, Tensor], Any] | None


def take(work: Work, states: dict[Any, Any], executors: Executors, new_count: NewCount) -> None:
    if cuda.is_capturing():
        for share in work:
            capture.check_group(*share)
    moves = _moves(work, states, executors, counts=new_count is not None)
    batches: dict[Executor, list[Update]] = {}
    behind = []
    for move in moves:
        batches.setdefault(move.binding.executor, []).append(move)
        if move.table.lag:
            behind.append(move)
    cohorts = lagging.advance(behind) if behind else []
    try:
        commits = [executor.prepare(updates) for executor, updates in batches.items()]
    except IdError as error:
        raise planning.id_error(next(x.member for x in moves if x.table is error.table)) from None
    _commit(moves, cohorts, commits, states, new_count)
    _record(moves)


def _moves(work: Work, states: dict[Any, Any], executors: Executors, counts: bool) -> list[Move]:
    moves = []
    for group, settings, members in work:
        rule, capturable = settings.rule, settings.kernel.capturable
        lr = 1.0 if capturable else spec.check_learning_rate(group["lr"])  # or that could wait
        shared: dict[tuple[spec.Plan, Any], Any] = {}
        for member in members:
            if (grad := member.param.grad) is None:
                laziness.release_if_frozen(member)
                continue
            state = states.get(member.param) or {}
            move = member.routine and planning.as_before(member, group, settings, state, grad)
            moves.append(move := move or planning.anew(member, group, settings, state, executors))
            table, binding = move.table, move.binding
            if capturable:  # the device works out the step's number, and all that follows from it
                move.coefficients = capture.set_clock(group, member, binding, table, state, shared)
            else:
                taken = state.get("step", 0) if counts else table.lag.now if table.lag else 0
                move.step = step = 1 + (taken if type(taken) is int else member.steps_taken(taken))
                if (key := (plan := table.plan, step)) not in shared:
                    shared[key] = rule.coefficients(plan, lr, step)
                move.coefficients = shared[key]
                if (step == 1 or binding.new_state) and _is_first(binding, state, step):
                    move.coefficients = rule.at_first_step(move.coefficients)
                if plan.rounds:
                    move.noise_key = host_noise_key(rule.seed, member.position, step, member.start)
            if penalty := move.penalty:
                _add_penalty(move, penalty)
            member.tracker.before_write(penalty.weights if penalty and move.undo else None)
            if table.lag and not move.is_routine:
                member.tracker.fall_behind(table, binding.executor)
    return moves


def _add_penalty(move: Move, penalty: Penalty) -> None:
    (decay, update), plan, rule = move.coefficients, move.table.plan, move.binding.settings.rule
    move.coefficients = spec.Coefficients(decay, (*update, *penalty.factors.tolist()))
    kept = 1 - decay[1] if rule.decoupled_weight_decay else 1.0
    if (undoing := rule.undoing(update)) and kept > 0.5 and not plan.rounds:  # or digits are lost
        state = move.state | move.binding.new_state
        move.undo = Undo(plan, undoing, kept, [state[slot.name] for slot in plan.moments])


def _is_first(binding: Binding, state: dict[str, Any], step: int) -> bool:
    """Whether no step has shaped the slots yet."""
    return state.keys().isdisjoint(binding.slot_names) or (step == 1 and "step" in state)


def _commit(
    moves: list[Move],
    cohorts: list[Cohort],
    commits: list[Commit],
    states: dict[Any, Any],
    new_count: NewCount,
) -> None:
    """All that a reader could see changes here, with no signal handler in between."""
    params, counts = [], []
    targets: list[dict[Any, Any]] = []  # each is updated with the change of the same index
    changes: list[dict[Any, Any]] = []
    for move in moves:
        params.append(param := move.member.param)
        state, change = move.state, move.binding.new_state
        if clock := move.table.clock:
            counts.append(clock.steps)
            change = {**change, "step": clock.steps}
        elif new_count and type(count := state.get("step")) is not int and torch.is_tensor(count):
            counts.append(count)
        elif new_count:
            change = {**change, "step": new_count(move.step, move.group, param)}
        if change:
            targets.append(state)
            changes.append(change)
            if not state:
                states[param] = state  # until the writes it is empty, as if there were none
        if move.penalty and move.undo:
            targets.append(vars(move.penalty.weights))
            changes.append({"undo": move.undo, "version": internals.version(param) + 1})
    for cohort in cohorts:
        history: Any = cohort.history
        moved = {"history": history, "next_step": (cohort.key[0] + 1, cohort.key[1])}
        for move in cohort.moves:
            lag: Any = move.table.lag
            change = moved | {"now": lag.now + 1, "noise_key": move.noise_key}
            if on_device := lag.on_device:
                counts.append(on_device.now)
                commits.append(NativeCommit(on_device.history.scalars.copy_, history.scalars))
                change = {"history": on_device.history}
            targets.append(vars(lag))
            changes.append(change)
            move.member.tracker.fresh_ids = None
    # The kernels write through pointers, which autograd's in-place check cannot see.
    torch.autograd.graph.increment_version(params)
    if counts:
        commits.append(NativeCommit(internals.add_to_each, counts, 1))
    commits.append(NativeCommit(collections.deque, map(dict.update, targets, changes), 0))
    if all(map(isinstance, commits, itertools.repeat(NativeCommit))):
        interrupts.run_as_one(commits)  # holding handlers back would add a tenth to a small step
    else:
        with interrupts.Deferred():
            interrupts.run_as_one(commits)


def _record(moves: list[Move]) -> None:
    """If this is cut short, the next step only takes longer."""
    for move in moves:
        cause, usage = move.cause, move.member.usage
        if cause:
            usage.dense_steps, usage.cause = usage.dense_steps + 1, cause.text
        else:
            usage.lazy_steps += 1
    # The counts come first, since they tell a caller that catches an error that the step was taken.
    for move in moves:
        member = move.member
        if member.tracker.stream is not None and not move.table.clock:
            member.note_count(move.state.get("step"), move.step)
        if not move.is_routine:
            _record_decision(move)


def _record_decision(move: Move) -> None:
    member, binding, cause, usage = move.member, move.binding, move.cause, move.member.usage
    if binding is not member.binding:
        member.binding, binding.new_state, usage.kernel = binding, {}, binding.executor.name
    if move.penalty:
        usage.cause = laziness.PENALIZED
    if binding.settings.rule.catch_up or binding.settings.auto_sparse:
        laziness.after_step(member, cause)
    if cause and cause.listens:
        member.tracker.fall_behind(move.table, binding.executor)
    planning.keep_routine(move)
