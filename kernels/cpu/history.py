"""The function that takes a catch-up history one step on. One thread is enough for it."""

import functools

from llvmlite import ir

from dualadam.kernels.cpu.compiler import compile_function
from dualadam.kernels.cpu.elements import Namespace
from dualadam.kernels.cpu.lanes import Lanes
from dualadam.kernels.cpu.memory import Row
from dualadam.kernels.cpu.scalars import BUILDER, F64, I32, Array, Int, counting, raw
from dualadam.kernels.cpu.translation import translated
from dualadam.spec import bind
from dualadam.spec.namespace import Formula

# The vectors are short, and none is masked. Otherwise this would be the slowest kernel to compile.
_LANES = 4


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
    """Take `count` ages on: a short vector at a time, and then the rest one by one."""
    builder = BUILDER.get()
    whole = count & -_LANES
    for start, stop, lanes in ((0, whole, _LANES), (whole, count, 1)):
        sources, targets = (
            [
                Row(builder, raw(x + 8 * i * ages), "float64", lanes=lanes)
                for i in range(scalar_count)
            ]
            for x in (source, target)
        )
        step = tuple(Lanes.splat(builder, x, lanes) for x in step_scalars)
        with counting(raw(start), raw(stop), lanes) as first:
            scalars = bind(ageing, Namespace)(
                tuple(x.load(first, None, F64) for x in sources), step
            )
            if adding:
                age = Lanes.splat(builder, builder.trunc(first, I32), lanes)
                age += Lanes.indices(builder, I32, lanes)
                scalars = bind(adding, Namespace)(scalars, age.convert("sitofp", F64), step)
            for row, values in zip(targets, scalars, strict=True):
                row.store(first, None, values)


ageing_worker = functools.cache(functools.partial(compile_function, _age))
