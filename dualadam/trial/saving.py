"""Ending a run of the trial before the script overwrites a file that was there before it began.

A model after a few dozen steps must not take the place of one that has finished training.
"""

import functools
import glob
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from dualadam import importing
from dualadam.patches import for_trial

End = Callable[[str], NoReturn]  # takes the path


def guard(began: float, has_stepped: Callable[[], bool], end: End) -> None:
    def end_if_old(paths: Iterable[str]) -> None:
        for path in paths:
            if os.path.isfile(path) and os.path.getmtime(path) < began:
                end(os.path.abspath(path))

    def audit(event: str, arguments: tuple[object, ...]) -> None:
        # Before the first step, a script writes its logs and its prepared data as it always does.
        if event in _EVENTS and has_stepped():
            end_if_old(filter(_could_be_a_model, _paths_among(_EVENTS[event](arguments))))

    def guarded(save: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(save)
        def wrapper(*args: object, **kwargs: object) -> object:
            if not _only_reads(save, args):
                for path in _paths_among([*args, *kwargs.values()]):
                    end_if_old(_files_at(path))
            return save(*args, **kwargs)

        return wrapper

    def guard_savers(module: str) -> None:
        for saver in for_trial.SAVERS[module]:
            saver.apply(guarded)

    sys.addaudithook(audit)
    for module in for_trial.SAVERS:
        importing.after_import(module, functools.partial(guard_savers, module))


def _truncated(arguments: tuple[object, ...]) -> Sequence[object]:
    path, _, flags = arguments
    return [path] if isinstance(flags, int) and flags & os.O_TRUNC else []


def _within_folder(arguments: tuple[object, ...]) -> Sequence[object]:
    return [file for path in _paths_among(arguments[:1]) for file in _files_at(path)]


# Python's audit events that destroy a file, each with the function that finds its paths.
_EVENTS: dict[str, Callable[[tuple[object, ...]], Sequence[object]]] = {
    "open": _truncated,
    "os.remove": lambda arguments: arguments[:1],
    "os.rename": lambda arguments: arguments[1:2],
    "shutil.rmtree": _within_folder,
}


def _could_be_a_model(path: str) -> bool:
    """Python replaces its own out-of-date bytecode whenever it imports."""
    return not path.endswith(".pyc")


def _only_reads(function: object, args: Sequence[object]) -> bool:
    """h5py opens files for reading and for writing in one function, whose mode comes second."""
    return getattr(function, "__name__", "") == "make_fid" and args[1] == "r"


def _paths_among(values: Iterable[object]) -> list[str]:
    return [os.fsdecode(x) for x in values if isinstance(x, str | bytes | os.PathLike)]


def _files_at(path: str) -> list[str]:
    """A path may name a file, a folder, or the start of the names of a TensorFlow checkpoint."""
    if not path:
        return []
    return [path, f"{path}.index", *glob.glob(f"{glob.escape(path)}/**", recursive=True)]
