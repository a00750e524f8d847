"""Loading, updating and storing a tile of rows.

`row` is `(rows, 1)` and `column` is `(1, columns)`, both int64. `live` says which rows take part,
and `mask` which elements.
"""

import triton
import triton.language as tl

from dualadam.kernels.gpu import namespace
from dualadam.kernels.gpu.tables import BUFFERS, COEFFICIENTS, NOISE_KEY, pointer
from dualadam.spec import bind, rounding
from dualadam.spec.namespace import Formula


def jit(function: Formula) -> "triton.JITFunction":
    """`triton.jit` for a formula that `bind` has copied."""
    scope = function.__globals__
    scope["tl"] = tl  # the interpreter looks for it
    for name in function.__code__.co_names:
        if isinstance(scope.get(name), int | float):
            scope[name] = tl.constexpr(scope[name])  # Triton reads no other global number
    compiled = triton.jit(function)
    # Triton 3.4 tells constant functions apart by name alone, and would run one plan's kernel for
    # another. So the name carries a digest of the source, with that of all that it calls.
    function.__qualname__ += f"_{getattr(compiled, 'cache_key', '')[:16]}"
    return compiled


_noise = bind(rounding.noise, namespace, jit)
_to_bfloat16 = bind(rounding.to_bfloat16, namespace, jit)
_to_float16 = bind(rounding.to_float16, namespace, jit)


@triton.jit
def load_as(pointers: tl.tensor, mask: tl.tensor, COMPUTE: tl.constexpr) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0).to(COMPUTE)


@triton.jit
def open_rows(
    record: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    TILE: tl.constexpr,
) -> "tl.tuple":
    """The pointers and the mask of each buffer, then the weight, and the moments."""
    pointers = ()
    masks = ()
    for i in tl.static_range(TILE.buffers):
        at = pointer(record + BUFFERS + i, TILE.dtypes[i], TILE.aligned) + row * TILE.row_strides[i]
        if TILE.per_row[i]:
            pointers = pointers + (at,)
            masks = masks + (live,)
        else:
            pointers = pointers + (at + column * TILE.column_strides[i],)
            masks = masks + (mask,)
    moments = ()
    for i in tl.static_range(1, TILE.moments + 1):
        moments = moments + (load_as(pointers[i], masks[i], TILE.compute),)
    return pointers, masks, load_as(pointers[0], mask, TILE.compute), moments


@triton.jit
def store_rows(
    record: tl.tensor,
    pointers: "tl.tuple",
    masks: "tl.tuple",
    values: "tl.tuple",
    elements: tl.tensor,  # each one's flat index in the table
    FIRST_STREAM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    # Several warps may hold the same value, and all must have read it before one writes it.
    tl.debug_barrier()
    noise_key = tl.load(record + NOISE_KEY).to(tl.int32)
    for i in tl.static_range(TILE.buffers):
        value = values[i]
        bits = _noise(elements.to(tl.int32), tl.full((), FIRST_STREAM + i, tl.int32), noise_key)
        if pointers[i].dtype.element_ty == tl.bfloat16:
            value = _to_bfloat16(value, bits)
        elif pointers[i].dtype.element_ty == tl.float16:
            value = _to_float16(value, bits)
        tl.store(pointers[i], value.to(pointers[i].dtype.element_ty), mask=masks[i])


@triton.jit
def _coefficients(
    record: tl.tensor, START: tl.constexpr, COUNT: tl.constexpr, TILE: tl.constexpr
) -> "tl.tuple":
    scalars = ()
    for i in tl.static_range(COUNT):
        exact = tl.load(record + COEFFICIENTS + START + i).to(tl.float64, bitcast=True)
        scalars = scalars + (exact.to(TILE.compute),)
    return scalars


@triton.jit
def update_rows(
    record: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    mask: tl.tensor,
    grad: tl.tensor,  # summed
    STEP_ROW: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    pointers, masks, weight, moments = open_rows(record, row, column, live, mask, TILE)
    if TILE.counts_steps:
        row_step = tl.load(pointers[TILE.buffers - 1], mask=live, other=0) + 1
    else:
        row_step = tl.zeros((1, 1), tl.int32)  # unused
    weight, moments = STEP_ROW(
        weight,
        grad,
        moments,
        row_step.to(TILE.compute),
        TILE.width,
        _coefficients(record, 0, 2, TILE),
        _coefficients(record, 2, TILE.coefficients, TILE),
    )
    values = (weight,) + moments + (row_step,)
    store_rows(record, pointers, masks, values, row * TILE.width + column, 0, TILE)
