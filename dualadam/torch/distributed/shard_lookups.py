"""Lookups in a sharded table.

A rank fetches each of its distinct ids once from the owner. Those rows make a small table, on which
the layer's own lookup then runs, so that every option of the layer keeps its meaning.
"""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dualadam.torch._private import dtensors, internals
from dualadam.torch.core import lookup
from dualadam.torch.distributed import shard_gradient
from dualadam.torch.distributed.shard import Purpose, Route, Shard, as_shard_tensor
from dualadam.torch.distributed.shard_gradient import ShardGradient
from dualadam.torch.gradients.row_gradient import RowGradient

CANNOT_COUNT = (
    "`scale_grad_by_freq` would count a sharded table's ids on each rank alone. Drop that option, "
    "or do not shard this layer."
)


class ShardedForward:
    """Stands in for a layer's `forward`, and runs it with its weight's lookups rerouted."""

    def __init__(self, layer: Any, number: int) -> None:
        self.layer = layer
        self.number = number
        self.forward = layer.forward

    def shard(self) -> Shard:
        weight: Any = as_shard_tensor(self.layer.weight)  # Loading a model may replace it.
        return Shard(weight.device_mesh, len(weight), weight.device, self.number)

    @internals.never_traced
    def __call__(self, *args: object, **kwargs: object) -> object:
        if self.forward is self:  # A pickle stores a bound method by name, which now leads here.
            self.forward = type(self.layer).forward.__get__(self.layer)
        with _Rerouting(self):
            return self.forward(*args, **kwargs)


class _Rerouting(TorchFunctionMode):
    def __init__(self, owner: ShardedForward) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        looks_up = func is functional.embedding or func is functional.embedding_bag
        if looks_up and args[1] is self.owner.layer.weight and dtensors.is_dtensor(args[1]):
            return _look_up(func, self.owner.shard(), *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _look_up(
    func: Callable[..., Tensor], shard: Shard, ids: Tensor, table: Tensor, **options: Any
) -> Tensor:
    if not lookup.are_ids(ids) or ids.device != shard.device:
        raise TypeError(
            f"A sharded layer takes a plain tensor of int64 or int32 ids on {shard.device}. For "
            "ragged bags, pass flat ids with offsets."
        )
    if options["scale_grad_by_freq"]:
        raise ValueError(CANNOT_COUNT)
    distinct, positions = ids.long().unique(return_inverse=True)
    small = _fetch(shard, table, distinct, options["max_norm"], options["norm_type"])
    padding = options["padding_idx"]
    found = [] if padding is None else (distinct == padding % shard.rows).nonzero().tolist()
    options |= {"max_norm": None, "padding_idx": found[0][0] if found else None}
    if not (table.requires_grad and torch.is_grad_enabled()):
        return func(positions, small, **options)
    small = _Fetched.apply(table, (small, distinct, shard))
    request = lookup.recognize(func, (positions, small), options)
    assert request
    return lookup.look_up(request, trains=True)


@torch.no_grad()
def _fetch(
    shard: Shard, table: Tensor, ids: Tensor, max_norm: float | None, norm_type: float
) -> Tensor:
    """The rows of these sorted, distinct ids, as their owners have them."""
    ends = ids[[0, -1]].tolist() if len(ids) else []
    bad = next((x for x in ends if not 0 <= x < shard.rows), 0)
    route = Route(shard, Purpose.LOOKING_UP, bad, ids)
    for rank, bad in enumerate(route.values):
        if bad:
            raise IndexError(
                f"Rank {rank} has an id that is out of range for sharded table {shard.number}: "
                f"{bad}, where there are {shard.rows} rows. Check the ids against the table's size."
            )
    route.warn_if_lopsided()
    wanted = route.to_owners()[0].sub_(shard.own.start)
    own = dtensors.local(table)
    return route.from_owners(functional.embedding(wanted, own, None, max_norm, norm_type))


class _FetchContext(Protocol):
    ids: Tensor  # of the rows of the small table
    shard: Shard
    form: tuple[torch.Size, tuple[int, ...]]  # the sharded table's shape and strides


class _Fetched(torch.autograd.Function):
    """Links the small table to the sharded one."""

    @staticmethod
    def forward(ctx: _FetchContext, table: Tensor, rest: tuple[Tensor, Tensor, Shard]) -> Tensor:
        small, ids, shard = rest
        ctx.ids = ids
        ctx.shard = shard
        ctx.form = table.shape, table.stride()
        return small

    @staticmethod
    def backward(ctx: _FetchContext, grad: Tensor) -> tuple[Tensor, None]:
        if not isinstance(grad, RowGradient):
            raise RuntimeError("A sharded table cannot be differentiated twice. Drop create_graph.")
        shape, strides = ctx.form
        summed = shard_gradient.summed(grad.rows(), len(grad))
        summed.vectors.div_(ctx.shard.world)  # The ranks are averaged, as under DDP.
        summed = summed._replace(ids=ctx.ids[summed.ids])
        rows = RowGradient.of(shape, strides, summed, grad, summed=True)
        return ShardGradient.over(ctx.shard, rows), None
