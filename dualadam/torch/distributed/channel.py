"""The process group on which shards talk, and noticing that no answer will come on it.

A lookup that checkpointing repeats runs in the middle of DDP's all-reduces, at a point that may
differ from rank to rank. On one group they would be paired wrongly, so shards have their own.
The *parent* is the group that the user gave to `data_parallel`, on which DDP and the user talk.
"""

from __future__ import annotations

import threading
import time
import weakref
from typing import TYPE_CHECKING

import torch.distributed as dist

from dualadam.torch._private import process_groups

if TYPE_CHECKING:
    from dualadam.torch._private.types import Store

PATIENCE = 10.0  # seconds for which another rank must be seen waiting elsewhere
_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_beside(parent: dist.ProcessGroup) -> Channel:
    """All ranks of `parent` must make their first call together."""
    if parent not in _channels:
        _channels[parent] = Channel(parent)
    return _channels[parent]


class Channel:
    """The shards' group, and a thread that posts how many collectives this rank has started.

    It counts those on the parent. A rank that has started one which this rank has not, such as a
    barrier, is waiting for this rank. A rank that is merely slow is not.
    """

    def __init__(self, parent: dist.ProcessGroup) -> None:
        self.group = process_groups.new_like(parent)
        self._parent = weakref.ref(parent)
        self._store = process_groups.store_of(self.group)
        done = threading.Event()
        arguments = self._parent, self._store, _key(dist.get_rank(parent)), done
        thread = threading.Thread(target=_publish, args=arguments, name="dualadam", daemon=True)
        thread.start()
        weakref.finalize(self, _stop, thread, done)

    def wait_for_all(self, work: dist.Work) -> int | None:
        """Wait for a collective. If a rank waits for this one elsewhere, return that rank."""
        start = checked = time.monotonic()
        suspect = None
        while not work.is_completed():
            now = time.monotonic()
            time.sleep(min((now - start) / 16, 0.05))
            interval = PATIENCE / 10 if suspect is None else PATIENCE
            if now - checked > interval:
                if suspect is not None and not work.is_completed():
                    process_groups.abandon(self.group)
                    return suspect
                checked = now
                suspect = self._rank_ahead()
        work.wait()
        return None

    def _rank_ahead(self) -> int | None:
        parent = self._parent()
        assert parent is not None
        own = process_groups.collectives_started(parent)
        keys = map(_key, range(self.group.size()))
        return next((rank for rank, key in enumerate(keys) if self._read(key) > own), None)

    def _read(self, key: str) -> int:
        return int(self._store.get(key)) if self._store.check([key]) else 0


def _key(rank: int) -> str:
    return f"dualadam/collectives started/{rank}"


def _publish(
    parent: weakref.ref[dist.ProcessGroup], store: Store, key: str, done: threading.Event
) -> None:
    """Only a count that has stood still is of interest, so a busy rank sends nothing."""
    previous = published = 0
    while not done.wait(PATIENCE / 10):
        group = parent()
        if group is None or not process_groups.is_alive(group):
            return
        count = process_groups.collectives_started(group)
        del group  # This thread must not keep the group alive while it waits.
        if count == previous and count != published:
            try:
                store.set(key, str(count))
            except dist.DistError:
                return  # the rank that holds the store has left
            published = count
        previous = count


def _stop(thread: threading.Thread, done: threading.Event) -> None:
    done.set()
    if thread is not threading.current_thread():
        thread.join()
