"""Setting up the observer of one run of a trial, as Python starts."""

import atexit
import functools
import importlib
import random
import sys

from dualadam import importing
from dualadam.patches import for_trial
from dualadam.trial import processes, saving
from dualadam.trial.findings import Request
from dualadam.trial.observer import SEED, Observer


def start() -> None:
    """Python calls this as it starts, in the script and in each process that the script starts."""
    request = Request.from_environment()
    processes.enrol(request.folder)
    observer = Observer(request)
    random.seed(SEED)
    importing.after_import("numpy.random", _seed_numpy)
    importing.after_import("torch", functools.partial(_watch, "dualadam.trial.in_torch", observer))
    for package in ("tensorflow", "keras", "tf_keras"):
        watch = functools.partial(_watch, "dualadam.trial.in_keras", observer, package)
        importing.after_import(package, watch)
    saving.guard(request, lambda: observer.steps > 0, observer.end)
    atexit.register(observer.at_exit)


def _seed_numpy() -> None:
    sys.modules["numpy.random"].seed(SEED)
    # `default_rng()` asks the system for its seed, and not NumPy's global state.
    for_trial.NUMPY_ENTROPY.apply(lambda _: random.Random(SEED).getrandbits)


def _watch(module: str, *arguments: object) -> None:
    importlib.import_module(module).watch(*arguments)
