"""The functions that a Keras model traces for `fit`, `evaluate` and `predict`, in either Keras."""

import weakref
from collections.abc import Collection

from dualadam.tf._private import graphs
from dualadam.tf._private.internals import Layer, Model, Variable, is_variable, unwrap

INFERENCE = "test_function", "predict_function"
_models: "weakref.WeakValueDictionary[int, Model]" = weakref.WeakValueDictionary()


def remember(model: Layer) -> None:
    """Note a model or layer, and those within it. Only a `Model` has a public list of them."""
    if id(model) not in _models:
        _models.update((id(x), x) for x in model._flatten_layers() if hasattr(x, "train_function"))


def weights_of(model: Layer) -> list[Variable]:
    """Those that were made trainable. An unbuilt model of Keras 2 refuses to list its own."""
    names = "_trainable_variables", "_trainable_weights", "_non_trainable_weights"
    lists = (vars(layer).get(name, ()) for layer in model._flatten_layers() for name in names)
    return list({id(x): x for weights in lists for x in weights if is_variable(x)}.values())


def using(variables: Collection[Variable]) -> list[Model]:
    wanted = {id(unwrap(x)) for x in variables}
    models = list(_models.values())
    return [x for x in models if any(id(unwrap(weight)) in wanted for weight in weights_of(x))]


def _stop_tracking(model: Model, name: str) -> None:
    """TensorFlow's tracking holds a model's function too, even after `compile`."""
    graphs.note_traces(getattr(model, name, None))
    graphs.note_traces(model._lookup_dependency(name))
    model._delete_tracking(name)


def forget_training(model: Model) -> None:
    for name in ("train_function", "train_tf_function"):
        _stop_tracking(model, name)
        if getattr(model, name, None) is not None:
            setattr(model, name, None)


def renew(model: Model, names: Collection[str]) -> None:
    """Drop these functions' graphs. Each gets a new one at once, since it may be in use."""
    for name in names:
        _stop_tracking(model, name)
        if getattr(model, name, None) is not None:
            getattr(model, f"make_{name}")(force=True)
