"""The public optimizers. Each is a signature and a rule of the spec."""

import os
from typing import Any, ClassVar, TypedDict, Unpack

import torch
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.spec import checks
from dualadam.torch.base import LazyOptimizer

Rate = float | torch.Tensor
Betas = tuple[float, float]


class Options(TypedDict, total=False):
    """The keyword arguments that every optimizer takes. Any option can also be set per group.

    Attributes:
        decoupled_weight_decay: Apply `w *= 1 - lr wd` before the update, and not `g += wd w`.
        maximize: Climb the gradient.
        catch_up: Give the dense optimizer's result at the lazy cost.
        state_dtype: `torch.bfloat16` halves the state. By default it is float32, or float64
            for float64 parameters.
        seed: Keys the stochastic rounding of half-precision weights and state.
        kernel: "auto", or "triton", "numba" or "eager" to insist on one.
        auto_sparse: Give parameters that are only looked up a gradient of just those rows,
            whatever their layers' `sparse` is.
        fused: As in torch. True insists on a fused kernel, and False asks for plain torch ops.
        foreach: As in torch. False gives each parameter a launch of its own.
        capturable: Keep the step count and the rate on the GPU, so that a CUDA graph can replay
            the step.
        state_dir: A folder in which to keep the state, as memory-mapped files, so that only the
            rows in use take up memory. The files are no checkpoint.
    """

    decoupled_weight_decay: bool
    maximize: bool
    catch_up: bool
    state_dtype: torch.dtype | None
    seed: int
    kernel: str
    auto_sparse: bool
    fused: bool | None
    foreach: bool | None
    capturable: bool
    state_dir: str | os.PathLike[str] | None


class DecayOptions(Options, total=False):
    weight_decay: float


class AdamaxOptions(DecayOptions, total=False):
    eps_mode: str
    bias_correction: str


class AdamOptions(AdamaxOptions, total=False):
    amsgrad: bool
    rowwise: bool


class FtrlOptions(DecayOptions, total=False):
    lr_power: float
    initial_accumulator_value: float
    l1: float
    l2: float
    l2_shrinkage: float
    beta: float


class LazyAdam(LazyOptimizer):
    """Adam that updates only the rows a gradient touches. A drop-in for `torch.optim.SparseAdam`.

    With `g` the sum of a touched row's gradient vectors, at step `t`:

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        w -= lr sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)

    Other rows and their state are not touched. A dense gradient touches every row, so one
    optimizer serves a whole model. See Kingma and Ba, "Adam" (arXiv:1412.6980).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyAdam(table.parameters(), lr=1e-3)
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        params: Parameters, named parameters or param groups.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator. Must be positive.

    Keyword Args:
        weight_decay: Decay of the touched rows.
        amsgrad: Divide by the largest `v` so far.
        eps_mode: "tensorflow" is the formula above, which is also SparseAdam's. "torch" scales
            `eps` by `sqrt(1 - b2^t)`, as `torch.optim.Adam` does.
        bias_correction: With "row", `t` counts the steps that touched this row.
        rowwise: Keep one `v` per row, from the mean of `g^2`. Vectors and scalars are exempt.

    It also takes the `Options` that all optimizers share.
    """

    rule_type = spec.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[AdamOptions],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, eps=eps)


class LazyAdamW(LazyOptimizer):
    """`LazyAdam` with the defaults of `torch.optim.AdamW`: decoupled weight decay of 0.01.

        w *= 1 - lr weight_decay
        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        w -= lr sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)

    Only touched rows decay, unless `catch_up` is on. The arguments are those of `LazyAdam`. See
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (arXiv:1711.05101).

    >>> optimizer = LazyAdamW(torch.nn.Embedding(100, 8, sparse=True).parameters(), lr=0.01)
    """

    rule_type = spec.Adam
    _own_defaults: ClassVar = {"weight_decay": 0.01, "decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[AdamOptions],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, eps=eps)


class LazyAdamax(LazyOptimizer):
    """Adamax on the touched rows.

        m = b1 m + (1 - b1) g
        u = max(b2 u, |g|)
        w -= lr / (1 - b1^t) * m / (u + eps)

    The other arguments are those of `LazyAdam`. See section 7 of Kingma and Ba, "Adam"
    (arXiv:1412.6980).

    >>> optimizer = LazyAdamax(torch.nn.Embedding(100, 8, sparse=True).parameters(), lr=0.01)

    Keyword Args:
        eps_mode: "torch" adds `eps` to `|g|` and not to `u`, as `torch.optim.Adamax` does.
    """

    rule_type = spec.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        **options: Unpack[AdamaxOptions],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, eps=eps)


class LazyMomentum(LazyOptimizer):
    """`LazySGD` with a momentum by default, which keeps its state even while that is zero.

        a = momentum a + (1 - dampening) g
        w -= lr a                    # or, with `nesterov`: w -= lr (g + momentum a)

    The other arguments are those of `LazyAdam`. See Sutskever et al., "On the importance of
    initialization and momentum in deep learning" (ICML 2013).

    >>> optimizer = LazyMomentum(torch.nn.Embedding(100, 8, sparse=True).parameters(), lr=0.1)

    Args:
        momentum: The decay rate of `a`.
        nesterov: Look one step ahead.
        dampening: The share of `g` to leave out of `a`. As in torch, the first step has none.
    """

    rule_type = spec.Momentum

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0.9,
        nesterov: bool = False,
        *,
        dampening: float = 0.0,
        **options: Unpack[DecayOptions],
    ) -> None:
        own = {"momentum": momentum, "nesterov": nesterov, "dampening": dampening}
        super().__init__(params, options, lr=lr, **own)


class LazyQHM(LazyOptimizer):
    """Quasi-hyperbolic momentum on the touched rows: a mix of the gradient and its average.

        a = momentum a + g
        w -= lr ((1 - nu) g + nu (1 - momentum) a)

    The other arguments are those of `LazyAdam`. See Ma and Yarats, "Quasi-hyperbolic momentum and
    Adam for deep learning" (arXiv:1810.06801).

    >>> optimizer = LazyQHM(torch.nn.Embedding(100, 8, sparse=True).parameters(), nu=0.5)

    Args:
        momentum: The decay rate of `a`.
        nu: The share of the average in the mix.
    """

    rule_type = spec.QHM

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0.999,
        nu: float = 0.7,
        **options: Unpack[DecayOptions],
    ) -> None:
        super().__init__(params, options, lr=lr, momentum=momentum, nu=nu)


class LazyAdagrad(LazyOptimizer):
    """Adagrad on the touched rows.

        s += g^2
        w -= lr / (1 + (t - 1) lr_decay) * g / (sqrt(s) + eps)

    The other arguments are those of `LazyAdam`. See Duchi et al., "Adaptive Subgradient Methods for
    Online Learning and Stochastic Optimization" (JMLR 2011).

    >>> optimizer = LazyAdagrad(torch.nn.Embedding(100, 8, sparse=True).parameters(), rowwise=True)

    Args:
        lr_decay: How fast the rate falls with the number `t` of the step.
        initial_accumulator_value: Where `s` starts.
        rowwise: Keep one `s` per row, from the mean of `g^2`, as FBGEMM does.
    """

    rule_type = spec.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        lr_decay: float = 0.0,
        *,
        eps: float = 1e-10,
        initial_accumulator_value: float = 0.0,
        rowwise: bool = False,
        **options: Unpack[DecayOptions],
    ) -> None:
        own = {"eps": eps, "initial_accumulator_value": initial_accumulator_value}
        super().__init__(params, options, lr=lr, lr_decay=lr_decay, rowwise=rowwise, **own)


class LazySGD(LazyOptimizer):
    """Gradient descent on the touched rows. Without momentum it keeps no state: `w -= lr g`.

    The other arguments are those of `LazyAdam`. See Robbins and Monro, "A Stochastic Approximation
    Method" (1951).

    >>> optimizer = LazySGD(torch.nn.Embedding(100, 8, sparse=True).parameters(), lr=0.1)

    Args:
        momentum: If it is not zero, the step is that of `LazyMomentum`.
        dampening: The share of the gradient to leave out of the momentum.
        nesterov: Look one step ahead.
    """

    rule_type: type[spec.Rule] = spec.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own: dict[str, object] = {"dampening": dampening, "nesterov": nesterov}
        if has_momentum := checks.has_momentum(momentum, **own):
            self.rule_type = spec.Momentum
        own = own | {"momentum": momentum} if has_momentum else {}
        super().__init__(params, options, lr=lr, weight_decay=weight_decay, **own)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "momentum" in state.get("defaults", ()):
            self.rule_type = spec.Momentum
        super().__setstate__(state)


class LazyRMSprop(LazyOptimizer):
    """RMSprop on the touched rows. On a dense gradient, it is `torch.optim.RMSprop`.

        v = alpha v + (1 - alpha) g^2
        c = alpha c + (1 - alpha) g          # if `centered`, and otherwise zero
        a = momentum a + g / (sqrt(v - c^2) + eps)
        w -= lr a

    With `eps_mode="tensorflow"` it is Keras's, which puts `eps` under the root and `lr` into `a`.
    With `rowwise=True` and no momentum, its whole state is one number for each row. The other
    arguments are those of `LazyAdam`. See Graves, "Generating Sequences With Recurrent Neural
    Networks" (arXiv:1308.0850).

    >>> optimizer = LazyRMSprop(torch.nn.Embedding(100, 8, sparse=True).parameters(), rowwise=True)

    Args:
        alpha: The decay rate of `v` and `c`.
        momentum: The decay rate of `a`.
        centered: Divide by the gradient's deviation from its mean.
    """

    rule_type = spec.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        eps_mode: str = "torch",
        rowwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        own = {"alpha": alpha, "momentum": momentum, "centered": centered, "rowwise": rowwise}
        super().__init__(
            params, own | options, lr=lr, eps=eps, eps_mode=eps_mode, weight_decay=weight_decay
        )


class LazyFtrl(LazyOptimizer):
    """FTRL-Proximal on the touched rows, with the defaults of Keras's. `l1` gives exact zeros.

        z += g + 2 l2_shrinkage w - (sqrt(n + g^2) - sqrt(n)) / lr * w
        n += g^2
        w = 0 if |z| <= l1, and otherwise (sign(z) l1 - z) / ((sqrt(n) + beta) / lr + 2 l2)

    `n` starts at `initial_accumulator_value` (0.1), and `lr_power` must be -0.5. The other
    arguments are those of `LazyAdam`. See McMahan et al., "Ad Click Prediction: a View from the
    Trenches" (KDD 2013).

    >>> optimizer = LazyFtrl(torch.nn.Embedding(100, 8, sparse=True).parameters(), l1=0.01)

    Keyword Args:
        l1: The L1 penalty.
        l2: The L2 penalty.
        l2_shrinkage: An L2 penalty that enters through the gradient.
        beta: Added to `sqrt(n)`, to temper the first steps.
    """

    rule_type = spec.Ftrl

    def __init__(self, params: ParamsT, lr: Rate = 1e-3, **options: Unpack[FtrlOptions]) -> None:
        super().__init__(params, options, lr=lr)


class LazyLion(LazyOptimizer):
    """Lion on the touched rows, with the paper's defaults, so its weight decay is decoupled.

        w -= lr sign(b1 m + (1 - b1) g)
        m = b2 m + (1 - b2) g

    The arguments are those of `LazyAdam`. See Chen et al., "Symbolic Discovery of Optimization
    Algorithms" (arXiv:2302.06675).

    >>> optimizer = LazyLion(torch.nn.Embedding(100, 8, sparse=True).parameters(), lr=1e-4)
    """

    rule_type = spec.Lion
    _own_defaults: ClassVar = {"decoupled_weight_decay": True}

    def __init__(
        self,
        params: ParamsT,
        lr: Rate = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0.0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(params, options, lr=lr, betas=betas, weight_decay=weight_decay)
