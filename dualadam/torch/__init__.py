"""Lazy optimizers for PyTorch."""

import importlib
from typing import TYPE_CHECKING

from dualadam._frameworks import refuse_triton_after_tensorflow, require

refuse_triton_after_tensorflow()
require("torch", extra="torch")

from dualadam import switch, torch_layers
from dualadam.torch import old_modules
from dualadam.torch.lazify import lazify

if TYPE_CHECKING:
    from dualadam.torch.bags import EmbeddingBags
    from dualadam.torch.custom import optimizer_for
    from dualadam.torch.distributed.parallel import data_parallel
    from dualadam.torch.gradients.clipping import (
        clip_grad_norm_,
        clip_grad_value_,
        enable_sparse_clipping,
    )
    from dualadam.torch.gradients.restricting import restrict_grad_
    from dualadam.torch.optimizers import (
        LazyAdagrad,
        LazyAdam,
        LazyAdamax,
        LazyAdamW,
        LazyFtrl,
        LazyLion,
        LazyMomentum,
        LazyQHM,
        LazyRMSprop,
        LazySGD,
    )

__all__ = [
    "EmbeddingBags",
    "LazyAdagrad",
    "LazyAdam",
    "LazyAdamW",
    "LazyAdamax",
    "LazyFtrl",
    "LazyLion",
    "LazyMomentum",
    "LazyQHM",
    "LazyRMSprop",
    "LazySGD",
    "clip_grad_norm_",
    "clip_grad_value_",
    "data_parallel",
    "enable_sparse_clipping",
    "lazify",
    "optimizer_for",
    "restrict_grad_",
]

# The module of each name that is not an optimizer class.
_MODULES = {
    "EmbeddingBags": "bags",
    "clip_grad_norm_": "gradients.clipping",
    "clip_grad_value_": "gradients.clipping",
    "data_parallel": "distributed.parallel",
    "enable_sparse_clipping": "gradients.clipping",
    "optimizer_for": "custom",
    "restrict_grad_": "gradients.restricting",
}


def __getattr__(name: str) -> object:
    """These need private parts of torch. If one of those has moved, `lazify` must still import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name, 'optimizers')}")
    globals()[name] = found = getattr(module, name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


old_modules.register()
if not switch.is_off():
    torch_layers.start()
