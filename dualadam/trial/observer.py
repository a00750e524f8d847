"""Within one run of the script: seeding it, timing its steps, and ending it after the last."""

import contextlib
import os
import platform
import sys
import time
from collections.abc import Iterable, Sequence
from typing import NoReturn, Protocol

from dualadam import summary
from dualadam.trial.findings import Findings, Request, Weight

SEED = 0
_WARM_UP = 10  # steps, in which kernels are compiled and memory is first touched
_WAIT_FOR_SPEAKER = 600  # seconds
_LIBRARIES = "dualadam", "torch", "triton", "llvmlite", "tensorflow", "keras", "tf_keras"


class Framework(Protocol):
    """What an observer needs of the framework that the script trains with."""

    def finish_work(self, with_flush: bool) -> None:
        """Wait for the device. `with_flush` asks that every row be brought up to date too."""

    def peak_bytes(self) -> dict[str, int]:
        """Of each GPU."""

    def rank(self) -> int | None:
        """That of this process in the framework's own job of several, if there is one."""


class Values(Protocol):
    """One weight of the model."""

    @property
    def description(self) -> Weight: ...

    def parts(self) -> Iterable[memoryview]:
        """Its elements, in the dtype that its description names."""

    def nudge(self, seed: int) -> None:
        """Move each element by one rounding error, without drawing on the script's random state."""


class Observer:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._process: int | None = None  # the one that trains
        self._has_reported = False
        # In a job of several processes, all train alike, and only one, the *speaker*, reports.
        self._is_speaker = _rank_in_environment() == "0"
        self._framework: Framework | None = None
        self._weights: list[Values] = []
        self.steps = 0
        self._timed_from: tuple[int, float] | None = None  # a step, and the time at its end
        self._last_step_end = 0.0

    def add_weights(self, framework: Framework, weights: Sequence[Values]) -> None:
        """These are about to take their first step."""
        self._framework = framework
        if self._process is None:
            self._begin_training(framework)
        for weight in weights:
            if self._request.nudge:
                weight.nudge(self._request.nudge)
            self._weights.append(weight)
            self._save(len(self._weights) - 1, is_final=False)

    def _begin_training(self, framework: Framework) -> None:
        """This may be a worker that the script has started, which only now knows its rank."""
        self._process = os.getpid()
        self._is_speaker = _rank_in_environment() == "0" and not framework.rank()
        if self._is_speaker:
            try:
                self._request.speaker_file.touch(exist_ok=False)
            except FileExistsError:
                self._is_speaker = False  # Workers that have no ranks go by who comes first.
        workers = sys.modules.get("multiprocessing.util")
        if workers:
            # A forked worker ends without running `atexit`.
            workers.Finalize(None, self.at_exit, exitpriority=0)

    def count(self, steps: int) -> None:
        """So many steps have been taken. After the last one, this does not return."""
        if steps <= self.steps or not self._framework:
            return
        if self._is_speaker:
            with self._request.progress_file.open("ab") as file:
                file.write(bytes(steps - self.steps))
        self.steps = steps
        if not self._timed_from and steps >= min(_WARM_UP, self._request.steps // 2):
            self._framework.finish_work(with_flush=False)
            self._timed_from = steps, time.perf_counter()
        self._last_step_end = time.perf_counter()
        if steps >= self._request.steps:
            self.end()

    def end(self, spared_file: str | None = None) -> NoReturn:
        """Leave the findings, and run no more of the script, not even its clean-up."""
        status = 1
        try:
            # The script may have closed these, or put a logger in their place.
            for stream in (sys.stdout, sys.stderr):
                with contextlib.suppress(Exception):
                    stream.flush()
            if self._is_speaker:
                self._report(spared_file)
            else:
                self._wait_for_speaker()
            status = 0
        except Exception as error:
            print(f"The trial could not record this run: {error!r}", file=sys.stderr, flush=True)
        finally:
            os._exit(status)  # If an error reached the script, it might catch it and train on.

    def at_exit(self) -> None:
        if self._has_reported or os.getpid() != self._process:
            return
        if self.steps and self._is_speaker:
            self._report(spared_file=None)

    def _wait_for_speaker(self) -> None:
        """A launcher may stop all ranks as soon as one has gone."""
        deadline = time.monotonic() + _WAIT_FOR_SPEAKER
        while time.monotonic() < deadline and os.path.isdir(self._request.folder):
            if self._request.findings_file.exists():
                return
            time.sleep(0.1)

    def _report(self, spared_file: str | None) -> None:
        self._has_reported = True
        lines = summary.of_this_process().lines()
        step_seconds = self._step_seconds()
        peak_bytes = _peak_of_host() | (self._framework.peak_bytes() if self._framework else {})
        for number in range(len(self._weights)):
            self._save(number, is_final=True)
        weights = [weight.description for weight in self._weights]
        found = Findings(
            self.steps, step_seconds, peak_bytes, weights, lines, _versions(), spared_file
        )
        found.write(self._request.findings_file)

    def _step_seconds(self) -> float | None:
        """The mean since the warm-up. The work that lazy steps have put off counts too."""
        if not (self._framework and self._timed_from) or self._timed_from[0] == self.steps:
            return None
        first_step, started = self._timed_from
        before_flush = time.perf_counter()
        self._framework.finish_work(with_flush=True)
        seconds = (self._last_step_end - started) + (time.perf_counter() - before_flush)
        return seconds / (self.steps - first_step)

    def _save(self, number: int, is_final: bool) -> None:
        if self._is_speaker:
            with self._request.weights_file(number, is_final).open("wb") as file:
                file.writelines(self._weights[number].parts())


def _rank_in_environment() -> str:
    return os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0"))


def _peak_of_host() -> dict[str, int]:
    if sys.platform == "win32":
        return {}
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return {"host": unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def _versions() -> dict[str, str]:
    modules = {name: sys.modules.get(name) for name in _LIBRARIES}
    found = {name: str(getattr(x, "__version__", "")) for name, x in modules.items() if x}
    return {"Python": platform.python_version(), **found}
