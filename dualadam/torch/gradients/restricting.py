"""Choosing rows of a parameter, and restricting a dense gradient to them."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from dualadam.kernels.contract.gradient import Gradient
from dualadam.torch._private import dtensors
from dualadam.torch.gradients.clipping import Parameters, with_gradients
from dualadam.torch.gradients.row_gradient import RowGradient

Rows = Tensor | npt.NDArray[np.bool_ | np.integer] | Sequence[int]  # a mask, or ids


def ids_of(name: str, given: Rows, height: int, device: torch.device) -> Tensor:
    """The int64 ids that a mask or a list of ids stands for, in new memory."""
    rows = torch.as_tensor(given, device=device)
    if rows.dtype is torch.bool:
        if rows.shape != (height,):
            raise ValueError(
                f"The mask `{name}` has shape {tuple(rows.shape)}. It needs one value for each of "
                f"the {height} rows."
            )
        return rows.nonzero().view(-1)
    # torch reads uint8 as a mask, and NumPy as ids.
    if rows.dim() != 1 or (len(rows) and rows.dtype not in (torch.int64, torch.int32)):
        raise TypeError(
            f"`{name}` must be a mask of bools or a flat list of int64 or int32 ids, but is "
            f"{rows.dtype} of shape {tuple(rows.shape)}."
        )
    bad = rows[(rows < 0) | (rows >= height)]
    if len(bad):
        raise IndexError(f"`{name}` has id {int(bad[0])}, but there are {height} rows.")
    return rows.to(torch.int64, copy=True, memory_format=torch.contiguous_format)


def restrict_grad_(parameters: Parameters, rows: Rows) -> None:
    """Make dense gradients hold only `rows`, so that a lazy step leaves the other rows alone.

    Call it between `backward()` and `step()`. No gradient is copied. Gaussian splatting updates
    only the splats that a view can see in this way.

    >>> from dualadam.torch import LazyAdam
    >>> means = torch.nn.Parameter(torch.ones(4, 1))
    >>> optimizer = LazyAdam([means], lr=0.5)
    >>> means.sum().backward()
    >>> restrict_grad_(means, torch.tensor([True, False, False, True]))
    >>> optimizer.step()
    >>> means.detach().view(-1).round(decimals=3)
    tensor([0.5000, 1.0000, 1.0000, 0.5000])

    Args:
        parameters: One or several, with the same number of rows. Those without a gradient are
            skipped.
        rows: A mask with a bool for each row, or ids in any order, which may repeat.
    """
    params = with_gradients(parameters)
    heights = {param.shape[0] if param.dim() else None for param in params}
    if len(heights) > 1 or None in heights:
        raise ValueError(
            "The parameters must all have the same number of rows, but have shapes "
            f"{[tuple(param.shape) for param in params]}. Pass only those that `rows` refers to."
        )
    if any(map(dtensors.is_dtensor, params)):
        raise TypeError("`restrict_grad_` cannot take a DTensor. Keep those parameters unsharded.")
    if any(x.grad.layout is not torch.strided or type(x.grad) is RowGradient for x in params):
        raise TypeError(
            "A gradient holds only some rows already. `restrict_grad_` takes dense ones: call it "
            "once, after the last backward pass of a step."
        )
    if not isinstance(rows, Tensor):
        rows = torch.as_tensor(rows, device="cpu")
    ids = {}
    for device in {param.device for param in params}:
        touched = ids_of("rows", rows, params[0].shape[0], device)
        ids[device] = touched if rows.dtype is torch.bool else touched.unique()
    for param in params:
        gradient = Gradient(ids[param.device], param.grad.detach(), source=ids[param.device])
        param.grad = RowGradient.of(param.shape, param.stride(), gradient)
