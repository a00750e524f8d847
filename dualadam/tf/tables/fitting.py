"""Starting and ending catch-up around `Model.fit`, in either Keras, so that users need not.

A table's lookups can be followed only once the optimizer has state for it. So if the optimizer is
not built, the first step is a dense one, and the training function is then traced again.
`follower` explains following and blind graphs, and `catch_up` explains generations.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from dualadam import lazified_keras
from dualadam.patches import for_keras
from dualadam.patching import Replacement
from dualadam.tf._private import internals, listening, models

# For each model, the engines and generations that its training function was traced for.
_traced_for: "weakref.WeakKeyDictionary[Any, list[tuple[int, int]]]" = weakref.WeakKeyDictionary()


def hook(package: str) -> None:
    """`package` is "keras" or "tf_keras"."""
    wrappers: dict[tuple[Replacement, ...], Callable[..., Any]] = {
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


def _first_step_after_release(model: Any, optimizers: list[Any], *args: Any) -> Any:
    """Our own optimizers need their patches again before the step is traced."""
    for optimizer in optimizers:
        optimizer._take_up()
    models.forget_training(model)
    return model.make_train_function()(*args)


def _as_method(wrapper: Callable[..., Any], stock: Callable[..., Any]) -> Any:
    return functools.wraps(stock)(lambda *args, **kwargs: wrapper(stock, *args, **kwargs))


def _within(optimizer: Any) -> Iterator[Any]:
    """The optimizers that this one wraps, or else itself."""
    if inner := getattr(optimizer, "inner_optimizer", None):
        yield from _within(inner)
    elif isinstance(several := getattr(optimizer, "optimizers", None), list | tuple):
        for inner in several:
            yield from _within(inner)
    else:
        yield optimizer


def _catching_up(optimizer: Any) -> Iterator[Any]:
    """Those of them that have catch-up. A lazified one's takeover stands in for it."""
    for inner in _within(optimizer):
        if hasattr(inner, "_catches_up") and inner._catches_up():
            yield inner
        elif takeover := lazified_keras.takeover_of(inner):
            yield takeover


def _remembering(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    models.remember(model)
    return stock(model, *args, **kwargs)


def _fit(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return stock(model, *args, **kwargs)
    finally:
        for optimizer in _catching_up(getattr(model, "optimizer", None)):
            if catch_up := optimizer._engine().catch_up:
                catch_up.pause()


def _make_train_function(stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """`train_on_batch` calls this for every batch."""
    optimizers = list(_catching_up(getattr(model, "optimizer", None)))
    engines = [optimizer._engine() for optimizer in optimizers]
    is_paused = not all(x.catch_up.is_training for x in engines if x.catch_up)
    if model.train_function is None or is_paused or _traced_for.get(model, []) != _key(engines):
        _begin(model, optimizers, engines)
    is_new = model.train_function is None
    stock(model, *args, **kwargs)
    if is_new and not all(x.tables for x in engines):
        held = [model.train_function]  # so that it can be let go of while it is being called
        model.train_function = functools.partial(_first_step, model, engines, held)
    return model.train_function


def _begin(model: Any, optimizers: list[Any], engines: list[Any]) -> None:
    """Let these optimizers follow the model's tables, and drop a step traced for anything else."""
    models.remember(model)
    if model.train_function is None:  # after `compile`, TensorFlow still tracks the old one
        models.forget_training(model)
    variables = models.weights_of(model)
    for optimizer in optimizers:
        optimizer._find_tables(variables)
    ours = [engine.catch_up for engine in engines if engine.catch_up]
    for variable in variables:  # an earlier optimizer would only slow this one down
        follower = listening.listener_of(internals.copies_of(internals.unwrap(variable))[0])
        if follower and follower.shared not in ours:
            follower.shared.detach()
    _forget_if_outdated(model, engines)  # or it would count as a blind graph
    for catch_up in ours:
        catch_up.attach()
    _forget_if_outdated(model, engines)


def _forget_if_outdated(model: Any, engines: list[Any]) -> None:
    if _traced_for.get(model, []) != (key := _key(engines)):
        models.forget_training(model)
    _traced_for[model] = key


def _key(engines: list[Any]) -> list[tuple[int, int]]:
    return [(id(x), x.catch_up.generation if x.catch_up else 0) for x in engines]


def _first_step(model: Any, engines: list[Any], held: list[Any], *args: Any) -> Any:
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
