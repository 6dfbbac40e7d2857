"""Putting an ONNX graph together, and the part of it that is a table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from paceline import __version__
from paceline.arrays import Array, Floats, Ids
from paceline.embedding.table import HashTable, TableSpec
from paceline.models.layers.traced import OPSET

_IR_VERSION = 10
_GOLDEN = 0x9E3779B97F4A7C15


class GraphBuilder:
    """Values are known by their names. An array in a name's place becomes a constant."""

    def __init__(self, inputs: Mapping[str, Array]) -> None:
        self.inputs, self._nodes, self._constants = inputs, list[Any](), list[Any]()

    def constant(self, value: Any) -> str:
        self._constants.append(numpy_helper.from_array(np.asarray(value), f"/constant{len(self._constants)}"))
        return str(self._constants[-1].name)

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self._nodes.append(helper.make_node(operator, names, [name := f"/value{len(self._nodes)}"], **attributes))
        return name

    def inlined(self, model: Any, *inputs: str) -> str:
        """Add another model's graph, and return its one output."""
        graph = onnx.compose.add_prefix_graph(model.graph, f"/part{len(self._nodes)}/")
        self._nodes += [
            helper.make_node("Identity", [own], [its.name]) for own, its in zip(inputs, graph.input, strict=True)
        ]
        self._nodes += graph.node
        self._constants += graph.initializer
        return str(graph.output[0].name)

    def model(self, outputs: Mapping[str, tuple[str, int | None]]) -> Any:
        """`outputs` are float32, and each has its width if a row has several values."""
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(each.dtype),
                ["batch", each.shape[1]] if each.ndim > 1 else ["features"],
            )
            for name, each in self.inputs.items()
        ]
        named = [helper.make_node("Identity", [value], [name]) for name, (value, _) in outputs.items()]
        described = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", width] if width else ["batch"])
            for name, (_, width) in outputs.items()
        ]
        used = {name for node in self._nodes for name in node.input}  # Runtimes warn of any other constant.
        has_branches = any(each.HasField("g") for node in self._nodes for each in node.attribute)
        constants = [each for each in self._constants if has_branches or each.name in used]
        graph = helper.make_graph([*self._nodes, *named], "paceline", inputs, described, constants)
        about = {"producer_name": "paceline", "producer_version": __version__, "ir_version": _IR_VERSION}
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], **about)


def looked_up(graph: GraphBuilder, wanted: str, ids: Ids, rows: Floats, spec: TableSpec) -> str:
    """Return the rows of int64 ids, by binary search. An id that the table lacks gets its first values."""
    if not len(ids):
        ids = np.zeros(1, np.uint64)
        rows = HashTable(spec, 0).read(ids)
    order = ids.view(np.int64).argsort()
    keys, place = graph.constant(ids.view(np.int64)[order]), graph.node("Mul", wanted, np.int64(0))
    for bit in reversed(range(len(ids).bit_length())):
        probe = graph.node("Min", graph.node("Add", place, np.int64(1 << bit)), np.int64(len(ids) - 1))
        place = graph.node("Where", graph.node("LessOrEqual", graph.node("Gather", keys, probe), wanted), probe, place)
    is_known = graph.node("Unsqueeze", graph.node("Equal", graph.node("Gather", keys, place), wanted), np.array([1]))
    first = _first_values(graph, wanted, spec) if spec.spread else np.float32(spec.centre)
    return graph.node("Where", is_known, graph.node("Gather", rows[order], place), first)


def _first_values(graph: GraphBuilder, ids: str, spec: TableSpec) -> str:
    """It is `embedding.table._first_value`. Runtimes multiply only signed words, and shift only unsigned ones."""

    def signed(word: Any) -> Array:
        return np.array(word, np.uint64).view(np.int64)

    def shifted(word: str, bits: int) -> str:
        moved = graph.node(
            "BitShift", graph.node("Cast", word, to=TensorProto.UINT64), np.uint64(bits), direction="RIGHT"
        )
        return graph.node("Cast", moved, to=TensorProto.INT64)

    def mixed(word: str) -> str:
        for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            word = graph.node("Mul", graph.node("BitwiseXor", word, shifted(word, bits)), signed(factor))
        return graph.node("BitwiseXor", word, shifted(word, 31))

    streams = graph.node("Unsqueeze", mixed(graph.node("BitwiseXor", ids, signed(spec.key))), np.array([1]))
    draws = mixed(graph.node("Add", streams, signed([(column + 1) * _GOLDEN % 2**64 for column in range(spec.dim)])))
    steps = graph.node("Cast", graph.node("Sub", shifted(draws, 40), np.int64(1 << 23)), to=TensorProto.FLOAT)
    return graph.node("Mul", steps, np.float32(spec.spread * 3**0.5 / (1 << 23)))
