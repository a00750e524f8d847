"""Every optimizer class of torch, timm and pytorch-optimizer, each at its defaults."""

import importlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Iterable

import torch

Make = Callable[[Iterable[torch.nn.Parameter]], torch.optim.Optimizer]


def timm_optimizers() -> types.ModuleType:
    """`timm.optim` without timm's models, which need a torchvision that is built for this torch."""
    if "timm.optim" not in sys.modules:
        sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))
        sys.modules["timm.models"] = types.SimpleNamespace(group_parameters=None)
        importlib.import_module("timm.optim")
        del sys.modules["timm"], sys.modules["timm.models"]  # No other library is to find these.
    return sys.modules["timm.optim"]


def classes(library: str) -> dict[str, Make]:
    """Those that `library` defines itself, and that need nothing but parameters and a rate."""
    if library == "timm":
        module = timm_optimizers()
    else:
        module = importlib.import_module("torch.optim" if library == "torch" else library)
    found = {}
    for name, kind in sorted(vars(module).items()):
        is_optimizer = inspect.isclass(kind) and issubclass(kind, torch.optim.Optimizer)
        if is_optimizer and kind.__module__.startswith(library) and kind not in found.values():
            found[name] = kind
    return {name: _with_a_rate(kind) for name, kind in found.items()}


def _with_a_rate(kind: type[torch.optim.Optimizer]) -> Make:
    rate = inspect.signature(kind).parameters.get("lr")
    options = {"lr": 0.01} if rate and rate.default is rate.empty else {}

    def make(params: Iterable[torch.nn.Parameter]) -> torch.optim.Optimizer:
        optimizer = kind(list(params), **options)
        if hasattr(optimizer, "train"):  # Schedule-free optimizers insist on this.
            optimizer.train()
        return optimizer

    return make
