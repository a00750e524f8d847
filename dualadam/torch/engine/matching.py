"""Under `lazify`: whether our step equals the stock one, for an optimizer, a group and a table."""

import functools
from collections.abc import Mapping

import torch
from torch.optim import Optimizer

from dualadam import spec
from dualadam.kernels import choice
from dualadam.kernels.contract import cuda
from dualadam.torch._private import internals
from dualadam.torch.core import groups, prices
from dualadam.torch.core.aliases import why_untrackable
from dualadam.torch.core.groups import Group, Settings
from dualadam.torch.core.prices import Effort
from dualadam.torch.core.table import Table
from dualadam.torch.engine import stock, stock_code


class Matcher:
    """For one optimizer, which steps with the code of the stock class `kind`."""

    def __init__(self, optimizer: Optimizer, kind: type) -> None:
        self.kind = kind
        self._patched = f"the step of {type(optimizer).__name__} was patched after it was made"
        # SparseAdam's step is lazy by itself, so its tables need no catch-up and no tracking.
        self.is_sparse_adam = kind.__name__ == stock_code.SPARSE_ADAM
        self._defaults = optimizer.defaults
        names = stock.option_names(kind)
        self.cache = groups.SettingsCache(
            names, functools.partial(_settings_for, self.kind, self._defaults)
        )
        self._parts_of_step: list[object] = []  # as they were when last found to be torch's

    def options(self, group: Group) -> Mapping[str, object]:
        """`group` in the words of our own optimizers."""
        return stock.as_our_options(self.kind, self._defaults, group)

    def match(self, group: Group) -> Settings | str:
        """The settings under which our step equals the stock one, or else why there are none."""
        try:
            settings = self.cache.read(group)
            # A capturable rate may be on the GPU, and checking it would wait for the device.
            if not settings.kernel.capturable:
                spec.check_learning_rate(group["lr"])
        except (ValueError, KeyError, TypeError) as error:
            return str(error).rstrip(".")
        return settings

    def effort(self, group: Group) -> Effort | None:
        """What the stock step and ours have to do. None if ours is always the faster."""
        if self.is_sparse_adam:
            return None
        match = self.match(group)
        if isinstance(match, str):
            return prices.USUAL_EFFORT
        slots = len(match.rule.moments())
        return prices.effort_of(match, stock.effort_of(self.kind, group, slots))

    def obstacle(self, optimizer: Optimizer) -> str | None:
        """Why no table can take our step this time, if none can."""
        parts = stock_code.parts_of_step(type(optimizer), self.kind)
        if parts != self._parts_of_step:
            if stock_code.class_with_step_of(type(optimizer)) is not self.kind:
                return self._patched
            self._parts_of_step = parts
        if stock_code.GATHERING in vars(optimizer):
            return self._patched
        if self.is_sparse_adam and not all(map(_suits_sparse_adam, optimizer.param_groups)):
            return "SparseAdam has been given a dense gradient"  # and is about to say so
        if internals.is_intercepted():
            return "its step is being traced, or runs under a dispatch mode"
        if cuda.is_capturing() and getattr(optimizer, "found_inf", None) is not None:
            return "a CUDA graph cannot skip a lazy step for GradScaler"
        return None


def _suits_sparse_adam(group: Group) -> bool:
    return all(x.grad is None or x.grad.is_sparse for x in group["params"])


def _settings_for(kind: type, defaults: Mapping[str, object], group: Group) -> Settings:
    options = stock.as_our_options(kind, defaults, group)
    for name in stock.option_names(kind):
        if name not in options and group.get(name):
            raise ValueError(f"its group has {name}={group[name]!r}, which catch-up lacks")
    return groups.read(stock.MATCHES[kind].rule_type, options)


def objection_to(table: Table, group: Group) -> str | None:
    """Why our step would not give the stock result for this very table, if it would not."""
    param = table.param
    if param.dtype not in (torch.float32, torch.float64):
        return f"it is {param.dtype}, and dualadam's step cannot round as the stock step does"
    if not (param.is_cpu or param.is_cuda) or param.layout is not torch.strided:
        return f"there is no fused kernel for a {param.layout} tensor on {param.device}"
    if group.get("capturable") and not choice.can_load("triton", param.device):
        return "capturable=True needs the Triton kernel, which cannot run on its device"
    return why_untrackable([param])
