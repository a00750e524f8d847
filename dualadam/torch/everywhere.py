"""Under `install()`: lazifying each optimizer as it is made."""

import functools
import os
from collections.abc import Callable
from typing import TypeVar

import torch
from torch.optim import Optimizer

from dualadam import notices, switch, torch_layers
from dualadam.patches import for_torch
from dualadam.torch import unclaimed
from dualadam.torch.engine.methods import ENGINE, LazyMethods
from dualadam.torch.lazify import take_over
from dualadam.torch.summary import part_of_process

Result = TypeVar("Result")


def adopt_all() -> None:
    methods = {name: getattr(LazyMethods, name) for name in for_torch.OPTIMIZER_METHODS.names}
    if switch.is_off():
        # A program that calls `report()` must go on working.
        for_torch.OPTIMIZER_METHODS.apply({x: _with_idle_engine(y) for x, y in methods.items()})
        return
    for_torch.OPTIMIZER_METHODS.apply(methods)
    torch_layers.start()
    torch_layers.note_copies()
    for_torch.OPTIMIZER_INIT.apply(_adopting)
    for_torch.OPTIMIZER_SETSTATE.apply(_adopting)
    unclaimed.watch()


def _with_idle_engine(method: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(method)
    def wrapper(optimizer: Optimizer, *args: object, **kwargs: object) -> Result:
        take_over(optimizer)
        return method(optimizer, *args, **kwargs)

    return wrapper


def _adopting(method: Callable[..., None]) -> Callable[..., None]:
    # If this import fails, `install()` leaves every optimizer with its stock step.
    from dualadam.torch._private import internals

    @functools.wraps(method)
    @internals.never_compiled
    def wrapper(optimizer: Optimizer, *args: object, **kwargs: object) -> None:
        method(optimizer, *args, **kwargs)
        if torch.compiler.is_dynamo_compiling():
            return  # An optimizer that is made within compiled code is left alone.
        if notices.is_installed:  # The program may have kept this wrapper past `uninstall()`.
            _adopt(optimizer)

    return wrapper


def _adopt(optimizer: Optimizer) -> None:
    if take_over(optimizer):
        part_of_process(os.getpid()).follow(type(optimizer).__name__, vars(optimizer)[ENGINE])
