"""Letting an optimizer listen to a model's tables before `fit` traces its step, in either Keras.

A new optimizer needs none of this, since it hears of its variables as it is built. But an optimizer
may have been built before it was lazified, or another may have had its tables since.
"""

import functools
import weakref
from collections.abc import Callable, Iterator

from dualadam import lazified_keras
from dualadam.patches import for_keras
from dualadam.tf._private.internals import Model, Optimizer
from dualadam.tf.methods import LazyMethods
from dualadam.tf.takeover import Takeover

# The models whose training function was made while their optimizer could take lazy steps.
_prepared: "weakref.WeakSet[Model]" = weakref.WeakSet()


def hook(package: str) -> None:
    """`package` is "keras" or "tf_keras"."""
    for patch in for_keras.of(package, for_keras.MAKE_TRAIN_FUNCTION):
        patch.apply(_preparing)


def _preparing(stock: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(stock)
    def make_train_function(model: Model, force: bool = False) -> object:
        """`train_on_batch` calls this for every batch."""
        is_made = model.train_function is not None and not force
        if is_made and model in _prepared:
            return stock(model)
        for optimizer in _lazy_ones(getattr(model, "optimizer", None)):
            _prepared.add(model)
            optimizer._prepare_for(model)
            # The program has called `lazify` in the middle of a run, to get a new step.
            force |= isinstance(optimizer, Takeover) and optimizer.has_joined_late
        return stock(model, force=True) if force else stock(model)

    return make_train_function


def _within(optimizer: Optimizer) -> Iterator[Optimizer]:
    """The optimizers that this one wraps, or else itself."""
    inner = getattr(optimizer, "inner_optimizer", None)
    several = getattr(optimizer, "optimizers", None)
    if inner:
        yield from _within(inner)
    elif isinstance(several, list | tuple):
        for inner in several:
            yield from _within(inner)
    else:
        yield optimizer


def _lazy_ones(optimizer: Optimizer) -> Iterator[LazyMethods]:
    """Those of them that are ours. A lazified one's takeover stands in for it."""
    for inner in _within(optimizer):
        lazy = inner if isinstance(inner, LazyMethods) else lazified_keras.takeover_of(inner)
        if isinstance(lazy, LazyMethods):
            yield lazy


def release() -> None:
    """Under `uninstall()`: let our own optimizers apply their patches again at their next step."""
    for model in list(_prepared):
        optimizer = getattr(model, "optimizer", None)
        lazified_keras.keep_methods(optimizer)
        own = [x for x in _within(optimizer) if isinstance(x, LazyMethods)]
        if own and model.train_function is not None:
            step = model.train_function
            model.train_function = functools.partial(_first_step_after_release, model, own, step)


def _first_step_after_release(
    model: Model, optimizers: list[LazyMethods], step: Callable[..., object], *args: object
) -> object:
    for optimizer in optimizers:
        optimizer._prepare_for(model)
    model.train_function = step
    return step(*args)
