"""Judging a self-test, in which a few rows take our step beside torch's."""

import torch
from torch import Tensor

# This is a share of the distance moved. A wrong step is off by far more, and rounding by far less.
_TOLERANCE = 1e-3

SELF_TEST_THREAD = "dualadam self-test"  # its name


class SelfTestError(RuntimeError):
    """Our step has given another result than the stock one."""


def require_close(
    what: str, actual: Tensor, expected: Tensor, initial: Tensor, largest: float = 0
) -> None:
    """`largest` is the size of any larger numbers that the result was computed from."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise SelfTestError(f"In the self-test, {what} has another shape or dtype than in torch.")
    if not expected.numel():
        return
    moved = (expected - initial).abs().max()
    rounding = 16 * torch.finfo(expected.dtype).eps * expected.abs().max().clamp(min=largest)
    error = (actual.to(expected.device) - expected).abs().max()
    if not error <= _TOLERANCE * moved + rounding:
        raise SelfTestError(
            f"In the self-test on {expected.device}, {what} is {error:.3g} away from the stock "
            f"result, which has moved by {moved:.3g}."
        )
