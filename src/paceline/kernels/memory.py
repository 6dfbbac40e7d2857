"""Raw memory operations that numba lacks. None checks bounds."""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from paceline.kernels.jit import intrinsic

_BYTE_POINTER = ir.IntType(8).as_pointer()
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def emit_prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, _INT32, _INT32, _INT32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, _BYTE_POINTER), _INT32(0), _INT32(3), _INT32(1)])


@intrinsic
def prefetch(_typing: Any, address: Any) -> Any:
    """Start loading the cache line at an address. Any address is harmless."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        emit_prefetch(builder, arguments[0])

    return types.void(types.int64), emit


def _loader(bits: int) -> Any:
    def load(_typing: Any, address: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            loaded = builder.load(builder.inttoptr(arguments[0], ir.IntType(bits).as_pointer()), align=1)
            return loaded if bits == 64 else builder.zext(loaded, _INT64)

        return types.uint64(types.int64), emit

    return intrinsic(load)


# Each returns the bytes at an address, aligned or not, as a uint64.
load_byte, load_half, load_word = map(_loader, (8, 32, 64))


@intrinsic
def store_word(_typing: Any, address: Any, word: Any) -> Any:
    """Write eight bytes at an address, aligned or not."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store(arguments[1], builder.inttoptr(arguments[0], _INT64.as_pointer()), align=1)

    return types.void(types.int64, types.uint64), emit


@intrinsic
def copy_bytes(_typing: Any, target: Any, source: Any, length: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        addresses = (builder.inttoptr(each, _BYTE_POINTER) for each in arguments[:2])
        cgutils.raw_memcpy(builder, *addresses, arguments[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def leading_zeros(_typing: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def match_bytes(_typing: Any, address: Any, wanted: Any) -> Any:
    """Return a mask of the 64 bytes at an address. A bit is set where the byte is in the tuple `wanted`."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector, lanes = ir.VectorType(ir.IntType(8), 64), ir.Constant(ir.VectorType(_INT32, 64), None)
        loaded, matches = builder.load(builder.inttoptr(arguments[0], vector.as_pointer()), align=1), []
        for byte in cgutils.unpack_tuple(builder, arguments[1]):
            first = builder.insert_element(vector(ir.Undefined), builder.trunc(byte, ir.IntType(8)), _INT32(0))
            matches.append(builder.icmp_unsigned("==", loaded, builder.shuffle_vector(first, first, lanes)))
        return builder.bitcast(reduce(builder.or_, matches), _INT64)

    return types.uint64(types.int64, types.UniTuple(types.int64, len(wanted))), emit


@intrinsic
def count_ones(_typing: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return types.int64(types.uint64), emit


@intrinsic
def find_byte(_typing: Any, address: Any, byte: Any, length: Any) -> Any:
    """Return the offset of the first match in `length` bytes, or `length` if there is none."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        start, wanted, count = arguments
        kind = ir.FunctionType(_BYTE_POINTER, [_BYTE_POINTER, _INT32, _INT64])
        memchr = cgutils.get_or_insert_function(builder.module, kind, "memchr")
        found = builder.call(memchr, [builder.inttoptr(start, _BYTE_POINTER), wanted, count])
        offset = builder.sub(builder.ptrtoint(found, _INT64), start)
        return builder.select(cgutils.is_null(builder, found), count, offset)

    return types.int64(types.int64, types.int32, types.int64), emit


@intrinsic
def trailing_zeros(_typing: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def widen(_typing: Any, value: Any) -> Any:
    """Convert the uint16 bits of a finite float16 to a float32. A float32 is returned unchanged."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if value == types.float32:
            return arguments[0]
        # The sign stays on top, the rest moves into place, and a product mends the exponent. Any processor can.
        bits = builder.and_(builder.shl(builder.sext(arguments[0], _INT32), _INT32(13)), _INT32(-0x70000001))
        return builder.fmul(builder.bitcast(bits, ir.FloatType()), ir.FloatType()(2.0**112))

    return types.float32(value), emit


@intrinsic
def memory_fence(_typing: Any) -> Any:
    """Make all earlier loads and stores visible to other processors before any later ones."""

    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit
