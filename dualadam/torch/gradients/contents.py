"""What a row gradient holds, and what it knows of the table that it belongs to.

A *part* is the ids and the vectors of one lookup, or the sum of several such.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from dualadam import locks
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch._private import dispatch
from dualadam.torch.gradients.penalty import Penalty

_LOCK_OF_UNTRACKED = locks.new_lock()


class OperatorRecorder(Protocol):
    """The part of a table's recorder that is offered each operator on its gradient."""

    def operate(
        self, func: dispatch.Operator, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object: ...

    def note_call(self, values: Iterable[object]) -> None: ...


class Owner(Protocol):
    """The table that a row gradient belongs to."""

    @property
    def recorder(self) -> OperatorRecorder | None: ...

    def flush(self, operation: object) -> None: ...

    @property
    def lock(self) -> locks.Lock: ...

    def note_dense_gradient(self, cause: str) -> None: ...

    def book_fill(self, has_penalty: bool) -> None: ...


OwnerReference = Callable[[], Owner | None]  # a weak one, since a parameter holds its gradient


@dataclasses.dataclass(slots=True)
class Contents:
    """What a row gradient shares with its aliases."""

    parts: list[Gradient]  # it is their sum. Their memory is never written, unless `owned`
    penalty: Penalty | None = None  # it adds to the parts, until the gradient is filled in
    # One row that stands for all the others, where an operation such as `isfinite` has made them
    # other than zero. Such a tensor is no gradient, and its part is `owned`.
    fill: Tensor | None = None
    owned: bool = False  # whether there is one part, summed, in memory that nothing else uses
    settled: int = 0  # how many of the parts `settle` has seen
    limit: int = 0  # the number of entries at which accumulation sums them
    dense: Tensor | None = None  # once filled in
    cause: str | None = None  # of that
    owner: OwnerReference | None = None  # its table, which is told that cause too
    form: object = None  # the short path notes here which `Form` it has checked the parts against
    backward_pass: int | None = None  # the latest one to `append` a part
    # Whether a CUDA graph makes the parts, and so rewrites their memory at each replay.
    captured: bool = dataclasses.field(default_factory=lambda: cuda.is_capturing())

    @property
    def lock(self) -> locks.Lock:
        """Even a read may sum the parts or fill them in, and another thread may be the reader."""
        owner = self.table
        return owner.lock if owner else _LOCK_OF_UNTRACKED

    @property
    def table(self) -> Owner | None:
        return self.owner() if self.owner else None

    def hold_sums(self, summed: Gradient) -> None:
        self.parts = [summed]
        self.owned = True
        self.settled = 1


def locks_of(owners: list[Owner | None]) -> locks.Lock:
    return locks.all_of([owner.lock if owner else _LOCK_OF_UNTRACKED for owner in owners])


def check_same_side(captured: bool) -> None:
    """Before a gradient's entries move to new memory, where a CUDA graph would not find them."""
    if captured != cuda.is_capturing():
        raise RuntimeError(
            "This row gradient cannot be changed on one side of a CUDA graph if it was made on the "
            "other: replays would train on old values. Clip or scale it within the graph that runs "
            "the backward pass, and call `zero_grad()` just before capturing."
        )


def no_rows(like: Tensor) -> list[Gradient]:
    ids = torch.empty(0, dtype=torch.int64, device=like.device)
    return [Gradient(ids, ids.new_empty((0, *like.shape[1:]), dtype=like.dtype))]
