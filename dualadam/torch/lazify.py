"""`lazify`, which makes the tables of a stock optimizer lazy in place.

This module needs nothing private of torch. The rest of the backend does, so it is imported only
where a failure can still lead to the stock step.
"""

import functools
import importlib
from typing import Any, TypeVar

import torch

from dualadam import notices, switch
from dualadam.torch.engine.methods import ENGINE, Absent, LazyMethods, innermost

Optimizer = TypeVar("Optimizer")


def lazify(optimizer: Optimizer) -> Optimizer:
    """Make an optimizer's steps on large tables follow the batch, with the same result.

    It returns the object that it was given, and may be called at any point of a run. Groups,
    schedulers, hooks and checkpoints stay the stock ones, and so does the step of every parameter
    that is not a table. The optimizer gains `report`, `flush`, `detach`, `resize` and
    `kernel_used`. Where a table's step cannot be matched, the stock step takes it, and `report()`
    says why. So it does after any failure of dualadam's own, and under `DUALADAM=off`.

    >>> model = torch.nn.Embedding(100_000, 32)
    >>> optimizer = lazify(torch.optim.AdamW(model.parameters(), lr=1e-3))
    >>> model(torch.tensor([3, 14, 15])).sum().backward()
    >>> optimizer.step()
    >>> print(optimizer.report())
    parameter                      lazy steps  dense steps  stock steps  flushes  cause
    'weight' (shape (100000, 32))           1            0            0        0

    Args:
        optimizer: Any optimizer of PyTorch, or a wrapper that holds some. `Adam`, `AdamW`,
            `Adamax`, `SGD`, `Adagrad`, `RMSprop` and `SparseAdam` have a fused step. The step of
            any other is recorded, and is lazy if it treats each row by itself.
    """
    inner = innermost(optimizer)
    if not isinstance(inner[0], torch.optim.Optimizer):
        raise TypeError(
            f"lazify takes an instance of a `torch.optim.Optimizer`, and got {optimizer!r}. Build "
            "the optimizer first."
        )
    switch.setting()  # This raises if `DUALADAM` has an unknown value.
    for each in inner:
        take_over(each)
    for each in (optimizer, *inner):
        if not isinstance(each, LazyMethods):
            each.__class__ = _with_methods(each.__class__)  # type: ignore[arg-type]
    return optimizer


def take_over(optimizer: torch.optim.Optimizer) -> bool:
    """Give the optimizer an engine, unless it has one. Returns whether it has a new one."""
    engine = vars(optimizer).get(ENGINE)
    if engine and not getattr(engine, "has_left", False):
        return False
    try:
        importlib.import_module("dualadam.torch.hooks").attach_engine(optimizer)
    except Warning:
        raise  # The program has turned warnings into errors.
    except Exception as error:
        vars(optimizer)[ENGINE] = Absent(notices.report_failure(error))
        return False
    return True


@functools.cache
def _with_methods(kind: Any) -> type:
    """A subclass of the same name. It overrides nothing that shapes a step or a checkpoint."""

    @functools.wraps(kind.__init__)
    def initialise(self: object, *args: object, **kwargs: object) -> None:
        """PyKEEN, for one, builds a new optimizer from the class of the one that it is given."""
        kind.__init__(self, *args, **kwargs)
        lazify(self)

    def reduce(self: object, protocol: int) -> tuple[object, ...]:
        """What is pickled or copied is the stock optimizer, which loads without dualadam."""
        state = self.__getstate__()
        if isinstance(state, dict):
            state = {name: x for name, x in state.items() if name != ENGINE}
        return object.__new__, (kind,), state

    attributes = {"__init__": initialise, "__reduce_ex__": reduce, "__module__": __name__}
    return type(kind.__name__, (kind, LazyMethods), attributes)
