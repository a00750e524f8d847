"""Which rank owns which rows of a sharded table, and the all-to-all traffic to and from the owners.

Rank `r` of `n` owns the rows from `r * ceil(rows / n)` on, as DTensor's `Shard(0)` has it.
"""

import enum
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dualadam.torch._private import dtensors, internals
from dualadam.torch.distributed.channel import channel_beside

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
    """This rank's share of one table. `number` is the table's place among the sharded ones."""

    def __init__(self, mesh: Any, rows: int, device: torch.device, number: int) -> None:
        self.mesh, self.rows, self.device, self.number = mesh, rows, device, number
        self.world, self.rank = mesh.size(), mesh.get_local_rank()
        self.channel = channel_beside(mesh.get_group())
        most = -(-rows // self.world)
        self.bounds = [min(rank * most, rows) for rank in range(self.world + 1)]
        self.own = range(*self.bounds[self.rank : self.rank + 2])

    def whole(self, own_rows: Tensor) -> Tensor:
        """The tensor of which this rank holds `own_rows`."""
        return as_shard_tensor(dtensors.split_by_rows(own_rows, self.mesh, self.rows))

    def meet(self, purpose: Purpose, value: int, counts: Any = None) -> tuple[list[int], list[int]]:
        """Every rank's `value`, and the count that each has for this rank.

        All traffic starts with this message, so ranks that are out of step find out together.
        """
        mine = [(purpose, self.number, value, count) for count in counts or [0] * self.world]
        header = torch.tensor(mine, device=self.device)
        theirs, doing = torch.empty_like(header), _doing(purpose, self.number)
        work: Any = dist.all_to_all_single(theirs, header, group=self.channel.group, async_op=True)
        if internals.is_in_backward():  # where DDP's all-reduces do not mean that a rank waits
            work.wait()
        elif (absent := self.channel.wait_for_all(work)) is not None:
            raise RuntimeError(
                f"Rank {self.rank} is {doing} alone, while rank {absent} waits for it in another "
                f"collective, such as a barrier. {_SAME_ORDER}"
            )
        purposes, numbers, values, counts = theirs.T.tolist()
        for rank, other in enumerate(zip(purposes, numbers, strict=True)):
            if other != (purpose, self.number):
                raise RuntimeError(
                    f"Rank {self.rank} is {doing}, while rank {rank} is {_doing(*other)}. "
                    + _SAME_ORDER
                )
        return values, counts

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
    """The way between this rank's sorted, distinct `ids` and their owners. All ranks make one."""

    def __init__(self, shard: Shard, purpose: Purpose, ids: Tensor, value: int) -> None:
        self.shard = shard
        self.sent = torch.searchsorted(ids, ids.new_tensor(shard.bounds)).diff().tolist()
        self.values, self.received = shard.meet(purpose, value, self.sent)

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

    def to_owners(self, tensor: Tensor) -> Tensor:
        """Takes a row for each id, and gives what the ranks sent here, in rank order."""
        return self.shard.all_to_all(tensor, self.sent, self.received)

    def from_owners(self, tensor: Tensor) -> Tensor:
        """The reverse."""
        return self.shard.all_to_all(tensor, self.received, self.sent)
