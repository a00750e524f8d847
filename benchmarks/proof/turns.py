"""Running several commands in turns, so that the machine's changing speed affects all alike."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

_TURN = 1.0  # seconds


class Runner:
    """One command, whose processes are all stopped between its turns."""

    def __init__(
        self, command: Sequence[str], folder: Path, environment: Mapping[str, str]
    ) -> None:
        self.folder = folder
        self._command = command
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._turns: list[tuple[float, float]] = []

    @property
    def status(self) -> int | None:
        return self._process.returncode if self._process else None

    @property
    def output(self) -> str:
        return (self.folder / "output").read_text(errors="replace")

    def seconds_until(self, moment: float) -> float:
        """For how long it had run by this reading of `time.monotonic`."""
        return sum(min(end, moment) - start for start, end in self._turns if start < moment)

    def take_turn(self) -> None:
        start = time.monotonic()
        self._process = self._process or self._start()
        self.send(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TURN)
        self.send(signal.SIGSTOP)
        self._turns.append((start, time.monotonic()))

    def send(self, number: signal.Signals) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, number)

    def _start(self) -> "subprocess.Popen[bytes]":
        with (self.folder / "output").open("wb") as output:
            return subprocess.Popen(
                self._command,
                cwd=self.folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its workers are stopped with it
            )


def run_in_turns(runners: Sequence[Runner]) -> None:
    try:
        while unfinished := [runner for runner in runners if runner.status is None]:
            for runner in unfinished:
                runner.take_turn()
    finally:
        for runner in runners:
            runner.send(signal.SIGKILL)
