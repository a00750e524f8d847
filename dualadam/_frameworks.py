"""Importing the frameworks, with clear errors."""

import importlib
import importlib.util
from types import ModuleType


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
