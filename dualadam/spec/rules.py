"""The rules: their hyperparameters, their state and the scalars of each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from dualadam.spec import checks, formulas
from dualadam.spec.namespace import Formula, bind
from dualadam.spec.plan import Coefficients, Plan, Slot, compute_dtype, make_plan

TABLE_DTYPES = ("float32", "float64", "bfloat16", "float16")
# These say how state is kept, so an optimizer that loads state holds on to its own.
LAYOUT_OPTIONS = ("state_dtype", "rowwise", "bias_correction", "catch_up")
_SUMS_OF_SQUARES = ("exp_avg_sq", "max_exp_avg_sq", "sum")  # the slots that can be row-wise


def _option(default: Any, check: Callable[..., Any], *limits: Any) -> Any:
    return field(default=default, metadata={"check": check, "limits": limits})


def _log(beta: float) -> float:
    return math.log(beta) if beta else -math.inf


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Validated hyperparameters, all but the learning rate, which is given at each step."""

    name: ClassVar[str]
    debias: ClassVar[Formula | None] = None

    weight_decay: float = _option(0.0, checks.number, "[0, inf)")
    decoupled_weight_decay: bool = _option(False, checks.flag)
    maximize: bool = _option(False, checks.flag)
    # float16 is left out because squared gradients underflow in it.
    state_dtype: str | None = _option(None, checks.choice, (None, "float32", "float64", "bfloat16"))
    seed: int = _option(0, checks.seed)

    def __post_init__(self) -> None:
        for option in fields(self):
            check, limits = option.metadata["check"], option.metadata["limits"]
            value = check(option.name, getattr(self, option.name), *limits)
            object.__setattr__(self, option.name, value)

    def formula(self) -> tuple[Formula, tuple[str, ...]]:
        """The update, and the names of the slots that it takes."""
        raise NotImplementedError

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        """The coefficients of `debias`, or of the update if the rule has no bias to correct."""
        raise NotImplementedError

    def initial_value(self, slot: Slot) -> float:
        return 0

    def plan(self, dtype: str, rank: int) -> Plan:
        """What to run on a table of this dtype and number of dimensions."""
        if dtype not in TABLE_DTYPES:
            raise TypeError(
                f"Lazy optimizers train {', '.join(TABLE_DTYPES)} parameters, not {dtype}. "
                "Convert the parameter, or leave it out of the optimizer."
            )
        compute = compute_dtype(dtype)
        state_dtype = self.state_dtype or compute
        if compute_dtype(state_dtype) != compute:
            raise checks.HyperparameterError(
                "state_dtype",
                f"is {state_dtype}, but float64 tables and float64 state only go together, and "
                f"this table is {dtype}. Leave it at None.",
            )
        update, names = self.formula()
        rowwise = getattr(self, "rowwise", False) and rank >= 2
        counts_rows = getattr(self, "bias_correction", None) == "row" and rank >= 1
        moments = tuple(
            # One number a row costs little, so it keeps full precision.
            Slot(name, compute, per_row=True)
            if rowwise and name in _SUMS_OF_SQUARES
            else Slot(name, state_dtype)
            for name in names
        )
        decay = formulas.decoupled_decay if self.decoupled_weight_decay else formulas.l2_decay
        return make_plan(
            decay if self.weight_decay else formulas.no_decay,
            update,
            type(self).debias if counts_rows else None,
            dtype,
            moments,
        )

    def coefficients(self, plan: Plan, lr: Any, step: Any, xp: Any = math) -> Coefficients:
        """The scalars of step number `step`, from floats or from float64 scalars of `xp`."""
        rate = lr * self.weight_decay if self.decoupled_weight_decay else self.weight_decay
        scalars = self.scalars(lr)
        if (debias := type(self).debias) and not plan.debias:
            scalars = bind(debias, xp)(step, scalars)
        return Coefficients((-1.0 if self.maximize else 1.0, rate), scalars)


@dataclass(frozen=True, kw_only=True)
class _WithMomentum(Rule):
    """A rule whose dense form keeps moving a row after its last gradient."""

    catch_up: bool = _option(False, checks.flag)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.catch_up:
            return
        from dualadam.spec.catch_up import coasting_for

        conflicts = {
            "L2 weight decay, which gives every row a gradient at every step. Pass "
            "decoupled_weight_decay=True": self.weight_decay and not self.decoupled_weight_decay,
            "rowwise=True, which no dense optimizer has. Drop one": getattr(self, "rowwise", False),
            'bias_correction="row", since a dense optimizer counts every step. Drop one': (
                getattr(self, "bias_correction", None) == "row"
            ),
            "bfloat16 state, which is too coarse. Drop one": self.state_dtype == "bfloat16",
        }
        for conflict, present in conflicts.items():
            if present:
                raise checks.HyperparameterError("catch_up", f"does not go with {conflict}.")
        coasting_for(self)

    def plan(self, dtype: str, rank: int) -> Plan:
        plan = super().plan(dtype, rank)
        if self.catch_up and plan.rounds:
            problem = f"needs float32 or float64 parameters, not {dtype}. Convert them, or drop it."
            raise checks.HyperparameterError("catch_up", problem)
        return plan


@dataclass(frozen=True, kw_only=True)
class _TwoMoments(_WithMomentum):
    beta1: float = _option(0.9, checks.number, "[0, 1)")
    beta2: float = _option(0.999, checks.number, "[0, 1)")
    # With zero, a listed row whose gradient is zero would compute 0 / 0.
    eps: float = _option(1e-8, checks.number, "(0, inf)")
    eps_mode: str = _option("tensorflow", checks.choice, ("tensorflow", "torch"))
    bias_correction: str = _option("global", checks.choice, ("global", "row"))

    def _placed_eps(self) -> tuple[float, float]:
        """Epsilon in TensorFlow's place and in torch's. One of them is zero."""
        return (0.0, self.eps) if self.eps_mode == "torch" else (self.eps, 0.0)


@dataclass(frozen=True, kw_only=True)
class Adam(_TwoMoments):
    """Adam, AdamW and AMSGrad."""

    name = "adam"
    debias = formulas.adam_debias

    amsgrad: bool = _option(False, checks.flag)
    rowwise: bool = _option(False, checks.flag)

    def formula(self) -> tuple[Formula, tuple[str, ...]]:
        if self.amsgrad:
            return formulas.amsgrad, ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return formulas.adam, ("exp_avg", "exp_avg_sq")

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        b1, b2 = self.beta1, self.beta2
        return 1 - b1, 1 - b2, _log(b1), _log(b2), *self._placed_eps(), lr


@dataclass(frozen=True, kw_only=True)
class Adamax(_TwoMoments):
    """Adam with a decaying maximum in place of the second moment."""

    name = "adamax"
    debias = formulas.adamax_debias

    def formula(self) -> tuple[Formula, tuple[str, ...]]:
        return formulas.adamax, ("exp_avg", "exp_inf")

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        outer, inner = self._placed_eps()
        return 1 - self.beta1, self.beta2, _log(self.beta1), inner, outer, lr


@dataclass(frozen=True, kw_only=True)
class _Velocity(_WithMomentum):
    momentum: float = _option(0.9, checks.number, "[0, 1)")

    def formula(self) -> tuple[Formula, tuple[str, ...]]:
        return formulas.momentum, ("momentum_buffer",)


@dataclass(frozen=True, kw_only=True)
class Momentum(_Velocity):
    """Heavy-ball and Nesterov momentum."""

    name = "momentum"

    nesterov: bool = _option(False, checks.flag)

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        mu = self.momentum
        return (mu, lr, lr * mu) if self.nesterov else (mu, 0.0, lr)


@dataclass(frozen=True, kw_only=True)
class QHM(_Velocity):
    """Quasi-hyperbolic momentum."""

    name = "qhm"

    momentum: float = _option(0.999, checks.number, "[0, 1)")
    nu: float = _option(0.7, checks.number, "[0, 1]")

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        return self.momentum, lr * (1 - self.nu), lr * (self.nu * (1 - self.momentum))


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    """Adagrad."""

    name = "adagrad"

    eps: float = _option(1e-10, checks.number, "(0, inf)")
    initial_accumulator_value: float = _option(0.0, checks.number, "[0, inf)")
    rowwise: bool = _option(False, checks.flag)

    def formula(self) -> tuple[Formula, tuple[str, ...]]:
        return formulas.adagrad, ("sum",)

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        return self.eps, lr

    def initial_value(self, slot: Slot) -> float:
        return self.initial_accumulator_value


RULES: dict[str, type[Rule]] = {rule.name: rule for rule in (Adam, Adamax, Momentum, QHM, Adagrad)}
