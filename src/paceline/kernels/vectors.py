"""This processor's vector registers, and the LLVM instructions for them that the matrix kernels share."""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

FEATURES = frozenset((numba.config.CPU_FEATURES or get_host_cpu_features()).split(","))
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4

FLOAT, INT32, INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(FLOAT, LANES)


def offset(builder: Any, base: Any, count: Any, stride: Any) -> Any:
    return builder.add(base, builder.mul(count, stride))


def pointer(builder: Any, address: Any, vector: int = 0) -> Any:
    return builder.gep(builder.inttoptr(address, VECTOR.as_pointer()), [INT64(vector)])


def spread(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(INT32, LANES), None))


def spread_element(builder: Any, address: Any, index: Any) -> Any:
    return spread(builder, builder.load(builder.gep(builder.inttoptr(address, FLOAT.as_pointer()), [index])))


def call(builder: Any, name: str, result: Any, arguments: list[Any]) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def add_product(builder: Any, total: Any, left: Any, right: Any) -> None:
    builder.store(call(builder, f"llvm.fmuladd.v{LANES}f32", VECTOR, [left, right, builder.load(total)]), total)


def fence(builder: Any) -> None:
    """Stop LLVM from interleaving steps of the depth loop, which would run out of registers. It emits no code."""
    builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)
