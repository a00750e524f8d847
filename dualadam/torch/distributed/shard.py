"""Which rank owns which rows of a sharded table, and the all-to-all traffic to and from the owners.

Rank `r` of `n` owns the rows from `r * ceil(rows / n)` on, as DTensor's `Shard(0)` has it.
"""

from __future__ import annotations

import enum
import itertools
import math
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from dualadam.torch._private import dtensors, internals
from dualadam.torch.distributed.channel import channel_beside

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# The message that opens each exchange has so many bytes for rows, over all its receivers. Its size
# must be known in advance, and with this much, a small batch needs no second message.
ROOM = 2**17
_HEADER = 5 * 8  # bytes: the purpose, the table, a value, a count, and whether the rows all fit
_FEWEST_TO_JUDGE = 1000  # distinct ids for each rank, so that chance cannot make a batch lopsided
_SAME_ORDER = (
    "All ranks must use sharded layers in the same order, in evaluation too. Let a rank that has "
    "no ids look up an empty batch."
)


class Purpose(enum.IntEnum):
    """What the ranks meet for."""

    LOOKING_UP = enum.auto()
    ENDING_A_BACKWARD_PASS_OF = enum.auto()
    TAKING_THE_GRADIENT_NORM_OF = enum.auto()
    UNSCALING_THE_GRADIENT_OF = enum.auto()


class Shard:
    """This rank's part of one table. `number` is the table's place among the sharded ones."""

    def __init__(self, mesh: DeviceMesh, rows: int, device: torch.device, number: int) -> None:
        self.mesh = mesh
        self.rows = rows
        self.device = device
        self.number = number
        self.world = mesh.size()
        self.rank = mesh.get_local_rank()
        self.channel = channel_beside(mesh.get_group())
        most = -(-rows // self.world)
        self.bounds = [min(rank * most, rows) for rank in range(self.world + 1)]
        self.own = range(self.bounds[self.rank], self.bounds[self.rank + 1])

    def whole(self, own_rows: Tensor) -> Tensor:
        """The tensor of which this rank holds `own_rows`."""
        return as_shard_tensor(dtensors.split_by_rows(own_rows, self.mesh, self.rows))

    def meet(self, purpose: Purpose, value: int) -> list[int]:
        """Every rank's `value`."""
        return self.deliver(purpose, value, [0] * (self.world + 1))[0]

    def deliver(
        self, purpose: Purpose, value: int, bounds: list[int], *tensors: Tensor
    ) -> tuple[list[int], list[int], Sequence[Tensor] | None]:
        """Offer each rank its rows of `tensors`, which lie between neighbouring `bounds`.

        Returns every rank's `value`, the number of rows that each has for this rank, and those
        rows, unless some rank's did not fit. All traffic starts with this message, so ranks that
        are out of step find out together.
        """
        spans = list(itertools.pairwise(bounds))
        room = ROOM // self.world // 8 * 8
        sizes = [math.prod(x.shape[1:]) * x.element_size() for x in tensors]  # of a row
        fits = max(stop - start for start, stop in spans) * sum(sizes) <= room
        header = [(purpose, self.number, value, stop - start, fits) for start, stop in spans]
        message = torch.zeros((self.world, _HEADER + room), dtype=torch.uint8, device=self.device)
        message[:, :_HEADER] = torch.tensor(header, device=self.device).view(torch.uint8)
        if fits and bounds[-1] > bounds[0]:
            rows = torch.cat([x.reshape(len(x), -1).view(torch.uint8) for x in tensors], 1)
            for own, (start, stop) in zip(message, spans, strict=True):
                own[_HEADER : _HEADER + (stop - start) * sum(sizes)] = rows[start:stop].view(-1)

        theirs = self._swap(purpose, message)
        values, counts, all_fit = theirs[:, 16:_HEADER].view(torch.int64).T.tolist()
        if not (tensors and all(all_fit)):
            return values, counts, None
        parts = (x[_HEADER : _HEADER + n * sum(sizes)] for x, n in zip(theirs, counts, strict=True))
        columns = torch.cat(list(parts)).view(sum(counts), sum(sizes)).split(sizes, 1)
        arrived = [x.new_empty((sum(counts), *x.shape[1:])) for x in tensors]
        for target, column in zip(arrived, columns, strict=True):
            target.view(-1).view(torch.uint8).view(column.shape).copy_(column)
        return values, counts, arrived

    def _swap(self, purpose: Purpose, message: Tensor) -> Tensor:
        """Send each rank its row of `message`, and check that all have met for this purpose."""
        theirs = torch.empty_like(message)
        doing = _doing(purpose, self.number)
        work = dist.all_to_all_single(theirs, message, group=self.channel.group, async_op=True)
        assert work is not None
        if internals.is_in_backward():
            work.wait()  # Here DDP's all-reduces are under way, and do not mean that a rank waits.
        else:
            absent = self.channel.wait_for_all(work)
            if absent is not None:
                raise RuntimeError(
                    f"Rank {self.rank} is {doing} alone, while rank {absent} waits for it in "
                    f"another collective, such as a barrier. {_SAME_ORDER}"
                )
        for rank, other in enumerate(theirs[:, :16].view(torch.int64).tolist()):
            if other != [purpose, self.number]:
                raise RuntimeError(
                    f"Rank {self.rank} is {doing}, while rank {rank} is {_doing(*other)}. "
                    + _SAME_ORDER
                )
        return theirs

    def all_to_all(self, tensor: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """`sent` and `received` are the numbers of rows of `tensor` to and from each rank."""
        result = tensor.new_empty((sum(received), *tensor.shape[1:]))
        dist.all_to_all_single(result, tensor.contiguous(), received, sent, self.channel.group)
        return result


def as_shard_tensor(dtensor: Tensor) -> Tensor:
    """Make it a `ShardTensor`, in place. One that was unpickled is a plain DTensor."""
    from dualadam.torch._private.shard_tensor import ShardTensor  # which is slow to import

    if type(dtensor) is not ShardTensor:
        dtensors.check_is_own(dtensor)
        dtensor.__class__ = ShardTensor
    return dtensor


def _doing(purpose: int, number: int) -> str:
    return f"{Purpose(purpose).name.lower().replace('_', ' ')} sharded table {number}"


class Route:
    """The way between this rank's sorted, distinct `ids` and their owners. All ranks make one.

    Each of `more` has a row for each id, which travels with it.
    """

    def __init__(
        self, shard: Shard, purpose: Purpose, value: int, ids: Tensor, *more: Tensor
    ) -> None:
        self.shard = shard
        self._tensors = (ids, *more)
        bounds = torch.searchsorted(ids, ids.new_tensor(shard.bounds)).tolist()
        self.sent = [stop - start for start, stop in itertools.pairwise(bounds)]
        self.values, self.received, self._arrived = shard.deliver(
            purpose, value, bounds, ids, *more
        )

    def warn_if_lopsided(self) -> None:
        """Python shows the warning once for each table."""
        mean = sum(self.sent) / self.shard.world
        if mean >= _FEWEST_TO_JUDGE and max(self.sent) > 1.5 * mean:
            warnings.warn(
                f"One rank owns far more than its share of the ids in dualadam's sharded table "
                f"{self.shard.number}, as it does when ids are numbered by frequency. The others "
                "wait for it. To spread them, look up `ids.long() * 2_654_435_761 % rows`.",
                stacklevel=1,
            )

    def to_owners(self) -> Sequence[Tensor]:
        """The ids and the rows that the ranks have sent here, in rank order."""
        send = self.shard.all_to_all
        return self._arrived or [send(x, self.sent, self.received) for x in self._tensors]

    def from_owners(self, tensor: Tensor) -> Tensor:
        """Takes a row for each id that has arrived, and gives one for each of this rank's."""
        return self.shard.all_to_all(tensor, self.received, self.sent)
