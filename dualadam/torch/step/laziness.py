"""Under `catch_up` or `auto_sparse`: which parameters to track, and which get a dense step.

Under catch-up a dense step gives the same result, so a table takes one whenever that is faster, or
whenever it could be read unseen. Under `auto_sparse`, a parameter is tracked until a step shows
that it is not looked up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from dualadam import notices
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch._private import memory
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.penalty import Penalty
from dualadam.torch.gradients.row_gradient import Contents, RowGradient, wrap
from dualadam.torch.step import costs
from dualadam.torch.step.groups import Settings
from dualadam.torch.step.member import Member
from dualadam.torch.tables import borders
from dualadam.torch.tables.tensor import can_track
from dualadam.torch.tables.tracker import State, make_current, tracker_of

_PATIENCE = 5  # table-sized steps in a row before the warning; saving or evaluating causes one


class Cause(NamedTuple):
    """Why a step visits a whole parameter."""

    text: str
    avoidable: bool = True  # if so, it draws a warning when it recurs
    listens: bool = False  # whether the table must hear if the cause comes again


DENSE = Cause("its gradient is dense", False)
UNSEEN = "its gradient is dense, and is an older one, or comes from TorchScript or compiled code"
NOT_LOOKED_UP = Cause("it is not looked up", False)
SMALL = Cause("it is small, so a dense step is faster", False)
PENALIZED = "its penalty in the loss takes one pass over it at each step"
_MOSTLY_LISTED = Cause("the batch is large for it, so a dense step is faster", False)


def mark_small(members: Sequence[Member], ignores_costs: bool) -> None:
    are_small = costs.are_small([member.whole for member in members], ignores_costs)
    for member, is_small in zip(members, are_small, strict=True):
        member.is_small = is_small
        member.ignores_costs = ignores_costs


def most_ids(member: Member, settings: Settings) -> int | None:
    """The largest batch that is to get a lazy step, where a dense one has the same result."""
    if member.ignores_costs or not (settings.rule.catch_up and settings.auto_sparse):
        return None
    return costs.most_ids(member.param)


def follow(member: Member, settings: Settings) -> None:
    """Make the tracker act on the group's options as they are now."""
    tracker, rule = member.tracker, settings.rule
    if member.usage.given_up:
        return
    if rule.catch_up:
        borders.guard_all()
    tracker.wants_row_gradients, tracker.may_fall_behind = settings.auto_sparse, rule.catch_up
    tracker.is_capturable = settings.kernel.capturable
    if not settings.auto_sparse or member.usage.looked_up is False:
        return
    if rule.catch_up and member.is_small:
        tracker.release()
    elif tracker.state is State.PLAIN:
        track(member)


def track(member: Member) -> None:
    param = member.param  # a sharded layer gives row gradients by itself
    if member.usage.given_up:
        return
    is_trained = param.requires_grad and param.is_leaf  # a differentiable step makes it no leaf
    if param is member.whole and param.dim() and is_trained and can_track(param):
        borders.guard_all()
        member.guard()
        member.tracker.move_to(State.CURRENT)


def release_if_frozen(member: Member) -> None:
    if not (member.usage.looked_up or member.param.requires_grad):
        member.tracker.release()


def judge(member: Member, lists_rows: bool) -> None:
    """Decide whether a parameter with a gradient is looked up, if that can be told yet.

    A gradient that no use explains tells nothing: checkpoint tools step on zeros of their own.
    """
    usage = member.usage
    if lists_rows:
        usage.looked_up = True
    elif usage.looked_up is None and usage.differentiated_by:
        usage.looked_up = False
        member.tracker.release()


def penalty_of(member: Member, settings: Settings) -> Penalty | None:
    """The penalty in the parameter's gradient, if a lazy step can apply it."""
    grad = member.param.grad
    if type(grad) is not RowGradient or not (penalty := grad.contents.penalty):
        return None
    weights: Any = penalty.weights
    fits = settings.rule.catch_up and weights.is_current and weights.tracker is member.tracker
    return penalty if fits else None


def before_step(
    member: Member, settings: Settings, state: dict[str, Any], gradient: Gradient, dims: Any
) -> Cause | None:
    """Get the parameter ready for its step. If that is not to be lazy, say why."""
    param, tracker, usage = member.param, member.tracker, member.usage
    if tracker_of(param) is not tracker:
        make_current(param, "another optimizer's step")
        tracker.release()  # `torch.utils.swap_tensors` may have taken the link away
    if settings.rule.catch_up and (gradient.ids is not None or tracker.stream is not None):
        tracker.take_turn()
    if tracker.is_viewed:
        tracker.flush_if_viewed()
    if tracker.state is State.BEHIND and member.has_new_slots(state):
        tracker.forget_last_step()
    if not usage.looked_up:
        judge(member, lists_rows=gradient.ids is not None)
    if usage.read_by and not penalty_of(member, settings):
        usage.flushed_by = usage.flushed_by or usage.read_by
        usage.cause = usage.flushed_by
    follow(member, settings)
    cause = _why_dense(member, settings, state, gradient, dims)
    if cause and cause.avoidable and usage.streak + 1 >= _PATIENCE and not usage.warned:
        usage.warned = True
        notices.warn(
            f"dualadam visits all of the {usage.label} at every step: {cause.text}. The result is "
            "right, but its cost follows the table, not the batch. See `optimizer.report()`."
        )
    return cause


def _why_dense(
    member: Member, settings: Settings, state: dict[str, Any], gradient: Gradient, dims: Any
) -> Cause | None:
    param, tracker, usage, rule = member.param, member.tracker, member.usage, settings.rule
    if rule.catch_up and settings.auto_sparse and member.is_small:
        return SMALL
    if usage.given_up and (rule.catch_up or gradient.ids is None):
        return Cause(usage.given_up)
    if not usage.looked_up:
        return DENSE if usage.looked_up is None else NOT_LOOKED_UP
    if gradient.ids is None:
        avoidable = bool(usage.differentiated_by or member.tracker.state is not State.PLAIN)
        return Cause(usage.differentiated_by or UNSEEN, avoidable)
    if isinstance(grad := param.grad, RowGradient) and grad.contents.cause:
        return Cause(grad.contents.cause)
    if not rule.catch_up:
        return None
    if cuda.is_capturing() or (guard.was_captured(param.grad) and not tracker.is_capturable):  # type: ignore[arg-type]
        lag = member.binding and member.binding.table.lag
        if not (lag and lag.on_device and tracker.last and tracker.last.table.lag is lag):
            return Cause("a CUDA graph was captured before it had taken a lazy step")
    if dims != 1:
        return Cause("its gradient holds single elements")
    most = most_ids(member, settings)
    if most is not None and gradient.ids.numel() > most and not penalty_of(member, settings):
        return _MOSTLY_LISTED
    if member.tracker.state is not State.BEHIND:
        tensors = [param, *(x for x in state.values() if torch.is_tensor(x) and x.dim())]
        if not all(map(can_track, tensors)):
            return Cause(f"its class, {type(param).__name__}, has hooks of its own")
        if text := member.tracker.why_it_must_stay_current([x for x in tensors if not x.is_sparse]):
            return Cause(text)
    # If it is flushed at every step, a lazy step and a flush would cost more than a dense step.
    if usage.flushed_by and usage.streak and not member.ignores_costs:
        return Cause(usage.flushed_by, listens=True)
    return None


def after_step(member: Member, cause: Cause | None) -> None:
    usage = member.usage
    if cause and cause.text is UNSEEN:
        _let_gradient_shrink(member)
    visited_whole = cause.avoidable if cause else usage.flushed_by
    usage.streak = usage.streak + 1 if visited_whole else 0
    usage.start_step()


def _let_gradient_shrink(member: Member) -> None:
    """Under `zero_grad(set_to_none=False)`, a plain gradient would stay dense for good."""
    grad, tracker = member.param.grad, member.tracker
    is_lazy = tracker.may_fall_behind and tracker.wants_row_gradients
    if is_lazy and type(grad) is torch.Tensor and memory.holders(grad) == 1:
        member.param.grad = wrap(grad, Contents([], dense=grad.detach(), cause=UNSEEN))
