"""A PyTorch module as an ONNX graph, which is data only, and scoring with such a graph."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from paceline.arrays import Array
from paceline.errors import InputError

if TYPE_CHECKING:
    from torch import Tensor, nn

OPSET = 18


def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Or it would report to its makers, from the moment of its import.
    import onnxruntime

    return onnxruntime


@contextmanager
def _quietly() -> Iterator[None]:
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)


def traced(module: "nn.Module", call: Callable[..., "Tensor"], examples: Sequence["Tensor"]) -> bytes:
    """Return the graph of `call(module, *inputs)`. Its inputs are those, of any length, and then the parameters.

    It raises whatever PyTorch does for a module that it cannot follow.
    """
    _runtime()
    import torch

    names, parameters = zip(*module.named_parameters(), strict=True) if [*module.parameters()] else ((), ())

    class Called(torch.nn.Module):
        def forward(self, inputs: list["Tensor"], values: list["Tensor"]) -> "Tensor":
            given = dict(zip(names, values, strict=True))
            return call(lambda *each: torch.func.functional_call(module, given, each), *inputs)

    arguments = [*examples], [each.detach() for each in parameters]
    lengths = [{0: torch.export.Dim.DYNAMIC} for _ in examples], [None] * len(names)
    with _quietly():
        program = torch.onnx.export(
            Called().eval(), arguments, dynamo=True, verbose=False, dynamic_shapes=lengths, opset_version=OPSET
        )
    assert program is not None
    graph = program.model_proto
    for each in (graph, graph.graph, *graph.graph.node, *graph.graph.input, *graph.graph.value_info):
        each.ClearField("metadata_props")  # These hold the paths and the lines of the user's files.
    return bytes(graph.SerializeToString())


def with_values(graph: bytes, values: Sequence[Array]) -> Any:
    """Return the model of a `traced` graph, with these as its parameters."""
    import onnx

    model = onnx.load_from_string(graph)
    first = len(model.graph.input) - len(values)
    for given, value in zip(model.graph.input[first:], values, strict=True):
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, given.name))
    del model.graph.input[first:]
    return model


class Session:
    """Any number of threads may call it at once."""

    def __init__(self, model: Any) -> None:
        _check_self_contained(model)
        options = (runtime := _runtime()).SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        self._names = [each.name for each in model.graph.input]

    def __call__(self, inputs: Sequence[Array] | Mapping[str, Array]) -> list[Array]:
        named = inputs if isinstance(inputs, Mapping) else dict(zip(self._names, inputs, strict=True))
        return [*self._session.run(None, named)]


def _check_self_contained(message: Any) -> None:
    """A graph could otherwise have the runtime read other files."""
    for field, value in message.ListFields():
        if field.name == "external_data" or (field.name == "domain" and value not in ("", "ai.onnx")):
            raise InputError("The model's graph refers to things outside itself. Export the model again.")
        for each in () if field.message_type is None else [value] if hasattr(value, "ListFields") else value:
            _check_self_contained(each)
