"""The class of what `data_parallel` returns."""

from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel

from dualadam.torch._private import process_groups


class WithoutTables(DistributedDataParallel):
    def __init__(self, module: torch.nn.Module, **options: Any) -> None:
        with process_groups.with_a_parameter_for_ddp(module):
            super().__init__(module, **options)
        # Attributes are freed in order, and the group must outlive DDP's reducer. That would join
        # gloo's threads while holding the GIL, which they need to free our last messages.
        vars(self)["process_group"] = vars(self).pop("process_group")

    def __setstate__(self, state: dict[str, Any]) -> None:
        with process_groups.with_a_parameter_for_ddp(state["_modules"]["module"]):
            super().__setstate__(state)

    def join_hook(self, **kwargs: object) -> NoReturn:
        raise NotImplementedError(
            "join() cannot stand in for a rank's table gradients. Let a rank that has run out "
            "of data step on empty batches."
        )
