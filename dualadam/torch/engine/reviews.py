"""The prices of an optimizer's tables, and when their ledgers are next to be looked at."""

import itertools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from dualadam.decisions import Stock
from dualadam.torch.core import prices
from dualadam.torch.core.decide import why_ruled_out
from dualadam.torch.core.groups import Group
from dualadam.torch.core.prices import Effort
from dualadam.torch.core.table import Table

_STEPS_PER_REVIEW = 16  # while nothing changes. Settling a ledger takes a few microseconds
Grouped = Iterable[tuple[Group, list[Table]]]  # each param group, with its tables
EffortOf = Callable[[Group], Effort | None]  # see `Engine.effort`


class Priced(NamedTuple):
    table: Table
    group: Group
    effort: Effort


def small_tables(grouped: Grouped, effort_of: EffortOf, ignores_costs: bool) -> set[Table]:
    efforts: dict[Table, Effort] = {}
    for group, tables in grouped:
        effort = effort_of(group)
        if effort:
            efforts.update(dict.fromkeys(tables, effort))
    params = [table.whole for table in efforts]
    return set(
        itertools.compress(efforts, prices.are_small(params, [*efforts.values()], ignores_costs))
    )


def with_a_ledger(grouped: Grouped, effort_of: EffortOf) -> list[Priced]:
    """The tables whose ledger has a say in their steps."""
    priced = []
    for group, tables in grouped:
        could_gain = list(filter(_could_gain, tables))
        # The host's time does not count within a CUDA graph.
        effort = effort_of(group) if could_gain and not group.get("capturable") else None
        if effort:
            priced += [
                Priced(table, group, table.recorder.effort if table.recorder else effort)
                for table in could_gain
            ]
    return priced


def _could_gain(table: Table) -> bool:
    """Now, or once it has come back."""
    uses = table.uses._replace(away=None)
    return bool(table.param.dim()) and not why_ruled_out(uses, table.place.is_small)


def set_prices(priced: list[Priced], all_tables: Collection[Table]) -> None:
    """Those that take our steps share the optimizer's fixed price, by their size."""
    sizes = {table: prices.bytes_of(table.param) for table in all_tables}
    all_bytes = sum(sizes.values())
    sharing = sum(sizes[x.table] for x in priced if not isinstance(x.table.uses.away, Stock))
    found = {}
    for table, _, effort in priced:
        share = sizes[table] / max(sharing, sizes[table], 1)
        found[table] = prices.of_table(table.param, effort, share, all_bytes)
    for table in all_tables:
        table.set_prices(found.get(table))


def next_review(steps: int, priced: list[Priced]) -> float:
    """The number of the step that it is to follow. `steps` is that of the latest."""
    # A review also finds a model that has moved to another device, so there is always a next.
    due: list[float] = [2 * steps]
    for table, _, _ in priced:
        if not table.uses.away:
            due.append(steps + _STEPS_PER_REVIEW)
        elif table.ledger.returns_at > steps:
            due.append(table.ledger.returns_at)
    return min(due)
