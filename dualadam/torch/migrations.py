"""Opening the pickles of earlier releases, which name their classes by their module."""

from typing import Any

import torch

from dualadam.torch.bags import EmbeddingBags
from dualadam.torch.distributed.parallel import Exchange, WithoutTables
from dualadam.torch.distributed.shard_lookups import ShardedForward

# `old_modules` finds these classes here.
__all__ = ["EmbeddingBags", "ShardedForward", "WithoutTables"]


class _Hooks:
    """Release 0.1 hooked attached layers with this."""

    def before_forward(self, *_: object) -> None:
        pass

    __call__ = before_forward


class _TablesOnly(torch.nn.Module):
    """Up to release 0.2, `data_parallel` returned this for a model with no dense parameter."""

    module: torch.nn.Module

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.module(*args, **kwargs)

    # DDP's method only flips a flag, so it works on any module.
    no_sync = torch.nn.parallel.DistributedDataParallel.no_sync


class _Exchange(Exchange):
    """The exchange of releases 0.1 and 0.2. Its wrapper may be a `_TablesOnly`, with no reducer."""

    def after_forward(self, wrapper: Any, inputs: object, output: object) -> None:
        if not isinstance(wrapper, _TablesOnly):
            super().after_forward(wrapper, inputs, output)
        elif torch.is_grad_enabled():
            self.hook_parameters(wrapper)
            self.before_next_pass()
            if wrapper.require_backward_grad_sync:
                self.arm([])


_Hooks.__module__ = "dualadam.torch.catch_up"
_Exchange.__module__ = "dualadam.torch.parallel"
_TablesOnly.__module__ = "dualadam.torch.parallel"
