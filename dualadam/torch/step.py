"""One step, in two phases.

The first checks, compiles and allocates. It may fail, and changes nothing that anyone can see: it
may catch rows up, but so may any read. The second only writes. If any tensor is watched, both must
run within `watch.Exclusive`.

With few ids, a step is mostly this code, so the loops over parameters call little.
"""

import collections
import dataclasses
import itertools
import operator
from typing import Any

import torch

from dualadam import interrupts, spec
from dualadam.kernels import card, sums
from dualadam.kernels.contract import Commit, Executor, IdError, NativeCommit, Refresh, Update
from dualadam.kernels.gradient import Gradient
from dualadam.kernels.history import History
from dualadam.spec.catch_up import Coasting, sweep
from dualadam.spec.rounding import host_noise_key
from dualadam.torch import capture, groups, internals, laziness, sparse, watch
from dualadam.torch.catch_up import history_setting
from dualadam.torch.member import Binding, Member
from dualadam.torch.roster import Groups, Roster
from dualadam.torch.row_gradient import RowGradient
from dualadam.torch.state import step_tensor

_STATE = operator.attrgetter("state")


@dataclasses.dataclass(slots=True, eq=False)
class Move(Update):
    """One parameter's share of a step, with what the optimizer records once it is taken."""

    member: Member
    binding: Binding
    state: dict[str, Any]
    step: int
    cause: laziness.Cause | None  # of its being dense
    history: History | None = None  # its next one, under catch-up


def take(
    rule_type: type[spec.Rule], param_groups: Groups, roster: Roster, states: dict[Any, Any]
) -> None:
    if card.is_capturing():
        for group, members in zip(param_groups, roster.members_by_group, strict=True):
            capture.check_group(group, members, rule_type)
    moves, commits = _prepare(rule_type, param_groups, roster, states)
    _commit(moves, commits, states)


def _prepare(
    rule_type: type[spec.Rule], param_groups: Groups, roster: Roster, states: dict[Any, Any]
) -> tuple[list[Move], list[Commit]]:
    if roster.has_duplicates:
        raise ValueError("A parameter is listed twice in the param groups. List it once.")
    moves: list[Move] = []
    lagging: list[Move] = []
    batches: dict[Executor, list[Update]] = {}
    watching = watch.anything()
    for group, members in zip(param_groups, roster.members_by_group, strict=True):
        settings = groups.read(rule_type, group)
        rule, capturable = settings.rule, settings.kernel.capturable
        lr = 1.0 if capturable else spec.check_learning_rate(group["lr"])  # or that could wait
        follows = watching or settings.auto_sparse or rule.catch_up
        if settings.coasting:
            settings.coasting.check_decay(lr * rule.weight_decay)
        shared: dict[tuple[spec.Plan, Any], Any] = {}
        for member in members:
            param = member.param
            if (grad := param.grad) is None:
                member.follower.stop_watching_if_frozen()
                continue
            state = states.get(param) or {}
            if grad.is_sparse:
                index_dims, cause = grad.sparse_dim(), None
                gradient = sparse.read(grad, index_dims)
            elif type(grad) is RowGradient:
                index_dims, gradient, cause = 1, grad.rows(), None
            elif grad.layout is torch.strided:
                index_dims, gradient, cause = None, Gradient(None, grad), laziness.DENSE
            else:
                raise _layout_error(member)
            if follows:
                cause = laziness.before_step(member.follower, group, state, gradient, index_dims)
                if cause and rule.catch_up and index_dims is not None:
                    index_dims, gradient = None, Gradient(None, _dense(member, gradient))

            form = index_dims, gradient.vectors.dtype, grad.shape, grad.device
            binding = member.bind(settings, state, form, roster.executors)
            table, step, noise_key = binding.table, 0, 0
            if capturable:  # the device works out all three
                coefficients = capture.set_clock(group, member, binding, state, shared)
            else:
                step = int(state.get("step", 0)) + 1
                if (key := (plan := table.plan, step)) not in shared:
                    shared[key] = rule.coefficients(plan, lr, step)
                coefficients = shared[key]
                if plan.rounds:
                    noise_key = host_noise_key(rule.seed, member.position, step, member.start)
            move = Move(
                table, gradient, coefficients, noise_key, member, binding, state, step, cause
            )
            moves.append(move)
            batches.setdefault(binding.executor, []).append(move)
            if table.lag:
                lagging.append(move)

    if lagging:
        _catch_up(lagging)
        _advance_histories(lagging)
    try:
        return moves, [executor.prepare(updates) for executor, updates in batches.items()]
    except IdError as error:
        raise _id_error(next(move.member for move in moves if move.table is error.table)) from None


def _commit(moves: list[Move], commits: list[Commit], states: dict[Any, Any]) -> None:
    params, counts = [], []
    changes: list[dict[str, Any]] = []
    for move in moves:
        params.append(param := move.member.param)
        change: dict[str, Any] = {"step": move.step}
        changes.append(change)
        if clock := move.table.clock:
            counts.append(clock.steps)
            change["step"] = clock.steps
        elif move.binding.settings.auto_sparse:  # stock code expects torch's count: a tensor
            if isinstance(count := move.state.get("step"), torch.Tensor):
                counts.append(count)
                change.clear()
            else:
                change["step"] = step_tensor(move.step)
        if move.binding is not move.member.binding:
            changes[-1] = move.binding.new_state | change
            # Until the writes, a new state is empty, which is as if there were none.
            states[param] = move.state
    # The kernels write through pointers, which autograd's in-place check cannot see.
    torch.autograd.graph.increment_version(params)
    if counts:
        commits.append(NativeCommit(internals.add_to_each, counts, 1))
    counting = map(dict.update, map(_STATE, moves), changes)
    writes = itertools.chain(map(operator.call, commits), counting)
    if all(map(isinstance, commits, itertools.repeat(NativeCommit))):
        # A deque drains the iterator without running any Python, so no signal handler can come in
        # between. Holding handlers back would add a tenth or more to a small step.
        collections.deque(writes, 0)
    else:
        with interrupts.Deferred():
            collections.deque(writes, 0)

    for move in moves:
        member, binding, cause = move.member, move.binding, move.cause
        usage, follower = member.usage, member.follower
        if binding is not member.binding:
            member.binding, binding.new_state, usage.kernel = binding, {}, binding.executor.name
        if cause:
            usage.dense_steps, usage.cause = usage.dense_steps + 1, cause.text
        else:
            usage.lazy_steps += 1
        if follower.watched or (cause and cause.avoidable):
            laziness.after_step(follower, cause, binding.settings.rule.catch_up)
        if lag := move.table.lag:
            lag.now, lag.history, lag.noise_key = lag.now + 1, move.history, move.noise_key
            setting = history_setting(binding.settings.rule, move.step + 1)
            follower.fall_behind(move.table, binding.executor, setting)


def _catch_up(moves: list[Move]) -> None:
    """Catch up each table's listed rows, and the few that the sweep reaches at this step.

    The *sweep* passes over a table bit by bit, so that no row outlives the history. Listed rows are
    up to date if this process looked them up, but another rank may have listed them.
    """
    batches: dict[tuple[Executor, Coasting], list[Refresh]] = {}
    for move in moves:
        table, follower, settings = move.table, move.member.follower, move.binding.settings
        if not (history := _history(move)) or move.gradient.ids is None or not settings.coasting:
            continue
        goes_on = follower.setting == history_setting(settings.rule, move.step)
        if not (goes_on and history.coasting.covers(settings.coasting)):
            follower.flush()
            continue
        refreshes = batches.setdefault((move.binding.executor, history.coasting), [])
        refreshes.append(Refresh(table, move.gradient.ids))
        if swept := _swept(move):
            refreshes.append(Refresh(table, swept))
    for (executor, coasting), refreshes in batches.items():
        executor.catch_up(coasting, refreshes)


def _swept(move: Move) -> range:
    """Each catch-up of a row rounds it, so shards that round take turns in the whole's sweep."""
    member, rows = move.member, move.table.rows
    offset, height = (member.first_row, len(member.whole)) if move.table.plan.rounds else (0, rows)
    first, count = sweep(move.step, height)
    return range(max(first - offset, 0), min(first + count - offset, rows))


def _advance_histories(moves: list[Move]) -> None:
    """Tables that had one history, and take the same step, share the next one too.

    A table that is up to date has no past, so it can join any history that takes its step.
    """
    advanced: dict[tuple[Any, spec.Coefficients], History] = {}
    for move in sorted(moves, key=lambda move: _history(move) is None):
        history, coasting = _history(move), move.binding.settings.coasting
        device, coefficients = move.table.layout.device, move.coefficients
        assert coasting
        if (new := advanced.get(key := (history or (coasting, device), coefficients))) is None:
            old = history or History.blank(coasting, device)
            new = advanced[key] = move.binding.executor.advance(old, coefficients)
            advanced.setdefault(((new.coasting, device), coefficients), new)
        move.history = new


def _history(move: Move) -> History | None:
    return move.table.lag.history if move.table.lag else None


def _dense(member: Member, gradient: Gradient) -> torch.Tensor:
    grad: Any = member.param.grad
    if grad.is_sparse and card.is_card(grad.device) and grad.sparse_dim() == 1:
        dense = torch.zeros(grad.shape, dtype=gradient.sum_dtype, device=grad.device)
        return sums.add_to(gradient, dense).to(grad.dtype)  # which skips bad ids, and never waits
    if grad.is_sparse and _bad_index(grad) is not None:
        raise _id_error(member)
    if grad.is_sparse and grad.dtype != gradient.sum_dtype:
        grad = sparse.summed(grad)
    return grad.to_dense()  # type: ignore[no-any-return]


def _bad_index(grad: torch.Tensor) -> list[int] | None:
    """The index of the first entry of a sparse gradient that is out of range."""
    indices = internals.indices(grad)
    sizes = indices.new_tensor(grad.shape[: len(indices)])[:, None]
    bad = indices[:, ((indices < 0) | (indices >= sizes)).any(0)]
    return bad[:, 0].tolist() if bad.numel() else None


def _id_error(member: Member) -> IndexError:
    grad: Any = member.param.grad
    index = _bad_index(grad) if grad.is_sparse else None
    which = f"id {', '.join(map(str, index))}, which" if index else "an id that"
    return IndexError(
        f"The gradient of the {member.usage.label} lists {which} is out of range. Check the ids "
        "against the table's size. Nothing was updated."
    )


def _layout_error(member: Member) -> TypeError:
    grad: Any = member.param.grad
    return TypeError(
        f"The gradient of the {member.usage.label} has layout {grad.layout}. Convert it with "
        "`.to_sparse_coo()` or `.to_dense()`."
    )
