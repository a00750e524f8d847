"""Advice to Linux about pages of memory. Addresses and values stay as they are."""

import ctypes
import mmap
import sys

NO_READING_AHEAD = 1  # MADV_RANDOM
NOT_NEEDED = 4  # MADV_DONTNEED. Only for a shared mapping of a file, whose pages come back from it
BEFORE_FIRST_WRITE = 14  # MADV_HUGEPAGE
AFTER_WRITING = 25  # MADV_COLLAPSE
FEWEST_FOR_HUGE = 4 << 20  # bytes


def advise(address: int, size: int, advice: int) -> None:
    if sys.platform == "linux":
        start = -(-address // mmap.PAGESIZE) * mmap.PAGESIZE
        length = address + size - start
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), advice)


def make_huge(address: int, size: int, when: int) -> None:
    """Rows are visited at random, so with small pages nearly each one misses the TLB."""
    if size >= FEWEST_FOR_HUGE:
        advise(address, size, when)
