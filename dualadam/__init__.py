"""Lazy optimizers for embedding tables, with one definition for PyTorch and Keras.

`install()` speeds up the optimizers of a whole program, and `uninstall()` undoes that. For the
optimizers themselves, import `dualadam.torch` or `dualadam.tf`. `Rule`, `Moment` and `xp` are for
writing a rule of your own.
"""

import importlib
from typing import TYPE_CHECKING, Any

from dualadam.run import install, uninstall

if TYPE_CHECKING:
    from dualadam.spec.namespace import xp
    from dualadam.spec.rules.base import Moment, Rule

__version__ = "0.4.0"
__all__ = ["Moment", "Rule", "install", "uninstall", "xp"]


def __getattr__(name: str) -> Any:
    """These import NumPy, which must wait: a script may set its threads before it imports it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "namespace" if name == "xp" else "rules.base"
    return getattr(importlib.import_module(f"dualadam.spec.{module}"), name)
