"""What every rule has in common, whether it is ours or a user's."""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from dualadam.spec import checks, stages
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.namespace import Formula, NumPy, bind
from dualadam.spec.plan import (
    MOST_BUFFERS,
    MOST_COEFFICIENTS,
    Coefficients,
    Plan,
    Slot,
    compute_dtype,
    make_plan,
)
from dualadam.spec.reading import Reading, Readings
from dualadam.spec.replay import SMALLEST_EPSILON, Replay

TABLE_DTYPES = ("float32", "float64", "bfloat16", "float16")
# These say how state is kept, so an optimizer that loads state holds on to its own.
STORAGE_OPTIONS = ("state_dtype", "rowwise", "bias_correction", "catch_up")


def option(default: object, check: Callable[..., object], *limits: object) -> Any:
    """A field of a rule, which `check(name, value, *limits)` validates."""
    return field(default=default, metadata={"check": check, "limits": limits})


class Moment(NamedTuple):
    """One array of state that a rule keeps for each parameter.

    >>> Moment("exp_avg_sq", can_be_rowwise=True).initial
    0

    Attributes:
        name: Its key in the optimizer's state.
        signed: False for a size, such as an average of squares.
        can_be_rowwise: Whether to keep one number for each row, if the rule's `rowwise` is true.
            The gradient may then reach it only through `square`.
        initial: The value that it starts with.
        starts_from: The moment to copy, when loading state that lacks this one.
    """

    name: str
    signed: bool = True
    can_be_rowwise: bool = False
    initial: float = 0
    starts_from: str | None = None


@dataclass(frozen=True, kw_only=True)
class Rule:
    """An update rule, from which `optimizer_for` makes an optimizer class in either backend.

    A subclass is a frozen dataclass. Its fields are its options, besides the learning rate, weight
    decay and the others that all optimizers share. It defines `formula`, `moments` and `scalars`.

    >>> import dataclasses
    >>> from dualadam import Rule, xp
    >>> def clipped(weight, grad, square, moments, coefficients):
    ...     lr, limit = coefficients
    ...     return weight - lr * xp.maximum(xp.minimum(grad, limit), -limit), ()
    >>> @dataclasses.dataclass(frozen=True)
    ... class ClippedSGD(Rule):
    ...     limit: float = 1.0
    ...     def formula(self):
    ...         return clipped
    ...     def moments(self):
    ...         return ()
    ...     def scalars(self, lr):
    ...         return lr, self.limit
    """

    name: ClassVar[str]  # in neutral files. By default it is the class's
    # If the coefficients depend on the step's number, `debias(step, scalars)` gives them.
    debias: ClassVar[Formula | None] = None
    # Whether steps may have been taken before the slots were needed, so that state can lack them.
    makes_slots_late: ClassVar[bool] = False
    replay_type: ClassVar[type[Replay]] = Replay
    _readings: ClassVar[Readings | None] = None  # see `pinned`

    weight_decay: float = option(0.0, checks.number, "[0, inf)")
    decoupled_weight_decay: bool = option(False, checks.flag)
    maximize: bool = option(False, checks.flag)
    # float16 is left out because squared gradients underflow in it.
    state_dtype: str | None = option(None, checks.choice, (None, "float32", "float64", "bfloat16"))
    seed: int = option(0, checks.seed)
    catch_up: bool = option(False, checks.flag)

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @classmethod
    def pinned(cls) -> type[Self]:
        """The class for one optimizer, whose formulas keep the constants that they first read."""
        if cls._is_ours():
            return cls
        attributes = {"name": cls.name, "__module__": cls.__module__, "_readings": Readings()}
        return type(cls.__name__, (cls,), attributes)

    @classmethod
    def _is_ours(cls) -> bool:
        return cls.__module__.startswith(f"{__package__}.")

    @functools.cached_property
    def _reading(self) -> Reading | None:
        """What executors run for a user's rule. Our own formulas run as they are written."""
        return None if self._is_ours() else (self._readings or Readings()).of(self)

    def read_formulas(self) -> None:
        """Read them now, and not when they are first needed. This raises if they are malformed."""
        _ = self._reading

    @property
    def _debias(self) -> Formula | None:
        return self._reading.functions[1] if self._reading else type(self).debias

    def formula(self) -> Formula:
        """The function `update(weight, grad, square, moments, coefficients) -> weight, moments`.

        `square` is `grad * grad`, or its mean over the row if a moment is row-wise.
        """
        raise NotImplementedError

    def moments(self) -> tuple[Moment, ...]:
        """The state that the update takes and returns, in order."""
        raise NotImplementedError

    def scalars(self, lr: float) -> tuple[float, ...]:
        """The update's coefficients at this learning rate, or those of `debias` if there is one.

        For `capturable=True`, each must be either constant or proportional to `lr`.
        """
        raise NotImplementedError

    def _closed_form(self) -> IdleSteps | None:
        """How rows catch up without L2 decay, if the rule has a cheaper way than replay."""
        return None

    def idle_steps(self) -> IdleSteps:
        """How rows are caught up."""
        closed_form = None if self.has_l2_decay else self._closed_form()
        return closed_form or self.replay()

    def replay(self, penalized: bool = False) -> Replay:
        """Catch-up by replay, for steps with or without a penalty in the loss."""
        # Weight decay takes two coefficients, and so does a penalty.
        coefficient_count = self._coefficient_count + (4 if penalized else 2)
        counts = 1 + len(self.moments()), coefficient_count
        exact = self.replay_type is Replay or getattr(self, "eps", 0) < SMALLEST_EPSILON
        if penalized or self.replay_type is Replay:
            return Replay(self._decay, *counts, (), exact)
        watched = self.has_l2_decay, *(moment.signed for moment in self.moments())
        return self.replay_type(self._decay, *counts, watched, exact)

    def undoing(self, update: tuple[float, ...]) -> tuple[float, ...] | None:
        """The coefficients with which the update, on a zero gradient, takes its last move back.

        There are such only if that move follows from the new state alone.
        """
        return None

    def at_first_step(self, coefficients: Coefficients) -> Coefficients:
        """A step's coefficients for a parameter that has no state yet."""
        return coefficients

    @property
    def history_key(self) -> object:
        """The options that all the steps of one catch-up history must share."""
        return None

    def without_idle_state(self) -> "Rule":
        """A rule with the same result, and no slot that this one's options leave unused."""
        return self

    def without_unread_moments(self) -> "Rule":
        """A rule with the same result, and no moment that this one writes but never reads.

        Other options would read it, so a run that takes that rule cannot change to them.
        """
        return self

    @functools.cached_property
    def unread_moments(self) -> frozenset[str]:
        """The names of those that `without_unread_moments` lacks."""
        kept = {moment.name for moment in self.without_unread_moments().moments()}
        return frozenset(moment.name for moment in self.moments()) - kept

    def __post_init__(self) -> None:
        for each in fields(self):
            value = getattr(self, each.name)
            default = each.default
            if check := each.metadata.get("check"):
                value = check(each.name, value, *each.metadata["limits"])
            elif isinstance(default, bool):
                value = checks.flag(each.name, value)
            elif isinstance(default, float):
                value = checks.number(each.name, value, "(-inf, inf)")
            object.__setattr__(self, each.name, value)
        if self.catch_up and self._counts_rows:
            problem = (
                'does not go with bias_correction="row", since it counts every step. Drop one.'
            )
            raise checks.HyperparameterError("catch_up", problem)

    @property
    def needs_step_count(self) -> bool:
        """Whether state without a step count is incomplete. torch's SGD keeps none."""
        return type(self).debias is not None

    @property
    def has_l2_decay(self) -> bool:
        return bool(self.weight_decay) and not self.decoupled_weight_decay

    @property
    def _decay(self) -> Formula:
        decay = stages.decoupled_decay if self.decoupled_weight_decay else stages.l2_decay
        return decay if self.weight_decay else stages.no_decay

    @property
    def _coefficient_count(self) -> int:
        if self._reading:
            return self._reading.coefficient_count
        debias = type(self).debias
        scalars = self.scalars(1.0)
        return len(debias(1, scalars) if debias else scalars)

    @property
    def _rowwise(self) -> bool:
        return getattr(self, "rowwise", False)

    @property
    def _counts_rows(self) -> bool:
        return getattr(self, "bias_correction", None) == "row"

    def with_arrays(self, log: Callable[..., object], options: Mapping[str, object]) -> "Rule":
        """For `coefficients`: a copy with float64 arrays for some options, and their `log`."""
        rule = copy.copy(self)
        vars(rule).clear()  # This drops the cached properties.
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
        update = self._reading.update.function if self._reading else self.formula()
        debias = None
        count = self._coefficient_count
        if self._counts_rows and rank >= 1:
            debias = self._debias
            count = len(self.scalars(1.0))
        # The weight is a buffer too, and weight decay and a penalty take two coefficients each.
        if len(moments) >= MOST_BUFFERS or count > MOST_COEFFICIENTS - 4:
            raise TypeError(
                f"The rule {self.name} has {len(moments)} moments and {count} coefficients, but "
                f"there is room for {MOST_BUFFERS - 1} and {MOST_COEFFICIENTS - 4}. Merge some."
            )
        if self._reading:
            self._reading.check_extents(tuple(x.per_row for x in moments), debias is not None)
        return make_plan(self._decay, update, debias, dtype, moments, count)

    def biased_coefficients(self, lr: float) -> Coefficients:
        """The scalars of any step, before `debias_for` has been applied to those of the update."""
        rate = lr * self.weight_decay if self.decoupled_weight_decay else self.weight_decay
        return Coefficients((-1.0 if self.maximize else 1.0, rate), self.scalars(lr))

    def debias_for(self, plan: Plan) -> Formula:
        """The bias correction that all rows share. If they count their own steps, there is none."""
        shared = None if plan.debias else self._debias
        return shared or stages.already_debiased

    def coefficients(self, plan: Plan, lr: Any, step: Any, xp: object = math) -> Coefficients:
        """The scalars of step number `step`, from floats or from float64 scalars of `xp`."""
        decay, scalars = self.biased_coefficients(lr)
        debias = self.debias_for(plan)
        if xp is not math or not self._reading or debias is stages.already_debiased:
            return Coefficients(decay, bind(debias, xp)(step, scalars))
        # A user's `debias` may call all of `xp`, and divide by zero in a branch that it discards.
        with np.errstate(all="ignore"):
            debiased = bind(debias, NumPy)(np.float64(step), scalars)
        return Coefficients(decay, tuple(map(float, debiased)))


def check_rule_type(rule_type: object, taken: Collection[str]) -> None:
    """Raise unless an optimizer can be made of it. `taken` holds the backend's own option names."""
    if not (isinstance(rule_type, type) and issubclass(rule_type, Rule)):
        raise TypeError(f"Expected a subclass of `dualadam.Rule`, not {rule_type!r}.")

    def refuse(problem: str) -> None:
        raise TypeError(f"The rule {rule_type.__name__} {problem}.")

    for kind in rule_type.__mro__:
        if inspect.get_annotations(kind) and "__dataclass_fields__" not in vars(kind):
            refuse(f"is no dataclass. Put `@dataclass(frozen=True)` above {kind.__name__}")
    for method in ("formula", "moments", "scalars"):
        if getattr(rule_type, method) is getattr(Rule, method):
            refuse(f"has no method `{method}`. Define it")
    for each in fields(rule_type):
        if each.name in taken:
            refuse(f"has the option `{each.name}`, which its optimizer has already. Rename it")
        if each.default is MISSING:
            refuse(f"has no default for the option `{each.name}`. Give it one")
    rule = rule_type()
    names = [moment.name for moment in rule.moments()]
    if len({*names, "step"}) <= len(names):
        refuse(f'has the moments {names}. Give each a name of its own, other than "step"')
    rule.plan("float32", 2)


@dataclass(frozen=True, kw_only=True)
class TwoMoments(Rule):
    """The options that Adam and its relatives share."""

    beta1: float = option(0.9, checks.number, "[0, 1)")
    beta2: float = option(0.999, checks.number, "[0, 1)")
    # With zero, a touched row whose gradient is zero would compute 0 / 0.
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

    @functools.cached_property
    def history_key(self) -> object:
        return self.placed_eps  # a few nodes cannot span two epsilons

    @property
    def fewest_nodes(self) -> int:
        # torch's epsilon grows quickly over the first steps, which four nodes follow only to 4e-5.
        return 6 if self.eps_mode == "torch" else 4
