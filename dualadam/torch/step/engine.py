"""What stands behind an optimizer: a member for each parameter, and the step that they take."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dualadam import locks, patching, switch, torch_layers
from dualadam.kernels.contract import cuda
from dualadam.torch._private import dispatch
from dualadam.torch.gradients import guard
from dualadam.torch.state import files
from dualadam.torch.state.resizing import Resizing
from dualadam.torch.state.slots import step_tensor
from dualadam.torch.step import capture, groups, laziness, local_step, step
from dualadam.torch.step.member import Executors, Member
from dualadam.torch.step.planning import Group
from dualadam.torch.step.report import labels
from dualadam.torch.tables import borders
from dualadam.torch.tables.tracker import make_current
from dualadam.torch.tables.usage import Usage

_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _leave_all() -> None:
    for engine in list(_engines):
        engine.leave()


def _new_count(steps: int, group: Group, param: torch.Tensor) -> Any:
    return step_tensor(steps) if group["auto_sparse"] else steps  # as docs/formats.md promises


class Engine:
    """Only its optimizer refers to it, so it leaves the model plain when that is dropped."""

    def __init__(self, rule_type: Any, new_count: step.NewCount = _new_count) -> None:
        self.rule_type, self.new_count = rule_type, new_count
        self.members: dict[int, Member] = {}  # by the parameter's id; each holds its parameter
        self.by_group: list[list[Member]] = []
        self.on_departure: Callable[[Usage], None] = lambda usage: None  # of each member
        self.lock = locks.new_lock()
        self.folders: set[Any] = set()  # those of `state_dir`, which stay locked while held
        self._has_duplicates = self._has_dtensors = False
        self._executors: Executors = {}
        self.ignores_costs = switch.is_always()
        self._ids: list[list[int]] | None = None
        self._were_on_gpu: list[bool] = []  # for each member, when it was last judged

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()

    def options(self, group: Group) -> Mapping[str, Any]:
        """`group` in the words of our own optimizers."""
        return group

    def follow(self, member: Member, group: Group) -> None:
        """Get a parameter ready for its next forward pass."""
        member.guard()
        if group.get("auto_sparse") or group.get("catch_up"):
            with contextlib.suppress(ValueError, KeyError):  # the step reports a bad group
                laziness.follow(member, groups.read(self.rule_type, group))

    def update(self, param_groups: list[Group], at_step: bool = False) -> None:
        """Follow the user's edits to the lists of parameters, and their moves to or from a GPU."""
        ids = [list(map(id, group["params"])) for group in param_groups]
        if ids == self._ids and self._were_on_gpu == self._are_on_gpu():
            return
        self.join_process()
        with self.lock, dispatch.no_torch_function():
            listed = itertools.chain.from_iterable(group["params"] for group in param_groups)
            # An uninitialised parameter joins once it has a shape.
            params = {id(x): x for x in listed if not torch.nn.parameter.is_lazy(x)}
            guard.check_newcomers(params.values() if at_step and self.members else ())
            for gone in self.members.keys() - params.keys():
                self._drop(gone)
            new = {
                key: Member(x, self.lock) for key, x in params.items() if key not in self.members
            }
            self.members = {key: self.members.get(key) or new[key] for key in params}
            laziness.mark_small(list(self.members.values()), self.ignores_costs)
            self._were_on_gpu = self._are_on_gpu()
            for param, label in labels(param_groups):
                if member := self.members.get(id(param)):
                    member.usage.name = label
            for layer in torch_layers.embedding_layers():
                if member := self.members.get(id(torch_layers.weight_of(layer))):
                    member.usage.in_embedding_layer = True
            self.by_group, positions = [[] for _ in param_groups], itertools.count()
            for number, group in enumerate(param_groups):
                for index, position in zip(range(len(ids[number])), positions, strict=False):
                    if member := self.members.get(ids[number][index]):
                        member.position = position
                        self.by_group[number].append(member)
                        self.follow(member, group)
                        member.tracker.follow_device()
            self._ids = ids if sum(map(len, self.by_group)) == sum(map(len, ids)) else None
            self.regroup()

    def _are_on_gpu(self) -> list[bool]:
        with dispatch.no_torch_function():
            return [cuda.is_gpu(member.whole.device) for member in self.members.values()]

    def join_process(self) -> None:
        """Let `uninstall()` find this engine, and start to note the modules that give names."""
        _engines.add(self)
        patching.before_undoing(_leave_all)
        if not switch.is_off():
            torch_layers.start()
            torch_layers.note_copies()

    def usage_of(self, param: torch.Tensor) -> Usage | None:
        member = self.members.get(id(param))
        return member.usage if member else None

    def regroup(self) -> None:
        """Work out what depends on the members and their groups."""
        self._has_duplicates = sum(map(len, self.by_group)) != len(self.members)
        self._has_dtensors = any(x.param is not x.whole for x in self.members.values())

    def step(self, work: step.Work, states: dict[Any, Any]) -> None:
        if self._has_duplicates:
            raise ValueError("A parameter is listed twice in the param groups. List it once.")
        with self.lock, dispatch.no_torch_function():
            if not self._has_dtensors:
                return step.take(work, states, self._executors, self.new_count)
            split = [x for *_, members in work for x in members if x.param is not x.whole]
            with local_step.view(split, states) as local_states:
                return step.take(work, local_states, self._executors, self.new_count)

    def flush(self) -> None:
        with self.lock, dispatch.no_torch_function():
            for member in self.members.values():
                member.tracker.flush("optimizer.flush()", may_write=False)

    def hand_out(self, states: Mapping[Any, Any]) -> None:
        """Before a state dict is made of these: let all slots be current and ordinary."""
        for state in list(states.values()):
            if isinstance(state, dict):
                borders.hand_out(list(state.values()))

    def forget_state(self, members: Any = None) -> None:
        """Flush, and let go of the slots, which are about to be replaced."""
        with self.lock, dispatch.no_torch_function():
            for member in self.members.values() if members is None else members:
                member.tracker.forget_last_step()
                member.binding = member.tracker.for_graphs = None

    def release(self) -> None:
        self._ids, self.by_group = None, []
        for key in list(self.members):
            self._drop(key)
        self._executors.clear()

    def _drop(self, key: int) -> None:
        member = self.members.pop(key)
        member.release()
        self.on_departure(member.usage)

    def detach(self) -> None:
        """Release the parameters, and give each an ordinary gradient."""
        for member in self.members.values():
            member.make_ordinary()
        self.release()

    def leave(self) -> None:
        """For `uninstall()`. A plain lazy step needs the row gradients that it has been given."""
        with self.lock, dispatch.no_torch_function():
            for member in self.members.values():
                if member.tracker.may_fall_behind:
                    member.tracker.release()
        self._ids = None

    def resize(self, optimizer: Any, group: Group, param: Any, keep: Any, append: Any) -> None:
        member = self.members.get(id(param))
        label = member.usage.label if member else "parameter"
        if member and member.param is not param:
            raise TypeError(
                f"The {label} is sharded, and its rows cannot move between ranks. Gather a "
                "checkpoint, resize the unsharded model, and shard that."
            )
        settings = groups.read(self.rule_type, {**self.options(group), "catch_up": False})
        with self.lock, dispatch.no_torch_function():
            resizing = Resizing(param, keep, append, label)
            make_current(param, "optimizer.resize()")
            folder = files.folder_at(settings.state_dir)
            commit = resizing.prepare(settings.rule, optimizer.state.get(param, {}), folder)
            if getattr(group, "captured", None):
                capture.warn_of_stale_graph("A parameter was resized", stacklevel=4)
            self.forget_state([member] if member else [])
            commit()
        self._ids = None  # its label and its size have changed
        self.update(optimizer.param_groups)
