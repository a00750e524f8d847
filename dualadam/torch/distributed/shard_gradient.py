"""The gradient of a sharded table: the sum of the entries that all ranks hold.

A backward pass gives each rank entries for the ids that it looked up. `send_to_owners` moves them,
after which each rank holds all the entries of its own rows, and no others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch._private import dispatch, dtensors, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.distributed.shard import Purpose, Route, Shard
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.gradients.sparse import for_norm

if TYPE_CHECKING:
    from dualadam.torch._private.types import OpOverload

aten = torch.ops.aten
_NONE, _ROWS, _DENSE = range(3)  # the kinds of gradient that a rank may have


class ShardGradient(RowGradient):
    """A row gradient, with the table's own ids, whose norm and overflow check span the ranks.

    No rank has room to fill it in, so what would do that is refused.
    """

    shard: Shard

    @staticmethod
    def over(shard: Shard, rows: RowGradient) -> RowGradient:
        rows.__class__ = ShardGradient
        rows.shard = shard  # type: ignore[attr-defined]
        return rows

    def local(self) -> RowGradient:
        """The gradient of this rank's rows, numbered from zero."""
        rows = self.rows()
        ids = self._checked(rows.ids) - self.shard.own.start
        shape = len(self.shard.own), *self.shape[1:]
        return RowGradient.of(shape, self.stride(), rows._replace(ids=ids), self)

    def _checked(self, ids: Tensor | None) -> Tensor:
        assert ids is not None
        own = self.shard.own
        if ids.numel() and not all(int(x) in own for x in ids.aminmax()):
            raise RuntimeError(
                f"The gradient of sharded table {self.shard.number} has not been sent to the ranks "
                "that own its rows. Call the module that `data_parallel` returned, and run the "
                "last forward and backward pass of a step outside `no_sync()`."
            )
        return ids

    def to_dense(self, *args: object, **kwargs: object) -> Tensor:
        """A DTensor with the same values."""
        return self.shard.whole(self.local().to_dense())

    def filled_in(self, operation: object) -> NoReturn:
        raise RuntimeError(
            f"{blame(operation)} needs all of a sharded table's gradient, which holds only "
            "rows. It can be scaled, clipped, measured by a norm, and given to a dualadam "
            "optimizer. For anything else, `.to_dense()` makes a DTensor of it."
        )

    data: Any = property(Tensor.detach, lambda self, _: self.filled_in(".grad.data = ..."))

    def __repr__(self, **options: object) -> str:  # type: ignore[override]
        return f"ShardGradient(shape={tuple(self.shape)}, own_rows={self.shard.own})"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        # These come before dispatch, where a DTensor among the arguments would take the call.
        if func is internals.unscale:
            _unscale(*args)
            return None
        if func is internals.foreach_norm:
            return [torch.linalg.vector_norm(x, *args[1:], **kwargs) for x in args[0]]
        leaves = internals.tree_leaves((args, kwargs))
        if any(map(dtensors.is_dtensor, leaves)):
            _first(leaves).filled_in(func)
        return dispatch.NO_TORCH_FUNCTION(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        operation = func.overloadpacket
        first = _first(internals.tree_leaves((args, kwargs)))
        if operation is aten.linalg_vector_norm:
            return first._norm(*args[1:], **kwargs or {})  # noqa: SLF001
        if operation in (aten.add, aten.add_, aten.copy_) and type(args[0]) is not type(args[1]):
            first.filled_in(operation)
        result = super().__torch_dispatch__(func, types, args, kwargs)
        return cls.over(first.shard, result) if type(result) is RowGradient else result

    def _norm(
        self,
        order: float = 2,
        dim: Sequence[int] | None = None,
        keepdim: bool = False,
        dtype: torch.dtype | None = None,
        **others: object,
    ) -> Tensor:
        if dim is not None or keepdim:
            self.filled_in("a norm with `dim` or `keepdim`")
        shard = self.shard
        ids, vectors, _, _ = self.sums()
        self._checked(ids)
        entries = for_norm(vectors, max(len(shard.own), 1) * self.shape[1], order)
        # The ranks exchange integers, so each norm travels as its bits.
        own = torch.linalg.vector_norm(entries, order).double().view(torch.int64)
        bits = shard.meet(Purpose.TAKING_THE_GRADIENT_NORM_OF, int(own))
        owners = shard.bounds.index(shard.rows)  # the last ranks may have no rows
        norms = torch.tensor(bits[:owners], device=self.device).view(torch.float64)
        # A norm of order 0 is a count, and the ranks' counts add up.
        total: Tensor = torch.linalg.vector_norm(norms, order or 1)
        return total.to(dtype or self.dtype)


def _first(values: Sequence[object]) -> ShardGradient:
    return next(x for x in values if isinstance(x, ShardGradient))


def _unscale(gradients: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    """GradScaler's operation. An overflow on one rank must skip the step on all."""
    with dispatch.no_torch_function():
        for some in dtensors.kept_apart(gradients):
            internals.unscale(some, found_inf, inverse_scale)
    found = _first(gradients).shard.meet(Purpose.UNSCALING_THE_GRADIENT_OF, int(found_inf))
    found_inf.fill_(max(found))


def summed(gradient: Gradient, rows: int) -> Gradient:
    """The distinct ids in order, and a vector for each. On a GPU, this waits for their number."""
    (ids, vectors, _, _), distinct = sums.summed(gradient, rows)
    assert ids is not None
    count = None if distinct is None else int(distinct)
    return Gradient(ids[:count], vectors[:count])


@torch.no_grad()
def send_to_owners(table: Tensor, shard: Shard) -> None:
    """Send one summed vector for each distinct id. Entries that are home already stay there."""
    grad = table.grad
    if isinstance(grad, ShardGradient):
        kind = _ROWS
        on_a_gpu = cuda.is_gpu(shard.device)
        ids, vectors, _, _ = summed(grad.rows(), shard.rows) if on_a_gpu else grad.sums()
    else:
        kind = _NONE if grad is None else _DENSE
        ids = torch.arange(0, device=shard.device)
        dtype = torch.promote_types(table.dtype, torch.float32)
        vectors = ids.new_empty((0, table.size(1)), dtype=dtype)
    assert ids is not None
    route = Route(shard, Purpose.ENDING_A_BACKWARD_PASS_OF, kind, ids, vectors)
    if _ROWS not in route.values:
        return
    if _DENSE in route.values:
        raise RuntimeError(
            f"Sharded table {shard.number} has a dense gradient on rank "
            f"{route.values.index(_DENSE)}. Use it only by calling its layer, or do not shard it."
        )
    arrived = Gradient(*route.to_owners())
    table.grad = ShardGradient.over(
        shard, RowGradient.of(table.shape, table.stride(), arrived, table)
    )
