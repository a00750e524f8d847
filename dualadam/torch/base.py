"""The optimizer protocol: steps, param groups and checkpoints."""

import contextlib
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, overload

import torch
from torch.optim.optimizer import ParamsT

from dualadam import spec
from dualadam.torch import (
    capture,
    groups,
    internals,
    loading,
    local_step,
    roster,
    state_files,
    step,
    usage,
    watch,
)
from dualadam.torch.resizing import Resizing
from dualadam.torch.row_gradient import RowGradient
from dualadam.torch.state import plan_for

_MAY_FALL_BEHIND = operator.itemgetter("catch_up")


class LazyOptimizer(torch.optim.Optimizer):
    """Runs one rule of the spec on sparse and dense gradients."""

    rule_type: ClassVar[type[spec.Rule]]

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        groups.check_group(self.rule_type, defaults, type(self).__name__)
        self._roster = roster.Roster()
        with self._editing_groups():
            super().__init__(params, defaults)

    @contextlib.contextmanager
    def _editing_groups(self) -> Iterator[None]:
        """Within this, the groups may be incomplete or invalid. The roster follows afterwards."""
        was_paused, self._roster.paused = self._roster.paused, True
        try:
            yield
        finally:
            self._roster.paused = was_paused
        if not was_paused:
            self._roster.update(vars(self)["param_groups"])

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The parameters and their options. Both may be edited, as in any torch optimizer."""
        # A parameter that was swapped in must be guarded before GradScaler reaches it through here.
        if (param_groups := vars(self).get("param_groups")) is None:
            raise AttributeError("param_groups")  # a wrapper that subclasses us forwards it
        if not self._roster.paused:
            self._roster.update(param_groups)
        return param_groups  # type: ignore[no-any-return]

    @param_groups.setter
    def param_groups(self, param_groups: list[dict[str, Any]]) -> None:
        vars(self)["param_groups"] = param_groups

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_roster" not in vars(self):
            self._roster = roster.Roster()
        with self._editing_groups():
            for options in (self.defaults, *self.param_groups):
                groups.add_missing_options(self.rule_type, options)
            capture.adopt(self.param_groups)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters with options of their own. An invalid group is not added."""
        with self._editing_groups():
            super().add_param_group(param_group)
            try:
                self._check_group(len(self.param_groups) - 1)
            except Exception:
                self.param_groups.pop()
                raise
            capture.adopt(self.param_groups)

    def _check_group(self, number: int) -> None:
        group = self.param_groups[number]
        rule = groups.check_group(self.rule_type, group, type(self).__name__)
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("A parameter is listed twice in one group. List it once.")
        for index, param in enumerate(group["params"]):
            if not torch.nn.parameter.is_lazy(param):
                plan_for(rule, param, f"parameter {roster.name(group, number, index)}")
        if group["state_dir"] is not None:
            group["state_dir"] = os.fspath(group["state_dir"])  # `torch.load` would refuse a Path
            self._roster.folders.add(state_files.folder_at(group["state_dir"]))

    def kernel_used(self, param: torch.Tensor) -> str | None:
        """The kernel that last updated `param`: "triton", "numba", "eager", or None if none has.

        >>> from dualadam.torch import LazyAdam
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = LazyAdam(table.parameters(), kernel="eager")
        >>> table(torch.tensor([3])).sum().backward()
        >>> optimizer.step()
        >>> optimizer.kernel_used(table.weight)
        'eager'
        """
        member = self._roster.members.get(id(param))
        return member.usage.kernel if member else None

    def report(self) -> str:
        """A table of the parameters: their kernel, lazy and dense steps, flushes, and the cause.

        The cause is that of the latest dense step or flush, with the line of your code behind it.

        >>> from dualadam.torch import LazyAdam
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = LazyAdam(table.parameters())
        >>> optimizer.report()
        parameter                       kernel  lazy steps  dense steps  flushes  cause
        0 of group 0 (shape (1000, 8))  -                0            0        0
        """
        members, lines = self._roster.members, []
        for number, group in enumerate(self.param_groups):
            for index, param in enumerate(group["params"]):
                used = members[id(param)].usage if id(param) in members else usage.Usage()
                lines.append((roster.name(group, number, index), used))
        return usage.report(lines)

    def attach(self, model: torch.nn.Module) -> None:
        """With `catch_up=True`: promise to `flush()` before reading `model` through an alias.

        Catch-up needs no such call. Without it, a table gets dense steps while another tensor
        shares its memory, or while TorchScript or DistributedDataParallel holds it.

        >>> from dualadam.torch import LazyAdam
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = LazyAdam(table.parameters(), catch_up=True)
        >>> optimizer.attach(table)

        Args:
            model: The module that holds the tables.
        """
        wanted = {
            id(x) for group in self.param_groups if group["catch_up"] for x in group["params"]
        }
        if not wanted:
            raise ValueError("attach() has no effect unless the optimizer has catch_up=True.")
        if not (found := wanted.intersection(map(id, model.parameters()))):
            raise ValueError("This optimizer catches up none of the model's parameters.")
        self._roster.paused = False  # only now, so that a refused call does not undo `detach`
        self._roster.update(self.param_groups)
        for member in (self._roster.members.get(key) for key in found):
            if member:
                member.follower.trusts_aliases = True

    def flush(self) -> None:
        """With `catch_up=True`: bring every row up to date. Reading a table does that by itself.

        >>> from dualadam.torch import LazyAdam
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = LazyAdam(table.parameters(), catch_up=True)
        >>> optimizer.flush()
        """
        self._roster.flush("optimizer.flush()")

    def detach(self) -> None:
        """Flush, and leave the model as if it had never met this optimizer.

        The state stays, and a later `zero_grad()` or `step()` takes the parameters up again.

        >>> from dualadam.torch import LazyAdam
        >>> table = torch.nn.Embedding(1000, 8, sparse=True)
        >>> optimizer = LazyAdam(table.parameters(), catch_up=True)
        >>> optimizer.detach()
        >>> type(table.weight) is torch.nn.Parameter
        True
        """
        params = [member.whole for member in self._roster.members.values()]
        self._roster.release()
        self._roster.paused = True
        for param in params:
            if isinstance(param.grad, RowGradient):
                param.grad = param.grad.to_dense()

    def resize(
        self, param: torch.Tensor, keep: Any = None, append: torch.Tensor | None = None
    ) -> None:
        """Prune and grow a parameter in place, together with its state and its gradient.

        Embedding layers that hold it get their new `num_embeddings` and `padding_idx`. If the call
        is refused, nothing has changed.

        >>> from dualadam.torch import LazyAdam
        >>> layer = torch.nn.Embedding(5, 2, sparse=True)
        >>> optimizer = LazyAdam(layer.parameters())
        >>> optimizer.resize(layer.weight, keep=[0, 4], append=torch.zeros(1, 2))
        >>> layer
        Embedding(3, 2, sparse=True)

        Args:
            param: One of this optimizer's parameters.
            keep: The rows to keep: a mask, or ids in their new order. By default, all.
            append: The values of new rows, which come last and start with fresh state.
        """
        self._roster.paused = False
        group = next((x for x in self.param_groups if id(param) in map(id, x["params"])), None)
        if group is None or (member := self._roster.members.get(id(param))) is None:
            raise ValueError(
                "This is not one of the optimizer's parameters. Pass the tensor itself."
            )
        if member.param is not param:
            raise TypeError(
                f"The {member.usage.label} is sharded, and its rows cannot move between ranks. "
                "Gather a checkpoint, resize the unsharded model, and shard that."
            )
        with watch.Exclusive():
            resizing = Resizing(param, keep, append, member.usage.label)
            for watcher in {*watch.watchers_of(param), *watch.watchers_of(append)}:
                watcher.before_whole_use("optimizer.resize()")
            member.follower.forget_table()
            member.binding = None
            commit = resizing.prepare(groups.read(self.rule_type, group), self.state.get(param, {}))
            if getattr(group, "was_captured", False):
                capture.warn_of_stale_graph("A parameter was resized", stacklevel=3)
            commit()
            self._roster.relabel(self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as in any torch optimizer."""
        self._roster.paused = False
        if set_to_none and not internals.is_observed():
            internals.clear_gradients(x for group in self.param_groups for x in group["params"])
        else:
            super().zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """The state and the param groups, under the keys that `torch.optim` uses."""
        with watch.LOCK:  # so that no step comes between the step counts and the slots
            saved = super().state_dict()
            for key, state in saved["state"].items():
                if isinstance(state, dict) and any(map(watch.watchers_of, state.values())):
                    saved["state"][key] = state = watch.plain_state(state)
                if isinstance(state, dict) and self._roster.folders:
                    tensors = {name: x for name, x in state.items() if torch.is_tensor(x)}
                    aliases = {
                        name: state_files.evicted_after_use(x) for name, x in tensors.items()
                    }
                    saved["state"][key] = state | aliases
        return saved

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], float]) -> float: ...

    @internals.observed_on_demand
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update the rows that the gradients list. The step is taken whole or not at all.

        If it fails, nothing has changed. A signal's handler runs before the writes or after them.

        Args:
            closure: Evaluates the model again and returns the loss, which `step` returns.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.compiler.is_dynamo_compiling():
            torch.compiler.disable(self._step)()  # the kernels are fused already
        else:
            self._step()
        return loss

    def _step(self) -> None:
        members, param_groups = self._roster, vars(self)["param_groups"]
        members.paused = False
        members.update(param_groups)
        if members.of_dtensors:
            with watch.Exclusive(), local_step.view(members, self.state) as states:
                step.take(self.rule_type, param_groups, members, states)
        elif watch.anything() or any(map(_MAY_FALL_BEHIND, param_groups)):
            with watch.Exclusive():
                step.take(self.rule_type, param_groups, members, self.state)
        else:  # optimizers may then step at the same time, on several threads
            step.take(self.rule_type, param_groups, members, self.state)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of what this class, or its counterpart in `torch.optim`, saved.

        Saved hyperparameters replace the current ones, as in torch. `kernel`, `fused`, `foreach`,
        `auto_sparse`, `capturable`, `state_dir`, `state_dtype`, `rowwise`, `bias_correction` and
        `catch_up` stay, and the state is converted to suit them. If it cannot be, this raises and
        changes nothing.
        """
        # torch would cast all state to the parameter's dtype, so the state goes around it, in
        # two hooks that run after the user's pre-hooks and before their post-hooks.
        converted: dict[torch.Tensor, dict[str, Any]] = {}

        def take(_: torch.optim.Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            param_groups, state = loading.convert(self, self.rule_type, saved)
            if any(getattr(group, "was_captured", False) for group in self.param_groups):
                capture.warn_of_stale_graph("A state dict was loaded", stacklevel=1)
            self._roster.forget_state()
            converted.update(state)
            return {"state": {}, "param_groups": param_groups}

        def put(_: torch.optim.Optimizer) -> None:
            self.state.update(converted)

        with (
            self.register_load_state_dict_pre_hook(take),
            self.register_load_state_dict_post_hook(put, prepend=True),
        ):
            super().load_state_dict(state_dict)
