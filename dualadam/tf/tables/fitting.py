"""Starting and ending catch-up around `Model.fit`, in either Keras, so that users need not.

A table can be tracked only once the optimizer has state for it. So if the optimizer is
not built, the first step is a dense one, and the training function is then traced again.
`catch_up` explains plain graphs and generations.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Protocol

from dualadam import lazified_keras
from dualadam.patches import for_keras
from dualadam.patching import Replacement
from dualadam.tf._private import internals, models
from dualadam.tf._private.internals import Model, Optimizer
from dualadam.tf.core.step import Engine
from dualadam.tf.tables.catch_up import CatchUp
from dualadam.tf.tables.table import tracking

# For each model, the engines and generations that its training function was traced for.
_traced_for: "weakref.WeakKeyDictionary[Model, list[tuple[int, int]]]" = weakref.WeakKeyDictionary()


class _Lazy(Protocol):
    """One of our optimizers, or the takeover of a lazified one: see `LazyMethods`."""

    def _engine(self) -> Engine[CatchUp]: ...

    def _find_tables(self, variables: Sequence[internals.Variable]) -> None: ...


def hook(package: str) -> None:
    """`package` is "keras" or "tf_keras"."""
    wrappers: dict[tuple[Replacement, ...], Callable[..., object]] = {
        for_keras.FIT: _fit,
        for_keras.MAKE_TRAIN_FUNCTION: _make_train_function,
        for_keras.MAKE_INFERENCE_FUNCTION: _remembering,
    }
    for patches, wrapper in wrappers.items():
        for patch in for_keras.of(package, patches):
            patch.apply(functools.partial(_as_method, wrapper))
    for patch in for_keras.of(package, for_keras.EXPORT):
        patch.apply(internals.exporting.around)


def release(variables: Collection[internals.Variable]) -> None:
    """Under `uninstall()`: drop the graphs that Keras has traced for lazy steps on `variables`."""
    trained = [model for model, key in _traced_for.items() if key]
    for model in {id(x): x for x in (*trained, *models.using(variables))}.values():
        optimizer = getattr(model, "optimizer", None)
        lazified_keras.keep_methods(optimizer)
        models.renew(model, models.INFERENCE)
        if model.train_function is None:
            continue
        # `fit` may be running, so the model needs a new function at once.
        models.forget_training(model)
        if own := [x for x in _within(optimizer) if hasattr(x, "_take_up")]:
            model.train_function = functools.partial(_first_step_after_release, model, own)
        else:
            model.make_train_function()
    _traced_for.clear()


def _first_step_after_release(model: Model, optimizers: list[Optimizer], *args: object) -> object:
    """Our own optimizers need their patches again before the step is traced."""
    for optimizer in optimizers:
        optimizer._take_up()
    models.forget_training(model)
    return model.make_train_function()(*args)


def _as_method(
    wrapper: Callable[..., object], stock: Callable[..., object]
) -> Callable[..., object]:
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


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


def _catching_up(optimizer: Optimizer) -> Iterator[Optimizer]:
    """Those of them that have catch-up. A lazified one's takeover stands in for it."""
    for inner in _within(optimizer):
        if hasattr(inner, "_catches_up") and inner._catches_up():
            yield inner
        elif takeover := lazified_keras.takeover_of(inner):
            yield takeover


def _remembering(
    stock: Callable[..., object], model: Model, *args: object, **kwargs: object
) -> object:
    models.remember(model)
    return stock(model, *args, **kwargs)


def _fit(stock: Callable[..., object], model: Model, *args: object, **kwargs: object) -> object:
    try:
        return stock(model, *args, **kwargs)
    finally:
        for optimizer in _catching_up(getattr(model, "optimizer", None)):
            if catch_up := optimizer._engine().catch_up:
                catch_up.pause()


def _make_train_function(
    stock: Callable[..., object], model: Model, *args: object, **kwargs: object
) -> object:
    """`train_on_batch` calls this for every batch."""
    optimizers = list(_catching_up(getattr(model, "optimizer", None)))
    engines = [optimizer._engine() for optimizer in optimizers]
    is_paused = not all(x.catch_up.is_training for x in engines if x.catch_up)
    is_outdated = _traced_for.get(model, []) != _key(engines)
    if model.train_function is None or is_paused or is_outdated:
        _begin(model, optimizers, engines)
    is_new = model.train_function is None
    stock(model, *args, **kwargs)
    if is_new and not all(x.tables for x in engines):
        held = [model.train_function]  # so that it can be let go of while it is being called
        model.train_function = functools.partial(_first_step, model, engines, held)
    return model.train_function


def _begin(model: Model, optimizers: list[_Lazy], engines: list[Engine[CatchUp]]) -> None:
    """Let these optimizers track the model's tables, and drop a step traced for anything else."""
    models.remember(model)
    if model.train_function is None:  # after `compile`, TensorFlow still tracks the old one
        models.forget_training(model)
    variables = models.weights_of(model)
    for optimizer in optimizers:
        optimizer._find_tables(variables)
    ours = [engine.catch_up for engine in engines if engine.catch_up]
    for variable in variables:  # an earlier optimizer would only slow this one down
        tracked = tracking(variable)
        if tracked and tracked.catch_up not in ours:
            tracked.catch_up.detach()
    _forget_if_outdated(model, engines)  # The old step would otherwise count as a plain graph.
    for catch_up in ours:
        catch_up.attach()
    _forget_if_outdated(model, engines)


def _forget_if_outdated(model: Model, engines: list[Engine[CatchUp]]) -> None:
    key = _key(engines)
    if _traced_for.get(model, []) != key:
        models.forget_training(model)
    _traced_for[model] = key


def _key(engines: list[Engine[CatchUp]]) -> list[tuple[int, int]]:
    return [(id(x), x.catch_up.generation if x.catch_up else 0) for x in engines]


def _first_step(
    model: Model, engines: list[Engine[CatchUp]], held: list[Callable[..., object]], *args: object
) -> object:
    for engine in engines:
        engine.is_waiting = True
    try:
        result = held[0](*args)
    finally:
        for engine in engines:
            engine.is_waiting = False
    model.train_function = held.pop()
    if any(x.catch_up and x.catch_up.has_tables for x in engines):
        models.forget_training(model)
        model.make_train_function()
    return result
