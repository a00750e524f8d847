"""Under `capturable`: working out a step's scalars on the device, so that a graph can replay it.

The host's records hold the coefficients for a learning rate of one, before any bias correction.
After them comes each table's `Clock`, from which `set_scalars` rewrites them.
"""

from array import array

import torch
import triton
import triton.language as tl

from dualadam.kernels.contract.executor import Operand
from dualadam.kernels.gpu import namespace
from dualadam.kernels.gpu.launch import launcher, to_device
from dualadam.kernels.gpu.rows import jit
from dualadam.kernels.gpu.tables import COEFFICIENTS, NOISE_KEY, RECORD_WORDS, pointer
from dualadam.spec import bind, rounding

STEPS, RATE, SEED, POSITION, PROPORTIONAL, STEP_BYTES, CLOCK_WORDS = map(tl.constexpr, range(7))
_noise_key = bind(rounding.noise_key, namespace, jit)


def upload(memory: "array[int]", operands: list[Operand]) -> torch.Tensor:
    """The records on the device, with the coefficients and the noise key of the coming step."""
    words = array("q", memory)
    for operand in operands:
        assert operand.clock
        steps, rate, seed, position, proportional, debias, count = operand.clock
        words.extend(
            (steps.data_ptr(), rate.data_ptr(), seed, position, proportional, steps.itemsize)
        )
    device = operands[0].layout.device
    table_count = len(operands)
    records = to_device(words, device, for_a_graph=True)
    constants = bind(debias, namespace, jit), count, operands[0].plan.coefficient_count
    launcher(set_scalars, device, *constants)((table_count, 1), records, table_count)
    return records


@triton.jit
def set_scalars(
    records: tl.tensor,
    table_count: tl.tensor,
    DEBIAS: tl.constexpr,
    BEFORE: tl.constexpr,  # the number of the update's coefficients before `DEBIAS`
    AFTER: tl.constexpr,
) -> None:
    record = records + tl.program_id(0) * RECORD_WORDS
    clock = records + table_count * RECORD_WORDS + tl.program_id(0) * CLOCK_WORDS
    is_wide = tl.load(clock + STEP_BYTES) == 8  # torch's own optimizers count in float32
    wide = tl.load(pointer(clock + STEPS, tl.float64, False), mask=is_wide, other=0)
    narrow = tl.load(pointer(clock + STEPS, tl.float32, False), mask=~is_wide, other=0)
    step = wide + narrow.to(tl.float64) + 1
    rate = tl.load(pointer(clock + RATE, tl.float64, False))
    proportional = tl.load(clock + PROPORTIONAL)
    scalars = ()
    for i in tl.static_range(2 + BEFORE):
        at_one = tl.load(record + COEFFICIENTS + i).to(tl.float64, bitcast=True)
        scalars = scalars + (tl.where((proportional >> i) & 1 != 0, rate * at_one, at_one),)
    scalars = scalars[:2] + DEBIAS(step, scalars[2:])
    tl.debug_barrier()  # every thread has read what one of them now overwrites
    for i in tl.static_range(2 + AFTER):
        tl.store(record + COEFFICIENTS + i, scalars[i].to(tl.int64, bitcast=True))
    seed, position = tl.load(clock + SEED).to(tl.int32), tl.load(clock + POSITION).to(tl.int32)
    noise_key = _noise_key(seed, position, step.to(tl.int64).to(tl.int32))
    tl.store(record + NOISE_KEY, noise_key.to(tl.int64))
