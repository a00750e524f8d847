"""The places where torch takes a table's memory for keeps, and calls no hook of the table.

Each gets a current, ordinary tensor. For as long as it keeps that, the table takes dense steps,
since the table counts who holds its memory. A place that is not listed here cannot read stale
rows, since a table that is behind has no memory: it gets an error.
"""

import contextvars
import functools
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from dualadam import locks
from dualadam.patches import for_torch
from dualadam.torch._private import dispatch, internals, memory, names, other_threads, unsafe
from dualadam.torch.core.leaving import all_absent
from dualadam.torch.core.table import all_tracked, make_current, table_of
from dualadam.torch.features import compiler_watch
from dualadam.torch.features.deferred import make_ordinary
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.gradients.views import View

Result = TypeVar("Result")

_is_within_state_dict = contextvars.ContextVar("is_within_state_dict", default=False)


def guard_all() -> None:
    """Call this before a table is tracked. It raises if this release of torch does not fit."""
    names.check()
    unsafe.check()
    other_threads.check()
    compiler_watch.start()
    for_torch.MODULE_STATE_DICT.apply(_with_ordinary_tensors)
    for_torch.SCRIPT_MODULE.apply(_with_plain_tables)
    for_torch.TO_DLPACK.apply(_with_memory)


def hand_out(values: Iterable[object]) -> None:
    """Make the tracked tensors among the values of a state dict current and ordinary.

    A table that is plain for now learns of its aliases, since they would otherwise keep it dense.
    """
    absent = all_absent()
    for value in values:
        if isinstance(value, RowGradient):  # An optimizer may keep a copy of one as its state.
            value.make_plain("state_dict")
        for owner in absent:
            if memory.is_alias(value, owner.param):
                owner.note_plain_alias(value)
        table = table_of(value)
        if table and isinstance(value, torch.Tensor):
            for_torch.TENSOR_DEEPCOPY.apply(_in_turn_with_training)
            with table.lock, dispatch.no_torch_function():
                table.hand_out(value)


def _in_turn_with_training(stock: Callable[..., object]) -> Callable[..., object]:
    """torch refuses to finish the copy of a tensor whose class has changed meanwhile."""

    @functools.wraps(stock)
    @internals.never_compiled
    def deep_copy(tensor: torch.Tensor, memo: dict[int, object]) -> object:
        with locks.all_of(x.lock for x in all_tracked() if x.aliases.has_handed_out(tensor)):
            return tensor.__deepcopy__(memo) if table_of(tensor) else stock(tensor, memo)

    return deep_copy


def _with_ordinary_tensors(stock: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(stock)
    @internals.never_compiled
    def state_dict(module: torch.nn.Module, *args: object, **kwargs: object) -> Result:
        # A child adds to its parent's dict, which is gone through once, when it is complete.
        if torch.compiler.is_dynamo_compiling() or _is_within_state_dict.get():
            return stock(module, *args, **kwargs)
        outermost = _is_within_state_dict.set(True)
        try:
            result = stock(module, *args, **kwargs)
        finally:
            _is_within_state_dict.reset(outermost)
        if isinstance(result, dict):
            hand_out(result.values())
        return result

    return state_dict


def _with_plain_tables(stock: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(stock)
    def create_script_module(*args: object, **kwargs: object) -> Result:
        # A module can hold a table in any attribute or container, so none is left out.
        for table in all_tracked():
            table.step_aside("torch.jit")
        return stock(*args, **kwargs)

    return create_script_module


def _with_memory(stock: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(stock)
    @internals.never_traced
    def to_dlpack(data: object, *args: object, **kwargs: object) -> Result:
        if isinstance(data, RowGradient):
            data = data.filled_in("to_dlpack")
        elif isinstance(data, View):
            data.made_real("to_dlpack")
        elif isinstance(data, torch.Tensor):
            make_ordinary(data)
            make_current(data, "to_dlpack")
        return stock(data, *args, **kwargs)

    return to_dlpack
