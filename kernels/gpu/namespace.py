"""`xp` for Triton. This is a module because Triton looks up attributes on nothing else."""

import triton
import triton.language as tl

# The interpreter swaps its own into `tl`, too late for this name.
static_range = range if triton.knobs.runtime.interpret else tl.static_range


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    # In float32, `tl.sqrt` is approximate.
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(_beside(x, y), _beside(y, x), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(_beside(x, y), _beside(y, x), propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _beside(x: tl.tensor, other: tl.tensor) -> tl.tensor:
    """`x` with the dtype of `other`. `tl.maximum` would round a literal to float32."""
    return tl.where(True, x, other)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    # libdevice's would not run in the interpreter. This runs once a row.
    return (tl.exp(x.to(tl.float64)) - 1).to(x.dtype)


@triton.jit
def where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, y)


@triton.jit
def to_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32, bitcast=True)


@triton.jit
def shift_right(x: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (x.to(tl.uint32, bitcast=True) >> bits).to(tl.int32, bitcast=True)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, axis=1, keep_dims=True)


@triton.jit
def row_total(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return row_sum(tl.where(tl.arange(0, x.shape[1])[None, :] < width, x, 0))
