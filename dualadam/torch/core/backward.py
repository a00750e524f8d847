"""Linking the result of a lookup to its table in autograd's graph, and the backward pass of that.

On the short path, backward leaves the ids and the vectors in the table's `.grad` itself, and hands
autograd nothing. That holds only while nobody else expects the gradient. A hook, `autograd.grad`
and the like get a row gradient through autograd, as any gradient comes.
"""

import sys
import weakref
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.autograd.graph import Node

from dualadam.kernels.contract.gradient import Gradient
from dualadam.kernels.eager import gradients
from dualadam.kernels.eager.gradients import Entries
from dualadam.torch._private import dispatch, internals, memory, unsafe
from dualadam.torch._private.call_site import blame
from dualadam.torch.core.table import Table, table_of
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.contents import Contents
from dualadam.torch.gradients.row_gradient import RowGradient, is_rows

# The short path copies the vectors. For more bytes, it pays to find out if anyone shares them.
_MOST_BYTES_COPIED = 2**19
Saved = tuple[Tensor, Entries | Tensor]  # the weight, and its entries or just their rows
# A lookup's result, what it saves, and the table if the weight has one.
Found = tuple[Tensor, Saved, "weakref.ref[Table] | None"]


class _RowContext(Protocol):
    """What the node of a lookup holds. autograd passes that node as `ctx`."""

    saved: Saved | None  # None once a backward pass has freed it
    table: "weakref.ref[Table] | None"
    has_hook: bool
    materialize_grads: bool
    needs_input_grad: tuple[bool, ...]

    def mark_dirty(self, *tensors: Tensor) -> None: ...


def linked(result: Tensor, weight: Tensor, entries: Entries) -> Tensor:
    """`result`, which was looked up in `plain(weight)`, linked to the weight by a row gradient."""
    table = table_of(weight)
    if table:
        table.note_fresh(entries.rows)
        table.ledger.counts.lookups += 1
    found = result, (weight, entries), table.reference if table else None
    # As an argument of its own, `result` would come back as a view that cannot change in place.
    differentiable = [result] if result.requires_grad else []  # Sample weights may make it so.
    result = attach_row_gradient(weight, found, *differentiable)
    if table and internals.checkpoint_hooks():
        table.note_checkpoint(result.grad_fn)
    return result


def is_awaiting_backward(node: Node) -> bool:
    """For the node of a result of `linked`."""
    return vars(node)["saved"] is not None


class _WithRowGradient(torch.autograd.Function):
    """The node of a lookup, which keeps its own copy of the ids.

    It saves no tensor with autograd. Checkpointing compares those between a forward pass and its
    repetition, of which only one may have taken the short path.
    """

    @staticmethod
    def forward(ctx: _RowContext, weight: Tensor, found: Found, *differentiable: Tensor) -> Tensor:
        result, ctx.saved, ctx.table = found
        ctx.materialize_grads = False  # zeros in place of no gradient would make the table step
        if differentiable:
            ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: _RowContext, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        """Only compiled autograd calls this, with a stand-in. A real node calls `_backward`."""
        return internals.call_uncompiled(_backward, ctx, grad, False)


@internals.never_compiled
def _backward(
    node: _RowContext, grad: Tensor | None, is_real: bool = True
) -> tuple[Tensor | None, ...]:
    saved = node.saved
    if saved is None:
        raise RuntimeError(
            "Trying to backward through the graph a second time, after its lookups have freed "
            "their ids. Specify retain_graph=True in the first backward pass."
        )
    if is_real and not internals.keeps_graph():
        node.saved = None
    if grad is None:
        return (None,) * len(node.needs_input_grad)
    weight, entries = saved
    table = node.table() if node.table else None
    if table:
        table.ledger.counts.backwards += 1
    # With sample weights that train, `linked` passes the result as a third input.
    result_grad = grad if len(node.needs_input_grad) > 2 else None
    with dispatch.no_torch_function():
        is_unhooked = is_real and not node.has_hook
        if is_unhooked and table and table.is_unobserved and _add_to_grad(table, entries, grad):
            return None, None, result_grad
        entries = entries if isinstance(entries, Entries) else Entries(entries)
        references = sys.getrefcount(grad)
        is_unshared = memory.is_autograds_alone(grad, references)
        real_node = cast(Node, node) if is_real else None
        rows = _for_autograd(real_node, weight, entries, table, grad, is_unshared)
    return (rows, None) if result_grad is None else (rows, None, result_grad)


def _add_to_grad(table: Table, entries: Entries | Tensor, grad: Tensor) -> bool:
    """Add to `.grad` without autograd, if nobody could tell. Returns whether it did."""
    param = table.param
    binding = table.binding
    if not (binding and table.is_steady and internals.only_accumulates(param, grad)):
        return False
    if grad.nbytes > _MOST_BYTES_COPIED and grad.is_contiguous():
        return False
    form = binding.form
    shape = form.shape
    # The copy is what the guard would make, since others may hold the vectors and change them.
    vectors = grad.clone(memory_format=torch.contiguous_format)
    if len(shape) > 1 and vectors.shape[1 - len(shape) :] != shape[1:]:
        return False  # the parameter has been given other data since the lookup
    if vectors.dtype is not form.dtype:
        return False
    if vectors.dim() != len(shape):
        vectors = vectors.view(-1, *shape[1:])
    if isinstance(entries, Entries):
        gradient = entries.gradient(vectors)
    else:
        gradient = tuple.__new__(Gradient, (entries, vectors, None, None))  # with no call of Python
    with table.lock:
        earlier = internals.get_grad(param)
        if earlier is not None:
            if type(earlier) is not RowGradient or not is_rows(earlier):
                return False
            earlier.append(gradient)
            torch.autograd.graph.increment_version(earlier)  # as autograd's own sum would
            return True
        rows = unsafe.without_memory(RowGradient, shape, param.stride(), vectors)
        rows.contents = Contents(
            [gradient], settled=1, owner=table.reference, form=form, captured=False
        )
        try:
            internals.set_grad(param, rows)
        except RuntimeError:  # the parameter has been given another shape, or a `grad_dtype`
            return False
        return True


def _for_autograd(
    node: Node | None,
    weight: Tensor,
    entries: Entries,
    table: Table | None,
    grad: Tensor,
    is_unshared: bool,
) -> Tensor:
    shape = weight.shape
    vectors = grad if grad.dim() == len(shape) else grad.reshape(-1, *shape[1:])
    if torch.is_grad_enabled() or not internals.has_storage(grad):
        # create_graph=True and is_grads_batched=True need a gradient made by torch's own ops.
        if table:
            table.note(differentiated_by=f"{blame('backward')} needs a differentiable gradient")
        return gradients.differentiable(entries.gradient(vectors), shape)
    if node and table and table.gather and not table.is_unobserved:
        table.note_observers(internals.has_hooks_after(node))
    # The guard copies vectors that others share, and a sharded table sums them at once.
    is_guarded = guard.has(weight) or hasattr(weight.grad_fn, "shard")
    is_private = is_guarded and not internals.has_gradient_hooks(weight)  # which come before it
    can_share = is_private and dispatch.has_plain_memory(vectors) and vectors.is_contiguous()
    # It waits for all the table's lookups, though, and a hook may write to its buffer before then.
    if can_share and is_unshared and node and internals.will_accumulate(node):
        vectors = vectors.data  # without `grad`, so that the guard can count its users
    else:
        vectors = vectors.clone(memory_format=torch.contiguous_format)
    owner = table.reference if table else None
    return RowGradient.of(shape, weight.stride(), entries.gradient(vectors), owner=owner)


def _before_graph_walk(node: _RowContext) -> None:
    """Whoever walks the graph reaches the table's own node, and may give that a hook."""
    table = node.table() if node.table else None
    if table:
        table.note_observers(True)


class _SparseContext(Protocol):
    options: tuple[int, int]  # the table's rows, and its padding row or -1
    materialize_grads: bool
    saved_tensors: tuple[Tensor]

    def save_for_backward(self, ids: Tensor, /) -> None: ...


class _WithSparseGradient(torch.autograd.Function):
    """The node of `functional.embedding` under `sparse=True`, for a result that is at hand."""

    @staticmethod
    def forward(
        ctx: _SparseContext, weight: Tensor, ids: Tensor, found: tuple[Tensor, int | None]
    ) -> Tensor:
        result, padding = found
        ctx.options = len(weight), -1 if padding is None else padding
        ctx.materialize_grads = False
        ctx.save_for_backward(ids)
        return result

    @staticmethod
    @internals.never_compiled
    def backward(ctx: _SparseContext, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is None:
            return None, None, None
        (ids,) = ctx.saved_tensors
        return _embedding_backward(grad, ids, *ctx.options, False, True), None, None


_embedding_backward = torch.ops.aten.embedding_backward.default
attach_sparse_gradient = internals.plain_apply(_WithSparseGradient)
attach_row_gradient = internals.plain_apply(_WithRowGradient)
internals.shape_node(_WithRowGradient, _backward, _before_graph_walk)
