"""A gradient in the form in which it arrives."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from dualadam.kernels.contract import cuda

# On a GPU, this id marks an entry that does not count, since dropping it would take a wait.
NO_ROW = -(2**62)


class Gradient(NamedTuple):
    """Adds `scale[i] * vectors[source[i]]` to row `ids[i]`, for each *entry* `i`.

    Ids come in any order and may repeat. A bag's gradient is stored once, and all of the bag's
    entries name it as their source. `ids`, `source` and `scale` are contiguous, and are read flat.
    """

    ids: torch.Tensor | None  # int64. None for a dense gradient: one vector for each row, in order
    vectors: torch.Tensor
    source: torch.Tensor | None = None  # int64. None if entry `i` takes vector `i`
    scale: torch.Tensor | None = None  # of `sum_dtype`. None for ones

    @property
    def sum_dtype(self) -> torch.dtype:
        """At least float32: summed in bfloat16, 4,096 ones make 256."""
        return torch.promote_types(self.vectors.dtype, torch.float32)

    def without(self, row: int) -> "Gradient":
        """The gradient without the entries of one row. The vectors stay where they are."""
        assert self.ids is not None
        if cuda.is_gpu(self.ids.device):
            return self._replace(ids=self.ids.masked_fill(self.ids == row, NO_ROW))
        return self._dropping(row)

    def touched(self) -> "Gradient":
        """The gradient as torch's ops can take it: with no id of `NO_ROW`."""
        on_a_gpu = self.ids is not None and cuda.is_gpu(self.ids.device)
        return self._dropping(NO_ROW) if on_a_gpu else self

    def _dropping(self, row: int) -> "Gradient":
        ids, vectors, source, scale = self
        assert ids is not None
        kept = (ids.view(-1) != row).nonzero().view(-1)
        if kept.numel() == ids.numel():
            return self
        source = kept if source is None else source.view(-1)[kept]
        scale = None if scale is None else scale.view(-1)[kept]
        return Gradient(ids.view(-1)[kept], vectors, source, scale)

    def summed(self) -> "Gradient":
        """By torch's ops, in new memory: the distinct ids in order, and a vector for each."""
        assert self.ids is not None
        ids = self.ids.view(-1)
        vectors = self.vectors.to(self.sum_dtype)
        if self.source is None and self.scale is None:
            rows, inverse = ids.unique(return_inverse=True)
            sums = vectors.new_zeros((len(rows), *vectors.shape[1:]))
            # Each device has one of these two that adds in a fixed order.
            if vectors.is_cpu:
                return Gradient(rows, sums.index_add_(0, inverse, vectors))
            return Gradient(rows, sums.index_put_((inverse,), vectors, accumulate=True))

        # With each id's entries as one bag, torch sums them without a vector for each entry.
        ids, order = ids.sort(stable=True)
        rows, counts = ids.unique_consecutive(return_counts=True)
        sums = torch.nn.functional.embedding_bag(
            order if self.source is None else self.source.view(-1)[order],
            vectors.reshape(len(vectors), math.prod(vectors.shape[1:])),
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=None if self.scale is None else self.scale.view(-1)[order],
        )
        return Gradient(rows, sums.view(len(rows), *vectors.shape[1:]))


class Sums(NamedTuple):
    """A gradient in new memory, with its distinct ids in order and a vector for each.

    On a GPU the host does not know how many those are. There they are followed by entries that
    add zero to the first id's row, up to the old number of entries or the table's number of rows.
    """

    gradient: Gradient
    distinct: torch.Tensor | None  # the number of distinct ids, if such entries may follow


def concatenate(parts: Sequence[Gradient]) -> Gradient:
    """The sum of sparse gradients, as one that has all their entries."""
    if len(parts) == 1:
        return parts[0]
    pooled = any(part.source is not None for part in parts)
    scaled = any(part.scale is not None for part in parts)
    ids = []
    sources = []
    scales = []
    offset = 0
    for part in parts:
        assert part.ids is not None
        count = part.ids.numel()
        device = part.ids.device
        ids.append(part.ids.view(-1))
        if pooled:
            own = torch.arange(count, device=device) if part.source is None else part.source
            sources.append(own.view(-1) + offset)
            offset += len(part.vectors)
        if scaled and part.scale is None:
            scales.append(torch.ones(count, dtype=part.sum_dtype, device=device))
        elif part.scale is not None:
            scales.append(part.scale.view(-1))
    return Gradient(
        torch.cat(ids),
        torch.cat([part.vectors for part in parts]),
        torch.cat(sources) if pooled else None,
        torch.cat(scales) if scaled else None,
    )
