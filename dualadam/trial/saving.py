"""Guarding the user's files within a run of the trial.

A model after a few dozen steps must not take the place of one that has finished training. Nor may
it stay where the next run, or the user's real one, would resume from it.

A file is *old*, and so the user's, if it was there before the trial began.
"""

import functools
import os
import pathlib
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NoReturn

from dualadam import importing
from dualadam.patches import for_trial
from dualadam.trial.findings import Request
from dualadam.trial.journal import Journal

End = Callable[[str], NoReturn]  # takes the path
Function = Callable[..., object]

# Python replaces its own bytecode whenever it imports, and a lock is emptied whenever it is taken.
_NEVER_MODELS = ".pyc", ".lock"
_CACHES = re.compile(r"cache|^torchinductor|^\.(triton|keras|nv|config|local)$", re.IGNORECASE)
_NO_FOLDER = None, -1  # what an audit event gives when its path is not relative to an open folder


class _Guard:
    """Its methods are told of each change to a file just before it is made."""

    def __init__(self, request: Request, has_stepped: Callable[[], bool], end: End) -> None:
        self._began = request.began
        self._own_folder = os.path.dirname(os.path.realpath(request.folder)) + os.sep
        self._journal = Journal(request.folder)
        self._has_stepped = has_stepped
        self._end = end
        self._first_folder = pathlib.Path.cwd()
        self._made: set[str] = set()  # by this process, whatever times it has given them

    def writing(self, path: str) -> None:
        path = os.path.realpath(path)
        self._losing([path])
        self.making(path)

    def changing(self, path: str) -> None:
        """It keeps what it holds, as when a log is appended to."""
        target = os.path.realpath(path)
        if self._is_old(target):
            self._journal.note_old(target)
        self.making(path)

    def removing(self, path: str) -> None:
        self._losing(_within(path))

    def renaming(self, source: str, target: str) -> None:
        source = _absolute(source)
        target = _absolute(target)
        moved = _within(source)
        self._losing([target, *moved])
        # The journal will put the old files back under their old names, with their folders.
        restored = set(filter(self._is_old, moved))
        if restored:
            restored.update(filter(os.path.isdir, moved))
        # Any other file, as one that native code has changed, may be the only copy, and stays.
        for path in moved:
            new_path = target + path.removeprefix(source)
            if path in self._made:
                self.making(new_path)
            elif path in restored and not os.path.lexists(new_path):
                self._made.add(new_path)
                self._journal.note_new(new_path)

    def making(self, path: str) -> None:
        path = _absolute(path)
        if path in self._made or not os.path.lexists(path):
            self._note_made(path)

    def _note_made(self, path: str) -> None:
        if not self._is_guarded(path):
            return
        self._made.add(path)
        # What comes before the first step is prepared data, which the next run may as well use.
        if self._has_stepped() and not self._is_in_a_cache(path):
            self._journal.note_new(path)

    def _losing(self, paths: Iterable[str]) -> None:
        for path in filter(self._is_old, paths):
            if self._has_stepped():
                self._end(path)
            # Most scripts start their log anew or clear their output, and must get past that.
            try:
                self._journal.keep(path)
            except OSError:
                if os.path.exists(path):  # Otherwise another rank has kept it and removed it.
                    self._end(path)

    def _is_guarded(self, path: str) -> bool:
        return not (path.startswith(self._own_folder) or path.endswith(_NEVER_MODELS))

    def _is_old(self, path: str) -> bool:
        if path in self._made or not self._is_guarded(path):
            return False
        if not os.path.isfile(path):
            return False
        return os.path.getmtime(path) < self._began or self._journal.is_old(path)

    def _is_in_a_cache(self, path: str) -> bool:
        """Libraries share these between programs, so that their files are not ours to remove."""
        folders = set(pathlib.Path(path).parent.parts) - set(self._first_folder.parts)
        return any(map(_CACHES.search, folders))

    def audit(self, event: str, arguments: tuple[object, ...]) -> None:
        # `rmtree` names files relative to an open folder, but has an event of its own.
        match event, arguments:
            case "open", (path, _, int(flags)) if flags & os.O_TRUNC:
                _tell(self.writing, path)
            case "open", (path, _, int(flags)) if flags & (os.O_CREAT | os.O_RDWR):
                _tell(self.changing, path)
            case "os.mkdir", (path, _, folder) if folder in _NO_FOLDER:
                _tell(self.making, path)
            case "os.symlink", (_, path, folder) if folder in _NO_FOLDER:
                _tell(self.making, path)
            case "os.remove", (path, folder) if folder in _NO_FOLDER:
                _tell(self.removing, path)
            case "shutil.rmtree", (path, *_):
                _tell(self.removing, path)
            case "os.rename", (source, target, folder, _) if folder in _NO_FOLDER:
                _tell(self.renaming, source, target)

    def around_saver(self, save: Function) -> Function:
        @functools.wraps(save)
        def wrapper(*args: object, **kwargs: object) -> object:
            if _only_reads(save, args, kwargs):
                return save(*args, **kwargs)
            paths = [os.path.realpath(x) for x in _paths_among([*args, *kwargs.values()]) if x]
            before = _saved_at(paths)
            for path in filter(self._is_old, before):
                self._end(path)
            for path in paths:
                self.making(path)
            result = save(*args, **kwargs)
            for path in _saved_at(paths):
                if path in self._made or path not in before:
                    self._note_made(path)
            return result

        return wrapper

    def around_file_operation(self, name: str, operate: Function) -> Function:
        """`name` is that of a function in TensorFlow's own layer for files."""

        def wrapper(*args: object) -> object:
            match name, args:
                case "WritableFile", (path, bytes(mode)) if b"a" in mode:
                    _tell(self.changing, path)
                case ("WritableFile", (path, _)) | ("CopyFile", (_, path, _)):
                    _tell(self.writing, path)
                case "RenameFile", (source, target, _):
                    _tell(self.renaming, source, target)
                case "DeleteFile" | "DeleteRecursively", (path,):
                    _tell(self.removing, path)
                case "CreateDir" | "RecursivelyCreateDir", (path,):
                    _tell(self.making, path)
            return operate(*args)

        return wrapper


def guard(request: Request, has_stepped: Callable[[], bool], end: End) -> None:
    files = _Guard(request, has_stepped, end)

    def guard_savers(module: str) -> None:
        for saver in for_trial.SAVERS[module]:
            saver.apply(files.around_saver)

    def guard_tensorflow() -> None:
        for name, patch in for_trial.TF_FILE_OPERATIONS.items():
            patch.apply(functools.partial(files.around_file_operation, name))

    sys.addaudithook(files.audit)
    for module in for_trial.SAVERS:
        importing.after_import(module, functools.partial(guard_savers, module))
    importing.after_import("tensorflow", guard_tensorflow)


def _tell(method: Callable[..., None], *values: object) -> None:
    """A file may also be given by its descriptor, and then it is open already."""
    paths = _paths_among(values)
    if len(paths) == len(values) and all(paths):
        method(*paths)


def _only_reads(function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Two of the savers open files for reading too. Each has its mode as its second argument."""
    name = getattr(function, "__name__", "")
    if name == "from_file":
        return not (args[1] if len(args) > 1 else kwargs.get("shared"))
    return name == "make_fid" and args[1] == "r"


def _paths_among(values: Iterable[object]) -> list[str]:
    return [os.fsdecode(x) for x in values if isinstance(x, str | bytes | os.PathLike)]


def _absolute(path: str) -> str:
    """Only the last part may still be a link, since removing a link leaves its file alone."""
    folder, name = os.path.split(path.rstrip(os.sep) or path)
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _within(path: str) -> list[str]:
    """The path itself, and all that it holds if it is a folder."""
    path = _absolute(path)
    found = [path]
    if not os.path.islink(path):
        for folder, folders, files in os.walk(path):
            found += [os.path.join(folder, name) for name in folders + files]
    return found


def _saved_at(paths: Iterable[str]) -> list[str]:
    """A path may name a file, a folder, or the start of the names of a TensorFlow checkpoint."""
    found = []
    for path in paths:
        found += _within(path)
        if os.path.exists(f"{path}.index"):
            folder, name = os.path.split(path)
            starts = f"{name}.index", f"{name}.data-"
            found += [os.path.join(folder, x) for x in os.listdir(folder) if x.startswith(starts)]
    return [path for path in found if os.path.lexists(path)]
