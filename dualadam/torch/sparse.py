"""Reading sparse gradients and summing their duplicates."""

import torch


def flat_ids(grad: torch.Tensor) -> torch.Tensor:
    """One contiguous id per entry. Several sparse dimensions count as one, in row-major order."""
    indices = grad._indices()
    if grad.sparse_dim() == 1:
        return indices.contiguous()
    ids = indices.new_zeros(indices.size(1))
    inside = torch.ones_like(ids, dtype=torch.bool)
    for index, size in zip(indices, grad.shape, strict=False):
        ids = ids * size + index
        inside &= (index >= 0) & (index < size)
    return ids.where(inside, -1)  # a bad index must not pass for another element


def sum_duplicates(ids: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The distinct ids, sorted, and their sums in at least float32.

    `coalesce()` would be slower, and would sum half precision in half precision.
    """
    rows, inverse = ids.view(-1).unique(return_inverse=True)
    values = values.to(torch.promote_types(values.dtype, torch.float32))
    sums = values.new_zeros((len(rows), *values.shape[1:]))
    # Each device has one of these two that adds in a fixed order.
    if values.is_cpu:
        return rows, sums.index_add_(0, inverse, values)
    return rows, sums.index_put_((inverse,), values, accumulate=True)


def unravel(ids: torch.Tensor, shape: tuple[int, ...]) -> tuple[torch.Tensor, ...]:
    """The inverse of `flat_ids`."""
    return torch.unravel_index(ids, shape) if len(shape) > 1 else (ids,)[: len(shape)]


def with_entries(like: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """A sparse tensor of the shape of `like`. The optimizer checks the ids, so torch need not."""
    return torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)


def summed(grad: torch.Tensor) -> torch.Tensor:
    """`grad` with one entry per id, in new memory."""
    rows, sums = sum_duplicates(flat_ids(grad), grad._values())
    index = unravel(rows, grad.shape[: grad.sparse_dim()])
    indices = torch.stack(index) if index else rows.new_empty((0, len(rows)))
    return with_entries(grad, indices, sums.to(grad.dtype))._coalesced_(True)
