"""Between torch's sparse tensors and `Gradient`."""

import math

import torch
from torch import Tensor

from dualadam.kernels import sums
from dualadam.kernels.contract.gradient import Gradient, Sums
from dualadam.kernels.eager.executor import unravel
from dualadam.torch._private import internals


def read(grad: Tensor, sparse_dim: int) -> Gradient:
    """The entries of `grad`. Several sparse dimensions count as one, in row-major order."""
    indices = internals.indices(grad)
    if sparse_dim == 1:
        return Gradient(indices.contiguous(), internals.values(grad))
    ids = indices.new_zeros(indices.size(1))
    inside = torch.ones_like(ids, dtype=torch.bool)
    for index, size in zip(indices, grad.shape, strict=False):
        ids = ids * size + index
        inside &= (index >= 0) & (index < size)
    # A bad index must not pass for another element.
    return Gradient(ids.where(inside, -1), internals.values(grad))


def with_entries(like: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """A sparse tensor of the shape of `like`. The optimizer checks the ids, so torch need not."""
    return torch.sparse_coo_tensor(
        indices, values, like.shape, device=values.device, check_invariants=False
    )


def from_ids(like: Tensor, dims: int, ids: Tensor, values: Tensor) -> Tensor:
    """The reverse of `read`, with the shape and the dtype of `like`."""
    index = unravel(ids, like.shape[:dims])
    indices = torch.stack(index) if index else ids.new_empty((0, len(ids)))
    return with_entries(like, indices, values.to(like.dtype))


def sums_of(grad: Tensor) -> Sums:
    dims = grad.sparse_dim()
    return sums.summed(read(grad, dims), math.prod(grad.shape[:dims]))


def summed(grad: Tensor) -> Tensor:
    """`grad` in new memory, with each id's vectors added up: see `Sums`."""
    (ids, vectors, _, _), distinct = sums_of(grad)
    assert ids is not None
    result = from_ids(grad, grad.sparse_dim(), ids, vectors)
    return internals.mark_coalesced(result, distinct is None)


def for_norm(entries: Tensor, size: int, norm_type: float) -> Tensor:
    """A tensor with the norm of one that has `size` elements: `entries`, and zeros."""
    # Unlisted zeros matter to negative orders, and an empty tensor has no largest element.
    if entries.numel() < size and (norm_type < 0 or not entries.numel()):
        return entries.new_zeros(1)
    return entries
