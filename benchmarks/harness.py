"""Timing, id patterns and tables of results."""

import ctypes
import pathlib
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

Record = dict[str, Any]
PATTERNS = ("uniform", "zipf", "hot")
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
M_MMAP_MAX = -4
_random = np.random.default_rng(0)


def draw_ids(pattern: str, rows: int, count: int) -> np.ndarray:
    """Fresh ids: uniform, Zipf with exponent 1.05, or with one id making up half the batch.

    "sorted zipf" numbers the rows by frequency, as many vocabularies do.
    """
    if pattern.endswith("zipf"):
        # Ranks by inverting the power law's distribution function, then spread over the table.
        ranks = (1 - _random.random(count) * (1 - (rows + 1) ** -0.05)) ** -20
        return ranks.astype(np.int64) * (2_654_435_761 if pattern == "zipf" else 1) % rows
    ids = _random.integers(rows, size=count)
    return np.where(_random.random(count) < 0.5, rows // 3, ids) if pattern == "hot" else ids


class Timing(NamedTuple):
    """Milliseconds: the median, and the interquartile range as a share of it."""

    median: float
    spread: float


def summarize(seconds: list[float]) -> Timing:
    low, median, high = statistics.quantiles(seconds, n=4)
    return Timing(1e3 * median, (high - low) / median)


def alternate(
    contenders: Mapping[Hashable, Callable[[], Any]], seconds: float = 1.0, least: int = 7
) -> dict[Any, list[Timing]]:
    """Run the contenders in turn, after two rounds of warm-up.

    Each times itself, so that making its input does not count, and returns one or more durations.
    """
    for _ in range(2):
        for run in contenders.values():
            run()
    samples: dict[Hashable, list[Any]] = {name: [] for name in contenders}
    deadline, rounds = time.perf_counter() + seconds, 0
    while rounds < least or time.perf_counter() < deadline:
        rounds += 1
        for name, run in contenders.items():
            samples[name].append(np.atleast_1d(run()))
    return {name: [summarize(list(x)) for x in np.transpose(s)] for name, s in samples.items()}


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def cell(value: Any) -> str:
    if isinstance(value, Timing):
        return f"{cell(value.median)} ±{value.spread / 2:.0%}"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else "" if value is None else str(value)


def line(values: Any) -> str:
    return "| " + " | ".join(map(cell, values)) + " |"


def anonymous_megabytes() -> float:
    """This process's resident memory that no file backs. Linux only."""
    status = pathlib.Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


def keep_freed_memory() -> None:
    """Stop glibc from trimming its heap, which makes later tensors wait for fresh pages.

    That strikes one program or the other, as the heap happens to lie, and mostly the stock step.
    Blocks of 32 MiB and more still come fresh from the system, as they always do.
    """
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
    mallopt(M_MMAP_THRESHOLD, 2**25)
