"""Recording the step of a stock optimizer under `fused=True`, which is a single operator.

torch's own code for the same step without that option calls operators that can be recorded.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.optim.adagrad import adagrad
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from dualadam.torch._private import internals
from dualadam.torch._private.dispatch import Operator

# Each function below takes the operator's lists, for the tables alone, and its options.
Lists = Sequence[list[Tensor]]
Options = Mapping[str, Any]  # torch's schema gives each its type
_UNFUSED = {"foreach": False, "fused": False}


def _adam(lists: Lists, options: Options) -> None:
    params, grads, averages, squares, largest, counts = lists
    adam(params, grads, averages, squares, largest, _earlier(counts), **options)


def _adamw(lists: Lists, options: Options) -> None:
    _adam(lists, {**options, "decoupled_weight_decay": True})


def _adagrad(lists: Lists, options: Options) -> None:
    params, grads, sums, counts = lists
    adagrad(params, grads, sums, _earlier(counts), **options)


def _sgd(lists: Lists, options: Options) -> None:
    params, grads, momenta = lists
    options = {name: x for name, x in options.items() if name != "is_first_step"}
    given: list[Tensor | None] = [*momenta] if momenta else [None] * len(params)
    sgd(params, grads, given, **options)


def _earlier(counts: list[Tensor]) -> list[Tensor]:
    """The fused step has counted itself already, and the other one will."""
    return [count.cpu() - 1 for count in counts]


_BY_NAME = {"adam": _adam, "adamw": _adamw, "adagrad": _adagrad, "sgd": _sgd}
STEPS = {func: step for name, step in _BY_NAME.items() for func in internals.fused_steps(name)}


def step_unfused(
    func: Operator,
    args: Sequence[Any],
    kwargs: Options,
    is_recorded: Callable[[Tensor], bool],
) -> object:
    """Take the step, or return NotImplemented if no table is left to record."""
    options = {name: x for name, x in kwargs.items() if x is not None}
    are_recorded = list(map(is_recorded, args[0]))
    # Under GradScaler, only the device knows whether the step is to be skipped.
    is_special = options.keys() & {"grad_scale", "found_inf"} or options.get("is_first_step")
    if is_special or not any(are_recorded):
        return NotImplemented

    def lists(wanted: bool) -> Lists:
        return [
            [x for x, y in zip(each, are_recorded, strict=False) if y is wanted] for each in args
        ]

    if not all(are_recorded):
        func(*lists(False), **kwargs)
    STEPS[func](lists(True), options | _UNFUSED | {"lr": float(options["lr"])})
    return None
