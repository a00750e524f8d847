"""Versioned safetensors files: arrays, and one JSON document that describes them."""

import contextlib
import json
import os
import pathlib
import uuid
import zlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dualadam._frameworks import require

Path = str | os.PathLike[str]
VERSIONS = {"dualadam.optimizer": 1, "dualadam.trace": 1}
# These are safetensors' names for the dtypes.
FLOATS = "F16", "BF16", "F32", "F64"
INTEGERS = "I32", "I64"
_LARGEST_HEADER = 100_000_000  # bytes; safetensors' own limit
_CONTENT = ""  # the name under which the document's checksum is listed


def save(path: Path, kind: str, content: object, arrays: Mapping[str, NDArray[Any]]) -> None:
    """Write atomically: `path` holds the old file or the new one, whatever happens."""
    library = require("safetensors.numpy", extra="torch")
    arrays = {k: np.asarray(x, order="C") for k, x in arrays.items()}
    document = json.dumps(content)
    checksums = {k: _checksum(x) for k, x in arrays.items()}
    metadata = {
        "format": kind,
        "version": str(VERSIONS[kind]),
        "content": document,
        "checksums": json.dumps(checksums | {_CONTENT: zlib.crc32(document.encode())}),
    }
    target = pathlib.Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        partial.touch()  # a missing folder then gets the usual error
        mode = partial.stat().st_mode
        library.save_file(arrays, partial, metadata)
        partial.chmod(mode)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(array: NDArray[Any]) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


class File:
    """A file whose header has been read, so that callers can check it before any tensor is.

    The library would map the whole file first, however large it claims to be.
    """

    def __init__(self, path: Path, kind: str) -> None:
        self.name = os.fspath(path)
        self.kind = kind
        if os.path.isdir(self.name):
            raise ValueError(f"{self.name} is a folder. Pass the path of a {kind} file.")
        with open(self.name, "rb") as file, self.reporting_damage():
            length = int.from_bytes(file.read(8), "little")
            if not 0 < length <= min(_LARGEST_HEADER, os.fstat(file.fileno()).st_size - 8):
                raise ValueError("it has no complete header")
            self._tensors = dict(json.loads(file.read(length)))
            metadata = dict(self._tensors.pop("__metadata__", None) or {})
            version = int(metadata["version"]) if metadata.get("format") == kind else None
        if version is None:
            found = str(metadata.get("format", "unknown"))[:80]
            raise ValueError(f"{self.name} is not a {kind} file: its format is {found}.")
        if version > VERSIONS[kind]:
            raise ValueError(
                f"{self.name} has format version {version}, and this dualadam reads up to "
                f"{VERSIONS[kind]}. Upgrade dualadam."
            )
        with self.reporting_damage():
            if version < 1:
                raise ValueError(f"there is no version {version}")
            # Files from release 0.1 have no checksums.
            self._checksums = json.loads(metadata.get("checksums", "null"))
            self._verify(_CONTENT, zlib.crc32(metadata["content"].encode()))
            self.content = json.loads(metadata["content"])
            if missing := set(self._checksums or ()) - {_CONTENT, *self._tensors}:
                raise ValueError(f"it has lost the tensor {min(missing)!r}")
        self._expected: set[str] = set()

    @contextlib.contextmanager
    def reporting_damage(self) -> Iterator[None]:
        """Within this, whatever is missing, or of the wrong type or value, is the file's fault."""
        library = require("safetensors", extra="torch")
        wrong = LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError
        try:
            yield
        except (library.SafetensorError, *wrong) as error:
            detail = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            raise ValueError(
                f"{self.name} is truncated, damaged or not a {self.kind} file "
                f"({detail[:300].rstrip('.')}). Save it again."
            ) from error

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def expect(self, name: str, dtypes: Collection[str]) -> tuple[int, ...]:
        """Note that the content calls for the tensor `name`, and return its shape."""
        dtype = self._tensors[name]["dtype"]
        if dtype not in dtypes:
            raise ValueError(f"{name!r} has dtype {dtype}, not one of {', '.join(dtypes)}")
        self._expected.add(name)
        return tuple(self._tensors[name]["shape"])

    def read(self) -> dict[str, NDArray[Any]]:
        """The tensors, which must all have been expected."""
        library = require("safetensors", extra="torch")
        with contextlib.suppress(ImportError):
            import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
        with self.reporting_damage():
            if unlisted := self._tensors.keys() - self._expected:
                raise ValueError(f"its content does not list the tensor {min(unlisted)!r}")
            with library.safe_open(self.name, framework="np") as file:
                arrays = {name: file.get_tensor(name) for name in self._tensors}
            for name, array in arrays.items():
                self._verify(name, _checksum(array))
        return arrays

    def _verify(self, name: str, checksum: int) -> None:
        if self._checksums is not None and self._checksums.get(name) != checksum:
            raise ValueError(f"{repr(name) if name else 'its content'} fails its checksum")
