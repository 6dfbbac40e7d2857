"""Arithmetic on a run of float32 values at an address. None checks bounds.

LLVM vectorises a loop only from some 32 values on, and an embedding is mostly shorter. These take vectors of 8, 4 and
2. Each product and sum is rounded by itself, so the bits are those of a plain loop.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.kernels.jit import intrinsic
from paceline.kernels.vectors import FLOAT, INT32, INT64

_WIDEST = 8


def _scaling(adds: bool) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source, factor, count = arguments

        def emit_vector(first: Any, lanes: int) -> None:
            vector, skip = ir.VectorType(FLOAT, lanes), builder.mul(first, INT64(4))
            out, values = (builder.inttoptr(builder.add(each, skip), vector.as_pointer()) for each in (target, source))
            factors = builder.insert_element(vector(ir.Undefined), factor, INT32(0))
            factors = builder.shuffle_vector(factors, factors, ir.Constant(ir.VectorType(INT32, lanes), None))
            result = builder.fmul(factors, builder.load(values, align=4))
            builder.store(builder.fadd(builder.load(out, align=4), result) if adds else result, out, align=4)

        with cgutils.for_range(builder, builder.sdiv(count, INT64(_WIDEST))) as loop:
            emit_vector(builder.mul(loop.index, INT64(_WIDEST)), _WIDEST)
        for lanes in (4, 2, 1):
            with builder.if_then(builder.icmp_unsigned("!=", builder.and_(count, INT64(lanes)), INT64(0))):
                emit_vector(builder.and_(count, INT64(-2 * lanes)), lanes)

    def scale(_typing: Any, target: Any, source: Any, factor: Any, count: Any) -> Any:
        return types.void(types.int64, types.int64, types.float32, types.int64), emit

    return intrinsic(scale)


# Each takes (target, source, factor, count). One sets the target to factor * source, and the other adds that to it.
write_scaled, add_scaled = map(_scaling, (False, True))
