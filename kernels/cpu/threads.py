"""Running a worker on several threads.

Workers run on torch's OpenMP threads, which are already awake after a backward pass. Where those
cannot be reached, and in a forked child, where OpenMP hangs, a pool of Python threads takes over.
Workers run without the GIL either way.
"""

import ctypes
import functools
import os
import pathlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from dualadam.kernels.contract.executor import Call, NativeCommit

_ELEMENTS_PER_THREAD = 8192  # with fewer, waking a thread costs more than it saves
_TASKS_PER_THREAD = 16
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC in the process flags of Linux
_TORCH_LIBRARY = pathlib.Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"

Worker = Callable[[int], None]  # a compiled function of a job's address


def fewest_for_threads(width: int) -> int:
    """With fewer rows of work than this, one thread does them all."""
    return 2 * (_ELEMENTS_PER_THREAD // max(width, 16) or 1)


def share_out(entries: int, width: int) -> tuple[int, int]:
    """The threads to use for this many rows of work, and the number of those in a task."""
    fewest = fewest_for_threads(width)
    if entries < fewest:
        return 1, max(entries, 1)
    per_thread = fewest // 2
    team = min(entries // per_thread, torch.get_num_threads())
    return team, max(entries // (team * _TASKS_PER_THREAD), per_thread // 2, 1)


def on_threads(worker: Worker, job: ctypes.Structure, task_size: int, threads: int) -> Call:
    """A function that runs `worker` on `threads` threads, the caller among them, and waits."""
    job.next_task = job.next_thread = 0
    job.task_size = task_size
    address = ctypes.addressof(job)
    if threads <= 1:
        return NativeCommit(worker, address)
    parallel = _openmp()
    if parallel:
        return NativeCommit(parallel, worker, address, threads, 0)
    return Call(_run_in_pool, worker, address, threads)


def _run_in_pool(worker: Worker, address: int, threads: int) -> None:
    # A pool takes no work once the main thread has ended. The caller then claims every task.
    wanted = threads - 1 if threading.main_thread().is_alive() else 0
    helpers = [_pool().submit(worker, address) for _ in range(wanted)]
    try:
        worker(address)
    finally:
        for helper in helpers:
            if not helper.cancel():  # one that has not started would find no task left
                helper.result()


@functools.cache
def _openmp() -> Callable[[Worker, int, int, int], None] | None:
    """`GOMP_parallel` of the runtime that torch links to, if it is safe to call."""
    try:
        # This module may first be imported in the child, too late for a fork handler.
        flags = pathlib.Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        parallel = ctypes.CDLL(str(_TORCH_LIBRARY)).GOMP_parallel
    except (OSError, AttributeError):
        return None
    if int(flags) & _FORKED_WITHOUT_EXEC or os.getpid() != _IMPORTED_BY:
        return None
    parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    parallel.restype = None
    return parallel


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="dualadam")


_IMPORTED_BY = os.getpid()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_openmp.cache_clear)
    os.register_at_fork(after_in_child=_pool.cache_clear)
