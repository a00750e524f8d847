"""`install()` and `python -m dualadam run`, which lazify every optimizer that a program makes.

Nothing here imports a framework. Each is hooked once the program has imported it.
"""

import functools
import importlib
import os
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from dualadam import importing, notices, patching, summary, switch

_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def install() -> None:
    """From now on, lazify every stock optimizer in this process. Calling it again does nothing.

    This is `python -m dualadam run` for a notebook. The optimizers keep their class, and gain
    `report()` and the other methods that `lazify` adds. When the process ends, a summary of the
    tables goes to standard error. Under `DUALADAM=off`, they gain the methods and nothing else.
    """
    install_in_child()
    if not switch.is_off():
        summary.of_this_process().promise()


def install_in_child() -> None:
    """For a process that the script has started, which says nothing unless it trains."""
    switch.setting()  # which refuses a value that means nothing
    if notices.is_installed:
        return
    summary.of_this_process()  # which starts its clock
    notices.is_installed = True
    hooks: dict[str, Callable[[], None]] = {
        "torch": _hook_torch,
        "tensorflow": _hook_tensorflow,
        "keras": functools.partial(_hook_keras, "keras", "dualadam.tf.lazify"),
        "tf_keras": functools.partial(_hook_keras, "tf_keras", "dualadam.tf.legacy.lazify"),
    }
    for module, hook in hooks.items():
        importing.after_import(module, functools.partial(_or_report, hook))


def uninstall() -> None:
    """Undo `install()`, every `lazify`, and every change that dualadam has made to a framework.

    Each table is brought up to date and becomes an ordinary one, so training can go on with stock
    steps. One of dualadam's own optimizers takes its tables up again at its next step.
    """
    patching.undo_all()  # first, since it may refuse
    importing.stop_watching()
    notices.is_installed = False


def _or_report(hook: Callable[[], None]) -> None:
    try:
        hook()
    except Exception as error:
        notices.report_failure(error)


def _hook_tensorflow() -> None:
    if not switch.is_off():
        importlib.import_module("dualadam.tf_datasets").start()


def _hook_keras(name: str, ours: str) -> None:
    """TensorFlow may be importing Keras, and so be unfinished. `ours` waits for an optimizer."""
    from dualadam import lazified_keras

    keras = sys.modules[name]
    if name == "keras" and keras.__version__ < "3":
        return
    backend = keras.backend.backend()
    if backend != "tensorflow":
        cause = f"nothing of Keras was lazy, since it runs on {backend} and not on TensorFlow."
        summary.of_this_process().explain(cause)
        return
    lazified_keras.VERSIONS[name].install(lambda: importlib.import_module(ours).load_backend())


def _hook_torch() -> None:
    importlib.import_module("dualadam.torch.everywhere").adopt_all()


def run(arguments: Sequence[str]) -> NoReturn:
    """Become `python *arguments`, with `install()` called at its start and in its children.

    Python itself then runs the script, so `__main__`, tracebacks and signals are all as usual.
    """
    try:
        environment = dict(os.environ) if switch.is_off() else installing_environment()
    except ValueError as error:
        sys.exit(str(error))
    command = python_command(arguments)
    if os.name == "nt":  # where `exec` would return to the shell at once
        sys.exit(_wait_for(command, environment))
    os.execve(sys.executable, command, environment)


def python_command(arguments: Sequence[str]) -> list[str]:
    """This Python, with the options that it has been given itself."""
    return [sys.executable, *_interpreter_options(), *arguments]


def installing_environment() -> dict[str, str]:
    """The variables with which Python calls `install()` as it starts."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError(
            "dualadam cannot reach a script under Python's -E, -I or -S. Drop that option, or call "
            "`dualadam.install()` at the top of the script."
        )
    path = os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "DUALADAM_RUN": sys.prefix, "DUALADAM_FIRST": "1"}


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
