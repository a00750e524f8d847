"""Telling those who give an optimizer to the wrong Keras which import is right."""

import inspect
from typing import ClassVar

# By the Keras that the optimizer is for.
ADVICE = {
    2: "This optimizer is for Keras 2 (tf_keras). For Keras 3, import it from `dualadam.tf`.",
    3: "This optimizer is for Keras 3. For tf_keras, import it from `dualadam.tf.legacy`.",
}
_OTHER_PACKAGE = {2: "keras.", 3: "tf_keras."}


class NamesTheOtherKeras:
    """Keras prints an optimizer that it refuses, so that is where this gives its advice."""

    own_keras: ClassVar[int]

    def __repr__(self) -> str:
        caller = (frame := inspect.currentframe()) and frame.f_back
        module = caller.f_globals.get("__name__", "") if caller else ""
        if module.startswith(_OTHER_PACKAGE[self.own_keras]):
            return f"dualadam's {type(self).__name__}. {ADVICE[self.own_keras]}"
        return super().__repr__()
