"""Keeping tables right around CUDA graphs, whose replays run no Python of ours.

So torch's graph classes tell us when a capture begins and ends, and when a replay is due.

- A table under `capturable` has its clocks on the device, so a graph may look it up and step it.
  Before each replay it goes back on the dispatcher, where no read can miss the rows left behind.
- Any other table is flushed before a capture. If the graph then uses it, it stays plain for good.
"""

import functools
import weakref
from collections.abc import Callable

from dualadam import patching
from dualadam.kernels.contract import records
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch
from dualadam.torch.core.aliases import State
from dualadam.torch.core.last_step import LastStep
from dualadam.torch.core.table import Table

_tables: "weakref.WeakSet[Table]" = weakref.WeakSet()
_Uses = dict[Table, LastStep]  # each table in a graph, with the step that the graph repeats
_captures: list[_Uses] = []  # for the capture that is under way
_uses: "weakref.WeakKeyDictionary[object, _Uses]" = weakref.WeakKeyDictionary()  # by graph


def watch(table: Table) -> None:
    """Called for each table on a GPU."""
    _tables.add(table)
    patching.before_undoing(_refuse_to_leave_graphs, first=True)
    for kind, patches in for_torch.GRAPHS.items():
        module, _, name = kind.partition(":")
        if hasattr(patching.resolve(module), name):
            patches["capture_begin"].apply(_announcing_capture)
            patches["capture_end"].apply(_remembering_uses)
            patches["replay"].apply(_announcing_replay)


def note_use(table: Table) -> None:
    """Called for each use of a table while a graph is being captured."""
    if not _captures:
        raise RuntimeError(
            "A CUDA graph would read rows of a table that are out of date. Capture it with "
            "`torch.cuda.graph`, or call `optimizer.detach()` first."
        )
    if table.last_step and table.last_step is table.for_graphs:
        _captures[-1][table] = table.last_step
    elif table not in _captures[-1]:
        table.give_up(
            "a CUDA graph uses it. To stay lazy, pass capturable=True, and warm up with lazy steps"
        )


def _announcing_capture(begin: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(begin)
    def capture_begin(graph: object, *args: object, **kwargs: object) -> None:
        for table in list(_tables):
            with table.lock, dispatch.no_torch_function():
                if not (table.for_graphs and _resume_as(table, table.for_graphs)):
                    table.forget_graphs()
                if table.stream is not None:
                    table.stream.synchronize()  # a capture cannot wait for another stream
        _captures[:] = [{}]
        begin(graph, *args, **kwargs)

    return capture_begin


def _remembering_uses(end: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(end)
    def capture_end(graph: object) -> None:
        uses = _captures.pop() if _captures else None
        if uses:
            _uses[graph] = uses
        end(graph)

    return capture_end


def _announcing_replay(stock_replay: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(stock_replay)
    def replay(graph: object) -> None:
        with dispatch.no_torch_function():
            exposed = [use for use in _uses.get(graph, {}).items() if not _resume(*use)]
        stock_replay(graph)
        for table, last in exposed:
            _flush_after_replay(table, last)

    return replay


def _refuse_to_leave_graphs() -> None:
    if _uses:
        raise RuntimeError(
            "A CUDA graph takes lazy steps, and its replays need dualadam. Delete that graph "
            "before calling `uninstall()`."
        )


def _resume(table: Table, last: LastStep) -> bool:
    with table.lock:
        table.take_turn()
        return _resume_as(table, last)


def _resume_as(table: Table, last: LastStep) -> bool:
    """Before a graph that may leave rows behind, as `last` did. False if none may be left."""
    table.flush_if_viewed()
    if not (table.last_step and table.last_step.operand.lag is last.lag):
        table.forget_last_step()
        if table.state is State.PLAIN or table.find_exposure(last.tensors):
            return False
        if records.pack_table(last.tensors, last.operand.rows) != last.operand.record:
            return False  # One of them has other memory now.
        table.fall_behind_as(last)
    last.follow_graph()
    return True


def _flush_after_replay(table: Table, last: LastStep) -> None:
    """After a graph that has left rows behind, although `_resume` said no."""
    last.follow_graph()
    last.catch_up_all()
    table.tally.count_flush()
    table.tally.explain("it could be read unseen between the replays of a CUDA graph")
