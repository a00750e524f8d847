"""The locks under which tables are read and stepped, and keeping them sound across a fork."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable

Lock = contextlib.AbstractContextManager[object]


def new_lock() -> Lock:
    """Reading a table can write to it, so reads and steps take turns. An optimizer has one lock."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def all_of(locks: Iterable[Lock]) -> Lock:
    """For a `with` statement that needs each of these locks."""
    distinct = set(locks)
    if len(distinct) == 1:
        return distinct.pop()
    with contextlib.ExitStack() as stack:
        for lock in sorted(distinct, key=id):  # in one order, so that two threads cannot deadlock
            stack.enter_context(lock)
        return stack.pop_all()


def _lock_all() -> None:
    """A forked child must not inherit a table that another thread was working on."""
    for lock in sorted(_locks, key=id):
        lock.acquire()
        _held_for_fork.append(lock)


def _unlock_all() -> None:
    while _held_for_fork:
        _held_for_fork.pop().release()


_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_held_for_fork: "list[threading.RLock]" = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock_all, after_in_parent=_unlock_all, after_in_child=_unlock_all)
