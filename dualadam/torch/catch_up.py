"""Keeping the tables of a `catch_up=True` optimizer up to date wherever they are read."""

import functools
import importlib
import threading
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from dualadam import spec
from dualadam.kernels.layout import CatchUp, describe
from dualadam.spec.catch_up import Coasting, coasting_for, sweep
from dualadam.torch import dispatch, eager, groups

if TYPE_CHECKING:
    from dualadam.torch.base import LazyOptimizer

_LOOKUPS = torch.nn.Embedding, torch.nn.EmbeddingBag
_EAGER_ROWS = 65_536  # at a time, so that a flush needs no table-sized temporaries


class Tracker:
    """How far behind each row of one table is, and the history that brings it up to date.

    None of this is saved: saving flushes, and a flushed table needs no history.
    """

    def __init__(self, optimizer: "LazyOptimizer", param: torch.Tensor) -> None:
        self.optimizer, self.param = optimizer, param
        self.behind = False  # whether any row is
        self.attached = True  # until another optimizer takes over the lookups
        self.looked_up = False  # since the last step
        self._lock = threading.Lock()  # lookups write, and may come from several threads
        self._signature: Any = None
        self._setting: Any = None
        self._now = 0  # the last step taken
        self._history: Any = None
        self._on_device: torch.Tensor | None = None  # the history, once a kernel has needed it

    def before_step(
        self,
        rule: spec.Rule,
        plan: spec.Plan,
        executor: dispatch.Executor,
        ids: torch.Tensor | None,
        step: int,
        coefficients: spec.Coefficients,
    ) -> None:
        """Catch up the listed rows (another rank may have listed them), and age the rest."""
        if ids is None or not getattr(rule, "catch_up", False):
            self.flush()
            return
        coasting, rows = coasting_for(rule), len(self.param)
        # A few nodes cannot span two epsilons, so a new one starts a new history.
        setting = executor, getattr(rule, "eps", None), getattr(rule, "eps_mode", None)
        if not self.behind or setting != self._setting or not self._coasting.covers(coasting):
            self.flush()
            self._setting = setting
            self._start(plan, executor, coasting, step - 1)
        else:
            first, count = sweep(step, rows)
            self._catch_up(range(first, min(first + count, rows)), self._now)
        self._catch_up(ids, step)
        self._history = self._coasting.advance(np, self._history, coefficients)
        self._on_device = None
        self._now, self.behind, self.looked_up = step, True, False

    def _start(
        self, plan: spec.Plan, executor: dispatch.Executor, coasting: Coasting, now: int
    ) -> None:
        self._plan, self._executor, self._coasting, self._now = plan, executor, coasting, now
        self._history, self._signature = coasting.new_history(), None
        self._on_device = None
        self._last = torch.full(
            (len(self.param),), now, dtype=torch.int32, device=self.param.device
        )

    def look_up(self, ids: torch.Tensor) -> None:
        self.looked_up = True
        if not self.behind or ids.device != self._last.device:
            self.flush()
            return
        ids = (ids.values() if ids.is_nested else ids).reshape(-1).long().contiguous()
        if ids.numel() and self._executor.id_range:
            low, high = self._executor.id_range(ids)
            if low < 0 or high >= len(self.param):
                return  # the lookup itself will raise
        self._catch_up(ids, self._now)

    def flush(self) -> None:
        if self.behind:
            self._catch_up(range(len(self.param)), self._now)
            self.behind = False

    def _catch_up(self, ids: torch.Tensor | range, stamp: int) -> None:
        if not (len(ids) if isinstance(ids, range) else ids.numel()):
            return
        state = self.optimizer.state.get(self.param)
        if not state:  # deleted by hand, so there is no momentum left to follow
            self.behind = False
            return
        # `.data`, because no value that autograd may have saved changes: those rows are current.
        stored = [self.param.data, *(state[slot.name] for slot in self._plan.slots)]
        with self._lock, torch.inference_mode(False):
            # If the model or the state has been moved or cast, flush it through a copy.
            buffers = [x.to(self._last.device, getattr(torch, self._plan.dtype)) for x in stored]
            moved = [(x, copy) for x, copy in zip(stored, buffers, strict=True) if copy is not x]
            if moved:
                ids, self.behind = range(len(self._last)), False
            signature = [(x.shape, x.stride()) for x in buffers]
            if signature != self._signature:
                self._launch, self._signature = self._launcher(buffers), signature
            if self._on_device is None:
                history = torch.from_numpy(self._history)
                pinned = history.pin_memory() if self._last.is_cuda else history
                self._on_device = pinned.to(self._last.device, non_blocking=True)
            self._launch(buffers, ids, self._last, self._on_device, self._now, stamp)
            for original, copy in moved:
                original.copy_(copy)

    def _launcher(self, buffers: Sequence[torch.Tensor]) -> CatchUp:
        if any(x.shape != (len(self._last), *buffers[0].shape[1:]) for x in buffers):
            raise ValueError(
                "A table was resized while rows were out of date. Call `optimizer.flush()` first."
            )
        if self._executor.name == "eager":
            return _eager_launcher(self._coasting)
        package = "cpu" if self._executor.name == "numba" else "gpu"
        kernel = importlib.import_module(f"dualadam.kernels.{package}.catch_up")
        layout = describe(self._plan, buffers, 1, buffers[0].dtype)
        return kernel.launcher(self._plan, layout, self._coasting)  # type: ignore[no-any-return]


def check_step(optimizer: "LazyOptimizer", param: Any, tracker: Tracker | None) -> None:
    """Refuse a step that would not give the dense optimizer's result."""
    grad, label = param.grad, functools.partial(groups.label, optimizer, param)
    if not grad.is_sparse:
        if tracker and tracker.behind:
            raise ValueError(
                f"The {label()} has a dense gradient, so it was read whole while rows were out of "
                "date. Call `optimizer.flush()` before a forward pass that reads it directly."
            )
    elif tracker is None:
        raise ValueError(
            f"The {label()} has a sparse gradient, but catch_up does not follow its lookups. Call "
            "`optimizer.attach(model)` before training."
        )
    elif not tracker.attached:
        raise ValueError(
            f"Another optimizer has been attached to the {label()}, and its lookups follow one at "
            "a time. Call `optimizer.attach(model)` whenever you switch."
        )
    elif grad.sparse_dim() != 1:
        raise ValueError(f"catch_up needs whole rows, but the {label()} lists single elements.")
    elif tracker.behind and not tracker.looked_up and grad._nnz() and not _has_other_ranks():
        warnings.warn(
            f"dualadam saw no lookup behind the gradient of the {label()}, so it may come from "
            "stale rows. With catch_up=True, call the layer, not `F.embedding` or `.forward`.",
            stacklevel=1,
        )


def _has_other_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _eager_launcher(coasting: Coasting) -> CatchUp:
    coast = spec.bind(coasting.formula, eager.Namespace)

    def catch_up(
        buffers: Sequence[torch.Tensor],
        ids: torch.Tensor | range,
        last: torch.Tensor,
        history: torch.Tensor,
        now: int,
        stamp: int,
    ) -> None:
        if isinstance(ids, range):
            ids = torch.arange(ids.start, ids.stop, device=last.device)
        for rows in ids.unique().split(_EAGER_ROWS):
            stale = rows[last[rows] < now]
            scalars = history[:, now - last[stale], None].to(buffers[0].dtype)
            weight, *slots = (buffer[stale] for buffer in buffers)
            weight, slots = coast(weight, slots, scalars)
            for buffer, new in zip(buffers, (weight, *slots), strict=True):
                buffer[stale] = new
            last[rows] = stamp

    return catch_up


class _Hooks:
    """What one lookup module calls before its table is read."""

    def __init__(self, tracker: Tracker | None = None) -> None:
        self.tracker = tracker

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model gets current weights, and no tie to the optimizer.
        self.flush()
        return _Hooks, ()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def before_forward(self, module: Any, args: Any, kwargs: Any) -> None:
        if not self.tracker:
            return
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if self.tracker.behind and (tracing or torch.compiler.is_exporting()):
            raise RuntimeError("Rows are out of date. Call `optimizer.flush()` before exporting.")
        self.tracker.look_up(args[0] if args else kwargs["input"])

    def flush(self, *_: Any) -> None:
        if self.tracker:
            self.tracker.flush()

    __call__ = flush


def attach(
    optimizer: "LazyOptimizer", model: torch.nn.Module, trackers: dict[int, Tracker]
) -> None:
    """Hook every lookup in `model` whose table is in one of the optimizer's catch-up groups."""
    wanted = {
        id(x) for group in optimizer.param_groups if group.get("catch_up") for x in group["params"]
    }
    if not wanted:
        raise ValueError("attach() has no effect unless the optimizer has catch_up=True.")
    found = [x for x in model.modules() if isinstance(x, _LOOKUPS) and id(x.weight) in wanted]
    if not found:
        raise ValueError(
            "The model has no nn.Embedding or nn.EmbeddingBag whose weight this optimizer trains. "
            "catch_up can only follow lookups through those."
        )
    for module in found:
        if type(module).forward not in [kind.forward for kind in _LOOKUPS]:
            raise ValueError(
                f"{type(module).__name__} overrides `forward`, so catch_up cannot tell which rows "
                "it reads. Let it hold a plain nn.Embedding, and call that."
            )
    for module in found:
        tracker = trackers.setdefault(id(module.weight), Tracker(optimizer, module.weight))
        hooks = vars(module).get("_dualadam_hooks")
        if hooks is None:
            hooks = _Hooks()
            # Copying and pickling follow this order, so the flush precedes the weights.
            object.__setattr__(module, "__dict__", {"_dualadam_hooks": hooks, **vars(module)})
            module.register_forward_pre_hook(hooks.before_forward, with_kwargs=True)
            module.register_state_dict_pre_hook(hooks)
            module.register_load_state_dict_pre_hook(hooks)
        if hooks.tracker and hooks.tracker is not tracker:
            hooks.flush()
            hooks.tracker.attached = False
        hooks.tracker, tracker.attached = tracker, True
