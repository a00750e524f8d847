"""Which embedding layers hold a parameter, so that `resize` can update them.

A parameter does not know its layers. So they are noted, weakly, as they get their weight.
"""

import weakref
from typing import Any

import torch
from torch import nn

_kinds: list[type] = []
_layers: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def note(module: Any, *_: Any) -> None:
    if isinstance(module, tuple(_kinds)):
        _layers[id(module)] = module


def holding(param: torch.Tensor) -> list[Any]:
    return [x for x in list(_layers.values()) if getattr(x, "weight", None) is param]


def remember_instances_of(kind: Any) -> None:
    def set_state(module: nn.Module, state: Any) -> None:
        """A layer that is copied or unpickled gets its weight here, where torch has no hook."""
        super(kind, module).__setstate__(state)
        note(module)

    _kinds.append(kind)
    kind.__setstate__ = set_state


remember_instances_of(nn.Embedding)
remember_instances_of(nn.EmbeddingBag)
nn.modules.module.register_module_parameter_registration_hook(note)
