"""The private interfaces that the stock optimizers of both versions of Keras share."""

import functools
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, ClassVar, Protocol

import numpy as np
import tensorflow as tf

from dualadam.tf._private.internals import Optimizer, Pair, Raw, Scalar, Variable

# The attributes that hold lists of slots, in the order of the rules' moments.
_SLOTS = (
    *("_momentums", "_velocities", "_velocity_hats", "_m", "_u", "_accumulators", "_linears"),
    *("momentums", "_accumulated_grads", "_accumulated_delta_vars"),
)
_SLOTS_OF_RMSPROP = "_velocities", "_average_gradients", "_momentums"

_OPTION_TYPES = int, float, str, type(None), np.generic, tf.Variable, FunctionType

_within_our_wrappers: "weakref.WeakKeyDictionary[object, object]" = weakref.WeakKeyDictionary()


class StockOptimizer:
    """What a takeover needs of a stock optimizer. There is a subclass for each base class."""

    base: ClassVar[type]
    known: ClassVar[dict[str, type]]  # the classes whose step is one of our rules
    step_methods: ClassVar[Sequence[str]]  # all that shape that step
    is_keras_3 = False
    has_weight_decay = True
    rounds_betas = True  # whether it rounds them to float32 in the bias correction alone

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def kind(self) -> str | None:
        """The name of the known class whose very code it steps with, if there is one."""
        own = [getattr(getattr(self.optimizer, x), "__func__", None) for x in self.step_methods]
        for name, kind in self.known.items():
            if own == [getattr(kind, x) for x in self.step_methods] and self._is_unpatched(kind):
                return name
        return None

    def parts_of_step(self) -> list[object]:
        """The optimizer's methods and options. While these are the same objects, so is its step."""
        classes = type(self.optimizer).__mro__
        owners = [vars(self.optimizer), *map(vars, classes)]
        methods = [owner[name] for owner in owners for name in self.step_methods if name in owner]
        return [*methods, *(x for x in owners[0].values() if isinstance(x, _OPTION_TYPES))]

    def _is_unpatched(self, kind: type) -> bool:
        package = self.base.__module__.partition(".")[0]
        methods = ((x, vars(each).get(x)) for each in kind.__mro__ for x in self.step_methods)
        return all(_origin(method) == (package, name) for name, method in methods if method)

    def option(self, name: str) -> Any:
        return getattr(self.optimizer, name, None)

    def defaults(self, kind: str) -> dict[str, object]:
        """Each option that the constructors of a known class name, and its default."""
        classes = (x for x in reversed(self.known[kind].__mro__) if "__init__" in vars(x))
        signatures = (inspect.signature(vars(x)["__init__"]) for x in classes)
        parameters = (each for x in signatures for each in x.parameters.values())
        return {x.name: x.default for x in parameters if x.default is not x.empty}

    def strategy(self) -> tf.distribute.Strategy:
        return self.optimizer._distribution_strategy or tf.distribute.get_strategy()

    def rate(self) -> Scalar:
        return self.optimizer.learning_rate

    def taken(self) -> Scalar:
        return self.optimizer.iterations

    def live_options(self, kind: str) -> Mapping[str, Scalar]:
        """The rule's options that change from step to step."""
        return {"momentum_product": self.optimizer._u_product} if kind == "Nadam" else {}

    def step_alone(self, grad: Raw, variable: Variable, rate: Scalar) -> None:
        """The stock decay and update of one variable that has no replicas."""
        raise NotImplementedError

    def is_built(self) -> bool:
        raise NotImplementedError

    def built_for(self) -> Sequence[Variable]:
        """The variables that it was built for, if it keeps them."""
        return ()

    def decays(self, variable: Variable) -> bool:
        return bool(self.optimizer._use_weight_decay(variable))

    def set_exclusions(self, decays: Sequence[tuple[Variable, bool]]) -> None:
        """Say of some variables whether they decay. Keras allows that only before it builds."""
        raise NotImplementedError

    def has_momentum(self) -> bool:
        return bool(self.optimizer.momentum)

    def position(self, variable: Variable) -> int | None:
        """Its place in the optimizer's lists of slots, if it has one."""
        raise NotImplementedError

    def trains(self, variable: Variable) -> bool:
        return self.position(variable) is not None

    def slots(self, variable: Variable) -> list[Variable]:
        """In the order of the rule's moments."""
        names = _SLOTS_OF_RMSPROP if self.kind == "RMSprop" else _SLOTS
        lists = (getattr(self.optimizer, name, None) for name in names)
        return [slots[self.position(variable)] for slots in lists if slots]

    @staticmethod
    def new_variable(value: np.ndarray) -> Variable:
        """One of the kind that its models have."""
        return tf.Variable(value)

    def build(self, variables: Sequence[Variable]) -> None:
        self.optimizer.build(list(variables))


def wrapping(stock: Callable[..., object]) -> Callable[[Callable[..., object]], object]:
    """Decorates our wrapper of a stock method. AutoGraph leaves Keras's own code alone too."""

    def decorate(wrapper: Callable[..., object]) -> object:
        decorated = tf.autograph.experimental.do_not_convert(functools.wraps(stock)(wrapper))
        _within_our_wrappers[decorated] = stock
        return decorated

    return decorate


def _origin(method: object) -> tuple[str, str] | None:
    """The package that a method was written in, and its name there. No decorator can copy them."""
    if not isinstance(method, FunctionType):
        return None
    if method in _within_our_wrappers:
        return _origin(_within_our_wrappers[method])
    return method.__globals__.get("__name__", "").partition(".")[0], method.__code__.co_name


class TakingOver(Protocol):
    """What the patches of a stock optimizer need of `dualadam.tf.takeover.Takeover`."""

    def add_variables(self, variables: Sequence[Variable]) -> None: ...

    def may_take(self, variable: Variable) -> bool: ...

    def can_match(self) -> bool: ...

    def take(
        self,
        pairs: Sequence[Pair],
        rate: "Scalar | None" = None,
        *,
        is_reduced: bool,
        is_summed: bool = False,
    ) -> list[Pair]: ...


class FindTakeover(Protocol):
    def __call__(self, optimizer: Optimizer, /) -> TakingOver | None: ...
