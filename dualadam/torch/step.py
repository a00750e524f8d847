"""One step, in two phases.

`Step.prepare` checks, compiles and allocates. It may fail, and changes nothing that anyone can see:
it may catch rows up, but so may any read. `Step.commit` only writes.
"""

from typing import Any, NamedTuple

import torch

from dualadam import spec
from dualadam.kernels.contract import Commit, Executor, IdError, Refresh, Update
from dualadam.kernels.gradient import Gradient
from dualadam.kernels.history import History
from dualadam.spec.catch_up import Coasting, sweep
from dualadam.spec.rounding import host_noise_key
from dualadam.torch import groups, internals, sparse, watch
from dualadam.torch.catch_up import history_setting
from dualadam.torch.member import Binding, Member
from dualadam.torch.roster import Groups, Roster
from dualadam.torch.row_gradient import RowGradient

# With an id for every few rows, a dense step costs less than catching those rows up.
_ROWS_PER_ID = 3


class _Move(NamedTuple):
    """One parameter's share of a step."""

    member: Member
    binding: Binding
    state: dict[str, Any]
    step: int
    update: Update
    cause: "_Cause | None"


class _Cause(NamedTuple):
    """Why a step visits a whole parameter."""

    text: str
    avoidable: bool = True  # if so, it draws a warning when it recurs


_DENSE = _Cause("its gradient is dense", False)
_NOT_LOOKED_UP = _Cause("it is not looked up", False)
_SMALL = _Cause("it is small, so a dense step is faster", False)
_MOSTLY_LISTED = _Cause("the batch is large for it, so a dense step is faster", False)


class Step:
    """If any tensor is watched, use it within `watch.Exclusive`."""

    def __init__(self, roster: Roster, state: dict[torch.Tensor, Any]) -> None:
        self.roster, self.state = roster, state
        self.moves: list[_Move] = []
        self.commits: list[Commit] = []
        self.histories: list[tuple[_Move, History]] = []
        self.idle: list[Member] = []  # watched, but frozen and never looked up

    def prepare(self, rule_type: type[spec.Rule], param_groups: Groups) -> None:
        for group in param_groups:
            self._add_group(groups.read_rule(rule_type, group), group)
        batches: dict[Executor, list[Update]] = {}
        for move in self.moves:
            batches.setdefault(move.binding.executor, []).append(move.update)
        if lagging := [move for move in self.moves if move.update.table.lag]:
            self._catch_up(lagging)
            self._advance_histories(lagging)
        try:
            self.commits = [executor.prepare(updates) for executor, updates in batches.items()]
        except IdError as error:
            member = next(move.member for move in self.moves if move.update.table is error.table)
            raise _id_error(member) from None

    def _add_group(self, rule: spec.Rule, group: dict[str, Any]) -> None:
        lr, kernel = spec.check_learning_rate(group["lr"]), groups.read_kernel(group)
        if rule.catch_up:
            groups.coasting(rule).check_decay(lr * rule.weight_decay)
        follows = spec.checks.flag("auto_sparse", group["auto_sparse"]) or rule.catch_up
        members, executors = self.roster.members, self.roster.executors
        shared: dict[tuple[spec.Plan, int], spec.Coefficients] = {}
        for param in group["params"]:
            if (member := members.get(id(param))) is None:
                continue  # it has no shape yet
            if (grad := param.grad) is None:
                if member.follower.watched and not (
                    param.requires_grad or member.follower.looked_up
                ):
                    self.idle.append(member)
                continue
            state = self.state.get(param) or {}
            gradient, index_dims = _read(member, grad)
            cause = None if index_dims is not None else _DENSE
            if follows or isinstance(param, watch.Watched):
                cause = _follow(member, group, state, gradient, index_dims)
                if cause and rule.catch_up:
                    member.follower.flush()
                    gradient, index_dims = Gradient(None, _dense(member, gradient)), None

            binding = member.bind(rule, kernel, state, gradient, index_dims, executors)
            plan, step = binding.table.plan, int(state.get("step", 0)) + 1
            if (coefficients := shared.get((plan, step))) is None:
                coefficients = shared[plan, step] = rule.coefficients(plan, lr, step)
            noise_key = host_noise_key(rule.seed, member.position, step) if plan.rounds else 0
            update = Update(binding.table, gradient, coefficients, noise_key)
            self.moves.append(_Move(member, binding, state, step, update, cause))

    def _catch_up(self, moves: list[_Move]) -> None:
        """Catch up this step's share of each table, and its listed rows.

        Those are up to date if this process looked them up, but another rank may have listed them.
        """
        swept: dict[tuple[Executor, Coasting], list[Refresh]] = {}
        listed: dict[tuple[Executor, Coasting], list[Refresh]] = {}
        for member, binding, _, step, (table, gradient, _, _), _ in moves:
            history = table.lag and table.lag.history
            if not history or gradient.ids is None:
                continue
            goes_on = member.follower.setting == history_setting(binding.rule, step)
            if not (goes_on and history.coasting.covers(groups.coasting(binding.rule))):
                member.follower.flush()
                continue
            kind, (first, count) = (binding.executor, history.coasting), sweep(step, table.rows)
            if first < table.rows:
                rows = range(first, min(first + count, table.rows))
                swept.setdefault(kind, []).append(Refresh(table, rows))
            listed.setdefault(kind, []).append(Refresh(table, gradient.ids))
        for (executor, coasting), refreshes in (*swept.items(), *listed.items()):
            executor.catch_up(coasting, refreshes)

    def _advance_histories(self, moves: list[_Move]) -> None:
        """Tables that had one history, and take the same step, share the next one too.

        A table that is up to date has no past, so it can join any history that takes its step.
        """
        advanced: dict[tuple[Any, spec.Coefficients], History] = {}
        for move in sorted(moves, key=lambda move: _history(move) is None):
            history, coefficients = _history(move), move.update.coefficients
            coasting = history.coasting if history else groups.coasting(move.binding.rule)
            key = history or coasting, coefficients
            if key not in advanced:
                advanced[key] = (history or History(coasting)).after(coefficients)
                advanced.setdefault((coasting, coefficients), advanced[key])
            self.histories.append((move, advanced[key]))

    def commit(self) -> None:
        for commit in self.commits:
            commit()
        for member, binding, state, step, _, cause in self.moves:
            if binding is not member.binding:
                state.update(binding.new_state)
                self.state[member.param] = state
                member.binding = binding._replace(new_state={})
                member.usage.kernel = binding.executor.name
            state["step"] = step
            _count(member, binding.rule, cause)
        # The kernels write through pointers, which autograd's in-place check cannot see.
        torch.autograd.graph.increment_version([move.member.param for move in self.moves])
        for (member, binding, _, step, update, _), history in self.histories:
            lag: Any = update.table.lag
            lag.now, lag.history, lag.noise_key = lag.now + 1, history, update.noise_key
            setting = history_setting(binding.rule, step + 1)
            member.follower.fall_behind(update.table, binding.executor, setting)
        for member in self.idle:
            member.follower.watch([])


def _history(move: _Move) -> History | None:
    return move.update.table.lag.history if move.update.table.lag else None


def _read(member: Member, grad: torch.Tensor) -> tuple[Gradient, int | None]:
    """The gradient, and how many dimensions its ids stand for."""
    param, layout = member.param, grad.layout
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"The {member.label} was resized or moved: it has shape {tuple(param.shape)} on "
            f"{param.device}, but its gradient has {tuple(grad.shape)} on {grad.device}. Call "
            "`zero_grad()` after such a change."
        )
    if layout is torch.sparse_coo:
        return sparse.read(grad), grad.sparse_dim()
    if type(grad) is RowGradient:
        return grad.rows(), 1
    if layout is not torch.strided:
        raise TypeError(
            f"The gradient of the {member.label} has layout {layout}. Convert it with "
            "`.to_sparse_coo()` or `.to_dense()`."
        )
    return Gradient(None, grad), None


def _follow(
    member: Member,
    group: dict[str, Any],
    state: dict[str, Any],
    gradient: Gradient,
    index_dims: int | None,
) -> _Cause | None:
    """Check a parameter that is or may be watched. If its step is not lazy, say why."""
    follower = member.follower
    for other in watch.watchers_of(member.param):
        if other is not follower:
            other.before_whole_use("another optimizer's step")
    if follower.behind:
        follower.check_for_unseen_writes()
    follower.check_for_unseen_reads()
    cause = _why_dense(member, group, state, gradient, index_dims)
    member.follow_options(group)
    if cause and cause.avoidable:
        member.usage.warn_if_recurring(member.label, cause.text)
    return cause


def _why_dense(
    member: Member,
    group: dict[str, Any],
    state: dict[str, Any],
    gradient: Gradient,
    index_dims: int | None,
) -> _Cause | None:
    follower, grad = member.follower, member.param.grad
    if gradient.ids is None:
        if follower.looked_up or follower.table:
            return _Cause(follower.whole_use or _DENSE.text)
        if member.is_small(group):
            return _SMALL
        # One that was frozen, or has just got `auto_sparse`, has not been watched yet.
        return _NOT_LOOKED_UP if follower.watched or not member.on_trial else _DENSE
    if isinstance(grad, RowGradient) and grad.cause:
        return _Cause(grad.cause)
    if not group["catch_up"]:
        return None
    if member.is_small(group):
        return _SMALL
    if index_dims != 1:
        return _Cause("its gradient lists single elements")
    if follower.whole_use and member.usage.streak:
        return _Cause(follower.whole_use)  # a lazy step and a flush cost more than a dense step
    if text := follower.why_it_must_stay_current(state):
        return _Cause(text)
    if group["auto_sparse"] and gradient.ids.numel() * _ROWS_PER_ID > len(member.param):
        return _MOSTLY_LISTED
    return None


def _dense(member: Member, gradient: Gradient) -> torch.Tensor:
    grad: Any = member.param.grad
    if gradient.ids is None:
        return gradient.vectors
    if grad.is_sparse:
        if gradient.ids.numel() and _bad_entry(grad) is not None:
            raise _id_error(member)
        grad = sparse.summed(grad) if grad.dtype != gradient.sum_dtype else grad
    return grad.to_dense()  # type: ignore[no-any-return]


def _count(member: Member, rule: spec.Rule, cause: _Cause | None) -> None:
    usage, follower = member.usage, member.follower
    if cause:
        usage.dense_steps, usage.cause = usage.dense_steps + 1, cause.text
    else:
        usage.lazy_steps += 1
    if follower.watched or (cause and cause.avoidable):
        visited = cause.avoidable if cause else follower.whole_use and rule.catch_up
        usage.streak, follower.whole_use = usage.streak + 1 if visited else 0, None
        if cause is _NOT_LOOKED_UP:
            member.on_trial = False
            follower.watch([])


def _bad_entry(grad: torch.Tensor) -> list[int] | None:
    """The index of the first entry of a sparse gradient that is out of range."""
    indices = internals.indices(grad)
    sizes = indices.new_tensor(grad.shape[: len(indices)])[:, None]
    bad = indices[:, ((indices < 0) | (indices >= sizes)).any(0)]
    return bad[:, 0].tolist() if bad.numel() else None


def _id_error(member: Member) -> IndexError:
    grad: Any = member.param.grad
    index = _bad_entry(grad) if grad.is_sparse else None
    which = f"id {', '.join(map(str, index))}, which" if index else "an id that"
    return IndexError(
        f"The gradient of the {member.label} lists {which} is out of range. Check the ids against "
        "the table's size. Nothing was updated."
    )
