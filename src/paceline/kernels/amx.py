"""Intel's matrix instructions (AMX), which multiply bfloat16 and sum in float32. None of these checks bounds.

They are assembly, since LLVM's own types for tiles and for bfloat16 differ between its versions.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from paceline.errors import InputError
from paceline.kernels.jit import intrinsic
from paceline.kernels.tile import GATED, PLAIN, RELU
from paceline.kernels.vectors import FEATURES, FLOAT, INT32, INT64, call, offset, spread

SIDE = 32  # A block of the result is SIDE by SIDE, in four tiles. One step adds SIDE depths to it.

# What `ldtilecfg` reads: eight tiles, each of 16 rows of 64 bytes.
TILE_SHAPES = np.array([1] + [0] * 15 + [64, 0] * 8 + [0] * 16 + [16] * 8 + [0] * 8, np.uint8)

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18

_HALF = ir.VectorType(FLOAT, SIDE // 2)
_PAIRS = ir.VectorType(INT32, SIDE // 2)
_ROUNDED = ir.VectorType(ir.IntType(16), SIDE)

# Tiles 0 to 3 hold the sums, 4 and 5 the left operand, and 6 and 7 the right one, which is read only once.
_STEP = """
tileloadd ($0,$2), %tmm4
tileloaddt1 ($3,$4), %tmm6
tdpbf16ps %tmm6, %tmm4, %tmm0
tileloaddt1 64($3,$4), %tmm7
tdpbf16ps %tmm7, %tmm4, %tmm1
tileloadd ($1,$2), %tmm5
tdpbf16ps %tmm6, %tmm5, %tmm2
tdpbf16ps %tmm7, %tmm5, %tmm3
"""
_FETCHED_LINES = 3
_FETCH = "\n".join(f"prefetcht1 {64 * line}($0)" for line in range(_FETCHED_LINES))
_CLEAR = "\n".join(f"tilezero %tmm{tile}" for tile in range(4))
_STORE = "\n".join(f"tilestored %tmm{tile}, {tile // 2 * 2048 + tile % 2 * 64}($0,$1)" for tile in range(4))


@cache
def enable() -> bool:
    """Ask Linux to let this process use the tiles. Return whether it may."""
    if not {"+amx-bf16", "+avx512bf16"} <= FEATURES:
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))) == 0)


def require() -> None:
    if not enable():
        raise InputError(
            "kernel=amx needs an Intel processor with AMX, and Linux 5.16 or later. Set kernel=auto. A run with "
            "--exact keeps its kernel, so resume that on such a machine."
        )


def _assemble(builder: Any, text: str, *values: Any) -> None:
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(ir.VoidType(), [INT64] * len(values))
    builder.asm(kind, text, "r," * len(values) + "~{memory}", values, side_effect=True)


def _at(builder: Any, address: Any, vector: Any, number: int = 0) -> Any:
    return builder.gep(builder.inttoptr(address, vector.as_pointer()), [INT64(number)])


def _edges(builder: Any, count: Any) -> list[Any]:
    """Return the masks of the first `count` values, for each half of a line."""
    limit = spread(builder, builder.trunc(count, INT32))
    return [builder.icmp_signed("<", _PAIRS(list(range(first, first + 16))), limit) for first in (0, 16)]


def _load_floats(builder: Any, address: Any, edges: list[Any]) -> list[Any]:
    return [
        call(
            builder,
            "llvm.masked.load.v16f32.p0",
            _HALF,
            [_at(builder, address, _HALF, half), INT32(4), edge, _HALF(None)],
        )
        for half, edge in enumerate(edges)
    ]


def _round(builder: Any, halves: list[Any]) -> Any:
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(_ROUNDED, [_HALF, _HALF])
    return builder.asm(kind, "vcvtne2ps2bf16 $1, $2, $0", "=v,v,v", halves, side_effect=False)


@intrinsic
def take_tiles(_typing: Any, shapes: Any) -> Any:
    """Set up this thread's tiles, from the address of TILE_SHAPES."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        _assemble(builder, "ldtilecfg ($0)", *arguments)

    return types.void(types.int64), emit


@intrinsic
def release_tiles(_typing: Any) -> Any:
    """Spare Linux from saving 8 kB of tiles whenever it switches threads."""

    def emit(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        _assemble(builder, "tilerelease")

    return types.void(), emit


@intrinsic
def multiply_block(_typing: Any, sums: Any, left: Any, left_stride: Any, panel: Any, steps: Any, ahead: Any) -> Any:
    """Write SIDE rows of `left` times a panel to `sums`. Addresses and strides are in bytes.

    Meanwhile, fetch some lines from each of the addresses `ahead`. The tiles would otherwise wait for memory.
    """

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        sums, left, left_stride, panel, steps, ahead = arguments
        _assemble(builder, _CLEAR)
        with cgutils.for_range(builder, steps) as loop:
            upper = offset(builder, left, loop.index, INT64(2 * SIDE))
            lower = offset(builder, upper, INT64(SIDE // 2), left_stride)
            right = offset(builder, panel, loop.index, INT64(2 * SIDE * SIDE))
            _assemble(builder, _STEP, upper, lower, left_stride, right, INT64(4 * SIDE))
            for address in cgutils.unpack_tuple(builder, ahead):
                _assemble(builder, _FETCH, offset(builder, address, loop.index, INT64(64 * _FETCHED_LINES)))
        _assemble(builder, _STORE, sums, INT64(4 * SIDE))

    return types.void(*[types.int64] * 5, ahead), emit


@intrinsic
def finish_line(_typing: Any, out: Any, sums: Any, other: Any, count: Any, finish: Any) -> Any:
    """Write a line of SIDE sums, of which `count` are inside the matrix.

    PLAIN adds the floats at `other`, and writes floats. RELU adds them too, and writes bfloat16. GATED writes bfloat16,
    and keeps a sum only where the bfloat16 at `other` is not zero.
    """

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        out, sums, other, count, finish = arguments
        edges = _edges(builder, count)
        halves = [builder.load(_at(builder, sums, _HALF, half), align=4) for half in range(2)]

        def totals() -> list[Any]:
            return [*map(builder.fadd, halves, _load_floats(builder, other, edges))]

        with builder.if_then(builder.icmp_signed("==", finish, INT64(PLAIN))):
            for half, total in enumerate(totals()):
                target = _at(builder, out, _HALF, half)
                call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), [total, target, INT32(4), edges[half]])
        with builder.if_then(builder.icmp_signed("==", finish, INT64(RELU))):
            # An ordered comparison lets NaN through, so that divergence is seen and not hidden.
            kept = [
                builder.select(builder.fcmp_ordered("<=", each, _HALF(None)), _HALF(None), each) for each in totals()
            ]
            builder.store(_round(builder, kept), _at(builder, out, _ROUNDED), align=2)
        with builder.if_then(builder.icmp_signed("==", finish, INT64(GATED))):
            is_shut = builder.icmp_signed("==", builder.load(_at(builder, other, _ROUNDED), align=2), _ROUNDED(None))
            gated = builder.select(is_shut, _ROUNDED(None), _round(builder, halves))
            builder.store(gated, _at(builder, out, _ROUNDED), align=2)

    return types.void(*[types.int64] * 5), emit


@intrinsic
def round_line(_typing: Any, target: Any, source: Any, count: Any) -> Any:
    """Write SIDE bfloat16: the nearest to each of the first `count` floats, and then zeros."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        target, source, count = arguments
        halves = _load_floats(builder, source, _edges(builder, count))
        builder.store(_round(builder, halves), _at(builder, target, _ROUNDED), align=2)

    return types.void(*[types.int64] * 3), emit


@intrinsic
def pair_lines(_typing: Any, target: Any, first: Any, second: Any) -> Any:
    """Write the values of two lines of SIDE bfloat16 in turns, as the tiles want their right operand."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        lines = [builder.load(_at(builder, each, _ROUNDED), align=2) for each in arguments[1:]]
        turns = ir.VectorType(INT32, 2 * SIDE)([at // 2 + at % 2 * SIDE for at in range(2 * SIDE)])
        paired = builder.shuffle_vector(*lines, turns)
        builder.store(paired, _at(builder, arguments[0], paired.type), align=2)

    return types.void(*[types.int64] * 3), emit
