"""The backward pass of a lookup: from the gradient of its result to that of its table."""

from typing import NamedTuple

import torch

from dualadam.kernels.contract.gradient import NO_ROW, Gradient
from dualadam.kernels.eager.bags import bag_of_each_id, lengths

Tensor = torch.Tensor


class Entries(NamedTuple):
    """What backward needs to know of a lookup. No one else may write to these tensors."""

    rows: Tensor  # flat int64
    padding: int | None = None  # a row that gets no gradient
    # The rest describes bags.
    source: Tensor | None = None  # the bag of each row. None if each has its own
    mean: bool = False
    length: int = 1  # of each bag, unless there are offsets
    offsets: Tensor | None = None
    weights: Tensor | None = None  # a factor for each row

    def gradient(self, vectors: Tensor) -> Gradient:
        """The table's gradient. `vectors` is that of the result, with one for each id or bag."""
        rows, padding, source, mean, length, offsets, weights = self
        gradient = Gradient(rows, vectors, source)
        if weights is not None:
            gradient = gradient._replace(scale=flat_copy(weights, gradient.sum_dtype))
        if padding is not None:
            gradient = gradient.without(padding)
        if not mean or gradient.source is None:
            return gradient
        if padding is not None:
            assert gradient.ids is not None
            counted = torch.ne(gradient.ids, NO_ROW).long()
            sizes = rows.new_zeros(len(vectors)).index_add_(0, gradient.source, counted)
        elif offsets is not None:
            sizes = lengths(offsets, len(rows))
        else:
            return gradient._replace(vectors=vectors / max(length, 1))
        return gradient._replace(vectors=vectors / sizes.clamp_(min=1)[:, None])


def entries_of_bags(
    ids: Tensor,
    bags: int,
    padding: int | None,
    mean: bool,
    offsets: Tensor | None,
    weights: Tensor | None,
) -> Entries:
    """For the arguments of an `embedding_bag` that has given so many `bags`."""
    length = ids.size(-1)
    if offsets is not None:
        offsets = offsets[:bags].clone()
        ids = ids if bags else ids[:0]
    source = bag_of_each_id(ids, bags, offsets, length)
    weights = None if weights is None else weights.clone()
    return Entries(flat_copy(ids, torch.int64), padding, source, mean, length, offsets, weights)


def differentiable(gradient: Gradient, shape: torch.Size) -> Tensor:
    """The dense gradient, by operations that autograd can follow and `vmap` can batch."""
    ids, vectors, source, scale = gradient.touched()
    assert ids is not None
    entries = vectors.to(gradient.sum_dtype)
    entries = entries if source is None else entries.index_select(0, source.view(-1))
    entries = entries if scale is None else entries * scale[:, None]
    return entries.new_zeros(shape).index_add(0, ids.view(-1), entries).to(vectors.dtype)


def flat_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The caller may refill its buffer before the step."""
    if tensor.dtype is dtype and tensor.dim() == 1:
        return tensor.clone()  # which is contiguous, and costs half as much to call
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format).view(-1)
