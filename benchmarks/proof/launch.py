"""Starts one project's script in this process, and notes the time of each of its steps.

python -m benchmarks.proof.launch NAME [--fused], from a prepared copy of the project.
"""

import functools
import json
import os
import random
import runpy
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from benchmarks.proof import shims
from benchmarks.proof.projects import PROJECTS

STEP_TIMES = "step-times.json"


def _noting(function: Callable[..., object], times: list[float]) -> Callable[..., object]:
    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        # dualadam's self-test takes a few steps on a thread of its own.
        if threading.current_thread() is threading.main_thread():
            times.append(time.monotonic())
        return function(*args, **kwargs)

    return wrapper


def _set_up_torch(times: list[float], is_fused: bool) -> None:
    import torch

    torch.manual_seed(0)
    shims.for_all_of_torch()
    if is_fused:
        for kind in (torch.optim.Adam, torch.optim.SGD):
            kind.__init__ = shims.with_options(kind.__init__, fused=True)
    torch.autograd.backward = _noting(torch.autograd.backward, times)  # Not all have an optimizer.


def _set_up_keras(times: list[float]) -> None:
    import keras

    keras.utils.set_random_seed(0)
    callbacks = keras.callbacks.CallbackList
    callbacks.on_train_batch_begin = _noting(callbacks.on_train_batch_begin, times)


def main() -> None:
    project = PROJECTS[sys.argv[1]]
    root = Path.cwd()
    times: list[float] = []
    random.seed(0)
    np.random.seed(0)
    if project.in_keras:
        _set_up_keras(times)
    else:
        _set_up_torch(times, is_fused="--fused" in sys.argv)
    os.chdir(project.folder)
    sys.argv = project.command.split()
    sys.path[:1] = [str(Path(sys.argv[0]).resolve().parent), str(Path.cwd())]
    runpy.run_path(sys.argv[0], project.adapt(), "__main__")
    (root / STEP_TIMES).write_text(json.dumps(times))


if __name__ == "__main__":
    main()
