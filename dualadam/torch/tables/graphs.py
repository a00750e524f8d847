"""Keeping tables right around CUDA graphs, whose replays run no Python of ours.

So torch's graph classes tell us when a capture begins and ends, and when a replay is due.

- A table under `capturable` has its clocks on the device, so a graph may look it up and step it.
  Before each replay it goes back on the dispatcher, where no read can miss the rows left behind.
- Any other table is flushed before a capture. If the graph then uses it, it stays plain for good.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from dualadam import patching
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch

_trackers: "weakref.WeakSet[Any]" = weakref.WeakSet()
_captures: list[dict[Any, Any]] = []  # for the one under way: each tracker in it, and its last step
_uses: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()  # by graph


def watch(tracker: Any) -> None:
    """Called for each table on a GPU."""
    _trackers.add(tracker)
    patching.before_undoing(_refuse_to_leave_graphs, first=True)
    for kind, patches in for_torch.GRAPHS.items():
        module, _, name = kind.partition(":")
        if hasattr(patching.resolve(module), name):
            patches["capture_begin"].apply(_announcing_capture)
            patches["capture_end"].apply(_remembering_uses)
            patches["replay"].apply(_announcing_replay)


def note_use(tracker: Any) -> None:
    """Called for each use of a table while a graph is being captured."""
    if not _captures:
        raise RuntimeError(
            "A CUDA graph would read rows of a table that are out of date. Capture it with "
            "`torch.cuda.graph`, or call `optimizer.detach()` first."
        )
    if tracker.last and tracker.last is tracker.for_graphs:
        _captures[-1][tracker] = tracker.last
    elif tracker not in _captures[-1]:
        tracker.give_up(
            "a CUDA graph uses it. To stay lazy, pass capturable=True, and warm up with lazy steps"
        )


def _announcing_capture(begin: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> None:
        for tracker in list(_trackers):
            with tracker.lock, dispatch.no_torch_function():
                if not (tracker.for_graphs and tracker.resume(tracker.for_graphs)):
                    tracker.forget_last_step()
                    tracker.for_graphs = None
                if tracker.stream is not None:
                    tracker.stream.synchronize()  # a capture cannot wait for another stream
        _captures[:] = [{}]
        begin(graph, *args, **kwargs)

    return capture_begin


def _remembering_uses(end: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(end)
    def capture_end(graph: Any) -> None:
        if uses := _captures.pop() if _captures else None:
            _uses[graph] = uses
        end(graph)

    return capture_end


def _announcing_replay(stock_replay: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_replay)
    def replay(graph: Any) -> None:
        with dispatch.no_torch_function():
            exposed = [use for use in _uses.get(graph, {}).items() if not _resume(*use)]
        stock_replay(graph)
        for tracker, last in exposed:
            table = last.table
            table.lag.history = history = table.lag.on_device.history
            last.executor.catch_up(history.idle_steps, [(table, range(table.rows))])
            table.lag.history = None
            tracker.usage.flushes += 1
            tracker.usage.cause = "it could be read unseen between the replays of a CUDA graph"

    return replay


def _refuse_to_leave_graphs() -> None:
    if _uses:
        raise RuntimeError(
            "A CUDA graph takes lazy steps, and its replays need dualadam. Delete that graph "
            "before calling `uninstall()`."
        )


def _resume(tracker: Any, last: Any) -> bool:
    with tracker.lock:
        tracker.take_turn()
        return tracker.resume(last)  # type: ignore[no-any-return]
