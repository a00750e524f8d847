"""A row gradient in *compact* form: its distinct rows, and one row that stands for all others.

Operators work on that form at the batch's cost.
"""

import collections
from collections.abc import Iterable

import torch
from torch import Tensor

from dualadam.kernels import sums
from dualadam.kernels.contract import cuda
from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch.gradients.contents import Contents, check_same_side
from dualadam.torch.gradients.row_gradient import RowGradient


def is_compact(value: object) -> bool:
    """Whether its `distinct` rows and `other_row_of` describe all of `value`, and may be called."""
    if type(value) is not RowGradient or not value.numel():
        return False
    contents = value.contents
    return contents.dense is None and not (
        contents.penalty or contents.captured or cuda.is_capturing()
    )


def other_row_of(gradient: RowGradient) -> Tensor:
    """What each row that it does not touch holds, with a first dimension of one."""
    if gradient.contents.fill is not None:
        return gradient.contents.fill
    return torch.zeros((1, *gradient.shape[1:]), dtype=gradient.dtype, device=gradient.device)


def rows_at(gradient: RowGradient, ids: Tensor) -> Tensor:
    """A copy of these rows, whether it touches them or not."""
    own, vectors = gradient.distinct()
    if ids is own:
        return vectors.clone()
    places = torch.searchsorted(own, ids)
    is_touched = torch.cat([own, own.new_full((1,), -1)])[places] == ids
    return torch.cat([vectors, other_row_of(gradient)])[places.where(is_touched, len(own))]


def store(
    gradient: RowGradient, ids: Tensor, vectors: Tensor, other_row: Tensor | None = None
) -> RowGradient:
    """Have the gradient hold these distinct rows, in order. It takes over their memory."""
    if other_row is not None and gradient.is_floating_point() and not other_row.any():
        other_row = None
    if other_row is None:
        # A plain lazy step leaves a row alone once the user has set its gradient to zero.
        is_zero = vectors.reshape(len(ids), gradient.numel() // len(gradient)).eq(0).all(1)
        if is_zero.any():
            ids = ids[~is_zero]
            vectors = vectors[~is_zero]
    contents = gradient.contents
    parts = [Gradient(ids, vectors.contiguous())]
    Contents.__init__(contents, parts, fill=other_row, owned=True, settled=1, owner=contents.owner)
    return gradient


def sum_together(gradients: Iterable[Tensor]) -> None:
    """`RowGradient.sums` for all row gradients among these at once, as clipping needs."""
    alike: dict[object, dict[int, tuple[Contents, Gradient, int]]] = collections.defaultdict(dict)
    for gradient in gradients:
        if type(gradient) is not RowGradient:
            continue
        contents = gradient.contents
        if contents.owned or contents.dense is not None:
            continue
        if contents.form and len(contents.parts) == 1:  # from the short path, and so on the CPU
            entries = contents.parts[0]
        else:
            check_same_side(contents.captured)
            entries = gradient.entries()
        vectors = entries.vectors
        form = vectors.device, vectors.dtype, vectors.shape[1:]
        alike[form][id(contents)] = contents, entries, gradient.shape[0]
    for found in alike.values():
        all_contents, all_entries, heights = zip(*found.values(), strict=True)
        for contents, summed in zip(
            all_contents, sums.all_summed(all_entries, heights), strict=True
        ):
            contents.hold_sums(summed)
