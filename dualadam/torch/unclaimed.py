"""Under `install()`: finding the tables that no optimizer of `torch.optim` holds.

fastai has optimizers of its own, and some scripts update `p.data` by hand. All that shows of those
is that an embedding layer gets gradients. Each such layer is given an engine that records its
steps, and for which a backward pass counts as the end of a step.

Hearing of each backward pass shows in a tiny model's step. So the search ends once no layer is left
that it could find, and starts again when a layer is made or an optimizer lets go of one.
"""

import functools
import itertools
import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from dualadam import notices, patching, summary, switch, torch_layers
from dualadam.patches import for_torch
from dualadam.torch.core.comparing import SELF_TEST_THREAD
from dualadam.torch.summary import part_of_process

Result = TypeVar("Result")

# A step may have several backward passes, of which only one reaches a table. So the first passes
# are all searched after, and later ones at an interval that no usual number of passes divides.
_FIRST_PASSES = 8
_PASSES_PER_SEARCH = 17
_IN_SUMMARY = "the script's own optimizer"
_ALL_SMALL = "nothing was lazy, since the embedding tables are too small to gain."
_COUNTED_VERSION = "_dualadam_counted"  # an attribute of a gradient


class _Loop:
    """Stands for whatever code steps one table."""

    def __init__(self, weight: Tensor) -> None:
        # The backend takes a while to import, and a script without a table never needs it.
        from dualadam.torch.engine.engine import make_way_for_optimizers
        from dualadam.torch.engine.recording import RecordingEngine

        self.weight = weight
        self.param_groups = [{"params": [weight]}]
        self.engine = RecordingEngine(self)
        make_way_for_optimizers(self.engine)
        part_of_process(os.getpid()).follow(_IN_SUMMARY, self.engine, is_timed=False)
        self.engine.start()

    def _has_old_gradient(self) -> bool:
        """A model that has been trained may keep its last gradient while the next one trains."""
        from dualadam.torch._private import internals

        grad = internals.get_grad(self.weight)
        if grad is None:
            return False
        version = internals.version(grad)
        is_old = vars(grad).get(_COUNTED_VERSION) == version
        vars(grad)[_COUNTED_VERSION] = version
        return is_old

    def count_step(self) -> None:
        if self._has_old_gradient():
            return
        engine = self.engine
        if not (engine.idling and engine.idling.try_count_step(self.param_groups, (), {})):
            engine.before_step((), {}, is_compiled=False)
            engine.after_step()


class _Search:
    def __init__(self) -> None:
        self._passes = itertools.count()
        # By its layer, so that a table is let go of together with its model.
        self._loops: weakref.WeakKeyDictionary[torch.nn.Module, _Loop] = weakref.WeakKeyDictionary()
        self._small: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        self._has_failed = False

    def start_over(self) -> None:
        self._passes = itertools.count()

    def after_backward(self) -> None:
        if threading.current_thread().name == SELF_TEST_THREAD:
            return  # A step that holds its tables' lock is waiting for this thread.
        passes = next(self._passes)
        is_due = passes < _FIRST_PASSES or not passes % _PASSES_PER_SEARCH
        if not (is_due or self._loops) or self._has_failed:
            return
        if not for_torch.BACKWARD.is_applied:
            return  # The program has kept our wrapper, or has wrapped it in turn.
        try:
            self._count_steps(is_due, may_end=passes >= _FIRST_PASSES)
        except Warning:
            raise  # The program has turned warnings into errors.
        except Exception as error:
            self._has_failed = True
            self._loops.clear()
            notices.report_failure(error)

    def _count_steps(self, is_due: bool, may_end: bool) -> None:
        from dualadam.torch._private import internals, names

        names.check()
        if internals.is_in_backward() or internals.is_tracing() or internals.is_intercepted():
            return
        for layer, loop in list(self._loops.items()):
            # An optimizer may have taken it since, or the layer may have a new weight.
            if not loop.engine.tables or torch_layers.weight_of(layer) is not loop.weight:
                del self._loops[layer]
        if is_due:
            weights = self._weights()
            self._find_tables(weights)
            if may_end and not self._loops and all(map(_is_ruled_out, weights.values())):
                for_torch.BACKWARD.withdraw()
        for loop in list(self._loops.values()):
            loop.count_step()

    def _weights(self) -> dict[torch.nn.Module, Tensor]:
        """Those of the layers that are not known to be small."""
        layers = (x for x in torch_layers.embedding_layers() if x not in self._small)
        weights = ((layer, torch_layers.weight_of(layer)) for layer in layers)
        return {layer: x for layer, x in weights if x is not None and x.is_leaf}

    def _find_tables(self, weights: dict[torch.nn.Module, Tensor]) -> None:
        for layer, weight in weights.items():
            if weight.grad is None:
                continue
            if _is_small(weight):
                self._small.add(layer)
                summary.of_this_process().explain(_ALL_SMALL)
            elif not _is_held(weight):
                self._loops[layer] = _Loop(weight)


_searches: weakref.WeakSet[_Search] = weakref.WeakSet()


def _is_ruled_out(weight: Tensor) -> bool:
    """One with no shape or no gradient yet may still turn out to be a table for us."""
    if torch.nn.parameter.is_lazy(weight):
        return False
    return _is_small(weight) or (weight.grad is not None and _is_held(weight))


def _is_held(weight: Tensor) -> bool:
    from dualadam.torch.engine.engine import is_held

    return is_held(weight)


def _is_small(weight: Tensor) -> bool:
    """This spares a script with only small tables the import of the backend."""
    from dualadam.torch._private import dispatch
    from dualadam.torch.core import prices

    with dispatch.no_torch_function():  # An optimizer may be tracking it.
        return prices.are_small([weight], [prices.RECORDED_EFFORT], switch.is_always())[0]


def watch() -> None:
    """Called at the start, and whenever there may be a new table."""
    for search in list(_searches):
        search.start_over()
    try:
        for_torch.BACKWARD.apply(_counting_passes)
        torch_layers.listeners.add(watch)
    except patching.MismatchError as error:
        torch_layers.listeners.discard(watch)
        notices.report_failure(error, fallback="finds only the tables of `torch.optim`")


def _counting_passes(stock: Callable[..., Result]) -> Callable[..., Result]:
    # If this import fails, `install()` has stopped before.
    from dualadam.torch._private import internals

    search = _Search()
    _searches.add(search)

    @functools.wraps(stock)
    @internals.never_compiled
    def run_backward(*args: object, **kwargs: object) -> Result:
        result = stock(*args, **kwargs)
        if kwargs.get("accumulate_grad"):  # `autograd.grad` leaves no gradient for a step.
            search.after_backward()
        return result

    return run_backward
