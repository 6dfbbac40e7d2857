"""The inner loop of a matrix product, written in LLVM's vector instructions.

A tile of the result stays in registers while the whole depth is summed into it, and the bias and the
ReLU are applied there too. Each element is one chain of multiply-adds in order of depth, so its
bits do not depend on the tile that it fell in, nor on the other rows.
"""

import platform
from typing import Any, NamedTuple

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

from paceline.compiled.jit import intrinsic
from paceline.compiled.memory import emit_prefetch

PLAIN, RELU, GATED = 0, 1, 2

FEATURES = frozenset((numba.config.CPU_FEATURES or get_host_cpu_features()).split(","))


def _tile_shape() -> tuple[int, int, int]:
    """Return the floats in a register, and the rows and registers in a tile: as many as fit."""
    if "+avx512f" in FEATURES:
        return 16, 5, 5
    if "+avx" in FEATURES:
        return 8, 4, 3
    return (4, 4, 4) if platform.machine() in ("aarch64", "arm64") else (4, 4, 2)


LANES, TILE_ROWS, TILE_VECTORS = _tile_shape()
TILE_COLUMNS = LANES * TILE_VECTORS

_UNROLLED = 4  # Depths in one turn of the loop, which share its address arithmetic.

_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_VECTOR, _MASK = ir.VectorType(_FLOAT, LANES), ir.VectorType(ir.IntType(1), LANES)
_ZEROS = ir.Constant(_VECTOR, [0.0] * LANES)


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
        last = builder.sub(operands.rows, _INT64(1))
        self.rows = [
            builder.select(builder.icmp_signed("<", _INT64(row), last), _INT64(row), last) for row in range(TILE_ROWS)
        ]
        spare = builder.trunc(builder.sub(operands.columns, _INT64((vectors - 1) * LANES)), _INT32)
        lanes = ir.Constant(ir.VectorType(_INT32, LANES), list(range(LANES)))
        self.edge = builder.icmp_signed("<", lanes, self._spread(spare))
        self.cells = [(row, vector) for row in range(TILE_ROWS) for vector in range(vectors)]

    def write(self) -> None:
        builder, given = self.builder, self.operands
        sums = {
            cell: cgutils.alloca_once_value(builder, self._load(given.start, given.start_stride, *cell))
            for cell in self.cells
        }
        self._accumulate(sums)
        for finish in (PLAIN, RELU, GATED):
            with builder.if_then(builder.icmp_signed("==", given.finish, _INT64(finish))):
                for cell in self.cells:
                    self._store(self._finished(builder.load(sums[cell]), finish, cell), *cell)

    def _accumulate(self, sums: dict[tuple[int, int], Any]) -> None:
        builder, given = self.builder, self.operands
        row_bytes = builder.mul(given.depth, _INT64(4))
        lefts = [self._offset(given.left, row, row_bytes) for row in self.rows]
        next_tile = self._offset(given.left, _INT64(TILE_ROWS), row_bytes)
        turns = builder.sdiv(given.depth, _INT64(_UNROLLED))
        with cgutils.for_range(builder, turns) as loop:
            first = builder.mul(loop.index, _INT64(_UNROLLED))
            emit_prefetch(builder, self._offset(next_tile, first, _INT64(4 * TILE_ROWS)))
            for ahead in range(_UNROLLED):
                self._add_depth(sums, lefts, first, ahead)
        with cgutils.for_range(builder, given.depth, builder.mul(turns, _INT64(_UNROLLED))) as loop:
            self._add_depth(sums, lefts, loop.index, 0)

    def _add_depth(self, sums: dict[tuple[int, int], Any], lefts: list[Any], first: Any, ahead: int) -> None:
        builder = self.builder
        depth = builder.add(first, _INT64(ahead))
        line = self._offset(self.operands.panel, depth, _INT64(4 * TILE_COLUMNS))
        right = [builder.load(self._pointer(line, vector), align=4) for vector in range(self.vectors)]
        for row, start in enumerate(lefts):
            left = self._spread(builder.load(builder.gep(builder.inttoptr(start, _FLOAT.as_pointer()), [depth])))
            for vector in range(self.vectors):
                terms = [left, right[vector], builder.load(sums[row, vector])]
                builder.store(self._call(f"llvm.fmuladd.v{LANES}f32", _VECTOR, terms), sums[row, vector])
        # Empty, but it stops the scheduler from mixing depths, for which there are not enough registers.
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _finished(self, total: Any, finish: int, cell: tuple[int, int]) -> Any:
        if finish == PLAIN:
            return total
        test = total if finish == RELU else self._load(self.operands.gate, self.operands.out_stride, *cell)
        # An ordered comparison lets NaN through, so that divergence is seen and not hidden.
        return self.builder.select(self.builder.fcmp_ordered("<=", test, _ZEROS), _ZEROS, total)

    def _load(self, base: Any, stride: Any, row: int, vector: int) -> Any:
        pointer = self._pointer(self._offset(base, self.rows[row], stride), vector)
        if vector < self.vectors - 1:
            return self.builder.load(pointer, align=4)
        return self._call(f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, [pointer, _INT32(4), self.edge, _ZEROS])

    def _store(self, value: Any, row: int, vector: int) -> None:
        given = self.operands
        pointer = self._pointer(self._offset(given.out, self.rows[row], given.out_stride), vector)
        if vector < self.vectors - 1:
            self.builder.store(value, pointer, align=4)
        else:
            self._call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), [value, pointer, _INT32(4), self.edge])

    def _offset(self, base: Any, count: Any, stride: Any) -> Any:
        return self.builder.add(base, self.builder.mul(count, stride))

    def _pointer(self, address: Any, vector: int) -> Any:
        return self.builder.gep(self.builder.inttoptr(address, _VECTOR.as_pointer()), [_INT64(vector)])

    def _spread(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, _INT32(0))
        return self.builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, LANES), None))

    def _call(self, name: str, result: Any, arguments: list[Any]) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)


@intrinsic
def multiply_tile(_typing: Any, operands: Any) -> Any:
    """out = finish(start + left @ panel), for a tuple of int64 in the order of `_Operands`."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        given = _Operands(*cgutils.unpack_tuple(builder, arguments[0]))
        needed = builder.sdiv(builder.add(given.columns, _INT64(LANES - 1)), _INT64(LANES))
        for vectors in range(1, TILE_VECTORS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, _INT64(vectors))):
                _TileWriter(builder, given, vectors).write()

    return types.void(types.UniTuple(types.int64, len(_Operands._fields))), emit


@intrinsic
def transpose_square(_typing: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Transpose LANES by LANES floats in registers. Addresses and strides are in bytes."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        def pointer(base: Any, stride: Any, row: int) -> Any:
            return builder.inttoptr(builder.add(base, builder.mul(stride, _INT64(row))), _VECTOR.as_pointer())

        half = LANES // 2
        zips = [
            ir.Constant(ir.VectorType(_INT32, LANES), [first + lane // 2 + lane % 2 * LANES for lane in range(LANES)])
            for first in (0, half)
        ]
        rows = [builder.load(pointer(arguments[0], arguments[1], row), align=4) for row in range(LANES)]
        # Each perfect shuffle moves one bit of the row's number into the lane's.
        for _ in range(half.bit_length()):
            rows = [builder.shuffle_vector(rows[row], rows[row + half], order) for row in range(half) for order in zips]
        for row in range(LANES):
            builder.store(rows[row], pointer(arguments[2], arguments[3], row), align=4)

    return types.void(types.int64, types.int64, types.int64, types.int64), emit
