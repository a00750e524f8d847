"""When a user's formulas are read: once for each optimizer, so that it never mixes two versions.

A kernel or a graph holds the constants that it was compiled with. An optimizer makes its plans at
many times, such as for a new dtype or after loading state, so all of them must come from one trace.
"""

import dataclasses
from typing import ClassVar, Protocol

from dualadam.spec import tracing
from dualadam.spec.namespace import Formula
from dualadam.spec.program import Program


class Source(Protocol):
    """What this module needs of a `Rule`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]
    debias: ClassVar[Formula | None]

    def formula(self) -> Formula: ...
    def moments(self) -> tuple[object, ...]: ...
    def scalars(self, lr: float) -> tuple[float, ...]: ...


class Reading:
    """A rule's formulas, as they stand when this is made."""

    def __init__(self, rule: Source) -> None:
        debias = type(rule).debias
        self.coefficient_count = len(rule.scalars(1.0))
        self.debias: Program | None = None
        if debias:
            self.debias = tracing.trace_debias(debias, self.coefficient_count)
            self.coefficient_count = len(self.debias.results)
        moment_count = len(rule.moments())
        self.update = tracing.trace_update(rule.formula(), moment_count, self.coefficient_count)
        self._checked: set[tuple[tuple[bool, ...], bool]] = set()

    @property
    def functions(self) -> tuple[Formula, Formula | None]:
        """These are equal for two readings that compute the same."""
        return self.update.function, self.debias.function if self.debias else None

    def check_extents(self, per_row: tuple[bool, ...], counts_rows: bool) -> None:
        if (per_row, counts_rows) not in self._checked:
            tracing.check_extents(self.update, per_row, counts_rows)
            self._checked.add((per_row, counts_rows))

    def check_unchanged(self, rule: Source, problem: str) -> None:
        """Raise if reading `rule` again gives something else."""
        again = Reading(rule)
        for old, new in ((self.debias, again.debias), (self.update, again.update)):
            if old and not (new and new.function is old.function):
                later = new.operations if new else ()
                pairs = zip(old.operations, later, strict=False)
                changed = (
                    y.place for x, y in pairs if (x.name, x.operands) != (y.name, y.operands)
                )
                tracing.refuse(next(changed, old.place), problem)


class Readings:
    """All that one optimizer has read. Its options may select several formulas."""

    def __init__(self) -> None:
        self._by_options: dict[str, Reading] = {}
        self._by_formula: dict[tuple[Formula, int, int], Reading] = {}
        # For each distinct reading, this holds a rule that gave it.
        self._samples: dict[tuple[Formula, Formula | None], tuple[Reading, Source]] = {}

    def of(self, rule: Source) -> Reading:
        # `formula` may make a new closure at each call, so the options are tried first.
        options = repr([getattr(rule, field.name) for field in dataclasses.fields(rule)])
        if options in self._by_options:
            return self._by_options[options]
        key = rule.formula(), len(rule.moments()), len(rule.scalars(1.0))
        if key not in self._by_formula:
            self._by_formula[key] = self._by_options[options] = self._read(rule)
        return self._by_formula[key]

    def _read(self, rule: Source) -> Reading:
        for earlier, its_rule in self._samples.values():
            earlier.check_unchanged(
                its_rule,
                "it has changed since the optimizer was made, and new options need it to be read "
                "again. Make a new optimizer, or pass the number that changes through `scalars`",
            )
        reading = Reading(rule)
        reading.check_unchanged(
            rule,
            "it computes something else at each call. Pass what changes through `scalars`, or "
            "work it out from the step's number in `debias`",
        )
        self._samples[reading.functions] = reading, rule
        return reading
