"""`install()`, which lazifies every optimizer that a program makes, and `uninstall()`.

Nothing here imports a framework. Each is hooked once the program has imported it.
"""

import functools
import importlib
import sys
from collections.abc import Callable

from dualadam import collector, importing, notices, patching, summary, switch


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
    with collector.for_imports():
        everywhere = importlib.import_module("dualadam.torch.everywhere")
    everywhere.adopt_all()
