"""Finding what has changed in TensorFlow and Keras, with no help from dualadam's list of patches.

Run as a script, this prints what has changed after each stage of a process that uses dualadam.
"""

import json
import sys
import types

import keras
import numpy as np
import tf_keras
from tensorflow.python.util import dispatch

OPTIMIZERS = (
    (keras, keras.optimizers),
    (tf_keras, tf_keras.optimizers),
    (tf_keras, tf_keras.optimizers.legacy),
)


def is_the_frameworks(module):
    return str(module).partition(".")[0] in ("tensorflow", "keras", "tf_keras")


def owners():
    """Each module of the frameworks, and each of their classes, with its name."""
    for name, module in list(sys.modules.items()):
        if is_the_frameworks(name) and issubclass(type(module), types.ModuleType):
            yield name, object.__getattribute__(module, "__dict__")
            for value in list(object.__getattribute__(module, "__dict__").values()):
                if issubclass(type(value), type) and is_the_frameworks(value.__module__):
                    yield f"{value.__module__}.{value.__qualname__}@{id(value)}", vars(value)


def is_code(value):
    """Other attributes hold the frameworks' own state, which any training changes."""
    return callable(value) or hasattr(type(value), "__get__") or is_ours(value)


def is_ours(value):
    return str(type(value).__module__).startswith("dualadam")


def scan():
    found = {name: {k: v for k, v in names.items() if is_code(v)} for name, names in owners()}
    for api, targets in dispatch._TYPE_BASED_DISPATCH_SIGNATURES.items():
        found[f"dispatch of {api.__name__}@{id(api)}"] = {x: x for x in targets}
    return found


def changes(before):
    after = scan()
    return sorted(
        f"{owner.partition('@')[0]}:{getattr(name, '__name__', name)}"
        for owner, old in before.items()
        for name in old.keys() | after[owner].keys()
        if old.get(name) is not after[owner].get(name)
    )


def train(version, optimizer):
    layers = version.layers.Embedding(400_000, 8), version.layers.Dense(1)
    model = version.Sequential([version.Input((), dtype="int32"), *layers])
    model.compile(optimizer, "mse")
    model.fit(np.arange(8), np.ones(8), batch_size=4, verbose=0)
    return model


def main():
    for version, optimizers in OPTIMIZERS:  # so that all that they import lazily is there
        train(version, optimizers.Adam())
    before = scan()
    stages = {}

    import dualadam.tf.legacy

    stages["imported"] = changes(before)
    lazify = {keras: dualadam.tf.lazify, tf_keras: dualadam.tf.legacy.lazify}
    dualadam.install()
    models = [train(version, optimizers.Adam()) for version, optimizers in OPTIMIZERS[:2]]
    models.append(train(tf_keras, lazify[tf_keras](tf_keras.optimizers.legacy.Adam())))
    stages["reports"] = [model.optimizer.report() for model in models]
    stages["trained"] = changes(before)
    stages["applied"] = len(dualadam.patching.applied())
    dualadam.uninstall()
    stages["uninstalled"] = changes(before)
    print(json.dumps(stages))


if __name__ == "__main__":
    main()
