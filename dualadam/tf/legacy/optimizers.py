"""The public optimizers for Keras 2. Each is a signature and a rule of the spec."""

from typing import Any, ClassVar

import tensorflow as tf
import tf_keras

from dualadam import spec
from dualadam.spec import checks
from dualadam.tf.legacy.base import LazyOptimizer, LearningRate, Live

_ADAM_SLOTS = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "vhat"}


def _options(arguments: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`."""
    return {k: v for k, v in arguments.items() if k not in ("self", "__class__")}


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyAdam(LazyOptimizer):
    """Addons' `LazyAdam`: only the import changes, and its checkpoints and `.h5` files resume.

    The formula and the arguments are those of `dualadam.tf.LazyAdam`. As in
    Addons, the betas may be variables or functions, and can be set at any time. `**kwargs` takes
    `clipnorm`, `clipvalue`, `global_clipnorm` and `decay`. Clipping comes after repeated ids are
    summed, and `amsgrad` applies to sparse gradients too.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdam(learning_rate=1e-3), loss="mse")
    """

    rule_type = spec.Adam
    slot_names: ClassVar = _ADAM_SLOTS

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        epsilon_mode: str = "tensorflow",
        bias_correction: str = "global",
        rowwise: bool = False,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyAdamW(LazyOptimizer):
    """`dualadam.tf.LazyAdamW`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdamW(), loss="mse")
    """

    rule_type = spec.Adam
    slot_names: ClassVar = _ADAM_SLOTS

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdamW",
        *,
        weight_decay: float | None = 0.004,
        decoupled_weight_decay: bool = True,
        epsilon_mode: str = "tensorflow",
        bias_correction: str = "global",
        rowwise: bool = False,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyAdamax(LazyOptimizer):
    """`dualadam.tf.LazyAdamax`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdamax(), loss="mse")
    """

    rule_type = spec.Adamax
    slot_names: ClassVar = {"exp_avg": "m", "exp_inf": "v"}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: float = 1e-7,
        name: str = "LazyAdamax",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        epsilon_mode: str = "tensorflow",
        bias_correction: str = "global",
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyMomentum(LazyOptimizer):
    """`dualadam.tf.LazyMomentum`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyMomentum(), loss="mse")
    """

    rule_type = spec.Momentum

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: Live = 0.9,
        nesterov: bool = False,
        name: str = "LazyMomentum",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyQHM(LazyOptimizer):
    """`dualadam.tf.LazyQHM`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyQHM(), loss="mse")
    """

    rule_type = spec.QHM

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: Live = 0.999,
        nu: Live = 0.7,
        name: str = "LazyQHM",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyAdagrad(LazyOptimizer):
    """`dualadam.tf.LazyAdagrad`, for Keras 2, with the defaults of Keras 2's Adagrad.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdagrad(), loss="mse")
    """

    rule_type = spec.Adagrad
    slot_names: ClassVar = {"sum": "accumulator"}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        name: str = "LazyAdagrad",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        rowwise: bool = False,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazySGD(LazyOptimizer):
    """`dualadam.tf.LazySGD`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazySGD(), loss="mse")
    """

    rule_type: type[spec.Rule] = spec.SGD

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        name: str = "LazySGD",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        options = _options(locals())
        if checks.has_momentum(momentum, nesterov=nesterov):
            self.rule_type = spec.Momentum
        else:
            del options["momentum"], options["nesterov"]
        super().__init__(**options)


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyRMSprop(LazyOptimizer):
    """`dualadam.tf.LazyRMSprop`, for Keras 2.

    By default `epsilon` goes where Keras 2 puts it for a dense gradient: under the root if there
    is momentum, and otherwise beside it.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyRMSprop(), loss="mse")
    """

    rule_type = spec.RMSprop
    slot_names: ClassVar = {"square_avg": "rms", "grad_avg": "mg", "momentum_buffer": "momentum"}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: Live = 0.9,
        momentum: Live = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        name: str = "LazyRMSprop",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        epsilon_mode: str | None = None,
        rowwise: bool = False,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        epsilon_mode = epsilon_mode or ("torch" if momentum == 0 else "tensorflow")
        super().__init__(**_options(locals()))

    def _option_checks(self) -> list[tf.Operation]:
        if self._stand_ins["momentum"]:
            return []  # or else there is no slot for it
        message = "`momentum` was zero when this optimizer was made. Make a new optimizer."
        return [tf.debugging.Assert(self._live_value("momentum") == 0, [message])]


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyFtrl(LazyOptimizer):
    """`dualadam.tf.LazyFtrl`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyFtrl(), loss="mse")
    """

    rule_type = spec.Ftrl
    slot_names: ClassVar = {"sum": "accumulator"}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        name: str = "LazyFtrl",
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyLion(LazyOptimizer):
    """`dualadam.tf.LazyLion`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyLion(), loss="mse")
    """

    rule_type = spec.Lion

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Live = 0.9,
        beta_2: Live = 0.99,
        name: str = "LazyLion",
        *,
        weight_decay: float | None = None,
        decoupled_weight_decay: bool = True,
        state_dtype: str | None = None,
        seed: int = 0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**_options(locals()))


# Saved models name their optimizer. Where Addons is not imported, ours takes its place.
tf_keras.utils.get_custom_objects().setdefault("Addons>LazyAdam", LazyAdam)
