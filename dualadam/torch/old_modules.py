"""The modules of earlier releases that their pickles name. `migrations` has the classes."""

import functools
import importlib
import sys
import types

# For each such module and each of its classes, the name that `migrations` has for that class.
_CLASSES = {
    "catch_up": {"_Hooks": "_Hooks"},
    "parallel": {
        "_Exchange": "_Exchange",
        "_TablesOnly": "_TablesOnly",
        "_WithoutTables": "WithoutTables",
    },
    "shard_lookups": {"ShardedForward": "ShardedForward"},
    "tables.bags": {"EmbeddingBags": "EmbeddingBags"},
}


def register() -> None:
    for name, classes in _CLASSES.items():
        module = types.ModuleType(f"dualadam.torch.{name}")
        vars(module)["__getattr__"] = functools.partial(_find, classes)
        sys.modules[module.__name__] = module


def _find(classes: dict[str, str], name: str) -> object:
    if name not in classes:
        raise AttributeError(name)
    return getattr(importlib.import_module("dualadam.torch.migrations"), classes[name])
