"""Making TensorFlow look rows of a Keras variable up, and not read it whole.

TensorFlow knows nothing of Keras 3's variables but that they convert to tensors. So `tf.gather`,
`tf.nn.embedding_lookup` and even `tf.shape` read the whole table. Such a read shares the table's
memory, and if it is still alive at our scatter, that has to copy the table. Under catch-up, it
would also have to bring every row up to date.

So the optimizer changes the class of its variables, in place, to one that those functions know.
"""

import functools
from collections.abc import Callable
from typing import SupportsIndex, Union

import keras
import numpy as np
import tensorflow as tf

from dualadam.patches import for_keras
from dualadam.patching import Undo
from dualadam.tf._private import functions, internals
from dualadam.tf._private.keras3 import SavesItself
from dualadam.tf._private.listening import Context
from dualadam.tf.core.variables import look_up

# For sparse ids, `keras.ops.take` converts the table before it hands it to a lookup. Within this
# context that gives TensorFlow's variable, which stands for the same values.
keeping_variables = Context()
_is_dispatchable = False


class LookedUp(SavesItself):
    """A Keras variable that can be read row by row."""

    was_looked_up = False

    @tf.autograph.experimental.do_not_convert
    def sparse_read(
        self, indices: tf.types.experimental.TensorLike, name: str | None = None
    ) -> tf.Tensor:
        """`tf.gather` calls this."""
        self.was_looked_up = True
        value = self.value
        if not isinstance(value, tf.Variable):  # as when mixed precision has cast it
            return tf.gather(value, indices, name=name)
        if functions.vectorizing:  # TensorFlow would vectorize another op, with another gradient.
            return tf.gather(tf.convert_to_tensor(value), indices, name=name)
        return look_up(self.as_tensorflows(), indices, name)

    def as_tensorflows(self) -> tf.Variable:
        """For a lookup: this replica's plain `tf.Variable`."""
        self.was_looked_up = True
        value = self.value
        if not isinstance(value, tf.distribute.DistributedValues):
            return value
        return internals.local_copy(value)

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        state = {name: x for name, x in vars(self).items() if name != "was_looked_up"}
        return object.__new__, (keras.Variable,), state


internals.looked_up_class[keras.Variable] = LookedUp


def _shape(input: LookedUp, out_type: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
    return tf.constant(tuple(input.shape), out_type or tf.int32, name=name)


def _convert(
    value: LookedUp,
    dtype: tf.DType | None = None,
    dtype_hint: tf.DType | None = None,
    name: str | None = None,
) -> tf.Tensor | tf.Variable:
    if keeping_variables:
        return value.as_tensorflows()
    return tf.convert_to_tensor(value.value, dtype, dtype_hint, name)


def _embedding_lookup(
    params: LookedUp | list[LookedUp],
    ids: tf.types.experimental.TensorLike,
    partition_strategy: str = "mod",
    name: str | None = None,
    validate_indices: bool = True,
    max_norm: float | None = None,
) -> tf.Tensor:
    """The sampled losses and `tf.nn.embedding_lookup` both come through this older function."""
    shards = [x.as_tensorflows() for x in (params if isinstance(params, list) else [params])]
    return tf.compat.v1.nn.embedding_lookup(shards, ids, partition_strategy, name, True, max_norm)


# TensorFlow takes ragged ids apart by itself, and then comes back with the flat ones.
_FLAT: object = Union[tf.Tensor, tf.Variable, np.ndarray, list, tuple, int]  # noqa: UP007 (it needs Union)


def hook() -> None:
    """Make those functions know `LookedUp`."""
    lookups = [{"params": kind, "ids": _FLAT} for kind in (LookedUp, list[LookedUp])]
    for_keras.DISPATCHABLE_TYPE.apply(_allow_dispatch)
    for_keras.SHAPE.apply(functools.partial(_dispatch, _shape, [{"input": LookedUp}]))
    for_keras.CONVERSION.apply(functools.partial(_dispatch, _convert, [{"value": LookedUp}]))
    for_keras.EMBEDDING_LOOKUP.apply(functools.partial(_dispatch, _embedding_lookup, lookups))
    for_keras.TAKE.apply(keeping_variables.around)


def _allow_dispatch(register: Callable[[type], object]) -> Undo:
    """TensorFlow has no way to remove this entry, and refuses to make it twice."""
    global _is_dispatchable
    if not _is_dispatchable:
        register(LookedUp)
        _is_dispatchable = True
    return lambda: None


def _dispatch(
    ours: Callable[..., object], signatures: list[dict[str, object]], api: Callable[..., object]
) -> Undo:
    registered = tf.experimental.dispatch_for_api(api, *signatures)(ours)
    return functools.partial(tf.experimental.unregister_dispatch_for, registered)
