"""From a parameter to its layer and its name, which the parameter itself does not know.

Modules are noted, weakly, as they get a parameter or a child. This imports only torch, so that
`install` can start it before a program builds its model.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from dualadam import patching
from dualadam.patches import for_torch

_modules: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()
_hooks: list[RemovableHandle] = []
# Each is called when there may be a table that no optimizer holds.
listeners: set[Callable[[], None]] = set()


def note(module: nn.Module, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    _modules[id(module)] = module
    if is_embedding(module):
        announce_free_table()


def announce_free_table() -> None:
    """An embedding layer has a new weight, or an optimizer has let go of one."""
    for listener in list(listeners):
        listener()


def is_embedding(module: nn.Module) -> TypeGuard[nn.Embedding | nn.EmbeddingBag]:
    """Those of torch, and `EmbeddingBags`, which has a tuple of heights."""
    is_stock = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    return is_stock or type(vars(module).get("num_embeddings")) is tuple


def embedding_layers() -> list[nn.Embedding | nn.EmbeddingBag]:
    return list(filter(is_embedding, list(_modules.values())))


def weight_of(layer: nn.Module) -> Any:
    """Its parameter of that name. The attribute could compute a parametrization."""
    return _own(layer, "_parameters").get("weight")


def names(params: Sequence[torch.Tensor]) -> dict[int, str]:
    """By id, what `named_parameters()` of the outermost module calls each parameter, if any."""
    wanted = set(map(id, params))
    owners = {}
    parents = {}
    for module in reversed(list(_modules.values())):  # so that the earliest holder counts
        for name, param in _own(module, "_parameters").items():
            if id(param) in wanted:
                owners[id(param)] = id(module), name
        for name, child in _own(module, "_modules").items():
            parents[id(child)] = id(module), name
    result = {}
    for key, (holder, name) in owners.items():
        seen = {holder}
        while holder in parents and parents[holder][0] not in seen:
            holder, prefix = parents[holder]
            name = f"{prefix}.{name}"
            seen.add(holder)
        result[key] = name
    return result


def all_tensors() -> list[torch.Tensor]:
    """The parameters and buffers of all modules."""
    kinds = "_parameters", "_buffers"
    held = (_own(module, kind).values() for module in list(_modules.values()) for kind in kinds)
    return [tensor for tensors in held for tensor in tensors if tensor is not None]


def _own(module: nn.Module, kind: str) -> dict[str, Any]:
    """A scripted module has objects of another type there, and one in the making has none."""
    found = vars(module).get(kind)
    return dict(found) if isinstance(found, dict) else {}


def note_copies() -> None:
    """A module that is copied or unpickled gets its contents where torch has no hook."""
    for_torch.MODULE_SETSTATE.apply(_noting)


def _noting(set_state: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_state)
    def set_state_and_note(module: nn.Module, state: object) -> None:
        set_state(module, state)
        note(module)

    return set_state_and_note


def start() -> None:
    """Note each module from now on, through torch's public hooks."""
    if not _hooks:
        _hooks.append(nn.modules.module.register_module_parameter_registration_hook(note))
        _hooks.append(nn.modules.module.register_module_module_registration_hook(note))
        patching.before_undoing(_stop)


def _stop() -> None:
    listeners.clear()
    while _hooks:
        _hooks.pop().remove()
