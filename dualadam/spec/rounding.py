"""Unbiased stochastic rounding from float32 to half precision.

The random bits are a hash of (seed, table, step, element), so there is no generator state:
a run repeats and resumes exactly, and replicas agree. Integers are int32 and wrap around.
`noise`, the keys and the rounding functions are formulas: see `namespace`.
"""

import functools

from dualadam.spec.namespace import Array, bind, xp


def noise(counter: "Array", stream: "Array", key: "Array") -> "Array":
    # The multipliers and shifts after the first line are those of the lowbias32 hash.
    x = counter * -0x61C8864F + stream * 0x2545F491 + key
    x = (x ^ xp.shift_right(x, 16)) * 0x7FEB352D
    x = (x ^ xp.shift_right(x, 15)) * -0x7B935975
    return x ^ xp.shift_right(x, 16)


def to_bfloat16(value: "Array", bits: "Array") -> "Array":
    # Adding noise to the 16 bits that are cut off carries upward with the right probability.
    rounded = xp.from_bits((xp.to_bits(value) + (bits & 0xFFFF)) & -0x10000)
    return xp.where(value == value, rounded, value)  # the carry could turn a NaN into zero


def to_float16(value: "Array", bits: "Array") -> "Array":
    # Below 2^-14, float16 is evenly spaced. Adding ±2^-14 moves such a value to where cutting
    # off 13 bits leaves that same spacing.
    raw = xp.to_bits(value)
    tiny = (raw & 0x7FFFFFFF) < 0x38800000
    lift = xp.from_bits((raw ^ (raw & 0x7FFFFFFF)) | 0x38800000)
    lifted = xp.to_bits(xp.where(tiny, value + lift, value))
    rounded = xp.from_bits((lifted + (bits & 0x1FFF)) & -0x2000)
    return xp.where(value == value, xp.where(tiny, rounded - lift, rounded), value)


# Each returns float32 values that the narrow dtype holds exactly.
ROUNDERS = {"bfloat16": to_bfloat16, "float16": to_float16}
# A step draws noise for buffer number `i` from stream `i`, and catch-up from this one plus `i`.
CATCH_UP_STREAM = 16


def table_key(seed: "Array", table: "Array") -> "Array":
    return noise(seed, table, 1)


def noise_key(seed: "Array", table: "Array", step: "Array") -> "Array":
    """The key of one table's step."""
    return noise(step, table, table_key(seed, table))


class _PythonInts:
    """`xp` for Python's integers. They do not wrap around, but their low 32 bits are the same."""

    @staticmethod
    def shift_right(x: int, bits: int) -> int:
        return (x & 0xFFFFFFFF) >> bits


_table_key = functools.lru_cache(4096)(bind(table_key, _PythonInts))
_host_noise_key = bind(noise_key, _PythonInts, table_key=_table_key)


def host_noise_key(seed: int, table: int, step: int, start: int = 0) -> int:
    """`noise_key` for executors that count steps in Python.

    A shard that begins at element `start` of its table, and counts from zero, gets a key that makes
    up for that in the first line of `noise`.
    """
    key = _host_noise_key(seed, table, step) + start * -0x61C8864F
    return int(key + 2**31) % 2**32 - 2**31
