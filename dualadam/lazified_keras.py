"""Which stock optimizers of Keras are lazified, and the methods that they gain.

This needs nothing of the Keras backend, so the methods also work where that is switched off or has
failed to load. The backend is reached only through a function that loads it.
"""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, Protocol, TypeVar

from dualadam import notices, patching, summary, switch
from dualadam.patches import for_keras
from dualadam.text_table import TextTable

# The steps that we can match. Keras 2's Nadam computes a product of its own in each trace.
KNOWN_IN_KERAS_2 = (
    "Adam",
    "AdamW",
    "Adamax",
    "Adagrad",
    "Adadelta",
    "RMSprop",
    "SGD",
    "Ftrl",
    "Lion",
)
KNOWN = *KNOWN_IN_KERAS_2, "Nadam"

Optimizer = TypeVar("Optimizer")

_CHOICE = "_dualadam_choice"  # the attribute of an optimizer that holds its `_Choice`
_OFF = "the environment variable DUALADAM is off"
_UNINSTALLED = "`dualadam.uninstall()` was called"
_GRAPH_MODE = "TensorFlow 1's graph mode runs steps where dualadam cannot follow them"
_LEFT_ALONE = "dualadam has made it, to compare with"
_WRAPPER = "this optimizer only wraps others, so ask those"

uninstalls = 0  # how often `uninstall()` has been called


class Model(Protocol):
    """A model or a layer, of either version of Keras."""

    @property
    def built(self) -> bool: ...

    @property
    def trainable_variables(self) -> Sequence[object]: ...


class Takeover(Protocol):
    """What steps the tables of one stock optimizer."""

    def attach(self, model: Model) -> None: ...

    def detach(self) -> None: ...

    def flush(self) -> None: ...

    def report(self) -> str: ...


class Backend(Protocol):
    """dualadam's code for one version of Keras."""

    def hook(self) -> None:
        """Apply its patches, or raise."""

    def take_over(self, optimizer: object) -> Takeover:
        """This optimizer's takeover, which is the same object at each call."""


@dataclasses.dataclass(frozen=True)
class _Choice:
    """What became of a request for lazy steps. It holds until the next `uninstall()`."""

    cause: str  # why the steps are stock ones all the same, or else empty
    uninstalls: int


class Lazified:
    """The methods of a lazified optimizer. `dualadam.tf.methods` describes them in full."""

    _dualadam_version: "Version"

    def attach(self, model: Model) -> None:
        """Build the optimizer for `model`, unless it is built, and listen to the model's tables."""
        if takeover := takeover_of(self):
            takeover.attach(model)
        elif model.built:
            _build(self, model.trainable_variables)

    def detach(self) -> None:
        """Flush, and leave the model as if it had never met this optimizer. The state stays."""
        if takeover := takeover_of(self):
            takeover.detach()

    def flush(self) -> None:
        """Bring every row up to date. Any read does that by itself, if need be."""
        if takeover := takeover_of(self):
            takeover.flush()

    def report(self) -> str:
        """A table of the variables: the kind of their latest step, and why if it was not lazy."""
        if takeover := takeover_of(self):
            return takeover.report()
        cause = self._dualadam_version.cause_for(self) or _WRAPPER
        return TextTable(f"Every variable takes the stock step: {cause}.")


def _build(optimizer: object, variables: Sequence[object]) -> None:
    """A loop may count on `attach` for this, whether or not its steps are lazy."""
    from dualadam.tf._private.strategies import own_strategy

    if hasattr(optimizer, "build"):  # the legacy optimizers of Keras 2 build at each step
        with own_strategy(optimizer):
            optimizer.build(variables)


class Version:
    """The stock optimizers of one version of Keras."""

    def __init__(self, package: str) -> None:
        self.package = package
        self.backend: Backend | None = None
        self._for_all: _Choice | None = None  # what became of `install()`
        self._waiting: _Choice | None = None  # what `_for_all` is until the first optimizer is made

    def cause_for(self, optimizer: object) -> str:
        """Why this optimizer takes stock steps alone, or else an empty string."""
        if is_in_graph_mode():
            return _GRAPH_MODE
        for choice in (vars(optimizer).get(_CHOICE), self._for_all):
            if choice and choice.uninstalls == uninstalls:
                return choice.cause
        return _UNINSTALLED

    def choose(self, optimizer: object, load: Callable[[], Backend]) -> None:
        """Give this optimizer lazy steps, if that can be done."""
        vars(optimizer)[_CHOICE] = self._start(load)

    def _start(self, load: Callable[[], Backend]) -> _Choice:
        is_off = switch.is_off()
        try:
            add_methods_to_wrappers(self.package)
            if is_off:
                return _Choice(_OFF, uninstalls)
            self.backend = load()
            self.backend.hook()
        except Exception as error:
            return _Choice(notices.report_failure(error), uninstalls)
        return _Choice("", uninstalls)

    def install(self, load: Callable[[], Backend]) -> None:
        """Lazify every optimizer. A program may test an optimizer's class, so that stays."""
        methods = {**vars(Lazified), "_dualadam_version": self}
        for addition in for_keras.of(self.package, for_keras.OPTIMIZER_METHODS):
            addition.apply(methods)
        if switch.is_off() or self.backend:  # There is then no import to put off.
            self._for_all = self._start(load)
            return
        self._for_all = _Choice("no optimizer has been made since `install()`", uninstalls)
        self._waiting = self._for_all
        wrap = functools.partial(self._loading_backend_first, load)
        for replacement in for_keras.of(self.package, for_keras.NEW_OPTIMIZER):
            replacement.apply(wrap)

    def _loading_backend_first(
        self, load: Callable[[], Backend], initialise: Callable[..., None]
    ) -> Callable[..., None]:
        @functools.wraps(initialise)
        def wrapper(*args: object, **kwargs: object) -> None:
            waiting = self._waiting
            if waiting and self._for_all is waiting and waiting.uninstalls == uninstalls:
                self._for_all = self._start(load)
            initialise(*args, **kwargs)

        return wrapper


VERSIONS = {package: Version(package) for package in ("keras", "tf_keras")}


class Subclasses:
    """For each stock class, one of the same name with our methods, which files can name."""

    def __init__(self, package: str, load: Callable[[], Backend]) -> None:
        self._version = VERSIONS[package]
        self._load = load
        self._by_stock: dict[type, type] = {}

    def add(
        self, optimizers: ModuleType, names: tuple[str, ...], register: Callable[[type], object]
    ) -> None:
        for name in names:
            stock = getattr(optimizers, name)
            attributes = {
                "__module__": f"{__package__}.tf",  # saved files name this
                "__init__": self._choosing(stock.__init__),
                "_dualadam_version": self._version,
            }
            self._by_stock[stock] = type(name, (stock, Lazified), attributes)
            register(self._by_stock[stock])

    def _choosing(self, initialise: Callable[..., None]) -> Callable[..., None]:
        """The constructor, for an optimizer that comes from a file."""

        @functools.wraps(initialise)
        def wrapper(optimizer: object, *args: object, **kwargs: object) -> None:
            initialise(optimizer, *args, **kwargs)
            self._version.choose(optimizer, self._load)

        return wrapper

    def lazify(self, optimizer: Optimizer, model: Model | None) -> Optimizer:
        inner: Any = getattr(optimizer, "inner_optimizer", optimizer)
        kind = type(inner)
        if kind not in self._by_stock and not (_version_of(inner) and _steps_by_itself(inner)):
            known = ", ".join(sorted({stock.__name__ for stock in self._by_stock}))
            raise TypeError(
                f"lazify takes an instance of {known} from this version of "
                f"Keras, and cannot match {kind.__module__}.{kind.__name__}. Use one of those, or "
                "one of dualadam's optimizers with catch_up=True."
            )
        if _version_of(inner) in (None, self._version):
            self._version.choose(inner, self._load)
        inner.__class__ = self._by_stock.get(kind, kind)
        keep_methods(optimizer)
        takeover_of(inner)  # If it is built, this starts to listen to its tables.
        if model is not None and model.built and model.trainable_variables:
            inner.attach(model)
        return optimizer


def is_in_graph_mode() -> bool:
    """As it is after `disable_eager_execution()`, within a `tf.Graph` and in an estimator."""
    return not sys.modules["tensorflow"].compat.v1.executing_eagerly_outside_functions()


def leave_alone(optimizer: object) -> None:
    """Keep this optimizer's steps stock ones, even under `install()`."""
    vars(optimizer)[_CHOICE] = _Choice(_LEFT_ALONE, uninstalls)


def is_left_alone(optimizer: object) -> bool:
    choice = vars(optimizer).get(_CHOICE)
    return bool(choice and choice.cause == _LEFT_ALONE)


def _version_of(optimizer: object) -> Version | None:
    return getattr(optimizer, "_dualadam_version", None)


def _steps_by_itself(optimizer: object) -> bool:
    """Under `install()`, wrappers and dualadam's own optimizers inherit from the stock base too."""
    names = "inner_optimizer", "optimizers", "_catches_up"
    return not any(hasattr(optimizer, name) for name in names)


def is_lazified(optimizer: object) -> bool:
    version = _version_of(optimizer)
    return bool(version and version.backend and not version.cause_for(optimizer))


def takeover_of(optimizer: object) -> Takeover | None:
    """None unless this is a stock optimizer whose tables may be lazy."""
    version = _version_of(optimizer)
    if version and is_in_graph_mode():
        summary.of_this_process().explain(f"nothing was lazy, since {_GRAPH_MODE}.")
    if not (version and version.backend and is_lazified(optimizer) and _steps_by_itself(optimizer)):
        return None
    try:
        return version.backend.take_over(optimizer)
    except Exception as error:
        vars(optimizer)[_CHOICE] = _Choice(notices.report_failure(error), uninstalls)
        return None


def add_methods_to_wrappers(package: str) -> None:
    """Under mixed_float16, `compile` puts the optimizer into a `LossScaleOptimizer` unasked."""
    for addition in for_keras.of(package, for_keras.WRAPPER_METHODS):
        addition.apply({name: passed_on(name) for name in addition.names})


def passed_on(name: str) -> property:
    """For the class of a wrapper: this method of the optimizer within it."""
    return property(operator.attrgetter(f"inner_optimizer.{name}"))


def keep_methods(wrapper: object) -> None:
    """Let a wrapper keep our methods when `uninstall()` takes them from its class."""
    inner = getattr(wrapper, "inner_optimizer", None)
    if isinstance(inner, Lazified) or hasattr(inner, "_catches_up"):
        vars(wrapper).update({name: getattr(inner, name) for name in for_keras.METHOD_NAMES})


def _count_uninstall() -> None:
    global uninstalls
    uninstalls += 1


# This is registered before the backend releases its tables, so each optimizer is stock by then.
patching.before_undoing(_count_uninstall)
