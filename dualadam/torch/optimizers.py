"""The public optimizers. Each is a signature and a rule of the spec."""

import os
import warnings
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.spec import checks
from dualadam.torch.base import LazyOptimizer

Folder = str | os.PathLike[str] | None


def _options(arguments: dict[str, Any]) -> dict[str, Any]:
    """The defaults of a param group, from a constructor's `locals()`."""
    if "betas" in arguments and "eps" in arguments:
        _check_fifth_argument(arguments["maximize"], arguments["weight_decay"])
    left_out = "self", "params", "__class__", "capturable" * (arguments["capturable"] is False)
    return {name: value for name, value in arguments.items() if name not in left_out}


def _check_fifth_argument(maximize: Any, weight_decay: Any) -> None:
    advice = (
        "The fifth positional argument is `maximize`, as in SparseAdam, and not `weight_decay`, as "
        f"in torch's dense optimizers. For decay, write `weight_decay={maximize!r}`."
    )
    if isinstance(maximize, float):
        raise spec.HyperparameterError("maximize", f"must be True or False. {advice}")
    if type(maximize) is int and (maximize or weight_decay):  # the two readings differ
        warnings.warn(
            f"dualadam reads {maximize} as maximize={bool(maximize)}. {advice}", stacklevel=4
        )


class LazyAdam(LazyOptimizer):
    """Adam that updates only the rows a gradient lists. A drop-in for `torch.optim.SparseAdam`.

    With `g` the sum of a listed row's gradient vectors, at step `t`:

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        w -= lr sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)

    Other rows and their state are not touched. A dense gradient lists every row, so one
    optimizer serves a whole model. See Kingma and Ba, "Adam" (arXiv:1412.6980).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyAdam(table.parameters(), lr=1e-3)
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        params: Parameters, named parameters or param groups. Any option can be set per group.
        lr: The learning rate.
        betas: The decay rates of the two moments.
        eps: Added to the denominator. Must be positive.
        maximize: Climb the gradient.
        weight_decay: Decay of the listed rows.
        decoupled_weight_decay: Apply `w *= 1 - lr wd` before the update, and not `g += wd w`.
        amsgrad: Divide by the largest `v` so far.
        eps_mode: "tensorflow" is the formula above, which is also SparseAdam's. "torch" scales
            `eps` by `sqrt(1 - b2^t)`, as `torch.optim.Adam` does.
        bias_correction: With "row", `t` counts the steps that listed this row.
        rowwise: Keep one `v` per row, from the mean of `g^2`. Vectors and scalars are exempt.
        catch_up: Give dense Adam's result at the lazy cost.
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

    rule_type = spec.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        amsgrad: bool = False,
        eps_mode: str = "tensorflow",
        bias_correction: str = "global",
        rowwise: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyAdamW(LazyOptimizer):
    """`LazyAdam` with the defaults of `torch.optim.AdamW`: decoupled weight decay of 0.01.

        w *= 1 - lr weight_decay
        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g^2
        w -= lr sqrt(1 - b2^t) / (1 - b1^t) * m / (sqrt(v) + eps)

    Only listed rows decay, unless `catch_up` is on. The arguments are those of `LazyAdam`. See
    Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (arXiv:1711.05101).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyAdamW(table.parameters())
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()
    """

    rule_type = spec.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 1e-2,
        decoupled_weight_decay: bool = True,
        amsgrad: bool = False,
        eps_mode: str = "tensorflow",
        bias_correction: str = "global",
        rowwise: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyAdamax(LazyOptimizer):
    """Adamax on the listed rows.

        m = b1 m + (1 - b1) g
        u = max(b2 u, |g|)
        w -= lr / (1 - b1^t) * m / (u + eps)

    The other arguments are those of `LazyAdam`. See section 7 of Kingma and Ba, "Adam"
    (arXiv:1412.6980).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyAdamax(table.parameters())
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        eps_mode: "torch" adds `eps` to `|g|` and not to `u`, as `torch.optim.Adamax` does.
    """

    rule_type = spec.Adamax

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        eps_mode: str = "tensorflow",
        bias_correction: str = "global",
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyMomentum(LazyOptimizer):
    """SGD with momentum on the listed rows.

        a = momentum a + g
        w -= lr a                    # or, with `nesterov`: w -= lr (g + momentum a)

    The other arguments are those of `LazyAdam`. See Sutskever et al., "On the importance of
    initialization and momentum in deep learning" (ICML 2013).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyMomentum(table.parameters())
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        momentum: The decay rate of `a`.
        nesterov: Look one step ahead.
    """

    rule_type = spec.Momentum

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0.9,
        nesterov: bool = False,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyQHM(LazyOptimizer):
    """Quasi-hyperbolic momentum on the listed rows: a mix of the gradient and its average.

        a = momentum a + g
        w -= lr ((1 - nu) g + nu (1 - momentum) a)

    The other arguments are those of `LazyAdam`. See Ma and Yarats, "Quasi-hyperbolic momentum and
    Adam for deep learning" (arXiv:1810.06801).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyQHM(table.parameters())
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        momentum: The decay rate of `a`.
        nu: The share of the average in the mix.
    """

    rule_type = spec.QHM

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0.999,
        nu: float = 0.7,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyAdagrad(LazyOptimizer):
    """Adagrad on the listed rows.

        s += g^2
        w -= lr g / (sqrt(s) + eps)

    The other arguments are those of `LazyAdam`. See Duchi et al., "Adaptive Subgradient Methods for
    Online Learning and Stochastic Optimization" (JMLR 2011).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyAdagrad(table.parameters())
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        initial_accumulator_value: Where `s` starts.
        rowwise: Keep one `s` per row, from the mean of `g^2`, as FBGEMM does.
    """

    rule_type = spec.Adagrad

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        *,  # torch's third argument is `lr_decay`, which must not pass for `eps`
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        initial_accumulator_value: float = 0.0,
        maximize: bool = False,
        rowwise: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        catch_up: bool = False,
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazySGD(LazyOptimizer):
    """Gradient descent on the listed rows, with no state: `w -= lr g`.

    The other arguments are those of `LazyAdam`. See Robbins and Monro, "A Stochastic Approximation
    Method" (1951).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazySGD(table.parameters())
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    Args:
        momentum: Must be zero. It holds its place in `torch.optim.SGD`: see `LazyMomentum`.
        dampening: Must be zero.
        nesterov: Must be False.
    """

    rule_type = spec.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        options = _options(locals())
        checks.no_momentum(**{x: options.pop(x) for x in ("momentum", "dampening", "nesterov")})
        super().__init__(params, options)


class LazyRMSprop(LazyOptimizer):
    """RMSprop on the listed rows. On a dense gradient, it is `torch.optim.RMSprop`.

        v = alpha v + (1 - alpha) g^2
        c = alpha c + (1 - alpha) g          # if `centered`, and otherwise zero
        a = momentum a + g / (sqrt(v - c^2) + eps)
        w -= lr a

    With `eps_mode="tensorflow"` it is Keras's, which puts `eps` under the root and `lr` into `a`.
    With `rowwise=True` and no momentum, its whole state is one number for each row. See Graves,
    "Generating Sequences With Recurrent Neural Networks" (arXiv:1308.0850).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyRMSprop(table.parameters(), rowwise=True)
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    The other arguments are those of `LazyAdam`.

    Args:
        alpha: The decay rate of `v` and `c`.
        momentum: The decay rate of `a`.
        centered: Divide by the gradient's deviation from its mean.
    """

    rule_type = spec.RMSprop

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        eps_mode: str = "torch",
        rowwise: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyFtrl(LazyOptimizer):
    """FTRL-Proximal on the listed rows, with the defaults of Keras's. `l1` gives exact zeros.

        z += g + 2 l2_shrinkage w - (sqrt(n + g^2) - sqrt(n)) / lr * w
        n += g^2
        w = 0 if |z| <= l1, and otherwise (sign(z) l1 - z) / ((sqrt(n) + beta) / lr + 2 l2)

    `n` starts at `initial_accumulator_value`, and `lr_power` must be -0.5. See McMahan et al.,
    "Ad Click Prediction: a View from the Trenches" (KDD 2013).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyFtrl(table.parameters(), lr=0.1, l1=0.01)
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    The other arguments are those of `LazyAdam`. There is no catch-up.

    Args:
        l1: The L1 penalty.
        l2: The L2 penalty.
        l2_shrinkage: An L2 penalty that enters through the gradient.
        beta: Added to `sqrt(n)`, to temper the first steps.
    """

    rule_type = spec.Ftrl

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-3,
        *,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1: float = 0.0,
        l2: float = 0.0,
        l2_shrinkage: float = 0.0,
        beta: float = 0.0,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))


class LazyLion(LazyOptimizer):
    """Lion on the listed rows, with the paper's defaults, so its weight decay is decoupled.

        w -= lr sign(b1 m + (1 - b1) g)
        m = b2 m + (1 - b2) g

    See Chen et al., "Symbolic Discovery of Optimization Algorithms" (arXiv:2302.06675).

    >>> table = torch.nn.Embedding(1000, 8, sparse=True)
    >>> optimizer = LazyLion(table.parameters(), lr=1e-4)
    >>> table(torch.tensor([3, 3, 7])).sum().backward()
    >>> optimizer.step()

    The arguments are those of `LazyAdam`. There is no catch-up.
    """

    rule_type = spec.Lion

    def __init__(
        self,
        params: ParamsT,
        lr: float | torch.Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        decoupled_weight_decay: bool = True,
        maximize: bool = False,
        catch_up: bool = False,
        state_dtype: torch.dtype | None = None,
        seed: int = 0,
        kernel: str = "auto",
        auto_sparse: bool = False,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
        state_dir: Folder = None,
    ) -> None:
        super().__init__(params, _options(locals()))
