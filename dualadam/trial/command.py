"""The command itself: which runs it makes, and what it says of them."""

import os
import platform
import shlex
import signal
import sys
import tempfile
import time
from collections.abc import Sequence

from dualadam import switch, text_table
from dualadam.run import installing_environment
from dualadam.trial import verdict
from dualadam.trial.findings import Findings, Request
from dualadam.trial.runs import Run, lacks_input, on_signals_to_stop, run_script
from dualadam.trial.verdict import Difference

AGREES = 0
DIFFERS = 1
NO_VERDICT = 2
INTERRUPTED = 130  # as a shell reports Ctrl-C
_MORE_NUDGES = 2  # before a difference is called real, since a single run may have had luck
_LARGE_SHARE = 0.01  # of the distance moved


class _TrialError(Exception):
    """There is nothing to compare. The message says why."""


class _Trial:
    def __init__(self, arguments: Sequence[str], steps: int, folder: str) -> None:
        self._arguments = arguments
        self.steps = steps
        self._folder = folder
        self._began = time.time()

    def run(self, title: str, is_lazy: bool = False, nudge: int = 0) -> Run:
        folder = os.path.join(self._folder, f"{'lazy' if is_lazy else 'stock'}-{nudge}")
        request = Request(folder, self.steps, nudge, self._began)
        return run_script(self._arguments, request, is_lazy, title)

    def nudged(self, nudge: int, stock: Run) -> Run:
        run = self.run("stock, moved by a rounding error", nudge=nudge)
        if run.status or not (run.findings and run.findings.steps):
            raise _TrialError(
                "The script has trained once without dualadam, but not a second time. If it "
                "refuses what its last run has left, such as a folder for its output, turn that "
                f"off. {_ending(run)}"
            )
        if not verdict.are_comparable(stock, run):
            raise _TrialError(
                "Two runs without dualadam differ in their number of steps or in the sizes of "
                "their weights, so there is nothing to compare. If the script resumes from what "
                "its last run has saved, turn that off."
            )
        return run


def trial(arguments: Sequence[str], steps: int) -> int:
    """`arguments` are those of Python. Returns the exit status."""
    try:
        _check_environment(arguments)
        with (
            on_signals_to_stop(signal.default_int_handler),
            tempfile.TemporaryDirectory(prefix="dualadam-trial-") as folder,
        ):
            return _compare(_Trial(arguments, steps, folder), shlex.join(arguments))
    except _TrialError as error:
        print(f"\n{error}", file=sys.stderr)
        return NO_VERDICT
    except KeyboardInterrupt:
        print("\nThe trial was interrupted, and has ended the script.", file=sys.stderr)
        return INTERRUPTED
    except Exception as error:  # Python would exit with 1, which means a real difference here.
        sys.excepthook(type(error), error, error.__traceback__)
        print("\nThe trial itself has failed. Please report the text above.", file=sys.stderr)
        return NO_VERDICT


def _check_environment(arguments: Sequence[str]) -> None:
    try:
        installing_environment(arguments)
        is_off = switch.is_off()
    except ValueError as error:
        raise _TrialError(str(error)) from None
    if is_off:
        raise _TrialError("DUALADAM=off is set, so there is nothing to try. Unset it.")


def _compare(trial: _Trial, command: str) -> int:
    stock = trial.run("stock")
    of_stock = _require_steps(stock)
    lazy = trial.run("with dualadam", is_lazy=True)
    # If this run fails too, the script cannot be run twice, which is no fault of ours.
    nudged = [trial.nudged(1, stock)]
    if not lazy.status:
        _require_same_ending(of_stock, lazy.findings)
    if lazy.status or not lazy.findings or not verdict.are_comparable(stock, lazy):
        print("\nThe script has not taken the same steps with dualadam as without it.")
        print(_bug_report(command, lazy.findings or of_stock, [_ending(lazy)]))
        return DIFFERS

    differences = verdict.differences(stock, lazy, nudged)
    while any(x.is_real for x in differences) and len(nudged) <= _MORE_NUDGES:
        nudged.append(trial.nudged(len(nudged) + 1, stock))
        differences = verdict.differences(stock, lazy, nudged)
    print(f"\n{_figures(of_stock, lazy.findings)}\n")
    print(*lazy.findings.summary, sep="\n")
    if of_stock.spared_file:
        print(f"The runs were ended before the script could save over {of_stock.spared_file}.")
        print(f"To compare all {trial.steps} steps, give the script another place for its output.")
    worst = max(differences, key=lambda x: (x.is_real, x.lazy))
    if not worst.is_real:
        _require_training(differences, of_stock.steps)
    print(f"\n{_in_words(worst, of_stock.steps)}")
    if not worst.is_real:
        print(_conclusion(differences))
        return AGREES
    print("That is a real difference. Do not use dualadam for this script.")
    real = [_in_words(x, of_stock.steps) for x in differences if x.is_real]
    print(_bug_report(command, lazy.findings, [*real[:3], *lazy.findings.summary]))
    return DIFFERS


def _require_steps(run: Run) -> Findings:
    """For a run without dualadam."""
    if run.status:
        raise _TrialError(
            f"The script fails without dualadam too, with {_status_of(run)}. Make it run with "
            f"plain Python first. {_input_and_output(run)}"
        )
    found = run.findings
    if found and found.spared_file and not found.steps:
        raise _TrialError(
            f"The script was about to save over {found.spared_file} before its first step, so it "
            "was stopped. Move that file, or give the script another place for its output."
        )
    if not (found and found.steps and found.weights):
        raise _TrialError(
            "The script ended without a training step in PyTorch, or in Keras on TensorFlow. Give "
            "it the arguments with which it trains. A step is one of an optimizer or, if a PyTorch "
            f"script makes none, a call of `backward`. {_input_and_output(run)}"
        )
    return found


def _require_same_ending(stock: Findings, lazy: Findings | None) -> None:
    """A script that saves by the clock is stopped at another step when its steps are faster."""
    if not lazy or lazy.steps == stock.steps:
        return
    spared_file = stock.spared_file or lazy.spared_file
    if spared_file:
        raise _TrialError(
            "The runs were ended at different steps, before the script could save over "
            f"{spared_file}. Move that file, or give the script another place for its output."
        )


def _require_training(differences: Sequence[Difference], steps: int) -> None:
    """Two runs that agree show nothing if their weights are not numbers, or have stood still."""
    diverged = [x.name for x in differences if x.has_diverged]
    if diverged:
        raise _TrialError(
            f"After {steps} steps without dualadam, {diverged[0]!r} holds NaN or infinity, so "
            "there is nothing to compare. Make the script train with plain Python first."
        )
    if not any(x.has_moved for x in differences):
        raise _TrialError(
            f"No weight has moved in {steps} steps without dualadam, so there is nothing to "
            "compare. If the learning rate starts at zero, ask for more with --steps."
        )


def _status_of(run: Run) -> str:
    if run.status < 0:
        return f"signal {-run.status} ({signal.strsignal(-run.status)})"
    return f"status {run.status}"


def _ending(run: Run) -> str:
    return f"It ended with {_status_of(run)}, after this output:\n{run.last_output}"


def _input_and_output(run: Run) -> str:
    output = f"Its last output was:\n\n{run.last_output}" if run.last_output else "It was silent."
    if not lacks_input(run):
        return output
    return f"If it reads standard input, give that as `< file`, since each run needs it. {output}"


def _figures(stock: Findings, lazy: Findings) -> str:
    lines = [("", "stock", "dualadam", "")]
    if stock.step_seconds and lazy.step_seconds:
        ratio = stock.step_seconds / lazy.step_seconds
        times = [f"{1e3 * x:,.2f} ms" for x in (stock.step_seconds, lazy.step_seconds)]
        lines.append(("time of a step", times[0], times[1], f"{ratio:.2f} times as fast"))
    else:
        lines.append(("time of a step", "-", "-", "There were too few steps to tell."))
    for device, peak in stock.peak_bytes.items():
        sizes = [f"{x / 1e6:,.0f} MB" for x in (peak, lazy.peak_bytes.get(device, 0))]
        lines.append((f"peak memory, {device}", sizes[0], sizes[1], ""))
    return text_table.lay_out(lines, "<>><")


def _in_words(difference: Difference, steps: int) -> str:
    return (
        f"After {steps} steps, {difference.name!r} differs from the stock run by "
        f"{difference.lazy:.1e} of the distance that it moved.\n"
        f"A stock run with one rounding error differs by {difference.nudged:.1e}."
    )


def _conclusion(differences: list[Difference]) -> str:
    uncertain = [x for x in differences if x.lazy and x.limit >= _LARGE_SHARE]
    if not uncertain:
        return "No weight differs by more than rounding."
    if all(x.is_limited_by_precision for x in uncertain):
        return (
            "No weight differs by more than rounding. But some have moved so little for their "
            "precision that a small difference would not show."
        )
    return (
        "No weight differs by more than two stock runs do. But this script magnifies rounding, or "
        "does not repeat itself, so a small difference would not show."
    )


def _bug_report(command: str, found: Findings, details: Sequence[str]) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in found.versions.items())
    machine = f"{versions}, on {platform.platform()}"
    lines = f"python -m dualadam trial {command}", machine, *details
    return "\n".join(["\nPlease report it, with this text:\n", "```", *lines, "```"])
