"""Checksums for numba's cache, which would load a damaged file as machine code."""

import contextlib
import hashlib
import pathlib
from collections.abc import Iterator
from typing import Any

from numba.core.caching import FunctionCache


@contextlib.contextmanager
def checked(function: Any) -> Iterator[None]:
    """Compile `function` within this. Its cached files are used only if they are as last seen.

    Processes that race for the cache can make each other compile again, and nothing worse.
    """
    folder, name = pathlib.Path(FunctionCache(function).cache_path), function.__qualname__
    seal = folder / f"{name}.sha256"

    def files() -> list[pathlib.Path]:
        return sorted(folder.glob(f"*{name}*.nb[ic]"))

    found = _digest(files())
    sealed = seal.exists() and seal.read_bytes() == found
    if not sealed:
        for file in files():
            file.unlink(missing_ok=True)
    yield
    if (digest := _digest(files())) != found or not sealed:
        seal.write_bytes(digest)


def _digest(files: list[pathlib.Path]) -> bytes:
    digest = hashlib.sha256()
    for file in files:
        with contextlib.suppress(FileNotFoundError):
            digest.update(file.read_bytes())
    return digest.hexdigest().encode()
