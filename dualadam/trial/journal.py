"""What a run has done to the user's files, so that it can be undone once the run is over.

The script's processes make the entries, each before the change itself, since they may be killed.
"""

import contextlib
import hashlib
import os
import pathlib
import shutil
import sys
import tempfile


class Journal:
    def __init__(self, folder: str) -> None:
        """`folder` is that of one run, within that of the whole trial."""
        self._old = pathlib.Path(folder).parent / "old"
        self._new = pathlib.Path(folder, "new")
        self._kept = pathlib.Path(folder, "kept")

    def note_new(self, path: str) -> None:
        """The file or folder is the run's own, and is to be removed."""
        _append(self._new, path)

    def note_old(self, path: str) -> None:
        """The user's file is about to grow, after which its time no longer shows whose it is."""
        if not self.is_old(path):
            _append(self._old, path)

    def is_old(self, path: str) -> bool:
        """Whether this run or an earlier one has noted that."""
        return path in _entries(self._old)

    def keep(self, path: str) -> None:
        """The file is about to be lost, and is to be put back."""
        copy = self._copy_of(path)
        if os.path.lexists(copy):
            return
        draft = f"{copy}.{os.getpid()}"  # Half a copy must never take the file's place.
        shutil.copy2(path, draft, follow_symlinks=False)
        _append(self._kept, path)
        if not os.path.lexists(copy):  # Another rank may have kept it, and then emptied it.
            os.replace(draft, copy)

    def undo(self) -> None:
        # In this order, a folder comes after what it holds. It stays if anything else is in it.
        for path in sorted(_entries(self._new), reverse=True):
            with contextlib.suppress(OSError):
                if os.path.isdir(path) and not os.path.islink(path):
                    os.rmdir(path)
                else:
                    os.remove(path)
        for path in _entries(self._kept):
            if os.path.lexists(self._copy_of(path)):
                _put_back(self._copy_of(path), path)

    def _copy_of(self, path: str) -> str:
        return f"{self._kept}-{hashlib.sha256(os.fsencode(path)).hexdigest()}"


def _append(listing: pathlib.Path, path: str) -> None:
    with listing.open("ab") as file:
        file.write(os.fsencode(path) + b"\0")


def _entries(listing: pathlib.Path) -> set[str]:
    if not listing.exists():
        return set()
    *whole, _ = listing.read_bytes().split(b"\0")
    return {os.fsdecode(path) for path in whole}


def _put_back(copy: str, path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if os.path.islink(path) or (os.path.islink(copy) and os.path.exists(path)):
            os.remove(path)
        shutil.copy2(copy, path, follow_symlinks=False)
    except OSError as error:
        # The trial's own folder is about to be removed.
        safe = os.path.join(tempfile.mkdtemp(prefix="dualadam-kept-"), os.path.basename(path))
        os.replace(copy, safe)
        print(f"\nCould not put back {path}: {error}. It is now at {safe}.", file=sys.stderr)
