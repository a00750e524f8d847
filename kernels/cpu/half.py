"""Between half-precision bits and float32."""

from llvmlite import ir

from dualadam.kernels.cpu.compiler import FEATURES, TRIPLE
from dualadam.kernels.cpu.lanes import Lanes
from dualadam.kernels.cpu.scalars import F32, I16, I32

# Without F16C, LLVM calls a library function that may not be linked, and the process aborts.
_IN_HARDWARE = not TRIPLE.startswith("x86") or "+f16c" in FEATURES
_BIAS_GAP = (127 - 15) << 23  # between the exponents of float32 and float16
_INFINITY = 0x7C00


def widen(bits: Lanes, dtype: str) -> Lanes:
    if dtype == "bfloat16":
        return (bits.convert("zext", I32) * 0x10000).convert("bitcast", F32)
    if _IN_HARDWARE:
        return bits.convert("bitcast", ir.HalfType()).convert("fpext", F32)
    bits = bits.convert("zext", I32)
    size = bits & 0x7FFF
    normal = size * 0x2000 + _BIAS_GAP
    subnormal = (size.convert("sitofp", F32) / 2**24).convert("bitcast", I32)
    finite = (size < 0x400).select(subnormal, normal)
    magnitude = (size < _INFINITY).select(finite, normal + _BIAS_GAP)
    return (magnitude | (bits & 0x8000) * 0x10000).convert("bitcast", F32)


def narrow(values: Lanes, dtype: str) -> Lanes:
    """The bits of values that need no rounding, though they may be too large."""
    bits = values.convert("bitcast", I32)
    if dtype == "bfloat16":
        return bits.shift_right(16).convert("trunc", I16)
    if _IN_HARDWARE:
        return values.convert("fptrunc", ir.HalfType()).convert("bitcast", I16)
    size = bits & 0x7FFFFFFF
    zero = bits & 0
    subnormal = (size.convert("bitcast", F32) * 2**24).convert("fptosi", I32)
    finite = (size < 0x38800000).select(subnormal, (size - _BIAS_GAP).shift_right(13))  # 2^-14
    special = (size < 0x7F800001).select(zero + _INFINITY, zero + 0x7E00)  # infinity or NaN
    magnitude = (size < 0x47800000).select(finite, special)  # 2^16
    return (magnitude | bits.shift_right(16) & 0x8000).convert("trunc", I16)
