"""The inner loop of a matrix product that skips zeros in its left operand. After a ReLU, most values are zero.

It takes one row at a time, and reads the same panels as `tile.py`. It does the same multiply-adds in the same order,
except those by zero, so with finite weights both give the same values.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.kernels.jit import intrinsic
from paceline.kernels.tile import TILE_VECTORS
from paceline.kernels.vectors import FLOAT, INT64, add_product, fence, offset, pointer, spread_element

# One call takes this many depths of this many panels. That much stays in the first-level cache for all rows.
DEPTHS, PANELS = 64, max(1, 9 // TILE_VECTORS)


@intrinsic
def nonzero_bits(_typing: Any, address: Any) -> Any:
    """Return a bit for each of the DEPTHS floats at an address, set unless it is zero. NaN is not zero."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        floats = ir.VectorType(FLOAT, DEPTHS)
        loaded = builder.load(builder.inttoptr(arguments[0], floats.as_pointer()), align=4)
        return builder.bitcast(builder.fcmp_unordered("!=", loaded, ir.Constant(floats, None)), INT64)

    return types.int64(types.int64), emit


@intrinsic
def add_marked(_typing: Any, sums: Any, bits: Any, left: Any, panel: Any, panel_stride: Any, panels: Any) -> Any:
    """sums += left[depth] * panel[depth], for each depth whose bit is set. Addresses and strides are in bytes."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        *operands, needed = arguments
        for count in range(1, PANELS + 1):
            with builder.if_then(builder.icmp_signed("==", needed, INT64(count))):
                _emit_row(builder, count, *operands)

    return types.void(*[types.int64] * 6), emit


def _emit_row(builder: Any, panels: int, sums: Any, bits: Any, left: Any, panel: Any, panel_stride: Any) -> None:
    places = [pointer(builder, sums, vector) for vector in range(panels * TILE_VECTORS)]
    totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
    starts = [offset(builder, panel, INT64(number), panel_stride) for number in range(panels)]
    remaining = cgutils.alloca_once_value(builder, bits)
    with cgutils.for_range(builder, builder.ctpop(bits)):
        word = builder.load(remaining)
        depth = builder.cttz(word, ir.IntType(1)(1))
        builder.store(builder.and_(word, builder.sub(word, INT64(1))), remaining)
        factor, line = spread_element(builder, left, depth), builder.mul(depth, INT64(TILE_VECTORS))
        for number, total in enumerate(totals):
            right = builder.gep(pointer(builder, starts[number // TILE_VECTORS], number % TILE_VECTORS), [line])
            add_product(builder, total, factor, builder.load(right, align=4))
        fence(builder)
    for place, total in zip(places, totals, strict=True):
        builder.store(builder.load(total), place, align=4)
