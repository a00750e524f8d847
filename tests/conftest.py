import gc
import os
import pathlib
import signal
import subprocess
import sys
import textwrap
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from dualadam import switch

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # idle threads would spin on other tests' cores
# A shell starts a background job with SIGINT ignored, and some tests interrupt themselves or a
# child. A child inherits an ignored signal, but starts with the default for a handled one.
signal.signal(signal.SIGINT, signal.default_int_handler)
ROOT = pathlib.Path(__file__).parent.parent
# Each of these changes Triton for a whole process, so their tests need one of their own.
INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
EMULATING = os.environ.get("EMULATE_GPU") == "1"
if EMULATING:
    from tests.support.ptx.gpu import install

    install()


def pytest_collection_finish():
    """The frameworks are imported by now, and each later collection would go through them again."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)  # Tracing a graph makes many objects, and few of them are garbage.


def pytest_sessionfinish():
    gc.unfreeze()  # Otherwise Triton reports its frozen objects as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("interpreter") and not INTERPRETING:
        pytest.skip("needs TRITON_INTERPRET=1")
    if item.get_closest_marker("ptx") and not EMULATING:
        pytest.skip("needs EMULATE_GPU=1")
    if item.get_closest_marker("gpu"):
        import torch

        if INTERPRETING or EMULATING or not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


class Executor(NamedTuple):
    kernel: str
    device: str


TRITON = [
    pytest.param(Executor("triton", "cpu"), id="emulated", marks=pytest.mark.ptx),
    pytest.param(Executor("triton", "cuda"), id="triton", marks=pytest.mark.gpu),
]


@pytest.fixture(
    params=[
        pytest.param(Executor("numba", "cpu"), id="numba"),
        pytest.param(Executor("eager", "cpu"), id="eager"),
        pytest.param(Executor("eager", "cuda"), id="eager-cuda", marks=pytest.mark.gpu),
        *TRITON,
    ]
)
def executor(request):
    """Each executor of the PyTorch backend."""
    return request.param


@pytest.fixture(params=TRITON)
def gpu(request):
    """The device of a real GPU, and of the emulated one."""
    return request.param.device


@pytest.fixture
def always(monkeypatch):
    """Every table is lazy whatever that costs, and a failure of ours raises."""
    monkeypatch.setenv("DUALADAM", "always")
    monkeypatch.setattr("dualadam.notices.switch", switch)


@pytest.fixture
def any_size(monkeypatch):
    """With this, tests can be quick and still be lazy. A failure of ours only warns, as usual."""
    monkeypatch.setenv("DUALADAM", "always")
    monkeypatch.setattr("dualadam.notices.switch", SimpleNamespace(is_always=lambda: False))


@pytest.fixture
def any_keras_size(monkeypatch):
    """With this, any table is lazy, or draws a warning if it is not. A failure of ours raises."""
    monkeypatch.setenv("DUALADAM", "always")


@pytest.fixture(params=["eager", "graph", "xla"])
def mode(request):
    """Each way in which Keras runs a step."""
    return request.param


def run_python(*arguments, check=True, timeout=240, **env):
    """Run a fresh interpreter on the checkout. A single argument is taken as code."""
    if len(arguments) == 1:
        arguments = "-c", textwrap.dedent(arguments[0])
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": path, **{k: str(v) for k, v in env.items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
