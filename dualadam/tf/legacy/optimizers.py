"""The public optimizers for Keras 2. Each is a signature and a rule of the spec."""

from typing import ClassVar, Unpack

import tensorflow as tf
import tf_keras

from dualadam import spec
from dualadam.spec import checks
from dualadam.tf.legacy.base import LazyOptimizer, LearningRate, Live
from dualadam.tf.options import AdamaxOptions, AdamOptions, Options, RMSpropOptions, RowwiseOptions

_ADAM_SLOTS = {"exp_avg": "m", "exp_avg_sq": "v", "max_exp_avg_sq": "vhat"}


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
        **kwargs: Unpack[AdamOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            name,
            kwargs,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
        )


@tf_keras.utils.register_keras_serializable(package="dualadam")
class LazyAdamW(LazyOptimizer):
    """`dualadam.tf.LazyAdamW`, for Keras 2.

    Its equations, paper and arguments are given there.

    >>> model = tf_keras.Sequential([tf_keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdamW(), loss="mse")
    """

    rule_type = spec.Adam
    slot_names: ClassVar = _ADAM_SLOTS
    _own_defaults: ClassVar = {"weight_decay": 0.004}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: Live = 0.9,
        beta_2: Live = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str = "LazyAdamW",
        **kwargs: Unpack[AdamOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            name,
            kwargs,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
        )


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
        **kwargs: Unpack[AdamaxOptions],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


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
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, momentum=momentum, nesterov=nesterov)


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
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, momentum=momentum, nu=nu)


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
        **kwargs: Unpack[RowwiseOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            name,
            kwargs,
            initial_accumulator_value=initial_accumulator_value,
            epsilon=epsilon,
        )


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
        **kwargs: Unpack[Options],
    ) -> None:
        if checks.has_momentum(momentum, nesterov=nesterov):
            self.rule_type = spec.Momentum
            super().__init__(learning_rate, name, kwargs, momentum=momentum, nesterov=nesterov)
        else:
            super().__init__(learning_rate, name, kwargs)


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
    _own_defaults: ClassVar = {"epsilon_mode": None}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: Live = 0.9,
        momentum: Live = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        name: str = "LazyRMSprop",
        **kwargs: Unpack[RMSpropOptions],
    ) -> None:
        if not kwargs.get("epsilon_mode"):
            kwargs["epsilon_mode"] = "torch" if momentum == 0 else "tensorflow"
        super().__init__(
            learning_rate,
            name,
            kwargs,
            rho=rho,
            momentum=momentum,
            epsilon=epsilon,
            centered=centered,
        )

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
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(
            learning_rate,
            name,
            kwargs,
            learning_rate_power=learning_rate_power,
            initial_accumulator_value=initial_accumulator_value,
            l1_regularization_strength=l1_regularization_strength,
            l2_regularization_strength=l2_regularization_strength,
            l2_shrinkage_regularization_strength=l2_shrinkage_regularization_strength,
            beta=beta,
        )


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
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, beta_1=beta_1, beta_2=beta_2)


# Saved models name their optimizer. Where Addons is not imported, ours takes its place.
tf_keras.utils.get_custom_objects().setdefault("Addons>LazyAdam", LazyAdam)
