"""The command line: its help, `trial` and `check`. `__main__` itself starts a script for `run`."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Mapping

_TRIAL_STEPS = 40


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dualadam")
    commands = parser.add_subparsers(dest="command", required=True)
    about = "run a script as Python would, with every optimizer that it makes lazified"
    usage = "python -m dualadam run (script.py | -m module) [its own arguments]"
    runner = commands.add_parser("run", help=about, description=about, usage=usage)
    about = "take a script's first steps with and without dualadam, and compare the two"
    usage = "python -m dualadam trial [--steps N] (script.py | -m module) [its own arguments]"
    trier = commands.add_parser("trial", help=about, description=about, usage=usage)
    trier.add_argument("--steps", metavar="N", help=f"how many to take (default: {_TRIAL_STEPS})")
    about = "show what this machine can run, compare every rule with NumPy, and run the self-test"
    command = commands.add_parser("check", help=about, description=about)
    command.add_argument("--json", action="store_true", help="print one JSON object")
    match sys.argv[1:]:  # argparse would claim some of the script's arguments
        case ["run"]:
            runner.error("name a script, or a module after -m")
        case ["trial", *rest] if rest[:1] not in (["-h"], ["--help"]):
            return _trial(rest, trier)
    return _check(parser.parse_args().json)


def _trial(arguments: list[str], parser: argparse.ArgumentParser) -> int:
    from dualadam.trial.command import trial

    match arguments:
        case ["--steps", steps, *script]:
            pass
        case [option, *script] if option.startswith("--steps="):
            steps = option.removeprefix("--steps=")
        case script:
            steps = str(_TRIAL_STEPS)
    if not (steps.isdecimal() and int(steps)):
        parser.error(f"--steps takes a whole number above zero, and not {steps!r}")
    if not script or script == ["--steps"]:
        parser.error("name a script, or a module after -m")
    return trial(script, int(steps))


def _check(as_json: bool) -> int:
    from dualadam.parity import check

    def say(line: str = "") -> None:
        if not as_json:
            print(line, flush=True)

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # torch shares the GPU
    versions = check.versions()
    executors = check.executors()
    say(", ".join(f"{name} {version or 'not installed'}" for name, version in versions.items()))
    say()
    for name, obstacle in executors.items():
        say(f"{name:<13}{f'unavailable: {obstacle}' if obstacle else 'available'}")

    names = [name for name, obstacle in executors.items() if not obstacle]
    results: list[dict[str, object]] = []
    if names:
        say("\nError against the reference, relative to the distance moved:")
        say(f"{'':<20}" + "".join(f"{name:>13}" for name in names))
        for row in check.results(names):
            cells = (f"{x['error']:.1e}" if x["ok"] else "MISMATCH" for x in row)
            say(f"{row[0]['case']:<20}" + "".join(f"{cell:>13}" for cell in cells))
            results += row
    failures = [f"{x['case']}: {x['report']}" for x in results if not x["ok"]]
    self_tests = _self_tests(say) if executors["torch-ops"] is None else []
    for each in self_tests:
        if not each["ok"]:
            failures.append(f"{each['optimizer']} on {each['device']}: {each['report']}")
    for failure in failures:
        say(f"\n{failure}")
    ok = bool(names) and not failures
    if ok:
        say("\nAll agree.")
    else:
        say(f"\n{len(failures)} mismatches." if names else "\nNothing ran.")
    if as_json:
        status = {name: {"available": not why, "reason": why} for name, why in executors.items()}
        found = {"ok": ok, "versions": versions, "executors": status}
        print(json.dumps(found | {"parity": results, "self_tests": self_tests}))
    return 0 if ok else 1


def _self_tests(say: Callable[[str], None]) -> list[Mapping[str, object]]:
    from dualadam.parity import self_tests

    say("\nThe self-test of `run`, beside torch's own optimizers:")
    results: list[Mapping[str, object]] = []
    for device in self_tests.devices():
        on_device = list(self_tests.results([device]))
        passed = sum(result["ok"] for result in on_device)
        say(f"{device:<13}{passed} of {len(on_device)} pass")
        results += on_device
    return results
