"""The variables of a Keras model, in either Keras."""

from dualadam.tf._private.internals import Layer, Variable, is_variable


def weights_of(model: Layer) -> list[Variable]:
    """Those that were made trainable. An unbuilt model of Keras 2 refuses to list its own."""
    names = "_trainable_variables", "_trainable_weights", "_non_trainable_weights"
    lists = (vars(layer).get(name, ()) for layer in model._flatten_layers() for name in names)
    return list({id(x): x for weights in lists for x in weights if is_variable(x)}.values())
