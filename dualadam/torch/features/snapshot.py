"""A table's values as of some moment, for a penalty's value and gradient that depend on them.

They are copied only if the table is about to change while the snapshot is still in use. The usual
change is the optimizer's step, with the gradient still in `.grad`. Where the rule can take that
step back, even this needs no copy until somebody asks.
"""

import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dualadam import spec
from dualadam.kernels.eager.namespace import Namespace
from dualadam.torch._private import dispatch, internals
from dualadam.torch.core.aliases import State, plain
from dualadam.torch.core.table import Table
from dualadam.torch.gradients.penalty import in_parts

_PASSES_PER_UNDO = 3  # A copy with a step taken back takes as long as so many flushes.


def snapshot_of(table: Table) -> "Snapshot | None":
    """The table's present values. None if they could be changed unseen."""
    with table.lock:
        table.flush_if_viewed()
        if table.state is not State.BEHIND and table.find_exposure(table.aliases.tracked()):
            return None
        owner = table.watcher
        if not isinstance(owner, _Snapshots):
            owner = _Snapshots(table)
            table.watch(owner)
        return owner.snapshot()


class _Snapshots:
    """A table's `Watcher`, through which its snapshots read it. It needs the table's lock."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._snapshots: list[weakref.ref[Snapshot]] = []  # those that rely on the table's memory
        self._norms: dict[float, float] = {}  # by order. Kept only while every write is heard

    def snapshot(self) -> "Snapshot":
        alive = self._alive()
        if not (alive and alive[-1].is_current):
            alive.append(Snapshot(self))
        self._snapshots = list(map(weakref.ref, alive))
        return alive[-1]

    def read(self, *slots: Tensor) -> list[Tensor]:
        """The memory of the parameter and of these slots, with every row caught up."""
        norms = self.table.catch_up_all()
        if norms is not None:
            self._norms = norms
        return list(map(plain, (self.table.param, *slots)))

    def norm(self, order: float) -> float:
        (weight,) = self.read()
        norm = self._norms.get(order)
        if norm is None:
            # In one piece, torch would add up millions of squares in float32.
            parts = torch.stack([torch.linalg.vector_norm(x, order) for x in in_parts(weight)])
            norm = float(torch.linalg.vector_norm(parts.double(), order or 1))
            if self.table.state is State.BEHIND:
                self._norms[order] = norm
        return norm

    def before_write(self, spared: "Snapshot | None" = None) -> None:
        """Let the snapshots copy what they need, except for one that can undo this write."""
        for snapshot in self._alive():
            if snapshot is not spared:
                snapshot.keep()
        self._snapshots = [weakref.ref(spared)] if spared else []
        self._norms = {}

    def after_flush(self) -> None:
        self._norms = {}

    def _alive(self) -> list["Snapshot"]:
        return list(filter(None, (reference() for reference in self._snapshots)))


class _Undo(NamedTuple):
    """How to take the latest step back."""

    plan: spec.Plan
    coefficients: tuple[float, ...]  # see `Rule.undoing`
    kept: float  # the share of each weight that decoupled decay left
    slots: Sequence[Tensor]


class Snapshot:
    """The `Weights` of a penalty. Its owner calls `keep` before any write to the table."""

    def __init__(self, owner: _Snapshots) -> None:
        self._owner: _Snapshots | None = owner  # None once it has left the table
        self._copy: Tensor | None = None
        # A step that can be taken back sets these two together.
        self.version = internals.version(owner.table.param)
        self.undo: _Undo | None = None

    @property
    def is_current(self) -> bool:
        """Whether these are still the table's values."""
        return self._is_in_the_table() and not self.undo

    def are_those_of(self, table: object) -> bool:
        return self._owner is not None and self._owner.table is table and self.is_current

    def _is_in_the_table(self) -> bool:
        if not self._owner:
            return False
        with dispatch.no_torch_function():
            return self.version == internals.version(self._owner.table.param)

    def norm(self, order: float) -> float:
        """While it is current."""
        owner = self._owner
        assert owner
        with owner.table.lock, dispatch.no_torch_function():
            return owner.norm(order)

    def values(self) -> Tensor:
        """To read at once, and not to keep."""
        owner = self._owner
        if owner:
            with owner.table.lock, dispatch.no_torch_function():
                if self.is_current:
                    return owner.read()[0]
                self.keep()
        if self._copy is None:
            raise RuntimeError(
                "The table was changed in place by TorchScript or C++ code while a penalty on it "
                "was in use. Make such changes between `zero_grad()` and the forward pass."
            )
        return self._copy

    def before_step(
        self,
        rule: spec.Rule,
        plan: spec.Plan,
        coefficients: spec.Coefficients,
        slots: Sequence[Tensor],
    ) -> tuple[dict[str, object], dict[str, object]]:
        owner = self._owner
        if not owner:
            return {}, {}
        kept = 1 - coefficients.decay[1] if rule.decoupled_weight_decay else 1.0
        undoing = rule.undoing(coefficients.update)
        if not undoing or kept <= 0.5 or plan.rounds:  # the last two would lose digits
            owner.before_write()
            return {}, {}
        owner.before_write(spared=self)
        undo = _Undo(plan, undoing, kept, slots)
        return vars(self), {"undo": undo, "version": self.version + 1}

    def keep(self) -> None:
        """Copy the values, and leave the table."""
        if self._owner and self._is_in_the_table():
            slots = self.undo.slots if self.undo else ()
            with torch.inference_mode(False), internals.outside_transforms():
                weight, *moments = self._owner.read(*slots)
                copy = weight.clone()
                if self.undo:
                    _take_back(self.undo, copy, moments)
            self._owner.table.ledger.counts.passes += _PASSES_PER_UNDO if self.undo else 1
            self._copy = copy
        self._owner = self.undo = None


def _take_back(undo: _Undo, weight: Tensor, moments: Sequence[Tensor]) -> None:
    update = spec.bind(undo.plan.update, Namespace)
    parts = in_parts(weight)
    for part, *slots in zip(parts, *(x.split(len(parts[0])) for x in moments), strict=True):
        shaped = tuple(x.view(*x.shape, *[1] * (part.dim() - x.dim())) for x in slots)
        zero = part.new_zeros(())
        part.copy_(update(part, zero, zero, shaped, undo.coefficients)[0] / undo.kept)
