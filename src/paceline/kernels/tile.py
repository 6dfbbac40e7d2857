"""The inner loop of a matrix product, written in LLVM's vector instructions.

A tile of the result stays in registers while the whole depth is summed into it, and the bias and the
ReLU are applied there too. Each element is one chain of multiply-adds in order of depth, so its
bits do not depend on the tile that it fell in, nor on the other rows.
"""

import platform
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.kernels.jit import intrinsic
from paceline.kernels.memory import emit_prefetch
from paceline.kernels.vectors import (
    INT32,
    INT64,
    LANES,
    VECTOR,
    add_product,
    call,
    fence,
    offset,
    pointer,
    spread,
    spread_element,
)

PLAIN, RELU, GATED = 0, 1, 2

# The rows and registers in a tile: as many as fit.
TILE_ROWS, TILE_VECTORS = {16: (5, 5), 8: (4, 3), 4: (4, 4 if platform.machine() in ("aarch64", "arm64") else 2)}[LANES]
TILE_COLUMNS = LANES * TILE_VECTORS

_UNROLLED = 4  # Depths in one turn of the loop, which share its address arithmetic.

_ZEROS = ir.Constant(VECTOR, [0.0] * LANES)


class _Operands(NamedTuple):
    """Addresses and strides, all in bytes."""

    rows: Any
    columns: Any
    depth: Any
    left: Any  # [rows, depth], contiguous
    panel: Any  # [depth, TILE_COLUMNS], contiguous
    start: Any  # What the sums start from: a bias (stride 0), or earlier sums.
    start_stride: Any
    out: Any
    out_stride: Any
    finish: Any  # PLAIN, RELU or GATED
    gate: Any  # Laid out like `out`. GATED keeps a sum only where this is positive.


class _TileWriter:
    """Emits a tile that is `vectors` registers wide."""

    def __init__(self, builder: Any, operands: _Operands, vectors: int) -> None:
        self.builder, self.operands, self.vectors = builder, operands, vectors
        # Rows past the edge repeat the last row, so that one loop serves every height.
        last = builder.sub(operands.rows, INT64(1))
        self.rows = [
            builder.select(builder.icmp_signed("<", INT64(row), last), INT64(row), last) for row in range(TILE_ROWS)
        ]
        spare = builder.trunc(builder.sub(operands.columns, INT64((vectors - 1) * LANES)), INT32)
        lanes = ir.Constant(ir.VectorType(INT32, LANES), list(range(LANES)))
        self.edge = builder.icmp_signed("<", lanes, spread(builder, spare))
        self.cells = [(row, vector) for row in range(TILE_ROWS) for vector in range(vectors)]

    def write(self) -> None:
        builder, given = self.builder, self.operands
        sums = {
            cell: cgutils.alloca_once_value(builder, self._load(given.start, given.start_stride, *cell))
            for cell in self.cells
        }
        self._accumulate(sums)
        for finish in (PLAIN, RELU, GATED):
            with builder.if_then(builder.icmp_signed("==", given.finish, INT64(finish))):
                for cell in self.cells:
                    self._store(self._finished(builder.load(sums[cell]), finish, cell), *cell)

    def _accumulate(self, sums: dict[tuple[int, int], Any]) -> None:
        builder, given = self.builder, self.operands
        row_bytes = builder.mul(given.depth, INT64(4))
        lefts = [offset(builder, given.left, row, row_bytes) for row in self.rows]
        next_tile = offset(builder, given.left, INT64(TILE_ROWS), row_bytes)
        turns = builder.sdiv(given.depth, INT64(_UNROLLED))
        with cgutils.for_range(builder, turns) as loop:
            first = builder.mul(loop.index, INT64(_UNROLLED))
            emit_prefetch(builder, offset(builder, next_tile, first, INT64(4 * TILE_ROWS)))
            for ahead in range(_UNROLLED):
                self._add_depth(sums, lefts, first, ahead)
        with cgutils.for_range(builder, given.depth, builder.mul(turns, INT64(_UNROLLED))) as loop:
            self._add_depth(sums, lefts, loop.index, 0)

    def _add_depth(self, sums: dict[tuple[int, int], Any], lefts: list[Any], first: Any, ahead: int) -> None:
        builder = self.builder
        depth = builder.add(first, INT64(ahead))
        line = offset(builder, self.operands.panel, depth, INT64(4 * TILE_COLUMNS))
        right = [builder.load(pointer(builder, line, vector), align=4) for vector in range(self.vectors)]
        for row, start in enumerate(lefts):
            left = spread_element(builder, start, depth)
            for vector in range(self.vectors):
                add_product(builder, sums[row, vector], left, right[vector])
        fence(builder)

    def _finished(self, total: Any, finish: int, cell: tuple[int, int]) -> Any:
        if finish == PLAIN:
            return total
        test = total if finish == RELU else self._load(self.operands.gate, self.operands.out_stride, *cell)
        # An ordered comparison lets NaN through, so that divergence is seen and not hidden.
        return self.builder.select(self.builder.fcmp_ordered("<=", test, _ZEROS), _ZEROS, total)

    def _load(self, base: Any, stride: Any, row: int, vector: int) -> Any:
        builder = self.builder
        source = pointer(builder, offset(builder, base, self.rows[row], stride), vector)
        if vector < self.vectors - 1:
            return builder.load(source, align=4)
        return call(builder, f"llvm.masked.load.v{LANES}f32.p0", VECTOR, [source, INT32(4), self.edge, _ZEROS])

    def _store(self, value: Any, row: int, vector: int) -> None:
        builder, given = self.builder, self.operands
        target = pointer(builder, offset(builder, given.out, self.rows[row], given.out_stride), vector)
        if vector < self.vectors - 1:
            builder.store(value, target, align=4)
        else:
            call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), [value, target, INT32(4), self.edge])


class _ListedTileWriter(_TileWriter):
    """Emits a tile whose rows and depths are listed in two arrays of uint32."""

    def __init__(self, builder: Any, operands: _Operands, vectors: int, rows: Any, depths: Any, count: Any) -> None:
        super().__init__(builder, operands, vectors)
        self.rows, self.depths, self.count = [self._listed(rows, row) for row in self.rows], depths, count

    def _listed(self, address: Any, index: Any) -> Any:
        builder = self.builder
        return builder.zext(builder.load(builder.gep(builder.inttoptr(address, INT32.as_pointer()), [index])), INT64)

    def _accumulate(self, sums: dict[tuple[int, int], Any]) -> None:
        builder, given = self.builder, self.operands
        lefts = [offset(builder, given.left, row, builder.mul(given.depth, INT64(4))) for row in self.rows]
        with cgutils.for_range(builder, self.count) as loop:
            self._add_depth(sums, lefts, self._listed(self.depths, loop.index), 0)


def _emitter(writer: type[_TileWriter]) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        given = _Operands(*cgutils.unpack_tuple(builder, arguments[0]))
        needed = builder.sdiv(builder.add(given.columns, INT64(LANES - 1)), INT64(LANES))
        for vectors in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, INT64(vectors))):
                writer(builder, given, vectors, *arguments[1:]).write()

    return emit


_OPERANDS = types.UniTuple(types.int64, len(_Operands._fields))


@intrinsic
def multiply_tile(_typing: Any, operands: Any) -> Any:
    """out = finish(start + left @ panel), for a tuple of int64 in the order of `_Operands`."""
    return types.void(_OPERANDS), _emitter(_TileWriter)


@intrinsic
def multiply_listed_tile(_typing: Any, operands: Any, rows: Any, depths: Any, count: Any) -> Any:
    """As `multiply_tile`, for the rows listed at one address, and over only the `count` depths listed at another."""
    return types.void(_OPERANDS, types.int64, types.int64, types.int64), _emitter(_ListedTileWriter)


@intrinsic
def transpose_square(_typing: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Transpose LANES by LANES floats in registers. Addresses and strides are in bytes."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def line(base: Any, stride: Any, row: int) -> Any:
            return pointer(builder, offset(builder, base, INT64(row), stride))

        half = LANES // 2
        zips = [
            ir.Constant(ir.VectorType(INT32, LANES), [first + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
            for first in (0, half)
        ]
        rows = [builder.load(line(arguments[0], arguments[1], row), align=4) for row in range(LANES)]
        # Each perfect shuffle moves one bit of the row's number into the lane's.
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in zips]
        for row in range(LANES):
            builder.store(rows[row], line(arguments[2], arguments[3], row), align=4)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit
