"""The tasks that catch rows up by replay: see `spec.replay`.

One row's steps are a chain of dependent roots and divisions, which alone would leave the processor
idle. So rows are copied side by side into scratch memory that stays in the first-level cache, and
take each step together. The oldest start, and each younger one joins at its own age.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir

from dualadam import spec
from dualadam.kernels.cpu.catch_up import BATCH, batch_array, claim_rows
from dualadam.kernels.cpu.compiler import TRIPLE
from dualadam.kernels.cpu.elements import Elements, Namespace
from dualadam.kernels.cpu.job import Task
from dualadam.kernels.cpu.lanes import ITEM_SIZE, LANES, call
from dualadam.kernels.cpu.rows import Rows, TableRow, Variant, scalars_of_age
from dualadam.kernels.cpu.scalars import (
    BUILDER,
    F64,
    I8,
    I32,
    I64,
    Array,
    Int,
    Record,
    Scalar,
    ceil_div,
    greatest,
    least,
    on_the_stack,
    pointer,
)
from dualadam.kernels.cpu.translation import translated
from dualadam.spec.replay import Replay, motion

_SIDE_BY_SIDE = 1024  # elements of each buffer
_IN_REGISTERS = 8 * LANES  # elements of each buffer, which a short formula takes on at once
_FLUSH_TO_ZERO = 0x8000  # in x86's control register


def scratch_bytes(plan: spec.Plan, width: int) -> int:
    """For one thread. The last vector or piece of each buffer may reach past its rows."""
    elements = max(width, _SIDE_BY_SIDE) // LANES * LANES + LANES + _IN_REGISTERS
    return len(plan.buffers) * elements * ITEM_SIZE[plan.compute_dtype]


def _scratch(task: Task, rows: Rows) -> Rows:
    size = task.job.row_sum_bytes
    buffers = rows.plan.buffers
    own = task.job.row_sums + task.thread * size
    addresses = [own + i * (size // len(buffers)) for i in range(len(buffers))]
    strides = [x for buffer in buffers for x in (1 if buffer.per_row else rows.width, 1)]
    return Rows(rows.plan.unrounded, addresses, strides, rows.width)


@translated
def replay_rows(task: Task, variant: Variant, kind: Replay) -> None:
    job, table, start, stop, _ = task
    rows = variant.rows(job, table)
    ahead = job.vectors_ahead
    scratch = _scratch(task, rows)
    room = greatest(_SIDE_BY_SIDE // job.width, 1)
    history = table.history
    length = table.ages
    noise_key = table.noise_key
    owned = batch_array()
    ages = batch_array()
    order = batch_array()
    ends = batch_array()

    restore_denormals = _flush_denormals(kind)
    for first in range(start, stop, BATCH):
        claimed = claim_rows(table, first, stop, owned, ages)
        count = 0
        for age in range(length):
            ends[age] = 0
        for i in range(claimed):
            row = owned[i]
            age = ages[i]
            if kind.watched:
                rows.prefetch(owned[least(i + ahead, claimed - 1)])
                if _has_settled(TableRow(rows, row), kind):
                    scalars = scalars_of_age(history, length, age, kind.scalar_count)
                    rows.catch_up(row, type(kind).formula, scalars, noise_key)
                    continue
            owned[count] = row
            ages[count] = age
            ends[age] += 1
            count += 1

        # A counting sort puts the oldest first. Afterwards, the rows of each age end at `ends`.
        total = 0
        for age in range(length - 1, 0, -1):
            rows_of_age = ends[age]
            ends[age] = total
            total += rows_of_age
        for i in range(count):
            order[ends[ages[i]]] = i
            ends[ages[i]] += 1

        for base in range(0, count, room):
            end = least(base + room, count)
            held = 0
            age = ages[order[base]]
            while age > 0:
                while base + held < least(ends[age], end):
                    _copy(TableRow(rows, owned[order[base + held]]), TableRow(scratch, held))
                    held += 1
                next_age = 0
                if base + held < end:
                    next_age = ages[order[base + held]]
                _take_steps(table, scratch, held, age, next_age, kind)
                age = next_age
            for slot in range(held):
                _copy(TableRow(scratch, slot), TableRow(rows, owned[order[base + slot]]), noise_key)
    restore_denormals()


@translated
def _take_steps(
    table: Record, scratch: Rows, held: Int, age: Int, next_age: Int, kind: Replay
) -> None:
    """Bring the first `held` rows of the scratch memory from one age to a younger one."""
    if scratch.plan.elementwise and scratch.plan.is_short:
        _take_steps_in_registers(table, scratch, held, age, next_age, kind)
    else:
        for each in range(age, next_age, -1):
            step = _step_of_age(table, each, kind)
            if scratch.plan.elementwise:
                # Past the last row, a whole vector holds leftovers, which do no harm.
                TableRow(scratch, 0, (held * scratch.width + LANES - 1) & -LANES).step(None, step)
            else:
                for slot in range(held):
                    TableRow(scratch, slot).step(None, step)


@translated
def _take_steps_in_registers(
    table: Record, scratch: Rows, held: Int, age: Int, next_age: Int, kind: Replay
) -> None:
    """A short formula would spend most of its time on storing each step's result.

    So a few vectors at a time take all these steps, in a variable that LLVM keeps in registers.
    """
    registers = _registers(scratch.plan)
    # The rows are cut into pieces of that length, whatever the table's width.
    pieces = registers._replace(addresses=scratch.addresses)
    for number in range(ceil_div(held * scratch.width, _IN_REGISTERS)):
        _copy(_as_one_vector(pieces, number), _as_one_vector(registers, 0))
        for each in range(age, next_age, -1):
            _as_one_vector(registers, 0).step(None, _step_of_age(table, each, kind))
        _copy(_as_one_vector(registers, 0), _as_one_vector(pieces, number))


def _registers(plan: spec.Plan) -> Rows:
    size = _IN_REGISTERS * ITEM_SIZE[plan.compute_dtype]
    addresses = [on_the_stack(size) for _ in plan.buffers]
    return Rows(plan, addresses, [_IN_REGISTERS, 1] * len(addresses), _IN_REGISTERS)


def _as_one_vector(rows: Rows, number: Int) -> TableRow:
    return TableRow(rows, number, lanes=_IN_REGISTERS)


@translated
def step_and_measure(task: Task, variant: Variant, kind: Replay) -> None:
    """Where rows are at most one step behind: take it in place, and sum up the new weights.

    The plan rounds nothing, and the buffers are contiguous.
    """
    job, table, start, stop, _ = task
    rows = variant.rows(job, table)
    last = Array(table.last, I32)
    now = table.now
    totals = job.totals + 24 * (start // job.task_size)
    step = _step_of_age(table, 1, kind)
    room = greatest(_SIDE_BY_SIDE // job.width, 1)
    restore_denormals = _flush_denormals(kind)
    for first in range(start, stop, room):
        row = first
        end = least(first + room, stop)
        while row < end:
            stale = row
            while (row < end) & (last[least(row, end - 1)] < now):
                last[row] = now
                row += 1
            TableRow(rows, stale, (row - stale) * rows.width).step(None, step)
            row += 1
        _add_powers(TableRow(rows, first, (end - first) * rows.width), totals)
    restore_denormals()


def _step_of_age(table: Record, age: Int, kind: Replay) -> list[ir.Value]:
    """The coefficients of the step that an age records."""
    return scalars_of_age(table.history, table.ages, age, kind.scalar_count)[kind.buffer_count :]


def _copy(source: TableRow, target: TableRow, noise_key: Int = None) -> None:
    """With a `noise_key`, values are rounded to the target's dtypes."""
    values = source.load()
    if noise_key is not None:
        noise = target.noise_inputs(noise_key)
        values = spec.catch_up_rows(Namespace, target.plan, _unchanged, values, (), *noise)
    target.store([None] * len(values), values)


def _unchanged(
    weight: Elements, moments: Sequence[Elements], scalars: object
) -> tuple[Elements, Sequence[Elements]]:
    return weight, moments


def _has_settled(row: TableRow, kind: Replay) -> Int:
    weight, *moments = row.load()
    builder = BUILDER.get()
    size = spec.bind(motion, Namespace)(weight, (*moments,), kind.watched, kind.twins)
    limit = F64(kind.negligible(row.plan.compute_dtype))
    is_small = builder.fcmp_ordered("<=", builder.fpext(size.first(), F64), limit)
    return Scalar(builder.zext(is_small, I64))


def _add_powers(row: TableRow, totals: Int) -> None:
    """Add the sums of the weights' magnitudes, to the powers 0, 1 and 2, to three float64s."""
    builder = BUILDER.get()
    weight = row.load()[0]
    powers = Namespace.where(weight == 0, weight, 1), Namespace.abs(weight), weight * weight
    for number, power in enumerate(powers):
        value = builder.fpext(Namespace.row_sum(power).first(), F64)
        target = pointer(totals + 8 * number, F64)
        builder.store(builder.fadd(builder.load(target), value), target)


def _flush_denormals(kind: Replay) -> Callable[[], None]:
    """Rows that die out pass through denormal numbers, on which x86 can be fifty times slower.

    The result emits the code that restores the processor's old setting.
    """
    if kind.exact or not TRIPLE.startswith("x86"):
        return lambda: None

    def control(name: str, word: Array) -> None:
        call(BUILDER.get(), f"llvm.x86.sse.{name}", ir.VoidType(), pointer(word.address, I8))

    old = Array(on_the_stack(4), I32)
    new = Array(on_the_stack(4), I32)
    control("stmxcsr", old)
    new[0] = old[0] | _FLUSH_TO_ZERO
    control("ldmxcsr", new)
    return lambda: control("ldmxcsr", old)
