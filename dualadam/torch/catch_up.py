"""Following one parameter's reads, so that its rows can fall behind without anyone seeing it.

A table is *behind* while some rows have steps to catch up on. To *flush* it is to catch up all of
them. A table falls behind only while every way to its memory is watched.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from dualadam import spec
from dualadam.kernels import card
from dualadam.kernels.contract import Executor, Refresh, Table
from dualadam.torch import internals, state_files, watch
from dualadam.torch.callers import blame
from dualadam.torch.row_gradient import RowGradient
from dualadam.torch.usage import Usage

CANNOT_CAPTURE = (
    "A CUDA graph cannot replay the use of a table under `catch_up` or `lazify`: it would read "
    "rows that are out of date. To train in a graph, use a plain lazy optimizer with "
    "capturable=True. To serve from one, call `optimizer.detach()` first."
)


class Follower:
    """The watcher of one parameter and its slots. Nothing here is saved, since saving flushes."""

    def __init__(self, param: torch.Tensor, usage: Usage) -> None:
        self.param, self.usage = param, usage
        self.wants_row_gradients = self.may_fall_behind = False
        self.watched: list[torch.Tensor] = []
        self.looked_up = False  # ever
        self.on_trial = True  # until a step shows that it is never looked up
        self.whole_use: str | None = None  # the first one since the last step
        self.trusts_aliases = False  # after `attach`, whose caller flushes before using them
        # The table as of its last lazy step, so slots that are replaced by hand can still coast.
        self.table: Table | None = None
        self.executor: Executor | None = None
        self.setting: Any = None  # what the next step must have, for the history to go on
        self._fingerprint: Any = None
        self._trainer = threading.current_thread()  # the one that took the last step
        self._may_be_held = True  # by C++ code, which is costly to find out
        self._gradient_hook: Any = None
        self._explained = 0  # entries of the coming sparse gradient that watched lookups made
        self._read_stale_rows = False
        self._stream: Any = None  # on a card, the last one to work on the table

    @property
    def behind(self) -> bool:
        return bool(self.table and self.table.lag and self.table.lag.history)

    def watch(self, tensors: list[torch.Tensor]) -> None:
        """Watch these tensors, and no others."""
        new = set(map(id, tensors))
        for tensor in self.watched:
            if id(tensor) not in new:
                watch.unwatch(tensor, self)
        for tensor in tensors:
            watch.watch(tensor, self)
        self.watched = tensors

    def stop_watching_if_frozen(self) -> None:
        if self.watched and not self.param.requires_grad and not (self.looked_up or self.table):
            self.watch([])

    def forget_table(self) -> None:
        """Flush, and let go of the slots."""
        self.flush()
        self.table = self.executor = None
        self.watch(self.watched[:1])

    def release(self) -> None:
        """Flush, and leave no trace on the parameter."""
        try:
            self.flush()
        finally:
            self.watch([])
            if self._gradient_hook:
                self._gradient_hook.remove()
            self.table = self.executor = self._gradient_hook = None

    # What `watch` calls.

    @property
    def runs_on_numba(self) -> bool:
        return self.usage.kernel == "numba"

    def before_lookup(self, ids: torch.Tensor) -> None:
        if self.may_fall_behind:
            self.take_turn()
        self.looked_up = True
        if self.behind:
            self._catch_up(ids.long().contiguous())

    def after_lookup(self, result: Any, sparse: bool) -> None:
        if not self.behind:
            return
        self._fingerprint = self._take_fingerprint()  # `max_norm` writes to the rows
        if sparse and result is not None and result.grad_fn:
            result.grad_fn.register_hook(self._explain)

    def is_trained_elsewhere(self) -> bool:
        trainer = self._trainer
        return self.behind and trainer is not threading.current_thread() and trainer.is_alive()

    def preview(self, ids: torch.Tensor | None, read: Callable[[], Any]) -> Any:
        table: Any = self.table
        self.take_turn()
        ids = None if ids is None else ids[(ids >= 0) & (ids < table.rows)].long()
        rows: Any = ... if ids is None else ids
        # Through `.data`, so that neither autograd nor the fingerprint takes it for a write.
        stored = [x.data for x in (*table.buffers, table.lag.last)]
        before = [x[rows].clone() for x in stored]
        try:
            self._catch_up(range(table.rows) if ids is None else ids)
            return read()
        finally:
            for tensor, values in zip(stored, before, strict=True):
                tensor[rows] = values

    def before_whole_use(self, operation: Any) -> None:
        if self.table:
            self.take_turn()
        self._may_be_held = True
        if self.whole_use is None:
            self.whole_use = f"{blame(operation)} uses it whole"
        if self.behind:
            self.usage.flushes += 1
            self.usage.cause = self.whole_use
            self.flush()

    # Catching up.

    def take_turn(self) -> None:
        """On a card, queue what follows behind all earlier work on the table, on any stream.

        Users do not order two reads, since they cannot know that a read may write rows.
        """
        if not card.is_card(device := self.param.device):
            return
        if card.is_capturing():
            raise RuntimeError(CANNOT_CAPTURE)
        if (stream := card.current_stream(device)) == self._stream:
            return
        if self._stream is not None:
            stream.wait_stream(self._stream)
        if (table := self.table) and (lag := table.lag):
            # These may be freed while this stream still works on them.
            for tensor in (
                *table.buffers,
                lag.last,
                *([lag.history.scalars] if lag.history else ()),
            ):
                tensor.record_stream(stream)
        self._stream = stream

    def flush(self) -> None:
        if self.behind:
            assert self.table
            assert self.table.lag
            self.take_turn()
            self._catch_up(range(self.table.rows))
            self.table.lag.history = None

    def _catch_up(self, rows: torch.Tensor | range) -> None:
        self.check_for_unseen_writes()
        table: Any = self.table
        assert self.executor
        if (folder := state_files.folder_of(table.lag.last)) and folder.owner != os.getpid():
            raise RuntimeError(
                f"A forked process cannot bring the {self.usage.label} up to date, since it shares "
                "the files in `state_dir` with its parent. Call `optimizer.flush()` before forking."
            )
        with torch.inference_mode(False), internals.outside_transforms():
            self.executor.catch_up(table.lag.history.coasting, [Refresh(table, rows)])

    def fall_behind(self, table: Table, executor: Executor, setting: Any) -> None:
        """Record a lazy step that has just been taken."""
        if table is not self.table:
            self.table, self.executor = table, executor
            self.watch(list(table.buffers))
            self._gradient_hook = self._gradient_hook or _hook(self.param, self._check_gradient)
        self.setting, self._fingerprint = setting, self._take_fingerprint()
        self._trainer = threading.current_thread()

    # What goes around Python cannot be watched. It is prevented, or else found afterwards.

    def why_it_must_stay_current(self, state: dict[str, Any]) -> str | None:
        """How the table could be read unseen, if it could."""
        tensors = [self.param, *(x for x in state.values() if torch.is_tensor(x) and x.dim())]
        if not all(map(watch.can_watch, tensors)):
            return f"its class, {type(self.param).__name__}, cannot be watched"
        if any(_is_shared(x) for x in tensors):
            return "it is in shared memory, where another process may read it"
        if not self.trusts_aliases:
            if any(internals.memory_holders(x) > 1 for x in tensors):
                return (
                    "another tensor shares its memory, such as one in a `state_dict()` that is "
                    "kept, or the one given to `from_pretrained` (clone that tensor, or delete it)"
                )
            if self._may_be_held and internals.held_outside_python(self.param):
                return "C++ code holds it, as TorchScript and DistributedDataParallel do"
            self._may_be_held = False
        return None

    def _take_fingerprint(self) -> list[tuple[int, int]]:
        assert self.table
        return [(x.data_ptr(), internals.version(x)) for x in self.table.buffers]

    def check_for_unseen_writes(self) -> None:
        table: Any = self.table
        if self.behind and self._take_fingerprint() != self._fingerprint:
            # Coasting on top of such a write would be wrong, and the memory may be gone.
            table.lag.history = None
            table.lag.last.fill_(table.lag.now)
            raise RuntimeError(
                f"The {self.usage.label} or its state was changed in a way that dualadam cannot "
                "see, such as through an earlier alias or by TorchScript, while rows were out of "
                "date. Those rows have lost their last steps, so reload a checkpoint. Call "
                "`optimizer.flush()` before such a change."
            )

    def check_for_unseen_reads(self) -> None:
        if self._read_stale_rows:
            self._read_stale_rows = False
            raise ValueError(
                f"The gradient of the {self.usage.label} comes from rows that were out of date. "
                "They were read in a way that dualadam cannot see, such as by TorchScript or a C++ "
                "extension. Call `optimizer.flush()` before that forward pass. Nothing was updated."
            )

    def _explain(self, grads: tuple[torch.Tensor | None, ...], _: Any) -> None:
        self._explained += sum(
            internals.entry_count(x) for x in grads if x is not None and x.is_sparse
        )

    def _check_gradient(self, grad: torch.Tensor | None) -> None:
        """Runs in each backward pass. What no watched lookup explains must list no stale row."""
        explained, self._explained = self._explained, 0
        if grad is None or not self.behind or (isinstance(grad, RowGradient) and not grad.cause):
            return
        if grad.is_sparse and internals.entry_count(grad) <= explained:
            return
        with watch.LOCK:
            lag: Any = self.table and self.table.lag
            if grad.is_sparse:
                listed = internals.indices(grad)[0].clamp(0, len(grad) - 1)
            else:
                listed = grad.to_dense().ne(0).reshape(len(grad), -1).any(1)
            self._read_stale_rows |= bool(lag and (lag.last[listed] < lag.now).any())


def history_setting(rule: spec.Rule, step: int) -> tuple[Any, ...]:
    """What the steps of one history must agree on, as step number `step` sees it.

    A few nodes cannot span two epsilons, and the sweep relies on steps being counted one by one.
    """
    return step, getattr(rule, "eps", None), getattr(rule, "eps_mode", None)


def _is_shared(tensor: torch.Tensor) -> bool:
    return (
        tensor.is_cpu and tensor.untyped_storage().is_shared() and not state_files.folder_of(tensor)
    )


def _hook(param: torch.Tensor, function: Any) -> Any:
    @torch.utils.hooks.unserializable_hook  # type: ignore[untyped-decorator]
    def hook(grad: torch.Tensor) -> None:
        function(grad)

    return internals.add_first_hook(param, hook) if param.requires_grad else None


class _Hooks:
    """Release 0.1 hooked attached layers with this, and its pickled models name it."""

    def before_forward(self, *_: Any) -> None:
        pass

    __call__ = before_forward
