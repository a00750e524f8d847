"""The function that takes a catch-up history one step on. One thread is enough for it."""

import functools
from collections.abc import Sequence
from typing import Any, cast

from llvmlite import ir

from dualadam.kernels.cpu.compiler import compile_function, emitter, int64s, variant_of
from dualadam.kernels.cpu.elements import Namespace
from dualadam.kernels.cpu.lanes import F64, I32, I64, Lanes
from dualadam.kernels.cpu.memory import Mask, Row, for_each_vector
from dualadam.spec import bind
from dualadam.spec.namespace import Formula

# What differs between variants. `ageing_worker` supplies these as globals.
SCALARS = 0
age_young = age_old = cast(Any, None)


def _age(address: int) -> None:
    """`address` leads to the addresses of both histories, their length, `young`, and the step."""
    words = int64s(address, 4)
    old, new, ages, young, step = words[0], words[1], words[2], words[3], address + 32
    for scalar in range(SCALARS):
        int64s(new + 8 * ages * scalar, 1)[0] = int64s(old + 8 * ages * scalar, 1)[0]
    age_young((old, new + 8, ages, young, step))
    age_old((old + 8 * young, new + 8 * (young + 1), ages, ages - 1 - young, step))


def _ager(ageing: Formula, adding: Formula | None, scalar_count: int, step_count: int) -> Any:
    """`age((source, target, ages, count, step))` for `count` ages, a SIMD vector at a time."""

    def emit(builder: ir.IRBuilder, *arguments: ir.Value) -> None:
        source, target, ages, count, step_at = arguments

        def rows(first: ir.Value) -> Sequence[Row]:
            offsets = (builder.mul(ages, I64(8 * i)) for i in range(scalar_count))
            return [Row(builder, builder.add(first, offset), "float64") for offset in offsets]

        sources, targets = rows(source), rows(target)
        pointer = builder.inttoptr(step_at, F64.as_pointer())
        loaded = (builder.load(builder.gep(pointer, [I64(i)])) for i in range(step_count))
        step = tuple(Lanes.splat(builder, x) for x in loaded)

        def body(first: ir.Value, mask: Mask | None) -> None:
            scalars = bind(ageing, Namespace)(
                tuple(x.load(first, mask, F64) for x in sources), step
            )
            if adding:
                age = Lanes.splat(builder, builder.trunc(first, I32)) + Lanes.indices(builder, I32)
                scalars = bind(adding, Namespace)(scalars, age.convert("sitofp", F64), step)
            for row, lanes in zip(targets, scalars, strict=True):
                row.store(first, mask, lanes)

        for_each_vector(builder, count, body)

    return emitter(emit)


@functools.cache
def ageing_worker(ageing: Formula, adding: Formula | None, scalars: int, step_count: int) -> Any:
    helpers = {
        "SCALARS": scalars,
        "age_young": _ager(ageing, adding, scalars, step_count),
        "age_old": _ager(ageing, None, scalars, step_count),
    }
    return compile_function(variant_of(_age, "age", ageing, adding, scalars, step_count, **helpers))
