"""Starting the script once for a trial, showing its progress, and ending all its processes."""

import contextlib
import os
import pathlib
import signal
import stat
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from dualadam import run
from dualadam.trial import findings, processes
from dualadam.trial.findings import Findings, Request
from dualadam.trial.journal import Journal

Handler = Callable[[int, FrameType | None], object]
_STDIN = 0
_SECONDS_PER_LOOK = 0.2
_LAST_LINES = 25  # of the script's output, for a message


class Run(NamedTuple):
    request: Request
    findings: Findings | None  # None if the script has taken no step, or has been killed
    status: int  # zero if the trial has ended it
    last_output: str


def run_script(arguments: Sequence[str], request: Request, is_lazy: bool, title: str) -> Run:
    """`arguments` are those of Python. The script's own output is kept out of sight."""
    os.mkdir(request.folder)
    environment = run.installing_environment(arguments) | {findings.VARIABLE: request.as_text()}
    environment.setdefault("PYTHONHASHSEED", "0")  # Many scripts number their words from a set.
    if not is_lazy:
        environment["DUALADAM"] = "off"
    log = pathlib.Path(request.folder, "output")
    with log.open("wb") as output, _standard_input() as source:
        process = subprocess.Popen(
            run.python_command(arguments),
            env=environment,
            stdin=source,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # so that its workers can be ended with it
        )
        try:
            status = _wait(process, request, title)
        finally:
            # A second Ctrl-C must not come between the user's files and their return.
            with on_signals_to_stop(lambda *_: None):
                processes.end_all(process, request.folder)
                Journal(request.folder).undo()
    found = Findings.read(request.findings_file) if request.findings_file.exists() else None
    lines = log.read_text(errors="replace").splitlines()
    return Run(request, found, status, "\n".join(lines[-_LAST_LINES:]))


def _wait(process: "subprocess.Popen[bytes]", request: Request, title: str) -> int:
    """Returns the script's status. Meanwhile, a line gains a dot for each step."""
    _say(f"{title:<34}")
    shown = 0
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_SECONDS_PER_LOOK)
        # A launcher may outlive the worker that has trained.
        status = 0 if _was_ended(request) else process.returncode
        steps = request.progress_file.stat().st_size if request.progress_file.exists() else 0
        _say("." * (steps - shown))
        shown = steps
        if status is not None:
            _say(f" {steps} steps\n")
            return status


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)


def _was_ended(request: Request) -> bool:
    """Whether the observer has ended the run. A script that ends by itself has findings too."""
    if not request.findings_file.exists():
        return False
    found = Findings.read(request.findings_file)
    return found.steps >= request.steps or found.spared_file is not None


@contextlib.contextmanager
def _standard_input() -> Iterator[int]:
    """Each run reads a file from the same place. A pipe or a terminal cannot be read twice."""
    if not os.path.isfile(_STDIN):
        yield subprocess.DEVNULL
        return
    start = os.lseek(_STDIN, 0, os.SEEK_CUR)
    yield _STDIN
    os.lseek(_STDIN, start, os.SEEK_SET)


def lacks_input(run: Run) -> bool:
    """Whether the script may have missed what was meant for its standard input."""
    if os.path.isfile(_STDIN):
        return False
    try:
        is_piped = stat.S_ISFIFO(os.fstat(_STDIN).st_mode)
    except OSError:
        is_piped = False
    return is_piped or "EOFError" in run.last_output


@contextlib.contextmanager
def on_signals_to_stop(handler: Handler) -> Iterator[None]:
    """A signal that is ignored stays so, as under `nohup`."""
    names = [x for x in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, x)]
    numbers = [getattr(signal, name) for name in names]
    heeded = [x for x in numbers if signal.getsignal(x) is not signal.SIG_IGN]
    earlier = {number: signal.signal(number, handler) for number in heeded}
    try:
        yield
    finally:
        for number, earlier_handler in earlier.items():
            signal.signal(number, earlier_handler)
