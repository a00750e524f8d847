"""The operations that read some rows of a table, and their row gradients."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dualadam.kernels import choice
from dualadam.kernels.contract.gradient import Gradient
from dualadam.kernels.eager import bags as on_torch_ops
from dualadam.kernels.eager import gradients
from dualadam.kernels.eager.bags import Bags, bounds_of
from dualadam.torch._private import dispatch, dtensors, internals
from dualadam.torch._private.call_site import blame
from dualadam.torch.gradients import guard
from dualadam.torch.gradients.row_gradient import RowGradient
from dualadam.torch.tables.tracker import Tracker, plain, tracker_of

Norm = tuple[float | None, float]  # `max_norm` and `norm_type`
_CPU = torch.device("cpu")
_FEWEST_FOR_THE_KERNEL = 512  # ids. For fewer, its launch costs more than its prefetching saves


class Lookup(NamedTuple):
    """One call that touches only the rows `ids` of `table`."""

    table: Tensor
    ids: Tensor
    with_row_gradient: Callable[[], Tensor]  # makes the call in that way
    # The same on the CPU kernel, with the same bits. It gives None for a form that it lacks.
    on_cpu_kernel: Callable[[], Tensor | None] | None = None
    sparse: bool = False  # whether the caller asked for a sparse gradient

    def run(self, tracker: Tracker | None, trains: bool, writes: bool = False) -> Tensor:
        """Catch the rows up, and make the call with a row gradient."""
        if not tracker:
            return self.with_row_gradient()
        tracker.note_lookup(trains)
        # If the step has used that kernel, it has been loaded anyway.
        is_quick = self.on_cpu_kernel and tracker.usage.kernel == "numba"
        with tracker.lock:
            call = self._quickest if is_quick else self.with_row_gradient
            return tracker.read_rows(self.ids, call, trains, writes)  # type: ignore[no-any-return]

    def _quickest(self) -> Tensor:
        result = self.on_cpu_kernel() if self.on_cpu_kernel else None
        return self.with_row_gradient() if result is None else result


def recognize(func: Any, args: Any, kwargs: Any) -> Lookup | None:
    """The lookup that this call is, if it is one."""
    try:
        lookup = _READERS[func](*args, **kwargs) if func in _READERS else None
    except TypeError:
        return None  # torch will say what is wrong with the arguments
    if lookup is None or not (are_ids(lookup.ids) and lookup.table.dim()):
        return None
    if dtensors.is_dtensor(lookup.table):
        return None  # these ids are not those of the local rows
    return lookup if lookup.ids.device == lookup.table.device else None


def are_ids(ids: Any) -> bool:
    return type(ids) is Tensor and ids.dtype in (torch.int64, torch.int32) and not ids.is_nested


def look_up_bags(
    kernels: Any, table: Tensor, bags: Bags, bounds: Tensor, padding: int | None = None
) -> Tensor:
    """`kernels.look_up`, with a row gradient. See `kernels.eager.bags`."""
    pooled, (rows, source) = kernels.look_up(plain(table), bags, bounds)
    if tracker := tracker_of(table):
        tracker.fresh_ids = rows
    gradient = functools.partial(gradients.of_found, padding, bags.mean, bags.length)
    return _with_row_gradient(pooled, table, gradient, rows, source, bags.offsets, bags.scale)


def look_up_merged(table: Tensor, bags: Bags, heights: tuple[int, ...], trains: bool) -> Tensor:
    """The lookup of an `EmbeddingBags`, whose tables have these heights."""
    tracker, kernels, bounds = (
        tracker_of(table),
        choice.for_bags(table),
        bounds_of(heights, table.device),
    )
    if bags.scale is not None and bags.scale.requires_grad:
        kernels = on_torch_ops  # which give the sample weights a gradient
    call = functools.partial(look_up_bags, kernels, table, bags, bounds)
    try:
        if dtensors.is_dtensor(table):  # its layer's `forward` reroutes torch's lookups
            return on_torch_ops.look_up(table, bags, bounds)[0]
        if not tracker:
            return call()
        tracker.note_lookup(trains)
        with tracker.lock:
            rows = kernels.locate(plain(table), bags, bounds).rows
            return tracker.read_rows(rows, call, trains)  # type: ignore[no-any-return]
    except (IndexError, RuntimeError):  # torch's ops raise either
        if table.is_cpu and (refusal := on_torch_ops.refusal(table, bags, bounds)):
            raise refusal from None
        raise


def _with_row_gradient(
    result: Tensor, table: Tensor, gradient: Callable[..., Gradient], *saved: Any
) -> Tensor:
    """`result`, which was looked up in `plain(table)`, linked to the table by a row gradient.

    That is `gradient(vectors, *saved)`, for the gradient of `result` as `vectors`.
    """
    if not torch.is_grad_enabled():
        return result
    # As an argument of its own, `result` would come back as a view that cannot change in place.
    linked = result if result.requires_grad else None  # as sample weights may make it
    return _link_to_table(table, linked, (result, gradient, saved))  # type: ignore[no-any-return]


class _WithRowGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, linked: Tensor | None, rest: Any) -> Tensor:
        result, ctx.gradient, saved = rest
        # The guard copies vectors that others share, and a sharded table sums them at once.
        guarded = guard.has(table) or hasattr(table.grad_fn, "shard")
        guarded = guarded and not internals.has_gradient_hooks(table)  # which come before it
        ctx.form = table.shape, table.stride(), linked is not None, guarded
        ctx.usage = tracker.usage if (tracker := tracker_of(table)) else None
        ctx.save_for_backward(*saved)
        if linked is not None:
            ctx.mark_dirty(linked)
        return result  # type: ignore[no-any-return]

    @staticmethod
    @internals.never_compiled
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (shape, strides, linked, guarded), saved = ctx.form, ctx.saved_tensors
        vectors = grad if grad.dim() == len(shape) else grad.reshape(-1, *shape[1:])
        if torch.is_grad_enabled() or not internals.has_storage(grad):
            # create_graph=True and is_grads_batched=True need a gradient made by torch's own ops.
            if ctx.usage:
                ctx.usage.differentiated_by = f"{blame('backward')} needs a differentiable gradient"
            result: Any = gradients.differentiable(ctx.gradient(vectors, *saved), shape)
        else:
            can_share = guarded and dispatch.has_plain_memory(vectors) and vectors.is_contiguous()
            if can_share and internals.will_accumulate(ctx):
                vectors = vectors.data  # without `grad`, so that the guard can count its users
            else:
                vectors = vectors.clone(memory_format=torch.contiguous_format)
            result = RowGradient.of(shape, strides, ctx.gradient(vectors, *saved))
            result.contents.usage = ctx.usage
        return result, grad if linked else None, None


_link_to_table = internals.plain_apply(_WithRowGradient)


def _through_distinct_rows(
    ids: Tensor, table: Tensor, padding: int | None, norm: Norm, finish: Callable[..., Tensor]
) -> Tensor:
    """Look each distinct row up once, and let torch `finish` on that small table.

    This serves the forms whose gradient is not one vector for each entry or bag.
    """
    rows, positions = ids.unique(return_inverse=True)
    small = _look_up(rows, table, padding, norm)
    if padding is None:
        return finish(positions, small, padding_idx=None)
    if found := (rows == padding).nonzero().view(-1).tolist():
        return finish(positions, small, padding_idx=found[0])
    # torch takes another route for a table that has a padding row, even if no id names that row.
    padded = torch.cat([small, small.new_zeros((1, *small.shape[1:]))])
    return finish(positions, padded, padding_idx=len(small))


def _look_up(ids: Tensor, table: Tensor, padding: int | None, norm: Norm) -> Tensor:
    memory = plain(table)
    if padding is None and norm[0] is None:
        result = torch.embedding(memory, ids)
    else:
        result = functional.embedding(ids, memory, padding, *norm)
    if not torch.is_grad_enabled():
        return result
    rows = gradients.flat_copy(ids, torch.int64)
    if tracker := tracker_of(table):
        tracker.fresh_ids = rows
    gradient = functools.partial(gradients.of_found, _row(padding, table), False, 1)
    return _with_row_gradient(result, table, gradient, rows, None, None, None)


def _on_cpu_kernel(table: Tensor, ids: Tensor, pooling: Any, padding: Any = None) -> Tensor | None:
    """`pooling` is the number of bags, their length or offsets, and whether to take the mean."""
    shape = table.shape
    if table.dtype is not torch.float32 or len(shape) != 2 or not table.is_contiguous():
        return None
    if not (table.is_cpu and shape[1] and (padding is None or 0 <= padding < shape[0])):
        return None
    number, length, offsets, mean = pooling or (ids.numel(), 1, None, False)
    bags = Bags(ids.long().contiguous(), number, offsets, length, None, mean)
    bounds = bounds_of(shape[:1], _CPU)
    try:
        result = look_up_bags(choice.for_bags(table), table, bags, bounds, padding)
    except IndexError:
        return None  # torch will say what is wrong
    return result if pooling or ids.dim() == 1 else result.view(*ids.shape, shape[1])


def _row(index: int | None, table: Tensor) -> int | None:
    return index + len(table) if index is not None and index < 0 else index


# Each reader has the signature of its operation.


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lookup:
    arguments = input, weight, _row(padding_idx, weight), (max_norm, norm_type)
    if not scale_grad_by_freq:
        is_worth = max_norm is None and are_ids(input) and input.numel() >= _FEWEST_FOR_THE_KERNEL
        quick = (
            functools.partial(_on_cpu_kernel, weight, input, None, arguments[2])
            if is_worth
            else None
        )
        return Lookup(weight, input, functools.partial(_look_up, *arguments), quick, sparse)
    finish = functools.partial(functional.embedding, scale_grad_by_freq=True)
    return Lookup(weight, input, functools.partial(_through_distinct_rows, *arguments, finish))


def _raw_embedding(
    weight: Tensor, indices: Tensor, padding_idx: int = -1, *flags: bool, **named: bool
) -> Lookup:
    padding = padding_idx if 0 <= padding_idx < len(weight) else None
    return embedding(indices, weight, padding, None, 2.0, *flags, **named)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Lookup:
    padding = _row(padding_idx, weight)
    pool = functools.partial(
        functional.embedding_bag,
        offsets=offsets,
        mode=mode,
        scale_grad_by_freq=scale_grad_by_freq,
        per_sample_weights=per_sample_weights,
        include_last_offset=include_last_offset,
    )

    def run() -> Tensor:
        beyond = has_ids_beyond(input, offsets, include_last_offset)
        if mode == "max" or scale_grad_by_freq or beyond:
            return _through_distinct_rows(input, weight, padding, (max_norm, norm_type), pool)
        result = pool(
            input, plain(weight), max_norm=max_norm, norm_type=norm_type, padding_idx=padding
        )
        gradient = functools.partial(gradients.of_bags, padding, mode == "mean")
        saved = input, offsets, per_sample_weights
        return _with_row_gradient(result, weight, gradient, *saved)

    def quick() -> Tensor | None:
        if input.dim() == 2 and offsets is None:
            return _on_cpu_kernel(weight, input, (*input.shape, None, mode == "mean"))
        if offsets is None or not (are_ids(offsets) and offsets.is_cpu):
            return None
        if (input.dim(), offsets.dim()) != (1, 1):
            return None
        number = len(offsets) - include_last_offset
        if number < 1 or has_ids_beyond(input, offsets, include_last_offset):
            return None
        starts = offsets[:number].long().contiguous()
        return _on_cpu_kernel(weight, input, (number, 0, starts, mode == "mean"))

    # With sample weights, torch fuses each multiplication and addition, so its bits differ.
    options = max_norm, padding, per_sample_weights
    simple = mode in ("sum", "mean") and not scale_grad_by_freq and all(x is None for x in options)
    return Lookup(weight, input, run, quick if simple else None, sparse)


def has_ids_beyond(ids: Tensor, offsets: Tensor | None, include_last_offset: bool) -> bool:
    """Whether ids follow the last bag, which is torch's to interpret. CUDA adds them to it."""
    if not include_last_offset or offsets is None or not offsets.is_cpu or not len(offsets):
        return False
    return int(offsets[-1]) != ids.numel()


def _gathered(table: Tensor, ids: Tensor, gather: Callable[[Tensor], Tensor]) -> Lookup:
    def run() -> Tensor:
        gradient = functools.partial(gradients.of_rows, None)
        return _with_row_gradient(gather(plain(table)), table, gradient, ids)

    return Lookup(table, ids, run)


def _index_select(input: Tensor, dim: int, index: Tensor) -> Lookup | None:
    if dim not in (0, -input.dim()):
        return None
    return _gathered(input, index, lambda table: table.index_select(0, index))


def _getitem(table: Tensor, index: Any) -> Lookup | None:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if isinstance(first, list) and first and all(type(x) is int for x in first):
        first = torch.tensor(first, device=table.device)
    elif isinstance(first, np.ndarray) and first.dtype in (np.int64, np.int32):
        first = torch.tensor(first.copy(), device=table.device)
    whole_rows = all(x is ... or (isinstance(x, slice) and x == slice(None)) for x in rest)
    if not (are_ids(first) and first.dim() and whole_rows and table.dim()):
        return None  # a single id gives a view, which could be written later
    first = first.to(table.device)
    ids = torch.where(first < 0, first + len(table), first)
    return _gathered(table, ids, lambda detached: detached[index])


_READERS: dict[Any, Callable[..., Lookup | None]] = {
    functional.embedding: embedding,
    functional.embedding_bag: embedding_bag,
    torch.embedding: _raw_embedding,
    torch.ops.aten.embedding.default: _raw_embedding,  # as an exported program calls it
    torch.index_select: _index_select,
    Tensor.index_select: _index_select,
    Tensor.__getitem__: _getitem,
}
