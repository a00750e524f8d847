"""A lookup as a registered operator, which torch.compile can keep in its graph.

The table is no input of the graph. A *token* is: a tensor that holds the number of the table's
`Anchor`, and that autograd regards as computed from the table. The operator's backward pass leaves
its row gradient with the anchor, and the token's own node, outside the graph, passes that on.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dualadam.kernels.contract.gradient import Gradient, concatenate
from dualadam.kernels.eager import gradients
from dualadam.torch._private import dispatch, internals
from dualadam.torch.core import lookup
from dualadam.torch.core.request import ROW_MODES, Lookup
from dualadam.torch.core.table import table_of
from dualadam.torch.gradients import sparse
from dualadam.torch.gradients.row_gradient import RowGradient

_anchors: "weakref.WeakValueDictionary[int, Anchor]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Anchor:
    """Leads from a compiled graph to one table."""

    def __init__(self, table: Tensor) -> None:
        _register_fakes()
        self.table = table
        self.number = next(_numbers)
        self.waiting: dict[int | None, list[tuple[Gradient, bool]]] = {}  # by backward pass
        _anchors[self.number] = self

    def new_token(self) -> Tensor:
        """It serves every step, for as long as the table keeps its shape, dtype and device."""
        with torch.inference_mode(False), torch.enable_grad():
            token: Tensor = _Token.apply(self.table, self)
        return token


class _TokenContext(Protocol):
    anchor: Anchor


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _TokenContext, table: Tensor, anchor: Anchor) -> Tensor:
        # A backward pass needs the anchor, even if the table has been given back since.
        ctx.anchor = anchor
        return torch.full((1,), anchor.number, dtype=torch.float64, device="cpu")

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _TokenContext, unused: Tensor) -> tuple[Tensor | None, None]:
        anchor = ctx.anchor
        waiting = anchor.waiting.pop(internals.backward_pass(), None)
        if not waiting:
            return None, None
        parts, are_sparse = zip(*waiting, strict=True)
        gradient = concatenate(parts)
        weight = anchor.table
        table = table_of(weight)
        with dispatch.no_torch_function():
            if torch.is_grad_enabled():
                return gradients.differentiable(gradient, weight.shape), None
            if all(are_sparse) and not (table and table.replaces_sparse_gradients):
                ids, vectors, _, _ = gradient.touched().summed()
                assert ids is not None
                return sparse.from_ids(weight, 1, ids, vectors), None
            owner = table.reference if table else None
            return RowGradient.of(weight.shape, weight.stride(), gradient, owner=owner), None


# These are the fields of a `Lookup`, with a token, a row's shape and a dtype for its weight.
_ARGUMENTS = (
    "Tensor token, Tensor ids, Tensor? offsets, Tensor? weights, int[] row, ScalarType dtype, "
    "str mode, bool include_last_offset, int? padding, int[] heights, bool sparse"
)
# Both operators change records on the host, which a replay of a CUDA graph would not do.
_TAGS = torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe, torch.Tag.needs_contiguous_strides
_library = torch.library.Library("dualadam", "DEF")
_library.define(f"lookup({_ARGUMENTS}) -> Tensor", tags=_TAGS)
_library.define(f"lookup_backward(Tensor grad, int serial, {_ARGUMENTS}) -> Tensor", tags=_TAGS)
LOOKUP = torch.ops.dualadam.lookup.default
_lookup_backward = torch.ops.dualadam.lookup_backward.default


class _Call(NamedTuple):
    """The arguments of `LOOKUP`."""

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
    def shape(self) -> tuple[int, ...]:
        """The shape of the result."""
        if self.mode in ROW_MODES:
            return *self.ids.shape, *self.row
        if self.offsets is None:
            return self.ids.shape[0], *self.row
        return self.offsets.shape[0] - int(self.include_last_offset), *self.row

    @property
    def request(self) -> Lookup[Tensor]:
        return Lookup(
            self.ids,
            self.anchor.table,
            self.padding,
            mode=self.mode,
            offsets=self.offsets,
            sample_weights=self.weights,
            include_last_offset=self.include_last_offset,
            heights=self.heights,
        )


def _look_up(*arguments: Any) -> Tensor:
    """This catches rows up, but counts as pure: the values that the table stands for stay."""
    request = _Call(*arguments).request
    with dispatch.no_torch_function(), torch.no_grad():
        if lookup.has_ids_beyond(request):
            raise ValueError("The last offset must be the number of ids. Drop the ids beyond it.")
        result = lookup.on_short_path(request) if internals.is_plain_call() else None
        if result is None:
            result = lookup.look_up(request, trains=True)
        return result.contiguous()


def _leave_gradient(grad: Tensor, serial: int, *arguments: Any) -> Tensor:
    call = _Call(*arguments)
    anchor = call.anchor
    vectors = grad.clone(memory_format=torch.contiguous_format).view(-1, *call.row)
    with dispatch.no_torch_function():
        gradient = lookup.entries_of(call.request, len(vectors)).gradient(vectors)
    key = internals.backward_pass()
    if key is not None:
        anchor.waiting.setdefault(key, []).append((gradient, call.sparse))
        # `autograd.grad` for other tensors never reaches the token's node.
        internals.after_backward(functools.partial(anchor.waiting.pop, key, None))
    return call.token.new_zeros(1)


class _LookupContext(Protocol):
    """A `_Call` in two parts: its four tensors, and the rest."""

    saved_tensors: tuple[Tensor | None, ...]
    options: tuple[object, ...]

    def save_for_backward(self, *tensors: object) -> None: ...


def _save(ctx: _LookupContext, inputs: tuple[object, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.options = inputs[4:]


def _backward(ctx: _LookupContext, grad: Tensor) -> tuple[Tensor | None, ...]:
    leave: Callable[..., Tensor] = _lookup_backward
    if torch.is_grad_enabled():
        leave = _leave_gradient  # Under create_graph=True, autograd must see each operation.
    # The serial number keeps the compiler from merging two calls, each of which must happen.
    token = leave(grad, next(_numbers), *ctx.saved_tensors, *ctx.options)
    return token, *[None] * (len(_Call._fields) - 1)


def _fake_look_up(*arguments: Any) -> Tensor:
    call = _Call(*arguments)
    return call.ids.new_empty(call.shape, dtype=call.dtype)


def _fake_leave_gradient(grad: Tensor, serial: int, token: Tensor, *rest: object) -> Tensor:
    return token.clone()


@functools.cache
def _register_fakes() -> None:
    """torch searches all modules for the caller's source, so this waits until it is needed."""
    torch.library.register_fake(LOOKUP, _fake_look_up, lib=_library)
    torch.library.register_fake(_lookup_backward, _fake_leave_gradient, lib=_library)


_library.impl("lookup", _look_up, "CompositeExplicitAutograd")
_library.impl("lookup_backward", _leave_gradient, "CompositeExplicitAutograd")
torch.library.register_autograd(LOOKUP, _backward, setup_context=_save, lib=_library)
