"""A step is whole or absent, whatever fails or interrupts it."""

import copy
import itertools
import linecache
import signal
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dualadam.kernels import choice
from dualadam.kernels.contract.history import History
from dualadam.torch import LazyAdam, LazyAdamW
from tests.conftest import Executor, run_python
from tests.support.tensors import assert_same, sparse, table


class Run:
    """Parameters that need three launches: two widths of table, and a dense one."""

    def __init__(self, executor, catch_up, steps):
        shapes = (4,), (20, 3), (9, 3), (12, 2)
        self.params = [table(*x, device=executor.device, dtype=torch.float64) for x in shapes]
        self.optimizer = LazyAdamW(self.params, 0.1, catch_up=catch_up, kernel=executor.kernel)
        for step in range(steps):
            self.backward(step).optimizer.step()
        self.backward(steps)

    def backward(self, step):
        self.params[0].grad = torch.ones_like(self.params[0])
        for param in self.params[1:]:
            param.grad = sparse(param, [step, 7] * (1 + 3 * step), seed=step)  # the batch grows
        return self

    def checkpoint(self):
        return copy.deepcopy(
            ([x.detach() for x in self.params], self.optimizer.state_dict()["state"])
        )


class Injected(MemoryError):
    pass


class Countdown(TorchDispatchMode):
    """Fails the nth of the things that need new memory or new code."""

    def __init__(self, remaining):
        super().__init__()
        self.remaining = remaining

    def tick(self):
        self.remaining -= 1
        if self.remaining == -1:
            raise Injected

    def before(self, function):
        return lambda *args, **kwargs: (self.tick(), function(*args, **kwargs))[1]

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(x.alias_info is None for x in func._schema.returns):
            self.tick()
        return func(*args, **(kwargs or {}))


def compilers(kernel):
    if kernel == "numba":
        from dualadam.kernels.cpu import executor

        return [(executor, "worker"), (executor, "ageing_worker")]
    if kernel == "triton":
        from dualadam.kernels.gpu.executor import TritonExecutor
        from dualadam.kernels.gpu.launch import Launcher

        return [(TritonExecutor, "__init__"), (Launcher, "ready")]
    return []


@pytest.mark.parametrize(("catch_up", "steps"), [(False, 0), (False, 2), (True, 0), (True, 2)])
def test_each_allocation_and_compilation_fails_in_turn(catch_up, steps, executor, monkeypatch):
    # Reading flushes, which changes the last bits of later steps. So half of the runs do not read.
    unread, read = (Run(executor, catch_up, steps) for _ in range(2))
    before = read.checkpoint()
    unread.optimizer.step(), read.optimizer.step()
    # torch's ops make hundreds of like allocations, and the emulated GPU is slow.
    stride = {("eager", executor.device): 7, ("triton", "cpu"): 5}.get(executor, 1)
    for number in itertools.count(0, stride):
        run, countdown = Run(executor, catch_up, steps), Countdown(number)
        with monkeypatch.context() as patch:
            for owner, name in [*compilers(executor.kernel), (History, "with_room")]:
                patch.setattr(owner, name, countdown.before(getattr(owner, name)))
            try:
                with countdown:
                    run.optimizer.step()
                break
            except Injected:
                pass
        if number % 2:
            assert_same(run.checkpoint(), before)
        run.optimizer.step()
        assert_same(run.checkpoint(), (read if number % 2 else unread).checkpoint())
    assert number >= 3
    assert_same(run.checkpoint(), unread.checkpoint())


def test_running_out_of_memory_and_trying_a_smaller_batch():
    run_python("""
        import resource, pytest, torch
        from dualadam.torch import LazyMomentum
        dense, table = torch.nn.Parameter(torch.zeros(1)), torch.nn.Parameter(torch.zeros(9))
        optimizer = LazyMomentum([dense, table], 1, 0)
        def backward(count):
            ids = torch.zeros(1, count, dtype=torch.int64)
            dense.grad = torch.ones(1)
            table.grad = torch.sparse_coo_tensor(ids, torch.ones(count), (9,))
        backward(20_000), optimizer.step(), backward(10_000_000)
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 50 * 2**20, -1))
        with pytest.raises(RuntimeError, match="allocate"):
            optimizer.step()
        backward(100_000), optimizer.step()
        assert (dense.item(), table[0].item()) == (-2, -120_000)
    """)


def signal_at_line(number, which):
    """A tracer that raises a real signal before the nth line that dualadam runs."""
    lines = itertools.count()

    def tracer(frame, event, _):
        if "dualadam" not in frame.f_code.co_filename:
            return None
        # Python runs no handler between the end of a `with` block and its exit, as a tracer could.
        is_with = (
            linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip()[:5] == "with "
        )
        if event == "line" and not is_with and next(lines) == number:
            signal.raise_signal(which)
        return tracer

    return tracer


@pytest.mark.parametrize("kernel", ["numba", "eager"])
@pytest.mark.parametrize(
    ("action", "catch_up", "which"),
    [
        ("step", False, signal.SIGINT),
        ("step", True, signal.SIGTERM),
        ("flush", True, signal.SIGINT),
        ("lookup", True, signal.SIGTERM),
    ],
)
def test_a_signal_handler_saves_a_whole_checkpoint(action, catch_up, which, kernel):
    executor = Executor(kernel, "cpu")
    whole = [Run(executor, catch_up, steps).checkpoint() for steps in (2, 3)]
    saved, seen = [], set()

    def handler(*_):
        saved.append(run.checkpoint())
        raise KeyboardInterrupt

    original = signal.signal(which, handler)
    try:
        for number in itertools.count(0, 13):
            run = Run(executor, catch_up, 2)
            act = getattr(run.optimizer, action, lambda: run.params[1][[1, 2]])  # noqa: B023
            sys.settrace(signal_at_line(number, which))
            try:
                act()
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            for checkpoint in (saved.pop(), run.checkpoint()):
                seen.add(step := checkpoint[1][0]["step"])
                assert_same(checkpoint, whole[step - 2])
        assert signal.getsignal(which) is handler
        assert torch._C._is_torch_function_enabled()
    finally:
        signal.signal(which, original)
    assert (seen, saved) == ({2, 3} if action == "step" else {2}, [])


def test_a_warning_that_is_an_error_changes_nothing():
    param = torch.nn.Parameter(table(6, 3, 4).detach().transpose(1, 2))
    first, initial = table(6, 3), param.detach().clone()
    optimizer = LazyAdam([first, param], catch_up=True)
    for each in (first, param):
        each.grad = sparse(each, [1])
    choice._warn_once.cache_clear()
    with pytest.raises(RuntimeWarning, match="slower torch ops"):
        optimizer.step()
    choice._warn_once.cache_clear()
    assert_same((first, param), (table(6, 3), initial))
    assert not optimizer.state
