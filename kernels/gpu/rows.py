"""Updating a tile of rows whose gradients are already summed."""

from typing import Any

import triton
import triton.language as tl

from dualadam.kernels.gpu import namespace
from dualadam.spec import bind, rounding
from dualadam.spec.namespace import Formula


def _jit(function: Any) -> Any:
    function.__globals__["tl"] = tl  # the interpreter looks for it
    return triton.jit(function)


def jit_formula(formula: Formula) -> Any:
    return bind(formula, namespace, _jit)


_noise = jit_formula(rounding.noise)
_to_bfloat16 = jit_formula(rounding.to_bfloat16)
_to_float16 = jit_formula(rounding.to_float16)


@triton.jit
def load_as(pointers: tl.tensor, mask: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0).to(COMPUTE)


@triton.jit
def _scalars(coefficients: "tl.tuple", COMPUTE: tl.constexpr) -> "tl.tuple":
    # Python floats reach a kernel as float32, so float64 coefficients come through memory.
    if tl.float64 == COMPUTE:
        scalars = [tl.load(pointer) for pointer in coefficients]
    else:
        scalars = [tl.full((), value, COMPUTE) for value in coefficients]
    return scalars


@triton.jit
def _store(
    pointers: tl.tensor,
    value: tl.tensor,
    mask: tl.tensor,
    elements: tl.tensor,
    stream: tl.constexpr,
    key: tl.tensor,
) -> None:
    dtype: tl.constexpr = pointers.dtype.element_ty
    if dtype == tl.bfloat16:
        value = _to_bfloat16(value, _noise(elements, tl.full((), stream, tl.int32), key))
    elif dtype == tl.float16:
        value = _to_float16(value, _noise(elements, tl.full((), stream, tl.int32), key))
    tl.store(pointers, value.to(dtype), mask=mask)


@triton.jit
def update_rows(
    buffers: "tl.tuple",
    row: tl.tensor,  # (rows, 1), int64
    column: tl.tensor,  # (1, columns), int64
    live: tl.tensor,  # which rows to update
    mask: tl.tensor,  # which elements to update
    grad: tl.tensor,
    decay_coefficients: "tl.tuple",
    coefficients: "tl.tuple",
    key: tl.tensor,
    DECAY: tl.constexpr,
    UPDATE: tl.constexpr,
    DEBIAS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    COMPUTE: tl.constexpr = grad.dtype
    scalars = _scalars(coefficients, COMPUTE)
    if DEBIAS is not None:
        count_at = buffers[SHAPE.moments + 1] + row * SHAPE.row_strides[SHAPE.moments + 1]
        count = tl.load(count_at, mask=live, other=0) + 1
        scalars = DEBIAS(count.to(COMPUTE), scalars)

    pointers = ()
    masks = ()
    for i in tl.static_range(SHAPE.moments + 1):
        at = buffers[i] + row * SHAPE.row_strides[i]
        if SHAPE.per_row[i]:
            pointers, masks = pointers + (at,), masks + (live,)
        else:
            pointers, masks = pointers + (at + column * SHAPE.column_strides[i],), masks + (mask,)
    weight = load_as(pointers[0], mask, COMPUTE)
    moments = ()
    for i in tl.static_range(1, SHAPE.moments + 1):
        moments = moments + (load_as(pointers[i], masks[i], COMPUTE),)

    weight, grad = DECAY(weight, grad, _scalars(decay_coefficients, COMPUTE))
    square = grad * grad
    if SHAPE.rowwise:
        square = tl.sum(square, axis=1, keep_dims=True) / SHAPE.width
    weight, moments = UPDATE(weight, grad, square, moments, scalars)

    # Several warps may hold the same value, and all must have read it before one writes it.
    tl.debug_barrier()
    elements = (row * SHAPE.width + column).to(tl.int32)
    _store(pointers[0], weight, mask, elements, 0, key)
    for i in tl.static_range(1, SHAPE.moments + 1):
        _store(pointers[i], moments[i - 1], masks[i], elements, i, key)
    if DEBIAS is not None:
        tl.store(count_at, count, mask=live)
