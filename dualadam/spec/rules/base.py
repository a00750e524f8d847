"""What every rule has in common.

A rule's *update* is a formula (see `namespace`) of the form

    update(weight, grad, square, moments, coefficients) -> weight, moments

where `square` is `grad * grad`, or its mean over the row if a moment is row-wise.
"""

import copy
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from dualadam.spec import checks, stages
from dualadam.spec.catch_up import Coasting
from dualadam.spec.namespace import Formula, bind
from dualadam.spec.plan import Coefficients, Plan, Slot, compute_dtype, make_plan

TABLE_DTYPES = ("float32", "float64", "bfloat16", "float16")
# These say how state is kept, so an optimizer that loads state holds on to its own.
STORAGE_OPTIONS = ("state_dtype", "rowwise", "bias_correction", "catch_up")


def option(default: Any, check: Callable[..., Any], *limits: Any) -> Any:
    """A field of a rule, which `check(name, value, *limits)` validates."""
    return field(default=default, metadata={"check": check, "limits": limits})


class Moment(NamedTuple):
    """A slot that an update takes."""

    name: str
    signed: bool = True  # false for a size, such as an average of squares
    can_be_rowwise: bool = False  # true if the gradient reaches it only through `square`
    initial: float = 0
    starts_from: str | None = None  # the slot to copy, when loading state that lacks this one


@dataclass(frozen=True, kw_only=True)
class Rule:
    """Validated hyperparameters, all but the learning rate, which is given at each step."""

    name: ClassVar[str]
    # For a rule with a bias to correct: `debias(step, scalars)` gives the update's coefficients.
    debias: ClassVar[Formula | None] = None
    # Whether steps may have been taken before the slots were needed, so that state can lack them.
    makes_slots_late: ClassVar[bool] = False

    weight_decay: float = option(0.0, checks.number, "[0, inf)")
    decoupled_weight_decay: bool = option(False, checks.flag)
    maximize: bool = option(False, checks.flag)
    # float16 is left out because squared gradients underflow in it.
    state_dtype: str | None = option(None, checks.choice, (None, "float32", "float64", "bfloat16"))
    seed: int = option(0, checks.seed)
    catch_up: bool = option(False, checks.flag)

    def formula(self) -> Formula:
        """The update."""
        raise NotImplementedError

    def moments(self) -> tuple[Moment, ...]:
        """The slots that the update takes, in order."""
        raise NotImplementedError

    def scalars(self, lr: Any) -> tuple[Any, ...]:
        """The coefficients of `debias`, or of the update if the rule has no bias to correct.

        Each is either constant or proportional to `lr`, so that a device can apply a new rate.
        """
        raise NotImplementedError

    def coasting(self) -> Coasting:
        """How rows are caught up. A rule that does not say refuses `catch_up`."""
        problem = f"is not available for the rule {self.name!r}. Leave it at False."
        raise checks.HyperparameterError("catch_up", problem)

    @property
    def history_key(self) -> Any:
        """The options that all the steps of one catch-up history must share."""
        return None

    def without_idle_state(self) -> "Rule":
        """A rule with the same result, and no slot that this one's options leave unused."""
        return self

    def __post_init__(self) -> None:
        for each in fields(self):
            check, limits = each.metadata["check"], each.metadata["limits"]
            object.__setattr__(self, each.name, check(each.name, getattr(self, each.name), *limits))
        if self.catch_up:
            self._check_catch_up()

    def _check_catch_up(self) -> None:
        conflicts = {
            "rowwise=True, which no dense optimizer has. Drop one": self._rowwise,
            'bias_correction="row", since a dense optimizer counts every step. Drop one': (
                self._counts_rows
            ),
            "bfloat16 state, which is too coarse. Drop one": self.state_dtype == "bfloat16",
        }
        for conflict, present in conflicts.items():
            if present:
                raise checks.HyperparameterError("catch_up", f"does not go with {conflict}.")
        self.coasting()

    @property
    def has_l2_decay(self) -> bool:
        return bool(self.weight_decay) and not self.decoupled_weight_decay

    def check_rows_can_rest(self) -> None:
        """For a front end that cannot answer L2 decay under `catch_up` with dense steps."""
        if self.catch_up and self.has_l2_decay:
            raise checks.HyperparameterError(
                "catch_up",
                "does not go with L2 weight decay, which gives every row a gradient at every step. "
                "Pass decoupled_weight_decay=True.",
            )

    @property
    def _rowwise(self) -> bool:
        return getattr(self, "rowwise", False)

    @property
    def _counts_rows(self) -> bool:
        return getattr(self, "bias_correction", None) == "row"

    def with_arrays(self, log: Callable[[Any], Any], options: Mapping[str, Any]) -> "Rule":
        """For `coefficients`: a copy with float64 arrays for some options, and their `log`."""
        rule = copy.copy(self)
        vars(rule).clear()  # of cached properties
        vars(rule).update({x.name: getattr(self, x.name) for x in fields(self)}, **options, log=log)
        return rule

    @staticmethod
    def log(x: float) -> float:
        return math.log(x) if x else -math.inf

    def initial_value(self, slot: Slot) -> float:
        return next((moment.initial for moment in self.moments() if moment.name == slot.name), 0)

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
        moments = tuple(
            # One number a row costs little, so it keeps full precision.
            Slot(moment.name, compute, per_row=True)
            if self._rowwise and rank >= 2 and moment.can_be_rowwise
            else Slot(moment.name, state_dtype)
            for moment in self.moments()
        )
        decay = stages.decoupled_decay if self.decoupled_weight_decay else stages.l2_decay
        debias, scalars = type(self).debias, self.scalars(0.0)
        per_row_debias = debias if self._counts_rows and rank >= 1 else None
        return make_plan(
            decay if self.weight_decay else stages.no_decay,
            self.formula(),
            per_row_debias,
            dtype,
            moments,
            len(debias(1, scalars) if debias and not per_row_debias else scalars),
        )

    def biased_coefficients(self, lr: Any) -> Coefficients:
        """The scalars of any step, before `debias_for` has been applied to those of the update."""
        rate = lr * self.weight_decay if self.decoupled_weight_decay else self.weight_decay
        return Coefficients((-1.0 if self.maximize else 1.0, rate), self.scalars(lr))

    def debias_for(self, plan: Plan) -> Formula:
        """The bias correction that all rows share. If they count their own steps, there is none."""
        return (not plan.debias and type(self).debias) or stages.already_debiased

    def coefficients(self, plan: Plan, lr: Any, step: Any, xp: Any = math) -> Coefficients:
        """The scalars of step number `step`, from floats or from float64 scalars of `xp`."""
        decay, scalars = self.biased_coefficients(lr)
        return Coefficients(decay, bind(self.debias_for(plan), xp)(step, scalars))


@dataclass(frozen=True, kw_only=True)
class TwoMoments(Rule):
    """The options that Adam and its relatives share."""

    beta1: float = option(0.9, checks.number, "[0, 1)")
    beta2: float = option(0.999, checks.number, "[0, 1)")
    # With zero, a listed row whose gradient is zero would compute 0 / 0.
    eps: float = option(1e-8, checks.number, "(0, inf)")
    eps_mode: str = option("tensorflow", checks.choice, ("tensorflow", "torch"))
    bias_correction: str = option("global", checks.choice, ("global", "row"))

    @functools.cached_property
    def log_betas(self) -> tuple[float, ...]:
        return self.log(self.beta1), self.log(self.beta2)

    @functools.cached_property
    def placed_eps(self) -> tuple[float, float]:
        """Epsilon in TensorFlow's place and in torch's. One of them is zero."""
        return (0.0, self.eps) if self.eps_mode == "torch" else (self.eps, 0.0)

    @property
    def history_key(self) -> Any:
        return self.placed_eps  # a few nodes cannot span two epsilons

    @property
    def fewest_nodes(self) -> int:
        # torch's epsilon grows quickly over the first steps, which four nodes follow only to 4e-5.
        return 6 if self.eps_mode == "torch" else 4
