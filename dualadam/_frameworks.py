"""Importing the frameworks, with clear errors."""

import importlib
import importlib.metadata
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import NoReturn


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which of dualadam's extras brings it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module.partition(".")[0]:
            raise
        raise ModuleNotFoundError(
            f"This part of dualadam needs `{error.name}`, which is not installed. Install it, or "
            f'run `pip install ".[{extra}]"` in a clone of dualadam.',
            name=error.name,
        ) from None


def raising_for(
    names: Collection[str], package: str, error: Exception
) -> Callable[[str], NoReturn]:
    """A `__getattr__` for a package that could not import these names, because of `error`."""

    def get_attribute(name: str) -> NoReturn:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if isinstance(error, ImportError):
            raise error
        raise ImportError(f"`{package}.{name}` could not be loaded: {error}") from error

    return get_attribute


def load_triton_before_tensorflow() -> None:
    """TensorFlow 2.20 and 2.21 kill the process if Triton 3.7 or later is loaded after them."""
    if "tensorflow" not in sys.modules and _clash():
        importlib.import_module("triton")


def refuse_triton_after_tensorflow() -> None:
    """Making any torch optimizer loads Triton."""
    if sys.modules.get("tensorflow") and "triton" not in sys.modules and _clash():
        raise ImportError(
            "TensorFlow 2.20 and 2.21 kill the process when torch loads Triton after them. Put "
            "`import triton` before the import of TensorFlow or Keras, or upgrade to "
            "TensorFlow 2.22."
        )


def _clash() -> bool:
    tensorflow = max(map(_release, ("tensorflow", "tensorflow-cpu")))
    return (2, 20) <= tensorflow < (2, 22) and _release("triton") >= (3, 7)


def _release(package: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, importlib.metadata.version(package).split(".")[:2]))
    except importlib.metadata.PackageNotFoundError:
        return ()
