"""The function that takes a catch-up history one step on. One thread is enough for it."""

import functools

from llvmlite import ir

from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.elements import Namespace
from dualadam.kernels.cpu.lanes import Lanes
from dualadam.kernels.cpu.memory import Mask, for_each_vector
from dualadam.kernels.cpu.rows import vector_at
from dualadam.kernels.cpu.scalars import BUILDER, F64, I32, Array, Int, raw
from dualadam.kernels.cpu.translation import translated
from dualadam.spec import bind
from dualadam.spec.namespace import Formula


@translated
def _age(
    address: Int, ageing: Formula, adding: Formula | None, scalar_count: int, step_count: int
) -> None:
    """`address` leads to the addresses of both histories, their length, `young`, and the step."""
    old, new, ages, young = Array(address).first(4)
    rest = ages, scalar_count, Array(address + 32, F64).first(step_count)
    for scalar in range(scalar_count):
        Array(new)[ages * scalar] = Array(old)[ages * scalar]
    _age_some(old, new + 8, young, ageing, adding, *rest)
    _age_some(old + 8 * young, new + 8 * (young + 1), ages - 1 - young, ageing, None, *rest)


def _age_some(
    source: Int,
    target: Int,
    count: Int,
    ageing: Formula,
    adding: Formula | None,
    ages: Int,
    scalar_count: int,
    step_scalars: list[ir.Value],
) -> None:
    """Take `count` ages on, a SIMD vector at a time."""
    builder = BUILDER.get()
    sources, targets = (
        [vector_at(first + 8 * i * ages, "float64") for i in range(scalar_count)]
        for first in (source, target)
    )
    step = tuple(Lanes.splat(builder, x) for x in step_scalars)

    def body(first: ir.Value, mask: Mask | None) -> None:
        scalars = bind(ageing, Namespace)(tuple(x.load(first, mask, F64) for x in sources), step)
        if adding:
            age = Lanes.splat(builder, builder.trunc(first, I32)) + Lanes.indices(builder, I32)
            scalars = bind(adding, Namespace)(scalars, age.convert("sitofp", F64), step)
        for row, lanes in zip(targets, scalars, strict=True):
            row.store(first, mask, lanes)

    for_each_vector(builder, raw(count), body)


ageing_worker = functools.cache(functools.partial(compile_function, _age))
