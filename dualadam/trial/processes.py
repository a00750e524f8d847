"""Ending all the processes of a run, even those that a launcher has put in groups of their own."""

import contextlib
import os
import pathlib
import signal
import subprocess
import sys

if sys.platform != "win32":
    import fcntl


def enrol(folder: str) -> None:
    """The leader of a group locks a file for life. That shows that its id is still its own."""
    if sys.platform != "win32" and os.getpgrp() == os.getpid():
        with contextlib.suppress(OSError):
            path = os.path.join(folder, f"group-{os.getpid()}")
            fcntl.flock(os.open(path, os.O_WRONLY | os.O_CREAT), fcntl.LOCK_EX)


def end_all(process: "subprocess.Popen[bytes]", folder: str) -> None:
    if sys.platform == "win32":
        process.kill()
    else:
        _end_group(process.pid)
        for path in pathlib.Path(folder).glob("group-*"):
            with path.open("wb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    _end_group(int(path.name.removeprefix("group-")))
    process.wait()


def _end_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)
