"""The public optimizers. Each is a signature and a rule of the spec."""

from typing import ClassVar, Unpack

import keras

from dualadam import spec
from dualadam.spec import checks
from dualadam.tf.base import LazyOptimizer
from dualadam.tf.keywords import LearningRate
from dualadam.tf.options import AdamaxOptions, AdamOptions, Options, RMSpropOptions, RowwiseOptions


@keras.saving.register_keras_serializable(package="dualadam")
class LazyAdam(LazyOptimizer):
    """Adam that updates only the rows a gradient touches. A drop-in for Addons' `LazyAdam`.

    With `g` the sum of a touched row's gradient vectors, at step `t`:

        m = beta_1 m + (1 - beta_1) g
        v = beta_2 v + (1 - beta_2) g^2
        w -= learning_rate sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    Other rows and their state are not touched. A dense gradient touches every row.
    See Kingma and Ba, "Adam" (arXiv:1412.6980).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdam(learning_rate=1e-3), loss="mse")

    Args:
        learning_rate: A number, a `LearningRateSchedule` or a function without arguments.
        beta_1: The decay rate of the first moment.
        beta_2: The decay rate of the second moment.
        epsilon: Added to the denominator. Must be positive.
        amsgrad: Divide by the largest `v` so far.
        name: The optimizer's name.
        weight_decay: Decay of the touched rows.
        decoupled_weight_decay: Apply `w *= 1 - lr wd` before the update, and not `g += wd w`.
        epsilon_mode: "tensorflow" is the formula above. "torch" scales `epsilon` by
            `sqrt(1 - beta_2^t)`, as `torch.optim.Adam` does.
        bias_correction: With "row", `t` counts the steps that touched this row.
        rowwise: Keep one `v` per row, from the mean of `g^2`. Vectors and scalars are exempt.
        catch_up: Give dense Adam's result at the lazy cost.
        state_dtype: "bfloat16" halves the state. By default it is float32, or float64 for
            float64 variables.
        seed: Keys the stochastic rounding of half-precision weights and state.
        **kwargs: The arguments of every Keras optimizer, such as `clipnorm`. They see the
            gradient after duplicates and replicas are summed.
    """

    rule_type = spec.Adam

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str | None = None,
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


@keras.saving.register_keras_serializable(package="dualadam")
class LazyAdamW(LazyOptimizer):
    """`LazyAdam` with the default of `keras.optimizers.AdamW`: decoupled weight decay of 0.004.

        w *= 1 - learning_rate weight_decay
        m = beta_1 m + (1 - beta_1) g
        v = beta_2 v + (1 - beta_2) g^2
        w -= learning_rate sqrt(1 - beta_2^t) / (1 - beta_1^t) * m / (sqrt(v) + epsilon)

    Only touched rows decay, unless `catch_up` is on. The arguments are those of `LazyAdam`. See
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (arXiv:1711.05101).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdamW(), loss="mse")
    """

    rule_type = spec.Adam
    _own_defaults: ClassVar = {"weight_decay": 0.004}

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        name: str | None = None,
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


@keras.saving.register_keras_serializable(package="dualadam")
class LazyAdamax(LazyOptimizer):
    """Adamax on the touched rows.

        m = beta_1 m + (1 - beta_1) g
        u = max(beta_2 u, |g|)
        w -= learning_rate / (1 - beta_1^t) * m / (u + epsilon)

    The other arguments are those of `LazyAdam`. See section 7 of Kingma and Ba, "Adam"
    (arXiv:1412.6980).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdamax(), loss="mse")

    Args:
        epsilon_mode: "torch" adds `epsilon` to `|g|` and not to `u`, as `torch.optim.Adamax` does.
    """

    rule_type = spec.Adamax

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        name: str | None = None,
        **kwargs: Unpack[AdamaxOptions],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


@keras.saving.register_keras_serializable(package="dualadam")
class LazyMomentum(LazyOptimizer):
    """`LazySGD` with a momentum by default, which keeps its state even while that is zero.

        a = momentum a + g
        w -= learning_rate a         # or, with `nesterov`: w -= learning_rate (g + momentum a)

    `keras.optimizers.SGD` folds the learning rate into `a`, which is the same while the rate is
    constant. The other arguments are those of `LazyAdam`. See Sutskever et al., "On the importance
    of initialization and momentum in deep learning" (ICML 2013).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyMomentum(), loss="mse")

    Args:
        momentum: The decay rate of `a`.
        nesterov: Look one step ahead.
    """

    rule_type = spec.Momentum

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        name: str | None = None,
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, momentum=momentum, nesterov=nesterov)


@keras.saving.register_keras_serializable(package="dualadam")
class LazyQHM(LazyOptimizer):
    """Quasi-hyperbolic momentum on the touched rows: a mix of the gradient and its average.

        a = momentum a + g
        w -= learning_rate ((1 - nu) g + nu (1 - momentum) a)

    The other arguments are those of `LazyAdam`. See Ma and Yarats, "Quasi-hyperbolic momentum and
    Adam for deep learning" (arXiv:1810.06801).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyQHM(), loss="mse")

    Args:
        momentum: The decay rate of `a`.
        nu: The share of the average in the mix.
    """

    rule_type = spec.QHM

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.999,
        nu: float = 0.7,
        name: str | None = None,
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, momentum=momentum, nu=nu)


@keras.saving.register_keras_serializable(package="dualadam")
class LazyAdagrad(LazyOptimizer):
    """Adagrad on the touched rows.

        s += g^2
        w -= learning_rate g / (sqrt(s) + epsilon)

    `keras.optimizers.Adagrad` starts `s` at 0.1, and puts `epsilon` under the root. The other
    arguments are those of `LazyAdam`. See Duchi et al., "Adaptive Subgradient Methods for Online
    Learning and Stochastic Optimization" (JMLR 2011).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyAdagrad(), loss="mse")

    Args:
        initial_accumulator_value: Where `s` starts.
        rowwise: Keep one `s` per row, from the mean of `g^2`, as FBGEMM does.
    """

    rule_type = spec.Adagrad

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.0,
        epsilon: float = 1e-7,
        name: str | None = None,
        **kwargs: Unpack[RowwiseOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            name,
            kwargs,
            initial_accumulator_value=initial_accumulator_value,
            epsilon=epsilon,
        )


@keras.saving.register_keras_serializable(package="dualadam")
class LazySGD(LazyOptimizer):
    """Gradient descent on the touched rows. Without momentum it keeps no state: `w -= lr g`.

    The other arguments are those of `LazyAdam`. See Robbins and Monro, "A Stochastic Approximation
    Method" (1951).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazySGD(), loss="mse")

    Args:
        momentum: If it is not zero, the step is that of `LazyMomentum`.
        nesterov: Look one step ahead.
    """

    rule_type: type[spec.Rule] = spec.SGD

    def __init__(
        self,
        learning_rate: LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        *,
        name: str | None = None,
        **kwargs: Unpack[Options],
    ) -> None:
        if checks.has_momentum(momentum, nesterov=nesterov):
            self.__dict__["rule_type"] = spec.Momentum  # Keras allows no attribute this early
            super().__init__(learning_rate, name, kwargs, momentum=momentum, nesterov=nesterov)
        else:
            super().__init__(learning_rate, name, kwargs)


@keras.saving.register_keras_serializable(package="dualadam")
class LazyRMSprop(LazyOptimizer):
    """RMSprop on the touched rows. On a dense gradient, it is `keras.optimizers.RMSprop`.

        v = rho v + (1 - rho) g^2
        c = rho c + (1 - rho) g              # if `centered`, and otherwise zero
        a = momentum a + learning_rate g / sqrt(v - c^2 + epsilon)
        w -= a

    With `epsilon_mode="torch"` it is torch's, which adds `epsilon` to the root and keeps the rate
    out of `a`. With `rowwise=True` and no momentum, its whole state is one number for each row.
    The other arguments are those of `LazyAdam`. See Graves, "Generating Sequences With Recurrent
    Neural Networks" (arXiv:1308.0850).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyRMSprop(), loss="mse")

    Args:
        rho: The decay rate of `v` and `c`.
        momentum: The decay rate of `a`.
        centered: Divide by the gradient's deviation from its mean.
    """

    rule_type = spec.RMSprop

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        *,
        name: str | None = None,
        **kwargs: Unpack[RMSpropOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            name,
            kwargs,
            rho=rho,
            momentum=momentum,
            epsilon=epsilon,
            centered=centered,
        )


@keras.saving.register_keras_serializable(package="dualadam")
class LazyFtrl(LazyOptimizer):
    """FTRL-Proximal on the touched rows. On a dense gradient, it is `keras.optimizers.Ftrl`.

    With `lr`, `l1`, `l2` and `l2_shrinkage` for the rate and the three strengths:

        z += g + 2 l2_shrinkage w - (sqrt(n + g^2) - sqrt(n)) / lr * w
        n += g^2
        w = 0 if |z| <= l1, and otherwise (sign(z) l1 - z) / ((sqrt(n) + beta) / lr + 2 l2)

    `n` starts at `initial_accumulator_value`, and `learning_rate_power` must be -0.5. The other
    arguments are those of `LazyAdam`. See McMahan et al., "Ad Click Prediction: a
    View from the Trenches" (KDD 2013).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyFtrl(), loss="mse")

    Args:
        l1_regularization_strength: The L1 penalty.
        l2_regularization_strength: The L2 penalty.
        l2_shrinkage_regularization_strength: An L2 penalty that enters through the gradient.
        beta: Added to `sqrt(n)`, to temper the first steps.
    """

    rule_type = spec.Ftrl

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        *,
        name: str | None = None,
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


@keras.saving.register_keras_serializable(package="dualadam")
class LazyLion(LazyOptimizer):
    """Lion on the touched rows. On a dense gradient, it is `keras.optimizers.Lion`.

        w -= learning_rate sign(beta_1 m + (1 - beta_1) g)
        m = beta_2 m + (1 - beta_2) g

    The arguments are those of `LazyAdam`. See Chen et al., "Symbolic Discovery of Optimization
    Algorithms" (arXiv:2302.06675).

    >>> model = keras.Sequential([keras.layers.Embedding(1000, 8)])
    >>> model.compile(optimizer=LazyLion(), loss="mse")
    """

    rule_type = spec.Lion

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        *,
        name: str | None = None,
        **kwargs: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, name, kwargs, beta_1=beta_1, beta_2=beta_2)
