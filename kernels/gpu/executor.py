"""From tensors to launches. Nothing here waits for the device."""

import functools
import operator
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from dualadam.kernels.contract import cuda, records
from dualadam.kernels.contract.executor import (
    Commit,
    Executor,
    Launch,
    Operand,
    Refresh,
    UnsupportedError,
    check_ids,
)
from dualadam.kernels.contract.layout import Layout
from dualadam.kernels.gpu import clocks, namespace, tables, update
from dualadam.kernels.gpu.catch_up import catch_up_rows
from dualadam.kernels.gpu.history import AGES_PER_PROGRAM, age_history
from dualadam.kernels.gpu.launch import (
    INTERPRETED,
    WITH_ASSERTIONS,
    Launcher,
    launcher,
    to_device,
    try_launching,
)
from dualadam.kernels.gpu.rows import jit
from dualadam.kernels.gpu.tile import WARP, tile_of
from dualadam.spec import Plan, bind, replay
from dualadam.spec.catch_up import IdleSteps
from dualadam.spec.stages import row_formula

_BLOCK = tables.BLOCK.value
_AGES_PER_PROGRAM = AGES_PER_PROGRAM.value
# The length of a record, and where some of its fields are, in words.
_WORDS = tables.RECORD_WORDS.value
_ROWS_BEFORE = tables.ROWS_BEFORE.value
_VECTORS = tables.VECTORS.value
_SOURCE = tables.SOURCE.value
_SCALE = tables.SCALE.value
_NOW = tables.NOW.value
_BUFFERS = tables.BUFFERS.value
# A program takes several spans or blocks only once there are enough programs to fill a large GPU.
_PARTS_PER_PROGRAM = 4
_FEWEST_FOR_SPANS = 1024
_FEWEST_FOR_BLOCKS = 256


def executor_for(device: torch.device) -> type[Executor]:
    if not cuda.is_gpu(device) and not (INTERPRETED and device.type == "cpu"):
        raise UnsupportedError(f"it serves CUDA tensors, and this one is on {device}")
    try:
        try_launching(device)
    except Exception as error:  # no C compiler, an old GPU: Triton has no one type for these
        raise UnsupportedError(f"Triton cannot launch on {device} ({error})") from error
    return TritonExecutor


@functools.cache
def _catch_up_constants(plan: Plan, idle_steps: IdleSteps) -> tuple[object, ...]:
    """`CATCH_UP`, `SCALARS`, `STEP`, `WATCHED`, `TWINS` and `NEGLIGIBLE` for `catch_up_rows`."""
    closed_form = bind(type(idle_steps).formula, namespace, jit), idle_steps.scalar_count
    if not isinstance(idle_steps, replay.Replay):
        return *closed_form, None, None, None, None
    negligible = idle_steps.negligible(plan.compute_dtype) if idle_steps.watched else None
    step = replay.step_formula(plan, namespace, jit)
    return *closed_form, step, idle_steps.watched or None, idle_steps.twins, negligible


@functools.cache
def _ageing_launcher(device: torch.device, kind: type[IdleSteps], *constants: int) -> Launcher:
    ageing = bind(kind.ageing, namespace, jit)
    adding = bind(kind.adding, namespace, jit) if kind.adding else None
    return launcher(age_history, device, ageing, adding, *constants)


@functools.cache
def _keys_launcher(device: torch.device, key_bytes: int) -> Launcher:
    """`launcher` alone would hash the kernel at each step, which Triton does under a lock."""
    return launcher(tables.make_keys, device, key_bytes, **WITH_ASSERTIONS)


class Batch(NamedTuple):
    """The tables of one launch, as the kernels take them."""

    records: torch.Tensor
    table_count: int
    entries: int
    variant: tuple[bool, bool, torch.dtype]  # `Tile.aligned`, `Tile.pooled` and the keys' dtype


class TritonExecutor(Executor):
    """One upload, one sort and three launches for all the tables; if dense, one launch."""

    name = "triton"

    def __init__(self, plan: Plan, layout: Layout) -> None:
        super().__init__(plan, layout)
        self._tile = tile = tile_of(plan, layout)
        self._column_tiles = -(-tile.width // tile.columns)
        self._step_row = row_formula(plan, namespace, jit)
        self._options = {"num_warps": tile.threads // WARP}
        if not torch.version.hip:
            self._options["maxnreg"] = 128  # or ptxas picks a low limit, and spills to meet it
        self._sum_dtype: torch.dtype = getattr(torch, plan.compute_dtype)
        self._launchers: dict[tuple[object, ...], Launcher] = {}
        # Checking ids on the host would stall a GPU, where `make_keys` asserts instead.
        self.checks_ids = not cuda.is_gpu(layout.device)

    def prepare(self, launch: Launch) -> Commit:
        if self.checks_ids:
            check_ids(launch.updates)
        described = records.of_launch(launch, _BLOCK if self.layout.sparse else self._tile.rows)
        if not described.entries:
            return lambda: None
        with cuda.selected(self.layout.device):
            batch = self.upload(described, launch)
            if self.layout.sparse:
                run = self.ready_to_update(batch, *self.sort(batch))
            else:
                grid = batch.entries // self._tile.rows, self._column_tiles
                dense = self._launcher(update.update_dense, batch, self._step_row)
                run = dense.ready(grid, batch.records, batch.table_count)

        def commit() -> None:
            with cuda.selected(self.layout.device):
                run()
            described.tensors.clear()  # the stream keeps their memory from here on

        return commit

    def catch_up(self, idle_steps: IdleSteps, refreshes: Sequence[Refresh]) -> None:
        described = records.of_refreshes(refreshes, self._tile.rows)
        if not described.entries:
            return
        with cuda.selected(self.layout.device):
            clocked = [operand for operand, _ in refreshes] if refreshes[0][0].clock else []
            # Only rounding needs anything of the clocks here, which is the noise key.
            on_device = self._to_device(described, clocked, sets_scalars=self.plan.rounds)
            variant = self._is_aligned(described.memory), False, torch.int32
            batch = Batch(on_device, len(refreshes), described.entries, variant)
            run = self._launcher(catch_up_rows, batch, *_catch_up_constants(self.plan, idle_steps))
            run((batch.entries // self._tile.rows, 1), batch.records, batch.table_count)

    def age(
        self, idle_steps: IdleSteps, scalars: torch.Tensor, step: Sequence[float | torch.Tensor]
    ) -> torch.Tensor:
        """Under `capturable`, some of `step` are float64 scalars on the device."""
        count, ages = scalars.shape
        # As floats, the arguments would lose their digits.
        numbers = array("d", [0 if isinstance(x, torch.Tensor) else x for x in step])
        step_bits = array("q", numbers.tobytes())
        on_device = 0
        for place, scalar in enumerate(step):
            if isinstance(scalar, torch.Tensor):
                step_bits[place] = scalar.data_ptr()
                on_device |= 1 << place
        device = self.layout.device
        kind: type = type(idle_steps)
        run = _ageing_launcher(device, kind, count, len(step), on_device)
        aged = torch.empty_like(scalars)
        with cuda.selected(device):
            grid = -(-ages // _AGES_PER_PROGRAM), 1
            run(grid, scalars, aged, ages, idle_steps.young, tuple(step_bits))
        return aged

    # The stages of a step, which `sums` uses too. The device must be selected.

    def upload(self, described: records.Records, launch: Launch) -> Batch:
        words = described.memory
        updates = launch.updates
        is_pooled = any(words[_SOURCE::_WORDS]) or any(words[_SCALE::_WORDS])
        # 32-bit keys halve the sort's passes.
        fits = words[_ROWS_BEFORE - _WORDS] + updates[-1].operand.rows < 2**31
        variant = self._is_aligned(words), is_pooled, torch.int32 if fits else torch.int64
        clocked = [each.operand for each in updates] if updates[0].operand.clock else []
        on_device = self._to_device(described, clocked, sets_scalars=True)
        return Batch(on_device, len(updates), described.entries, variant)

    def _is_aligned(self, words: "array[int]") -> bool:
        addresses = words[_VECTORS::_WORDS]
        for number in range(self._tile.buffers):
            addresses += words[_BUFFERS + number :: _WORDS]
        return not functools.reduce(operator.or_, addresses) % 16

    def _to_device(
        self, described: records.Records, clocked: list[Operand], sets_scalars: bool
    ) -> torch.Tensor:
        """The records on the device. Under `capturable`, `clocked` has the table of each."""
        if clocked and sets_scalars:
            on_device = clocks.upload(described.memory, clocked)
        else:
            on_device = to_device(described.memory, self.layout.device, cuda.is_capturing())
        for number, operand in enumerate(clocked):
            if operand.lag and operand.lag.on_device:
                on_device[number * _WORDS + _NOW].copy_(operand.lag.on_device.now)
        return on_device

    def sort(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """The sorted keys, and where each was before."""
        keys = batch.records.new_empty(batch.entries, dtype=batch.variant[2])
        run = _keys_launcher(self.layout.device, keys.itemsize)
        run((batch.entries // _BLOCK, 1), batch.records, batch.table_count, keys)
        return keys.sort(stable=True)

    def ready_to_update(
        self, batch: Batch, keys: torch.Tensor, order: torch.Tensor
    ) -> Callable[[], None]:
        """Sum the hot ids. The result launches the update."""
        blocks = batch.entries // _BLOCK
        block_sums = keys.new_empty(blocks, self._tile.width, dtype=self._sum_dtype)
        arguments = batch.records, batch.table_count, keys, order, block_sums, batch.entries
        self._launcher(update.sum_blocks, batch)(self._grid(blocks, _FEWEST_FOR_BLOCKS), *arguments)
        spans = batch.entries // self._tile.span
        grid = self._grid(spans, _FEWEST_FOR_SPANS if self._tile.takes_several_spans else spans)
        return self._launcher(update.update_sparse, batch, self._step_row).ready(grid, *arguments)

    def _grid(self, parts: int, fewest: int) -> tuple[int, int]:
        return min(parts, max(parts // _PARTS_PER_PROGRAM, fewest)), self._column_tiles

    def _launcher(self, kernel: object, batch: Batch, *constants: object) -> Launcher:
        # Triton hashes a function by its source, under a lock, so the key goes by identity. The
        # launcher keeps its constants alive.
        key = id(kernel), batch.variant, *map(id, constants)
        found = self._launchers.get(key)
        if found is None:
            tile = self._tile.as_constant(*batch.variant[:2])
            found = self._launchers[key] = Launcher(kernel, *constants, tile, **self._options)
        return found
