"""Under `catch_up` or `auto_sparse`: which parameters to watch, and which get a dense step.

Under catch-up a dense step gives the same result, so a table takes one whenever that is faster, or
whenever it could be read unseen.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch

from dualadam.kernels.gradient import Gradient
from dualadam.torch import guard, watch
from dualadam.torch.catch_up import CANNOT_CAPTURE, Follower
from dualadam.torch.row_gradient import RowGradient

# What a lazy step costs on a CPU, in elements of a dense step: see the benchmark `no_gain`.
COST_PER_GROUP = 3 * 2**19  # mostly for the history, which its tables share
COST_PER_TABLE = 2**18
COST_PER_ELEMENT = 6  # of the rows that ids list


class Cause(NamedTuple):
    """Why a step visits a whole parameter."""

    text: str
    avoidable: bool = True  # if so, it draws a warning when it recurs


DENSE = Cause("its gradient is dense", False)
_NOT_LOOKED_UP = Cause("it is not looked up", False)
_L2_DECAY = Cause("its group has L2 weight decay, which reaches every row", False)
_SMALL = Cause("it is small, so a dense step is faster", False)
_MOSTLY_LISTED = Cause("the batch is large for it, so a dense step is faster", False)


def follow_options(follower: Follower, group: dict[str, Any]) -> None:
    """Under `auto_sparse`, watch the parameter, to find out whether it is looked up."""
    follower.wants_row_gradients, param = bool(group.get("auto_sparse")), follower.param
    follower.may_fall_behind = bool(group.get("catch_up"))
    # `torch.utils.swap_tensors` takes its class away, so go by that.
    if (
        not follower.wants_row_gradients
        or not follower.on_trial
        or follower in watch.watchers_of(param)
    ):
        return
    if param.dim() and not _always_dense(param, group) and watch.can_watch(param):
        with watch.Exclusive():
            follower.watch(follower.watched or [param])


def has_l2_decay(group: dict[str, Any]) -> bool:
    return bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")


def _always_dense(param: torch.Tensor, group: dict[str, Any]) -> Cause | None:
    if not (group.get("catch_up") and group.get("auto_sparse")):
        return None
    return _L2_DECAY if has_l2_decay(group) else _SMALL if _is_small(param, group) else None


def _is_small(param: torch.Tensor, group: dict[str, Any]) -> bool:
    if not COST_PER_TABLE <= (size := param.numel()) < COST_PER_GROUP:
        return size < COST_PER_TABLE
    sizes = (x.numel() for x in group["params"] if not torch.nn.parameter.is_lazy(x))
    totals = itertools.accumulate(size for size in sizes if size >= COST_PER_TABLE)
    return all(total < COST_PER_GROUP for total in totals)


def before_step(
    follower: Follower, group: dict[str, Any], state: dict[str, Any], gradient: Gradient, dims: Any
) -> Cause | None:
    """Check the parameter. If its step is not to be lazy, say why."""
    if group["catch_up"] and (gradient.ids is not None or follower.table):
        if gradient.ids is not None and guard.was_captured(follower.param.grad):  # type: ignore[arg-type]
            raise RuntimeError(CANNOT_CAPTURE)
        follower.take_turn()
    for other in watch.watchers_of(follower.param):
        if other is not follower:
            other.before_whole_use("another optimizer's step")
    if follower.watched:
        follower.check_for_unseen_writes()
        follower.check_for_unseen_reads()
    if gradient.ids is None:
        cause: Cause | None = _why_the_gradient_is_dense(follower, group)
    else:
        cause = _why_not_lazy(follower, group, state, gradient.ids.numel(), dims)
    if cause not in (_SMALL, _L2_DECAY):
        follow_options(follower, group)
    if cause and cause.avoidable:
        follower.usage.warn_if_recurring(cause.text)
    return cause


def _why_the_gradient_is_dense(follower: Follower, group: dict[str, Any]) -> Cause:
    if follower.looked_up or follower.table:
        return Cause(follower.whole_use or DENSE.text)
    if cause := _always_dense(follower.param, group):
        return cause
    # One that was frozen, or has just got `auto_sparse`, has not been watched yet.
    return _NOT_LOOKED_UP if follower.watched or not follower.on_trial else DENSE


def _why_not_lazy(
    follower: Follower, group: dict[str, Any], state: dict[str, Any], entries: int, index_dims: int
) -> Cause | None:
    param = follower.param
    if isinstance(grad := param.grad, RowGradient) and grad.cause:
        return Cause(grad.cause)
    if not group["catch_up"]:
        return None
    if cause := _always_dense(param, group):
        return cause._replace(avoidable=cause is _L2_DECAY)  # that was added after `lazify` warned
    if index_dims != 1:
        return Cause("its gradient lists single elements")
    if follower.whole_use and follower.usage.streak:
        return Cause(follower.whole_use)  # a lazy step and a flush cost more than a dense step
    if text := follower.why_it_must_stay_current(state):
        return Cause(text)
    cost = COST_PER_TABLE + COST_PER_ELEMENT * entries * math.prod(param.shape[1:])
    if group["auto_sparse"] and cost > param.numel():
        return _MOSTLY_LISTED
    return None


def after_step(follower: Follower, cause: Cause | None, catches_up: bool) -> None:
    visited_whole = cause.avoidable if cause else follower.whole_use and catches_up
    follower.usage.streak = follower.usage.streak + 1 if visited_whole else 0
    follower.whole_use = None
    if cause is _NOT_LOOKED_UP and follower.on_trial and guard.was_in_backward(follower.param):
        follower.on_trial = False
        follower.watch([])
