"""Changing a framework from outside, in a way that can be checked and undone.

A *patch* is one such change. `dualadam.patches` declares them all, each with its reason. The
feature that needs a patch supplies the new code, and applies it when that feature is first used.
Before a patch is applied, its *probe* checks that the framework still looks as we expect.
"""

import abc
import dataclasses
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Mapping
from typing import Any

Undo = Callable[[], None]

_lock = threading.RLock()
_applied: dict["Patch", Undo] = {}  # in the order in which they were applied
_covered: dict["Patch", tuple[object, Undo]] = {}  # for a wrapper that stayed: what it wraps
_before_undoing: list[Callable[[], None]] = []


class MismatchError(RuntimeError):
    """The framework is not as dualadam expects. The message names the part that differs."""


def resolve(target: str) -> Any:
    """The object at a path such as "torch.nn:Module.state_dict". A name with "()" is called."""
    module, _, names = target.partition(":")
    try:
        found = importlib.import_module(module)
        for name in filter(None, names.split(".")):
            found = getattr(found, name.removesuffix("()"))
            if name.endswith("()"):
                found = found()
    except (ImportError, AttributeError) as error:
        raise MismatchError(f"`{target.replace(':', '.')}` does not exist") from error
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class Patch(abc.ABC):
    """One change to a framework. Applying it again does nothing."""

    target: str  # as `resolve` takes it
    reason: str

    @abc.abstractmethod
    def probe(self) -> None:
        """Raise `MismatchError` unless the patch fits this release of the framework."""

    @property
    def is_applied(self) -> bool:
        return self in _applied

    def _apply_once(self, change: Callable[[], Undo]) -> None:
        if self in _applied:
            return
        self.probe()  # outside the lock, since it may import
        with _lock:
            if self not in _applied:
                _applied[self] = change()


@dataclasses.dataclass(frozen=True, eq=False)
class Replacement(Patch):
    """Puts a wrapper in the place of a function or a method.

    The wrapper must act as the stock function does wherever dualadam has no part, since it stays in
    use after the undoing if the program has kept it or wrapped it in turn.
    """

    parameters: tuple[str, ...] = ()  # those of the stock function that the wrapper relies on
    is_imported_by_name: bool = False  # whether modules hold it too, after `from ... import`
    earlier_target: str = ""  # where older releases of the framework have the function

    def _present_target(self) -> str:
        try:
            resolve(self.target)
        except MismatchError:
            if not self.earlier_target:
                raise
            return self.earlier_target
        return self.target

    def probe(self) -> None:
        stock = resolve(self._present_target())
        if not callable(stock):
            raise MismatchError(f"`{self.target}` is not a function")
        if not self.parameters:
            return
        found = inspect.signature(stock).parameters
        if any(each.kind is each.VAR_POSITIONAL for each in found.values()):
            return  # another library has wrapped it, and hides its parameters
        if missing := [name for name in self.parameters if name not in found]:
            raise MismatchError(f"`{self.target}` takes no `{missing[0]}`")

    def apply(self, wrap: Callable[[Any], Any]) -> None:
        """Replace the stock function by `wrap(stock)`."""
        self._apply_once(functools.partial(self._replace, wrap))

    def withdraw(self) -> None:
        """Put the stock function back, until this is applied again."""
        with _lock:
            undo = _applied.pop(self, None)
            if undo:
                undo()

    def _replace(self, wrap: Callable[[Any], Any]) -> Undo:
        module, _, path = self._present_target().partition(":")
        owner_path, _, name = path.rpartition(".")
        owner = resolve(f"{module}:{owner_path}")
        stock = getattr(owner, name)
        if self in _covered:
            uncovered, earlier_undo = _covered.pop(self)
            if stock is not uncovered:
                return earlier_undo  # our wrapper is still in use, and must not run twice
        own_entry = vars(owner).get(name)  # None if the method is inherited
        wrapper = wrap(stock)
        setattr(owner, name, wrapper)
        if self.is_imported_by_name:
            _rebind_in_all_modules(name, stock, wrapper)

        def undo() -> None:
            if self.is_imported_by_name:
                _rebind_in_all_modules(name, wrapper, stock)
            if vars(owner).get(name) is not wrapper:
                # Restoring the stock function would also remove the patch that came after ours.
                _covered[self] = stock, undo
            elif own_entry is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own_entry)

        return undo


def _rebind_in_all_modules(name: str, old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), type(sys)):
            # In the usual way, reading `__dict__` would load a module that is imported lazily.
            names = object.__getattribute__(module, "__dict__")
            if names.get(name) is old:
                names[name] = new


@dataclasses.dataclass(frozen=True, eq=False)
class Addition(Patch):
    """Gives a class attributes that it lacks."""

    names: tuple[str, ...]

    def probe(self) -> None:
        owner = resolve(self.target)
        if not self.is_applied:
            for name in self.names:
                if name in vars(owner):
                    raise MismatchError(f"`{self.target}` has a `{name}` of its own")

    def apply(self, values: Mapping[str, object]) -> None:
        """`values` has an entry for each of the names."""
        self._apply_once(functools.partial(self._add, values))

    def _add(self, values: Mapping[str, object]) -> Undo:
        owner = resolve(self.target)
        for name in self.names:
            setattr(owner, name, values[name])

        def undo() -> None:
            for name in self.names:
                if vars(owner).get(name) is values[name]:
                    delattr(owner, name)

        return undo


@dataclasses.dataclass(frozen=True, eq=False)
class Registration(Patch):
    """Makes an entry in one of the framework's registries, such as a kernel of an operator."""

    def probe(self) -> None:
        resolve(self.target)

    def apply(self, register: Callable[[Any], Undo]) -> None:
        """`register(target)` makes the entry, and returns the function that removes it."""
        self._apply_once(lambda: register(resolve(self.target)))


def applied() -> list[Patch]:
    return list(_applied)


def before_undoing(release: Callable[[], None], first: bool = False) -> None:
    """Name a backend's function that makes its tables plain, so that they need no patch.

    One that may refuse must come `first`, so that nothing has changed when it raises.
    """
    if release not in _before_undoing:
        _before_undoing.insert(0 if first else len(_before_undoing), release)


def undo_all() -> None:
    for release in list(_before_undoing):
        release()
    with _lock:
        while _applied:
            _, undo = _applied.popitem()
            undo()
