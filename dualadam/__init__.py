"""Lazy optimizers for embedding tables, with one definition for PyTorch and Keras.

`install()` speeds up the optimizers of a whole program, and `uninstall()` undoes that. For the
optimizers themselves, import `dualadam.torch` or `dualadam.tf`. `Rule`, `Moment` and `xp` are for
writing a rule of your own.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dualadam.installation import install, uninstall
    from dualadam.spec.namespace import xp
    from dualadam.spec.rules.base import Moment, Rule

__version__ = "0.4.0"
__all__ = ["Moment", "Rule", "install", "uninstall", "xp"]

_MODULES = {
    "Moment": "spec.rules.base",
    "Rule": "spec.rules.base",
    "install": "installation",
    "uninstall": "installation",
    "xp": "spec.namespace",
}


def __getattr__(name: str) -> Any:
    """The spec imports NumPy, which must wait: a script may set its threads before it imports it.

    The command's own process needs none of these, and starts sooner without them.
    """
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"dualadam.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
