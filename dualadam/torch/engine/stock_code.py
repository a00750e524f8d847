"""Telling whether an optimizer steps with torch's own code, whatever a program has patched.

A name such as `torch.optim.Adam` says nothing, since a program can rebind it. So each function of
the step is judged by the module that it was written in, and by the name that it has there.
"""

import functools
import inspect
import sys
from collections.abc import Callable

from torch.optim import Optimizer

SPARSE_ADAM = "SparseAdam"
# AdamW is a subclass with Adam's step.
KNOWN = "Adam", "Adamax", "RMSprop", "Adagrad", "SGD", SPARSE_ADAM
# The method with which each of these but the last gathers the parameters that are to take a step.
GATHERING = "_init_group"


def torch_class(name: str) -> type[Optimizer] | None:
    """The class that torch has defined under one of the `KNOWN` names."""
    origin = _module_of(name), name
    return next(
        (x for x in Optimizer.__subclasses__() if (x.__module__, x.__name__) == origin), None
    )


def class_with_step_of(kind: type) -> type | None:
    """The known class whose very code `kind` steps with, if there is one."""
    for name in KNOWN:
        methods = ("step",) if name == SPARSE_ADAM else ("step", GATHERING)
        module = _module_of(name)
        if all(_is_stock(getattr(kind, x, None), module, f"{name}.{x}") for x in methods):
            return torch_class(name) if _has_stock_helpers(name) else None
    return None


def parts_of_step(kind: type, stock: type) -> list[object]:
    """All that `class_with_step_of` looks at. While this stays the same, so does its answer."""
    module = sys.modules[_module_of_helpers(stock.__name__)]
    return [getattr(kind, "step", None), getattr(kind, GATHERING, None), *vars(module).values()]


def bare_step(kind: type[Optimizer]) -> Callable[..., object]:
    """The step of a known class without its wrappers, so that it runs no hook."""
    step: Callable[..., object] = inspect.unwrap(kind.step)
    return step


def _module_of(name: str) -> str:
    return "torch.optim.sparse_adam" if name == SPARSE_ADAM else f"torch.optim.{name.lower()}"


@functools.cache
def _module_of_helpers(name: str) -> str:
    return "torch.optim._functional" if name == SPARSE_ADAM else _module_of(name)


def _has_stock_helpers(name: str) -> bool:
    """Those are the functions that do the arithmetic, such as `adam` and `_fused_adam`."""
    module = _module_of_helpers(name)
    ending = _module_of(name).rpartition(".")[2]
    names = vars(sys.modules[module])
    return all(_is_stock(x, module, key) for key, x in names.items() if key.endswith(ending))


def _is_stock(function: object, module: str, qualified_name: str) -> bool:
    while _is_torchs_wrapper(function):
        function = function.__wrapped__  # type: ignore[attr-defined]
    return _origin(function) == (module, qualified_name)


def _is_torchs_wrapper(function: object) -> bool:
    """torch wraps a step for its hooks, and to keep its compiler out. Compiling it is a patch."""
    module, name = _origin(function)
    is_compiled = "compile" in name or "DynamoContext" in name
    return hasattr(function, "__wrapped__") and module.startswith("torch.") and not is_compiled


def _origin(function: object) -> tuple[str, str]:
    """Its module and its name. `functools.wraps` would give it those of another function."""
    if not inspect.isfunction(function):
        return "", ""
    return function.__globals__.get("__name__", ""), function.__code__.co_qualname
