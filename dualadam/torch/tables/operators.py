"""A lookup as a registered operator, which torch.compile can keep in its graph.

The table is no input of the graph. A *token* is: a tensor that holds the number of the table's
`Anchor`, and that autograd regards as computed from the table. The operator's backward pass leaves
its row gradient with the anchor, and the token's own node, outside the graph, passes that on.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dualadam.kernels import choice
from dualadam.kernels.contract.gradient import Gradient, concatenate
from dualadam.kernels.eager import gradients
from dualadam.kernels.eager.bags import Bags, bounds_of
from dualadam.torch._private import dispatch, internals
from dualadam.torch.gradients import row_index, sparse
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.tables import lookups
from dualadam.torch.tables.tracker import plain, tracker_of

_anchors: "weakref.WeakValueDictionary[int, Anchor]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Anchor:
    """Leads from a compiled graph to one table."""

    def __init__(self, table: Tensor) -> None:
        self.table, self.number = table, next(_numbers)
        self.waiting: dict[int, list[tuple[Gradient, bool]]] = {}  # by backward pass
        _anchors[self.number] = self

    def new_token(self) -> Tensor:
        """It serves every step, for as long as the table keeps its shape, dtype and device."""
        with torch.inference_mode(False), torch.enable_grad():
            return _Token.apply(self.table, self)  # type: ignore[no-any-return]


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, anchor: Anchor) -> Tensor:
        ctx.anchor = anchor  # a backward pass needs it, even if the table has been given back since
        return torch.full((1,), anchor.number, dtype=torch.float64, device="cpu")

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        anchor = ctx.anchor
        if not (waiting := anchor.waiting.pop(internals.backward_pass(), None)):
            return None, None
        (parts, are_sparse), table = zip(*waiting, strict=True), anchor.table
        gradient, tracker = concatenate(parts), tracker_of(table)
        with dispatch.no_torch_function():
            if torch.is_grad_enabled():
                return gradients.differentiable(gradient, table.shape), None
            if all(are_sparse) and not (
                tracker and tracker.wants_row_gradients and not tracker.is_stock
            ):
                summed: Any = gradient.touched().summed()
                return sparse.from_ids(table, 1, summed.ids, summed.vectors), None
            rows = RowGradient.of(table.shape, table.stride(), gradient)
        rows.contents.usage = tracker and tracker.usage
        return rows, None


# `mode` is "rows" for `F.embedding`, "index" for `table[ids]`, whose ids may be negative, or that
# of a bag. `heights` are those of an `EmbeddingBags`.
_ARGUMENTS = (
    "Tensor token, Tensor ids, Tensor? offsets, Tensor? weights, int[] row, ScalarType dtype, "
    "str mode, bool include_last_offset, int? padding, int[] heights, bool sparse"
)
# Both act on the host's records, which a replay of a CUDA graph would not.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, torch.Tag.needs_contiguous_strides
_library = torch.library.Library("dualadam", "DEF")
_library.define(f"lookup({_ARGUMENTS}) -> Tensor", tags=_TAGS)
_library.define(f"lookup_backward(Tensor grad, int serial, {_ARGUMENTS}) -> Tensor", tags=_TAGS)
lookup, _lookup_backward = (
    torch.ops.dualadam.lookup.default,
    torch.ops.dualadam.lookup_backward.default,
)


class _Call(NamedTuple):
    """The arguments of `lookup`."""

    token: Tensor
    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None
    row: Sequence[int]
    dtype: torch.dtype
    mode: str
    include_last_offset: bool
    padding: int | None
    heights: Sequence[int]
    sparse: bool

    @property
    def anchor(self) -> Anchor:
        return _anchors[int(self.token.item())]

    @property
    def shape(self) -> tuple[Any, ...]:
        """Of the result."""
        if self.mode in ("rows", "index"):
            return *self.ids.shape, *self.row
        if self.offsets is None:
            return self.ids.shape[0], *self.row
        return self.offsets.shape[0] - int(self.include_last_offset), *self.row

    def on(self, table: Tensor) -> "_Call":
        """The same call, with no negative id."""
        if self.mode != "index":
            return self
        return self._replace(ids=row_index.as_ids(self.ids, len(table)), mode="rows")

    @property
    def bags(self) -> Bags:
        length = self.ids.shape[1] if self.offsets is None else 0
        return Bags(
            self.ids, self.shape[0], self.offsets, length, self.weights, self.mode == "mean"
        )


def _look_up(*arguments: Any) -> Tensor:
    """This catches rows up, but counts as pure: the values that the table stands for stay."""
    call = _Call(*arguments)
    table = call.anchor.table
    with dispatch.no_torch_function(), torch.no_grad():
        call = call.on(table)
        if call.heights:
            return lookups.look_up_merged(table, call.bags, tuple(call.heights), trains=True)
        if call.mode == "rows":
            found = lookups.embedding(call.ids, table)
        elif lookups.has_ids_beyond(call.ids, call.offsets, call.include_last_offset):
            raise ValueError("The last offset must be the number of ids. Drop the ids beyond it.")
        else:
            options = call.mode, False, call.weights, call.include_last_offset, call.padding
            found = lookups.embedding_bag(call.ids, table, call.offsets, None, 2, False, *options)
        return found.run(tracker_of(table), trains=True).contiguous()


def _leave_gradient(grad: Tensor, serial: int, *arguments: Any) -> Tensor:
    call = _Call(*arguments)
    anchor = call.anchor
    vectors = grad.clone(memory_format=torch.contiguous_format).view(-1, *call.row)
    call = call.on(anchor.table)
    if call.heights:
        with dispatch.no_torch_function():
            table, bags = plain(anchor.table), call.bags
        found = choice.for_bags(table).locate(
            table, bags, bounds_of(tuple(call.heights), table.device)
        )
        gradient = gradients.of_found(
            None, bags.mean, bags.length, vectors, *found, *arguments[2:4]
        )
    elif call.mode == "rows":
        gradient = gradients.of_rows(call.padding, vectors, call.ids)
    else:
        gradient = gradients.of_bags(call.padding, call.mode == "mean", vectors, *arguments[1:4])
    if (key := internals.backward_pass()) is not None:
        anchor.waiting.setdefault(key, []).append((gradient, call.sparse))
        # `autograd.grad` for other tensors never reaches the token's node.
        internals.after_backward(functools.partial(anchor.waiting.pop, key, None))
    return call.token.new_zeros(1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    leave: Callable[..., Tensor] = _lookup_backward
    if torch.is_grad_enabled():
        leave = _leave_gradient  # under create_graph=True, autograd must see each operation
    # The serial number keeps the compiler from merging two calls, each of which must happen.
    token = leave(grad, next(_numbers), *ctx.saved_tensors, *ctx.options)
    return token, *[None] * (len(_Call._fields) - 1)


def _fake_look_up(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    return call.ids.new_empty(call.shape, dtype=call.dtype)


_library.impl("lookup", _look_up, "CompositeExplicitAutograd")
_library.impl("lookup_backward", _leave_gradient, "CompositeExplicitAutograd")
torch.library.register_autograd(lookup, _backward, setup_context=_save, lib=_library)
torch.library.register_fake(lookup, _fake_look_up, lib=_library)
torch.library.register_fake(
    _lookup_backward, lambda _, __, token, *rest: token.clone(), lib=_library
)
