"""`python -m dualadam run`, which starts a script in a Python that has called `install()`.

The command only starts another Python, so each import here adds to the start-up.
"""

import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from dualadam import switch

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def run(arguments: Sequence[str]) -> NoReturn:
    """Become `python *arguments`, with `install()` called at its start and in its children.

    Python itself then runs the script, so `__main__`, tracebacks and signals are all as usual.
    """
    try:
        environment = dict(os.environ) if switch.is_off() else installing_environment(arguments)
    except ValueError as error:
        sys.exit(str(error))
    command = python_command(arguments)
    if os.name == "nt":  # where `exec` would return to the shell at once
        sys.exit(_wait_for(command, environment))
    os.execve(sys.executable, command, environment)


def python_command(arguments: Sequence[str]) -> list[str]:
    """This Python, with the options that it has been given itself."""
    return [sys.executable, *_interpreter_options(), *arguments]


def installing_environment(arguments: Sequence[str]) -> dict[str, str]:
    """The variables with which `python *arguments` calls `install()` as it starts."""
    if sys.flags.ignore_environment or sys.flags.no_site or _letters_in(arguments) & set("EIS"):
        raise ValueError(
            "dualadam cannot reach a script under Python's -E, -I or -S. Drop that option, or call "
            "`dualadam.install()` at the top of the script."
        )
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "DUALADAM_RUN": sys.prefix, "DUALADAM_FIRST": "1"}


def _letters_in(arguments: Sequence[str]) -> set[str]:
    """Those of Python's own options, which stand before the script."""
    letters: set[str] = set()
    remaining = iter(arguments)
    for argument in remaining:
        option = re.fullmatch("-(?=[a-zA-Z])([^cmWX]*)([cmWX]?)(.*)", argument, re.DOTALL)
        if not option:
            break
        flags, with_value, value = option.groups()
        letters.update(flags)
        if with_value in ("c", "m"):
            break
        if with_value and not value:
            next(remaining, None)
    return letters


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Run the script as a child. The console sends it Ctrl-C too, and it decides when to end."""
    import subprocess

    for name in ("SIGINT", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), lambda *_: None)  # a child would inherit SIG_IGN
    return subprocess.call(command, env=environment)


def _interpreter_options() -> list[str]:
    """What stood before `-m dualadam`, such as the `-u` of torchrun.

    Python also takes the forms `-mdualadam` and `-um dualadam`.
    """
    start = "\0".join(sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1])
    found = re.fullmatch("(.*?)(\0-)?m\0?dualadam", start, re.DOTALL)
    return found[1].split("\0")[1:] if found else []
