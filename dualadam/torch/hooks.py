"""Step hooks and profiling, paid for only when in use."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.optim import optimizer as torch_optimizer

Step = TypeVar("Step", bound=Callable[..., Any])


def observed_on_demand(step: Step) -> Step:
    """Stand in for the wrapper that torch puts around `step`, which costs as much as a small step.

    torch's own wrapper still runs whenever there is a hook or a profiler.
    """
    observed = torch.optim.Optimizer.profile_hook_step(step)
    try:
        before = torch_optimizer._global_optimizer_pre_hooks
        after = torch_optimizer._global_optimizer_post_hooks
        profiling = torch._C._autograd._profiler_enabled
    except AttributeError:
        return step  # a torch that has moved these wraps `step` as usual

    @functools.wraps(step)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = before or after or self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        # A subclass's own `step` has been wrapped already.
        if (hooks or profiling()) and type(self).step is wrapper:
            return observed(self, *args, **kwargs)
        return step(self, *args, **kwargs)

    wrapper.hooked = True  # type: ignore[attr-defined]
    return cast(Step, wrapper)
