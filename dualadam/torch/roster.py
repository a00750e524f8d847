"""An optimizer's members, kept in step with its param groups, which users may edit at any time."""

import itertools
import sys
from collections.abc import Callable
from typing import Any

import torch

from dualadam.torch import laziness, watch
from dualadam.torch.member import Executors, Member

Groups = list[dict[str, Any]]


class Roster:
    """Only its optimizer refers to it, so it cleans up when that is dropped."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}  # by the parameter's id; each holds its parameter
        self.members_by_group: list[list[Member]] = []
        self.executors: Executors = {}
        self.paused = False  # while groups are being built, and after `detach`
        self.has_duplicates = False
        self.of_dtensors: list[Member] = []
        self.folders: set[Any] = set()  # those of `state_dir`, which stay locked while held
        self._ids: list[list[int]] | None = None

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()

    def update(self, groups: Groups) -> None:
        """Admit the parameters that are new in `groups`, and release those that have gone."""
        ids = [list(map(id, group["params"])) for group in groups]
        if ids == self._ids:
            return
        with watch.Exclusive():
            for gone in self.members.keys() - itertools.chain.from_iterable(ids):
                self.members.pop(gone).release()
            self.members_by_group, positions = [[] for _ in groups], itertools.count()
            for number, group in enumerate(groups):
                for index, (param, position) in enumerate(
                    zip(group["params"], positions, strict=False)
                ):
                    if not torch.nn.parameter.is_lazy(param):  # or else once it has a shape
                        member = self._member(param, group)
                        member.position = position
                        member.usage.label = f"parameter {name(group, number, index)}"
                        self.members_by_group[number].append(member)
            self.of_dtensors = [x for x in self.members.values() if x.param is not x.whole]
            listed = sum(map(len, self.members_by_group))
            self.has_duplicates = listed != len(self.members)
            self._ids = ids if listed == sum(map(len, ids)) else None

    def relabel(self, groups: Groups) -> None:
        """After a parameter's shape has changed."""
        self._ids = None
        self.update(groups)

    def _member(self, param: torch.Tensor, group: dict[str, Any]) -> Member:
        if (member := self.members.get(id(param))) is None:
            member = self.members[id(param)] = Member(param)
            laziness.follow_options(member.follower, group)
        return member

    def flush(self, operation: str) -> None:
        with watch.Exclusive():
            for member in self.members.values():
                if member.follower.watched:
                    member.follower.before_whole_use(operation)

    def forget_state(self) -> None:
        """Flush, and let go of the slots, which are about to be replaced."""
        with watch.Exclusive():
            for member in self.members.values():
                member.follower.forget_table()
                member.binding = None

    def release(self) -> None:
        with watch.Exclusive():
            self._ids, self.members_by_group, self.of_dtensors = None, [], []
            while self.members:
                self.members.popitem()[1].release()
            self.executors.clear()


def name(group: dict[str, Any], number: int, index: int) -> str:
    """What to call parameter `index` of group `number`."""
    names, param = group.get("param_names", ()), group["params"][index]
    where = (
        repr(names[index]) if len(names) == len(group["params"]) else f"{index} of group {number}"
    )
    return where if torch.nn.parameter.is_lazy(param) else f"{where} (shape {tuple(param.shape)})"
