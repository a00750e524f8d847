"""What happens around each call of a trace, and around each eager step. `table` explains why."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import tensorflow as tf

from dualadam.decisions import Decision, Lazy
from dualadam.tf._private import functions
from dualadam.tf._private.listening import Listener
from dualadam.tf.core.table import Table

_STEPS = "_dualadam_steps"  # an attribute of a trace, which holds its `Steps`

Decisions = Mapping[Table, Decision]


class Stepper(Protocol):
    """What a call needs of an `Engine`."""

    tables: list[Table]

    def has_nothing_to_do_for(self, decisions: Decisions) -> bool: ...

    def running(
        self, decisions: Decisions, trace: tf.Graph | None
    ) -> AbstractContextManager[object]: ...


Steps = dict[Stepper, Decisions]  # the steps of each optimizer that a trace holds


def hook() -> None:
    functions.hook(_around_call)


def around_step(stepper: Stepper, decisions: Decisions) -> AbstractContextManager[object]:
    """The scope in which an optimizer takes a step, or traces one."""
    trace = functions.current()
    if not trace:
        return stepper.running(decisions, None)
    for table in stepper.tables:
        # A table that the step leaves out must not be behind either, since the history moves on.
        if isinstance(decisions.get(table), Lazy):
            table.traces.note_catching_up(trace)
        else:
            table.traces.note_direct_use(trace)
    _add_steps(trace, {stepper: decisions})
    return contextlib.nullcontext()


def _add_steps(trace: tf.Graph, steps: Steps) -> None:
    own: Steps = getattr(trace, _STEPS, {})
    setattr(trace, _STEPS, own)
    for stepper, decisions in steps.items():
        own[stepper] = {**own.get(stepper, {}), **decisions}


def _around_call(
    trace: tf.Graph, listeners: set[Listener]
) -> AbstractContextManager[object] | None:
    steps: Steps = getattr(trace, _STEPS, {})
    if not listeners and (not steps or _are_routine(steps)):
        return None
    tables = {x for x in listeners if isinstance(x, Table)}
    if outer := functions.current():
        _trace_call(outer, trace, steps, tables)
        return None
    if not tf.executing_eagerly():  # A SavedModel's own graph is being put together.
        return None
    turns = {table.before_call(trace) for table in tables.difference(*steps.values())}
    scopes = [stepper.running(decisions, trace) for stepper, decisions in steps.items()]
    scopes += [x.running(is_step=False) for x in turns if x]
    return _all_of(scopes) if scopes else None


def _are_routine(steps: Steps) -> bool:
    """Whether this call needs nothing of us, as when every table takes the stock step."""
    for stepper, decisions in steps.items():
        if not stepper.has_nothing_to_do_for(decisions):
            return False
    return bool(tf.executing_eagerly())


def _trace_call(outer: tf.Graph, inner: tf.Graph, steps: Steps, heard: Iterable[Table]) -> None:
    """`outer` takes on all that `inner` does."""
    tables = set(heard)
    for stepper, decisions in steps.items():
        tables.update(stepper.tables)
        for table, decision in decisions.items():
            if isinstance(decision, Lazy) and table.tracking:
                table.track()  # so that it hears of what `outer` does next
    for table in tables:
        table.traces.note_call(outer, inner)
    _add_steps(outer, steps)


@contextlib.contextmanager
def _all_of(scopes: Iterable[AbstractContextManager[object]]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            stack.enter_context(scope)
        yield
