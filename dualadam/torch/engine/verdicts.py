"""What the self-test has said of each table of a stock optimizer."""

import weakref
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from dualadam.kernels.contract import cuda
from dualadam.torch.core.groups import Group, Settings
from dualadam.torch.core.table import Table


class Verdict(NamedTuple):
    """What the self-test has learnt of the stock step, for one table and its group's options."""

    objection: str | None  # why our step cannot take its place, if it cannot
    state_names: tuple[str, ...]  # in the order in which the stock step makes them


# Takes the optimizer, a group and one of its tables. It raises if our step gives another result.
# An engine is given it, since the self-test itself needs an engine that has none.
SelfTest = Callable[[Optimizer, Group, Tensor], Verdict]


class _Tested(NamedTuple):
    """A table's latest self-test."""

    case: tuple[object, ...]  # the options, dtype and device that it was for
    verdict: Verdict


class Verdicts:
    def __init__(self, self_test: SelfTest) -> None:
        self._self_test = self_test
        self._tested: weakref.WeakKeyDictionary[Table, _Tested] = weakref.WeakKeyDictionary()

    def of(self, optimizer: Optimizer, group: Group, settings: Settings, table: Table) -> Verdict:
        param = table.param
        case = settings.kind, group.get("fused"), group.get("foreach"), param.dtype, param.device
        tested = self._tested.get(table)
        if tested and tested.case == case:
            return tested.verdict
        verdict = self._self_test(optimizer, group, param)
        if not (verdict.objection and cuda.is_capturing()):  # no test can run within a capture
            self._tested[table] = _Tested(case, verdict)
        return verdict

    def state_names(self, tables: Iterable[Table]) -> dict[Tensor, tuple[str, ...]]:
        tested = filter(self._tested.__contains__, tables)
        return {table.whole: self._tested[table].verdict.state_names for table in tested}
