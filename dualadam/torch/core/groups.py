"""Param groups, read as rules of the spec."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from operator import is_, itemgetter
from typing import Any, Protocol, TypeVar

import torch

from dualadam import spec
from dualadam.kernels.choice import Kernel, kernel_from_options
from dualadam.kernels.contract.layout import dtype_name
from dualadam.spec import checks
from dualadam.spec.catch_up import IdleSteps

Group = dict[str, Any]  # a param group
RuleType = Any  # a subclass of spec.Rule, which mypy would not accept as a cache key
# The options that are not a rule's, with their defaults. `capturable` is one too, but its key is
# absent unless it is wanted, or else torch.compile would switch it on.
FRONT_END = {
    "kernel": "auto",
    "fused": None,
    "foreach": None,
    "auto_sparse": False,
    "state_dir": None,
}
_SPELLING = {"beta1": "betas[0]", "beta2": "betas[1]"}


@functools.cache
def option_names(rule_type: RuleType) -> tuple[str, ...]:
    """The keys of a group that make up a rule."""
    names = [field.name for field in dataclasses.fields(rule_type)]
    if _has_betas(rule_type):
        names[names.index("beta1") : names.index("beta2") + 1] = ["betas"]
    return tuple(names)


def _has_betas(rule_type: RuleType) -> bool:
    """Our rules follow torch in making a pair of these. A user's rule keeps its own names."""
    return rule_type in spec.RULES.values() and hasattr(rule_type, "beta1")


def to_options(rule: spec.Rule) -> dict[str, object]:
    """`rule` in the words of a group."""
    options = dataclasses.asdict(rule)
    if _has_betas(type(rule)):
        options["betas"] = options.pop("beta1"), options.pop("beta2")
    options["state_dtype"] = rule.state_dtype and getattr(torch, rule.state_dtype)
    return options


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Settings:
    """A group's options, validated. Equal options mostly give the same object."""

    declared: spec.Rule
    rule: spec.Rule  # the one that runs, which has the same result
    kernel: Kernel
    auto_sparse: bool
    state_dir: str | None
    idle_steps: IdleSteps | None  # if rows may fall behind
    kind: tuple[object, ...]  # equal for options that differ only as a schedule makes them
    # These serve a parameter that lacks the moments which the rule never reads, if it has any.
    # A stock optimizer's state is always complete, so only our own classes use them.
    lean: "Settings | None" = None


class _HasWhole(Protocol):
    whole: torch.Tensor


_T = TypeVar("_T", bound=_HasWhole)
States = Mapping[torch.Tensor, Mapping[str, object]]


def for_new_state(settings: Settings, params: Iterable[torch.Tensor], states: States) -> Settings:
    """The settings of a parameter that has no state yet. `params` are those of its group."""
    if settings.lean is None:
        return settings
    # If another has such a moment, a schedule may be passing through options that do not read it.
    unread = settings.rule.unread_moments
    is_kept = any(unread <= states.get(param, {}).keys() for param in params)
    return settings if is_kept else settings.lean


def by_state(settings: Settings, tables: list[_T], states: States) -> dict[Settings, list[_T]]:
    """A group's tables, by the settings that suit their state.

    A moment that exists is kept up to date, so that a scheduler can make the rule read it again.
    """
    if settings.lean is None:
        return {settings: tables}
    unread = settings.rule.unread_moments
    by_settings: dict[Settings, list[_T]] = {}
    for_new = for_new_state(settings, (table.whole for table in tables), states)
    for table in tables:
        state = states.get(table.whole)
        chosen = for_new
        if state:
            chosen = settings if unread <= state.keys() else settings.lean
        by_settings.setdefault(chosen, []).append(table)
    return by_settings


def read(rule_type: RuleType, group: Mapping[str, object]) -> Settings:
    """The group's options as they stand now. Schedulers and users may rewrite them at any time."""
    values = group.get("capturable", False), *_getter(rule_type)(group)
    try:
        return _cached_settings(rule_type, *values)
    except TypeError:  # an option cannot be a key of the cache
        return _make_settings(rule_type, values)


class SettingsCache:
    """Reads an optimizer's groups at each step. That takes a while, so it keeps the results."""

    def __init__(self, names: Iterable[str], read_group: Callable[[Group], Settings]) -> None:
        """`names` are all the options that `read_group` depends on."""
        self._names = tuple(names)
        self._read_group = read_group
        self._known: dict[int, tuple[list[object], Settings]] = {}  # by the id of the group

    def read(self, group: Group) -> Settings:
        options = list(map(group.get, self._names))
        known = self._known.get(id(group))
        if known and all(map(is_, options, known[0])):
            return known[1]
        settings = self._read_group(group)
        if all(map(_cannot_change, options)):
            self._known[id(group)] = options, settings
        return settings

    def forget(self) -> None:
        self._known.clear()


def _cannot_change(option: object) -> bool:
    if isinstance(option, tuple):
        return all(map(_cannot_change, option))
    return isinstance(option, float | int | str | torch.dtype | None)


def cache_for(rule_type: RuleType) -> SettingsCache:
    names = "capturable", *FRONT_END, *option_names(rule_type)
    return SettingsCache(names, functools.partial(read, rule_type))


@functools.cache
def defaults(rule_type: RuleType) -> Mapping[str, object]:
    return to_options(rule_type()) | FRONT_END


@functools.cache
def _getter(rule_type: RuleType) -> Callable[[Mapping[str, object]], tuple[object, ...]]:
    return itemgetter(*FRONT_END, *option_names(rule_type))


@functools.lru_cache(maxsize=256, typed=True)
def _cached_settings(rule_type: RuleType, *values: object) -> Settings:
    parts = (part for x in values for part in (x if isinstance(x, tuple) else (x,)))
    if any(isinstance(part, torch.Tensor) for part in parts):
        raise TypeError("A tensor can change while its hash does not.")
    return _make_settings(rule_type, values)


def _make_settings(rule_type: RuleType, values: tuple[Any, ...]) -> Settings:
    capturable, kernel, fused, foreach, auto_sparse, state_dir, *rest = values
    declared = _make_rule(rule_type, rest)
    auto_sparse = checks.flag("auto_sparse", auto_sparse)
    if not isinstance(state_dir, str | os.PathLike | None) or state_dir == "":
        raise ValueError(
            f"`state_dir` must be the path of a folder, or None, but is {state_dir!r}."
        )
    rule = declared.without_idle_state()
    idle_steps = rule.idle_steps() if rule.catch_up else None
    if checks.flag("capturable", capturable) and getattr(rule, "dampening", False):
        raise ValueError(
            "capturable=True does not go with `dampening`, since the host cannot tell which step "
            "is the first, which has none. Drop one."
        )
    kernel = kernel_from_options(kernel, fused, foreach, bool(capturable))
    folder = None if state_dir is None else os.fspath(state_dir)
    kind = _kind_of(rule), kernel, auto_sparse, folder
    settings = Settings(declared, rule, kernel, auto_sparse, folder, idle_steps, kind)
    if not rule.unread_moments:
        return settings
    lean_rule = rule.without_unread_moments()
    lean_steps = lean_rule.idle_steps() if rule.catch_up else None
    lean = dataclasses.replace(settings, rule=lean_rule, idle_steps=lean_steps, kind=(kind, "lean"))
    return dataclasses.replace(settings, lean=lean)


def _kind_of(rule: spec.Rule) -> object:
    """One of our rules takes another formula only where a number is zero. A user's may anywhere."""
    if type(rule) not in spec.RULES.values():
        return rule
    values = (getattr(rule, field.name) for field in dataclasses.fields(rule))
    options = [bool(x) if isinstance(x, float) else x for x in values]
    return type(rule), rule.history_key, *options


def _make_rule(rule_type: RuleType, values: list[Any]) -> spec.Rule:
    options = dict(zip(option_names(rule_type), values, strict=True))
    if _has_betas(rule_type):
        betas = options.pop("betas")
        try:
            options["beta1"], options["beta2"] = betas
        except (TypeError, ValueError):
            problem = f"must be a pair of numbers, but is {betas!r}."
            raise spec.HyperparameterError("betas", problem) from None
    if isinstance(options["state_dtype"], torch.dtype):
        options["state_dtype"] = dtype_name(options["state_dtype"])
    try:
        rule: spec.Rule = rule_type(**options)
    except spec.HyperparameterError as error:
        raise error.renamed(_SPELLING if _has_betas(rule_type) else {}) from None
    return rule
