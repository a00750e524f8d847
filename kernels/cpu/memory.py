"""Emitting the loads and stores of one row, a SIMD vector at a time."""

from collections.abc import Callable

from llvmlite import ir

from dualadam.kernels.cpu import half
from dualadam.kernels.cpu.compiler import FEATURES
from dualadam.kernels.cpu.lanes import ITEM_SIZE, LANES, STORED, Lanes, call, mangle, vector
from dualadam.kernels.cpu.scalars import F64, I1, I8, I16, I32, I64, counting

_CACHE_LINE = 64
_HAS_MASKED_STORES = {"+avx512bw", "+avx512vl"} <= FEATURES
_MOST_PREFETCHED = 1024  # bytes of a row; the hardware follows a longer one by itself


class Mask(Lanes):
    """The first `count` lanes, of which there are fewer than `LANES`."""

    def __init__(self, builder: ir.IRBuilder, count: ir.Value) -> None:
        limit = Lanes.splat(builder, builder.trunc(count, I32))
        super().__init__(builder, (Lanes.indices(builder, I32) < limit).value)
        self.count = count


def for_each_vector(
    builder: ir.IRBuilder,
    width: ir.Value,
    body: Callable[[ir.Value, Mask | None], None],
    lanes: int = LANES,
) -> None:
    """Emit `body(column, mask)` across a row. Only a last, partial vector has a mask.

    Any other number of `lanes` than the usual one must divide the width.
    """
    whole = builder.and_(width, I64(-lanes))
    with counting(I64(0), whole, lanes) as column:
        body(column, None)
    is_known_to_divide = isinstance(width, ir.Constant) and width.constant % LANES == 0
    if lanes == LANES and not is_known_to_divide:
        with builder.if_then(builder.icmp_signed("<", whole, width)):
            body(whole, Mask(builder, builder.sub(width, whole)))


class Row:
    """One row in memory. `stride` is its column stride in elements, or None if contiguous."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        address: ir.Value,
        dtype: str,
        stride: ir.Value | None = None,
        lanes: int = LANES,  # With a stride or a mask, this must be the default.
    ) -> None:
        self.builder = builder
        self.dtype = dtype
        self.stride = stride
        self.pointer = builder.inttoptr(address, STORED[dtype].as_pointer())
        self._kind = vector(STORED[dtype], lanes)
        self._align = ITEM_SIZE[dtype]

    def load(self, column: ir.Value, mask: Mask | None, element: ir.Type) -> Lanes:
        """The vector at `column` as floats of type `element`, with zeros outside `mask`."""
        builder = self.builder
        kind = self._kind
        if mask is None and self.stride is None:
            raw = builder.load(self._at(column), align=self._align)
        else:
            contiguous = f"llvm.masked.load.{mangle(kind)}.p0"
            name = contiguous if self.stride is None else self._strided("gather")
            args = self._at(column), I32(self._align), self._mask(mask), kind(None)
            raw = call(builder, name, kind, *args)
        lanes = Lanes(builder, raw)
        if self._kind.element == I16:
            lanes = half.widen(lanes, self.dtype)
        if lanes.element == element:
            return lanes
        return lanes.convert("fpext" if element == F64 else "fptrunc", element)

    def store(self, column: ir.Value, mask: Mask | None, lanes: Lanes) -> None:
        """Store floats that this row's dtype holds exactly."""
        if self._kind.element == I16:
            lanes = half.narrow(lanes, self.dtype)
        if self.stride is not None or (mask is not None and _HAS_MASKED_STORES):
            contiguous = f"llvm.masked.store.{mangle(self._kind)}.p0"
            name = contiguous if self.stride is None else self._strided("scatter")
            args = lanes.value, self._at(column), I32(self._align), self._mask(mask)
            call(self.builder, name, ir.VoidType(), *args)
        elif mask is None:
            self.builder.store(lanes.value, self._at(column), align=self._align)
        else:
            self._store_in_pieces(column, mask.count, lanes.value)

    def prefetch(self, width: ir.Value) -> None:
        builder = self.builder
        start = builder.ptrtoint(self.pointer, I64)
        size = builder.mul(width, I64(ITEM_SIZE[self.dtype]))
        size = call(builder, "llvm.smin.i64", I64, size, I64(_MOST_PREFETCHED))

        def fetch(offset: ir.Value) -> None:
            pointer = builder.inttoptr(builder.add(start, offset), I8.as_pointer())
            # Into L2, which can have many more misses in flight than L1.
            call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(2), I32(1))

        # The number of fetches does not depend on where a row starts, so it is predictable.
        with counting(I64(0), size, _CACHE_LINE) as offset:
            fetch(offset)
        with builder.if_then(builder.icmp_signed(">", width, I64(1))):
            fetch(builder.sub(size, I64(1)))

    def _store_in_pieces(self, column: ir.Value, count: ir.Value, value: ir.Value) -> None:
        """One store for each set bit of `count`. A masked store is very slow on AMD's AVX2."""
        builder = self.builder
        size = LANES
        while size > 1:
            size //= 2
            low, high = (
                builder.shuffle_vector(value, value, ir.VectorType(I32, size)([*part]))
                for part in (range(size), range(size, 2 * size))
            )
            piece = builder.and_(count, I64(size))
            wanted = builder.icmp_signed("!=", piece, I64(0))
            with builder.if_then(wanted):
                at = builder.bitcast(builder.gep(self.pointer, [column]), low.type.as_pointer())
                builder.store(low, at, align=self._align)
            value = builder.select(wanted, high, low)
            column = builder.add(column, piece)

    def _at(self, column: ir.Value) -> ir.Value:
        builder = self.builder
        if self.stride is None:
            return builder.bitcast(builder.gep(self.pointer, [column]), self._kind.as_pointer())
        columns = Lanes.splat(builder, column) + Lanes.indices(builder, I64)
        offsets = columns * Lanes.splat(builder, self.stride) * self._align
        addresses = offsets + Lanes.splat(builder, builder.ptrtoint(self.pointer, I64))
        return addresses.convert("inttoptr", self.pointer.type).value

    def _strided(self, operation: str) -> str:
        return f"llvm.masked.{operation}.{mangle(self._kind)}.v{LANES}p0"

    @staticmethod
    def _mask(mask: Mask | None) -> ir.Value:
        return vector(I1)([1] * LANES) if mask is None else mask.value


class PaddedRow(Row):
    """Scratch memory that needs no masks. A load would stall after a store of several pieces."""

    def load(self, column: ir.Value, mask: Mask | None, element: ir.Type) -> Lanes:
        return super().load(column, None, element)

    def store(self, column: ir.Value, mask: Mask | None, lanes: Lanes) -> None:
        super().store(column, None, lanes)
