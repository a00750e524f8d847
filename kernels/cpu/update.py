"""The tasks that sum a gradient and update rows.

A *run* is the sorted entries of one id. It is summed in the order of the batch, except that every
aligned `BLOCK` of entries that lies within one run is summed beforehand, in parallel, so that a hot
id does not fall to one thread. That order depends on a table's ids alone, never on the threads.
"""

from dualadam.kernels.cpu.job import BLOCK, Task
from dualadam.kernels.cpu.lanes import ITEM_SIZE, Lanes
from dualadam.kernels.cpu.memory import Row
from dualadam.kernels.cpu.rows import Sum, TableRow, Variant, prefetch, scale_of, vector_at
from dualadam.kernels.cpu.scalars import I32, Array, Int, ceil_div, least, where
from dualadam.kernels.cpu.sort import sorted_keys
from dualadam.kernels.cpu.translation import translated


class Entries:
    """A table's sorted entries, and the sum that a thread is making of some of them."""

    def __init__(self, task: Task, sum_dtype: str, grad_dtype: str, fixed_width: int) -> None:
        job = task.job
        table = task.table
        self.width = fixed_width or job.width
        self.dtype = grad_dtype
        self.keys = sorted_keys(job, table)
        self.shift = job.shift
        self.count = table.count
        self.vectors = table.vectors
        self.scales = table.scale
        self.ahead = job.vectors_ahead
        self.source = where(self.scales, table.source, 0)  # otherwise the keys hold the source
        self.sum_pitch = self.width * ITEM_SIZE[sum_dtype]
        self.block_sums = job.block_sums + table.first_entry // BLOCK * self.sum_pitch
        scratch = job.row_sums + task.thread * job.row_sum_bytes
        self.total = Sum(sum_dtype, self.width, scratch, padded=True)

    def row(self, i: Int) -> Int:
        return self.keys[i] >> self.shift

    def payload(self, i: Int) -> Int:
        return self.keys[i] & (1 << self.shift) - 1

    @translated
    def address(self, i: Int) -> Int:
        number = self.payload(i)
        if self.source:
            number = Array(self.source)[number]
        return self.vectors + number * self.width * ITEM_SIZE[self.dtype]

    def term(self, i: Int) -> tuple[Row, Lanes]:
        """The vector of an entry and its scale. This also prefetches a later one."""
        prefetch(self.address(least(i + self.ahead, self.count - 1)), self.dtype, self.width)
        scale = scale_of(self.scales, self.payload(i), self.total.dtype)
        return vector_at(self.address(i), self.dtype), scale

    def block_sum(self, i: Int) -> Int:
        """The address of the sum of the block that starts at this entry."""
        return self.block_sums + i // BLOCK * self.sum_pitch

    @translated
    def starts_block(self, i: Int) -> Int:
        """Whether a block starts here that lies within one run."""
        if (i % BLOCK == 0) & (i + BLOCK <= self.count):
            return self.row(i) == self.row(i + BLOCK - 1)
        return False


@translated
def sum_blocks(task: Task, sum_dtype: str, grad_dtype: str, fixed_width: int) -> None:
    """Sum the blocks that begin within this task, and lie within one run."""
    entries = Entries(task, sum_dtype, grad_dtype, fixed_width)
    for first in range(ceil_div(task.start, BLOCK) * BLOCK, task.stop, BLOCK):
        if entries.starts_block(first):
            entries.total.start(*entries.term(first))
            for i in range(first + 1, first + BLOCK):
                entries.total.add(*entries.term(i))
            entries.total.save(entries.block_sum(first))


@translated
def update_sparse(task: Task, variant: Variant, grad_dtype: str) -> None:
    """Sum and apply the runs that begin within this task."""
    job, table, i, stop, _ = task
    entries = Entries(task, variant.plan.compute_dtype, grad_dtype, variant.width)
    rows = variant.rows(job, table)
    total = entries.total
    ahead = job.rows_ahead
    coefficients = table.coefficients.first(2 + variant.plan.coefficient_count)
    noise_key = table.noise_key
    last = table.last
    now = table.now

    if i:  # the run that is under way belongs to an earlier task
        if entries.row(stop - 1) == entries.row(i - 1):
            return
        while entries.row(i) == entries.row(i - 1):
            i += 1
    for early in range(i, least(i + ahead, stop)):
        rows.prefetch(entries.row(early))
    while i < stop:
        row = entries.row(i)
        first = i
        while True:
            if entries.starts_block(i):
                block_sum = vector_at(entries.block_sum(i), total.dtype)
                if i == first:
                    total.start(block_sum)
                else:
                    total.add(block_sum)
                i += BLOCK
            else:
                # Fetching a row again costs less than the branch that would tell.
                coming = entries.row(least(i + ahead, stop - 1))
                rows.prefetch(coming)
                if last:
                    prefetch(last + 4 * coming, "int32", 1)
                term = entries.term(i)
                if i == first:
                    total.start(*term)
                else:
                    total.add(*term)
                i += 1
            if (i == entries.count) | (entries.row(least(i, entries.count - 1)) != row):
                break
        TableRow(rows, row).step(total.memory, coefficients, noise_key)
        if last:
            Array(last, I32)[row] = now + 1


@translated
def update_dense(task: Task, variant: Variant, grad_dtype: str) -> None:
    table = task.table
    rows = variant.rows(task.job, table)
    coefficients = table.coefficients.first(2 + variant.plan.coefficient_count)
    size = table.size
    vectors = table.vectors
    noise_key = table.noise_key
    for row in range(task.start, task.stop):
        first = row * rows.width
        grad = vector_at(vectors + first * ITEM_SIZE[grad_dtype], grad_dtype)
        TableRow(rows, row, least(rows.width, size - first)).step(grad, coefficients, noise_key)
