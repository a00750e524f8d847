"""How each trace of a `tf.function` uses one table."""

import weakref

import tensorflow as tf


class Traces:
    """What a table has heard while functions were traced.

    A trace *expects* rows to be behind if its only uses of the table are lazy steps, and lookups
    that catch their rows up. One direct use ends that for good. A trace that the table has not
    heard expects nothing.
    """

    def __init__(self) -> None:
        self._expects: weakref.WeakKeyDictionary[tf.Graph, bool] = weakref.WeakKeyDictionary()

    def note_catching_up(self, trace: tf.Graph) -> None:
        self._expects.setdefault(trace, True)

    def note_direct_use(self, trace: tf.Graph) -> None:
        self._expects[trace] = False

    def note_call(self, outer: tf.Graph, inner: tf.Graph) -> None:
        """`outer` is being traced, and calls `inner`, which involves the table."""
        if self.expects_rows_behind(inner):
            self.note_catching_up(outer)
        else:
            self.note_direct_use(outer)

    def outdate(self) -> None:
        """The traces so far catch rows up in a way that is no longer right."""
        for trace in list(self._expects):
            self.note_direct_use(trace)

    def expects_rows_behind(self, trace: tf.Graph) -> bool:
        return self._expects.get(trace) is True

    def has_direct_use(self, trace: tf.Graph) -> bool:
        return self._expects.get(trace) is False
