"""From tensors to launches. Nothing here waits for the device."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from dualadam.kernels import records
from dualadam.kernels.contract import (
    Commit,
    Executor,
    Refresh,
    UnsupportedError,
    Update,
    check_ids,
    require_strides,
)
from dualadam.kernels.gpu import namespace, update
from dualadam.kernels.gpu.catch_up import catch_up_rows
from dualadam.kernels.gpu.history import AGES_PER_PROGRAM, age_history
from dualadam.kernels.gpu.rows import jit
from dualadam.kernels.gpu.tables import BLOCK, make_keys
from dualadam.kernels.history import upload
from dualadam.kernels.layout import Layout
from dualadam.spec import Plan, bind
from dualadam.spec.catch_up import Coasting
from dualadam.spec.stages import row_formula

INTERPRETED = bool(triton.knobs.runtime.interpret)

_TILE_ELEMENTS = 1024  # two 128-bit loads per thread and buffer, at four warps
_WIDEST_WHOLE_ROW = 32_768
# Without fused multiply-adds, results do not depend on how the compiler pairs operations.
_EXACT = {"enable_fp_fusion": False}


class Tile(NamedTuple):
    """The part of a table that one program holds, and all else that is fixed at compile time."""

    rows: int
    columns: int
    width: int  # of the table. As a constant, it allows vector loads
    buffers: int
    moments: int
    counts_steps: bool  # whether the last buffer is each row's step count
    coefficients: int
    per_row: tuple[bool, ...]
    row_strides: tuple[int, ...]
    column_strides: tuple[int, ...]
    dtypes: tuple[Any, ...]
    grad_dtype: Any
    compute: Any
    aligned: bool = True  # whether every buffer and gradient starts at a multiple of 16 bytes
    pooled: bool = False  # whether any gradient has a `source` or a `scale`


class _Uploaded(NamedTuple):
    records: torch.Tensor
    table_count: int


def executor_for(device: torch.device) -> type[Executor]:
    if device.type != "cuda" and not (INTERPRETED and device.type == "cpu"):
        raise UnsupportedError(f"it serves CUDA tensors, and this one is on {device}")
    try:
        _try_launching(device)
    except Exception as error:  # no C compiler, an old card: Triton has no one type for these
        raise UnsupportedError(f"Triton cannot launch on {device} ({error})") from error
    return TritonExecutor


class TritonExecutor(Executor):
    """One upload, one sort and three launches for all the tables; if dense, one launch."""

    name = "triton"

    def __init__(self, plan: Plan, layout: Layout) -> None:
        super().__init__(plan, layout)
        self._tile = tile = _tile_of(plan, layout)
        self._column_tiles = triton.cdiv(tile.width, tile.columns)
        self._step_row = row_formula(plan, namespace, jit)
        self._options = {"num_warps": min(max(tile.columns // 256, 4), 16), **_EXACT}
        if not torch.version.hip:
            self._options["maxnreg"] = 128  # or ptxas picks a low limit, and spills to meet it
        self._loaded: set[Any] = set()  # the variants of the update that have been compiled
        # Checking ids would stall a GPU, where the kernels skip bad ones.
        self.checks_ids = layout.device.type == "cpu"

    def prepare(self, updates: Sequence[Update]) -> Commit:
        if self.checks_ids:
            check_ids(updates)
        sparse = self.layout.sparse
        described = records.of_updates(updates, BLOCK.value if sparse else self._tile.rows)
        if not described.entries:
            return lambda: None
        tile, entries = self._constant_tile(described), described.entries
        with _on_device(self.layout.device):
            arguments: tuple[Any, ...] = self._upload(described)
            kernel, programs, key_dtype = update.update_dense, entries // self._tile.rows, None
            if sparse:
                keys, order = self._sort(described, *arguments)
                blocks, dtype = entries // BLOCK.value, getattr(torch, self.plan.compute_dtype)
                block_sums = keys.new_empty((blocks, self._tile.width), dtype=dtype)
                arguments += keys, order, block_sums
                update.sum_blocks[blocks, self._column_tiles](*arguments, tile, **self._options)
                kernel, key_dtype = update.update_sparse, keys.dtype
                programs += entries // update.LONG.value
                arguments += (entries,)
            arguments += self._step_row, tile
            if (variant := (id(tile), key_dtype, entries >= 2**31)) not in self._loaded:
                kernel[0, 0](*arguments, **self._options)  # compiles and loads, and runs nothing
                self._loaded.add(variant)

        held = list(updates)

        def commit() -> None:
            with _on_device(self.layout.device):
                kernel[programs, self._column_tiles](*arguments, **self._options)
            del described.tensors[:], held[:]  # the stream keeps their memory from here on

        return commit

    def catch_up(self, coasting: Coasting, refreshes: Sequence[Refresh]) -> None:
        described = records.of_refreshes(refreshes, BLOCK.value)
        if not described.entries:
            return
        coast = bind(type(coasting).formula, namespace, jit)
        constants = coast, coasting.scalar_count, self._constant_tile(described)
        with _on_device(self.layout.device):
            uploaded = self._upload(described)
            listed = not isinstance(refreshes[0].rows, range)
            keys = self._sort(described, *uploaded)[0] if listed else None
            catch_up_rows[(described.entries // self._tile.rows,)](
                *uploaded, keys, described.entries, *constants, **self._options
            )

    def age(self, coasting: Coasting, scalars: torch.Tensor, step: Sequence[float]) -> torch.Tensor:
        kind, aged, (count, ages) = type(coasting), torch.empty_like(scalars), scalars.shape
        formulas = (x and bind(x, namespace, jit) for x in (kind.ageing, kind.adding))
        step_at = upload(torch.tensor(step, dtype=torch.float64, device="cpu"), scalars.device)
        with _on_device(scalars.device):
            age_history[(triton.cdiv(ages, AGES_PER_PROGRAM.value),)](
                scalars, aged, ages, coasting.young, step_at, *formulas, count, len(step), **_EXACT
            )
        return aged

    def _upload(self, described: records.Records) -> _Uploaded:
        words = torch.frombuffer(described.memory, dtype=torch.int64)
        return _Uploaded(upload(words, self.layout.device), len(described.tables))

    def _sort(
        self, described: records.Records, uploaded: torch.Tensor, table_count: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # 32-bit keys halve the sort's passes.
        fits = sum(table.rows + 1 for table in described.tables) < 2**31
        keys = uploaded.new_empty(described.entries, dtype=torch.int32 if fits else torch.int64)
        make_keys[(described.entries // BLOCK.value,)](uploaded, table_count, keys, **_EXACT)
        return tuple(keys.sort(stable=True))  # type: ignore[return-value]

    def _constant_tile(self, described: records.Records) -> Tile:
        view = described.view()
        addresses = np.bitwise_or.reduce(view["buffers"], None) | np.bitwise_or.reduce(
            view["vectors"]
        )
        pooled = bool(view["source"].any() or view["scale"].any())
        return _as_constant(self._tile._replace(aligned=bool(addresses % 16 == 0), pooled=pooled))


def _tile_of(plan: Plan, layout: Layout) -> Tile:
    columns = triton.next_power_of_2(max(layout.width, 1))
    if plan.elementwise:
        columns = min(columns, _TILE_ELEMENTS)
    elif columns > _WIDEST_WHOLE_ROW:
        raise UnsupportedError(
            f"per-row state needs a row to fit one program, and {layout.width} elements are "
            f"more than {_WIDEST_WHOLE_ROW}"
        )
    row_strides, column_strides = zip(*require_strides(layout), strict=True)
    return Tile(
        rows=min(max(_TILE_ELEMENTS // columns, 1), BLOCK.value),
        columns=columns,
        width=layout.width,
        buffers=len(plan.buffers),
        moments=len(plan.moments),
        counts_steps=plan.debias is not None,
        coefficients=plan.coefficient_count,
        per_row=tuple(buffer.per_row for buffer in plan.buffers),
        row_strides=row_strides,
        column_strides=column_strides,
        dtypes=tuple(getattr(tl, buffer.dtype) for buffer in plan.buffers),
        grad_dtype=getattr(tl, layout.grad_dtype),
        compute=getattr(tl, plan.compute_dtype),
    )


@functools.cache
def _as_constant(tile: Tile) -> Tile:
    # Triton 3.6 does not make constants of a constant's fields.
    return Tile(*map(tl.constexpr, tile))


def _on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device's current stream, whatever device a tensor is on."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@triton.jit
def _probe(target: tl.tensor) -> None:
    tl.store(target, 1)


@functools.cache
def _try_launching(device: torch.device) -> None:
    with _on_device(device):
        _probe[(1,)](torch.empty(1, dtype=torch.int32, device=device), **_EXACT)
