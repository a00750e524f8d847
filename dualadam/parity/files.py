"""Versioned safetensors files: arrays, and one JSON document that describes them."""

import contextlib
import json
import os
import pathlib
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualadam._frameworks import require

Path = str | os.PathLike[str]
VERSIONS = {"dualadam.optimizer": 1, "dualadam.trace": 1}


def save(path: Path, kind: str, content: Any, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write atomically: `path` holds the old file or the new one, whatever happens."""
    library = require("safetensors.numpy", extra="torch")
    metadata = {"format": kind, "version": str(VERSIONS[kind]), "content": json.dumps(content)}
    target = pathlib.Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        partial.touch()  # a missing folder then gets the usual error
        mode = partial.stat().st_mode
        library.save_file(
            {k: np.asarray(x, order="C") for k, x in arrays.items()}, partial, metadata
        )
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def load(path: Path, kind: str) -> Iterator[tuple[Any, dict[str, NDArray[Any]]]]:
    """The content and the arrays. What the caller then finds missing is reported as damage."""
    library = require("safetensors", extra="torch")
    with contextlib.suppress(ImportError):
        import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
    name = os.fspath(path)
    try:
        with library.safe_open(name, framework="np") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != kind:
                found = metadata.get("format", "unknown")
                raise ValueError(f"{name} is not a {kind} file: its format is {found}.")
            if int(metadata["version"]) > VERSIONS[kind]:
                raise ValueError(
                    f"{name} has format version {metadata['version']}, and this dualadam reads up "
                    f"to {VERSIONS[kind]}. Upgrade dualadam."
                )
            names = file.keys()
            arrays = {key: file.get_tensor(key) for key in names}
        yield json.loads(metadata["content"]), arrays
    except (library.SafetensorError, json.JSONDecodeError, KeyError, TypeError) as error:
        raise ValueError(
            f"{name} is truncated, damaged or not a {kind} file ({error}). Save it again."
        ) from error
