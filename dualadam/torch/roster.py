"""An optimizer's members, kept in step with its param groups, which users may edit at any time."""

from typing import Any

import torch

from dualadam.torch import watch
from dualadam.torch.member import Executors, Member

Groups = list[dict[str, Any]]


class Roster:
    """It does not refer to its optimizer, so it can clean up after one that has been dropped."""

    def __init__(self) -> None:
        self.members: dict[int, Member] = {}  # by the parameter's id; each holds its parameter
        self.executors: Executors = {}
        self.paused = False  # while groups are being built, and after `detach`
        self._ids: list[int] | None = None

    def update(self, groups: Groups) -> None:
        """Admit the parameters that are new in `groups`, and release those that have gone."""
        ids = [id(param) for group in groups for param in group["params"]]
        if ids == self._ids:
            return
        with watch.Exclusive():
            for gone in self.members.keys() - ids:
                self.members.pop(gone).release()
            position, complete = 0, True
            for number, group in enumerate(groups):
                for index, param in enumerate(group["params"]):
                    if torch.nn.parameter.is_lazy(param):
                        complete = False  # it can be admitted once it has a shape
                    else:
                        self._place(param, group, position, name(group, number, index))
                    position += 1
            self._ids = ids if complete else None

    def _place(self, param: torch.Tensor, group: dict[str, Any], position: int, name: str) -> None:
        if (member := self.members.get(id(param))) is None:
            member = self.members[id(param)] = Member(param)
            member.admit(group)
        member.position, member.name = position, name
        member.follower.label = member.label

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
            self._ids = None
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
