"""Deciding how one parameter takes a step, and reusing that decision while nothing has changed.

The decision takes far longer than a small step. So a member keeps its `routine`: the facts on which
the last one rested, if that step was an ordinary one. Most steps only compare those facts.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.executor import Update
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch._private import internals
from dualadam.torch.gradients import guard, sparse
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.gradients.views import View
from dualadam.torch.step import laziness
from dualadam.torch.step.groups import Settings
from dualadam.torch.step.member import Binding, Executors, Form, Member
from dualadam.torch.tables.snapshot import Undo
from dualadam.torch.tables.tensor import TableTensor

Group = dict[str, Any]
_LASTING_CAUSES = None, laziness.DENSE, laziness.NOT_LOOKED_UP, laziness.SMALL


@dataclasses.dataclass(slots=True, eq=False)
class Move(Update):
    """One parameter's share of a step, with what the optimizer records once it is taken."""

    group: Group
    member: Member
    binding: Binding
    state: dict[str, Any]
    cause: laziness.Cause | None  # of its being dense
    is_routine: bool
    penalty: Penalty | None = None  # which the kernel adds to the gradient
    step: int = 0
    undo: Undo | None = None  # for the penalty's snapshot of the weights


_UNSET: Any = None  # a move's coefficients, until the number of its step is known


def as_before(
    member: Member, group: Group, settings: Settings, state: dict[str, Any], grad: Any
) -> Move | None:
    """The move, if the member's routine still holds."""
    facts, cause, most_ids = member.routine
    binding: Any = member.binding
    if not binding or binding.settings is not settings:
        return None
    index_dims: int | None
    if type(grad) is RowGradient:
        contents = grad.contents
        if contents.penalty or contents.captured or contents.dense is not contents.fill:
            return None
        index_dims, gradient = 1, grad.entries()
    elif type(grad) is not Tensor:
        return None
    elif grad.is_sparse:
        gradient = sparse.read(grad, index_dims := grad.sparse_dim())
    else:
        index_dims, gradient = None if grad.layout is torch.strided else -1, Gradient(None, grad)
    if (index_dims, gradient.vectors.dtype, grad.shape, grad.device, False) != binding.form:
        return None
    if facts != member.facts(state) or (most_ids is not None and gradient.ids.numel() > most_ids):  # type: ignore[union-attr]
        return None
    tracker, table = member.tracker, binding.table
    if tracker.stream is not None:
        if cuda.is_capturing() or guard.was_captured(grad):
            return None
        tracker.take_turn()
    if table.lag:
        table = tracker.last.table  # type: ignore[union-attr]
    return Move(table, gradient, _UNSET, 0, group, member, binding, state, cause, True)


def keep_routine(move: Move) -> None:
    """After a step that was decided anew: let the next one be the same, if that can be right."""
    member, binding = move.member, move.binding
    settings, is_dense = binding.settings, move.gradient.ids is None
    is_usual = not (move.penalty or settings.kernel.capturable)
    # Only the fused kernels go by a table's record, and need none of its tensors.
    is_usual &= binding.executor.name != "eager" and member.param is member.whole
    if is_usual and move.cause in _LASTING_CAUSES and not member.usage.streak:
        most_ids = None if is_dense else laziness.most_ids(member, settings)
        member.routine = member.facts(move.state), move.cause, most_ids


def anew(
    member: Member, group: Group, settings: Settings, state: dict[str, Any], executors: Executors
) -> Move:
    param, rule, member.routine = member.param, settings.rule, None
    grad: Any = param.grad
    cause = penalty = None
    if grad.is_sparse:
        gradient = sparse.read(grad, index_dims := grad.sparse_dim())
    elif type(grad) is RowGradient:
        penalty = grad.contents.penalty and laziness.penalty_of(member, settings)
        index_dims, gradient = 1, grad.entries() if penalty else grad.rows()
    elif grad.layout is torch.strided:
        grad = grad.made_real("step") if isinstance(grad, View) else grad
        index_dims, gradient, cause = None, Gradient(None, grad), laziness.DENSE
    else:
        raise TypeError(
            f"The gradient of the {member.usage.label} has layout {grad.layout}. Convert it with "
            "`.to_sparse_coo()` or `.to_dense()`."
        )
    if settings.auto_sparse or rule.catch_up or isinstance(param, TableTensor):
        cause = laziness.before_step(member, settings, state, gradient, index_dims)
        if cause and rule.catch_up and index_dims is not None:
            index_dims = penalty = None
            gradient = Gradient(None, _dense(member, gradient))
    dtype = gradient.vectors.dtype
    form = Form(index_dims, dtype, grad.shape, grad.device, bool(penalty))
    table = member.table_for(binding := member.bind(settings, state, form, executors), state)
    return Move(table, gradient, _UNSET, 0, group, member, binding, state, cause, False, penalty)


def _dense(member: Member, gradient: Gradient) -> Tensor:
    grad: Any = member.param.grad
    if type(grad) is RowGradient and grad.contents.penalty:
        return grad.filled_in("a penalty")  # or it would have to copy the weights too
    if grad.is_sparse and cuda.is_gpu(grad.device) and grad.sparse_dim() == 1:
        dense = torch.zeros(grad.shape, dtype=gradient.sum_dtype, device=grad.device)
        return sums.add_to(gradient, dense).to(grad.dtype)  # which never waits
    if grad.is_sparse and _bad_index(grad) is not None:
        raise id_error(member)
    if grad.is_sparse and grad.dtype != gradient.sum_dtype:
        grad = sparse.summed(grad)
    return grad.to_dense()  # type: ignore[no-any-return]


def _bad_index(grad: Tensor) -> list[int] | None:
    """The index of the first entry of a sparse gradient that is out of range."""
    indices = internals.indices(grad)
    sizes = indices.new_tensor(grad.shape[: len(indices)])[:, None]
    bad = indices[:, ((indices < 0) | (indices >= sizes)).any(0)]
    return bad[:, 0].tolist() if bad.numel() else None


class BadIdError(IndexError):
    """A gradient that the program has built has an id that its table lacks."""


def id_error(member: Member) -> BadIdError:
    grad: Any = member.param.grad
    index = _bad_index(grad) if grad.is_sparse else None
    which = f"id {', '.join(map(str, index))}, which" if index else "an id that"
    return BadIdError(
        f"The gradient of the {member.usage.label} has {which} is out of range. Check the ids "
        "against the table's size. Nothing was updated."
    )
