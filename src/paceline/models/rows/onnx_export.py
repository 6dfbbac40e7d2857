"""A model as one ONNX graph: it looks ids up in the table, computes the network, and gives the predictions."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array
from paceline.data.sparse import SparseRows
from paceline.data.targets import MULTICLASS, REGRESSION
from paceline.errors import InputError, PacelineError
from paceline.models.layers import traced
from paceline.models.rows.autograd import Inputs
from paceline.models.rows.onnx_graph import GraphBuilder, looked_up
from paceline.models.rows.onnx_inputs import described_inputs, inputs_of, output_name
from paceline.models.rows.scorer import RowScorer

TOLERANCE = 1e-5
_MOST_BYTES = 2_000_000_000  # Of one ONNX file.
_CHECKED_ROWS = 64


class _TracedInputs(Inputs):
    def _summed(self, size: int, places: Tensor, terms: Tensor) -> Tensor:
        """`index_add` would become ScatterND, whose threads race in some runtimes where places repeat."""
        spread = places.view(-1, *[1] * (terms.ndim - 1)).expand_as(terms)
        return terms.new_zeros((size, *terms.shape[1:])).scatter_add(0, spread, terms)


def onnx_files(scorer: RowScorer) -> Iterator[tuple[str, Iterable[bytes]]]:
    model, ((name, spec),) = scorer.model, scorer.model.spec.tables.items()
    table = scorer.tables[name]
    if (size := len(table) * (8 + 4 * spec.dim) + sum(each.nbytes for each in scorer.dense.values())) > _MOST_BYTES:
        raise InputError(
            f"The model takes {size / 1e9:.1f} GB, and an ONNX file holds at most 2. Train it with --max-ids, or "
            "leave --onnx out."
        )
    ids = table.copy("ids")
    rows = _example_rows(scorer, ids)
    example = inputs_of(model.batch_of(rows))
    graph = GraphBuilder(example)
    embeddings = looked_up(graph, "ids", ids, table.copy("rows"), spec)
    logits = _network(graph, scorer, embeddings, example, spec.dim)
    built = graph.model(_outputs(graph, scorer, logits))
    found = np.concatenate([each.reshape(len(rows), -1) for each in traced.Session(built)(example)], axis=1)
    expected = scorer.predictions_of(rows).reshape(len(rows), -1)
    if not (error := (np.abs(found - expected) / np.maximum(1, np.abs(expected).max(axis=0))).max()) <= TOLERANCE:
        raise PacelineError(
            f"ONNX Runtime's predictions differ from the model's by {error:.2g}, so nothing was exported."
        )
    yield "model.onnx", [built.SerializeToString()]
    yield "inputs.json", [json.dumps(described_inputs(model), indent=1).encode()]


def _example_rows(scorer: RowScorer, known: Array) -> SparseRows:
    """Rows with two features in each field: mostly ids that the model knows."""
    rng, (fields, numbers) = np.random.default_rng(0), scorer.model.input_sizes()
    ids = rng.integers(2**64, size=(count := _CHECKED_ROWS * fields * 2), dtype=np.uint64)
    ids = np.where(rng.random(count) < 0.8, rng.choice(known, count), ids) if len(known) else ids
    every, offsets = np.ones(_CHECKED_ROWS, np.float32), np.arange(_CHECKED_ROWS + 1) * fields * 2
    own = np.tile(np.arange(fields, dtype=np.int32).repeat(2), _CHECKED_ROWS)
    features = offsets, ids, np.full(count, 0.5, np.float32), own, np.full((_CHECKED_ROWS, numbers), np.nan)
    return SparseRows(np.arange(_CHECKED_ROWS), every, every, *features)


def _network(graph: GraphBuilder, scorer: RowScorer, embeddings: str, example: dict[str, Array], dim: int) -> str:
    model, names = scorer.model, ("values", "rows", "fields", "numbers")
    examples = [torch.zeros(len(example["ids"]), dim), *(torch.from_numpy(example[name]) for name in names)]
    stored = model.stored_network(scorer.dense)
    module = torch.nn.Identity() if stored else model.scoring_module()

    def call(run: Any, *tensors: Tensor) -> Any:
        inputs = _TracedInputs(tensors[-1].shape[0], *tensors)  # type: ignore[arg-type]
        return inputs.by_field(model.input_sizes()[0]) if stored else run(inputs)

    try:
        network = traced.traced(module, call, examples)
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"PyTorch cannot write this job's module for ONNX: {cause:.300}") from None
    values = [scorer.dense[name] for name, _ in module.named_parameters()]
    found = graph.inlined(traced.with_values(network, values), embeddings, *names)
    return graph.inlined(stored, found, "numbers") if stored else found


def _outputs(graph: GraphBuilder, scorer: RowScorer, logits: str) -> dict[str, tuple[str, int | None]]:
    """Return each output by its name, with its width if it has several values for a row."""
    model, first, found = scorer.model, 0, dict[str, tuple[str, int | None]]()
    if not model.targets:
        return {"vector": (logits, model.outputs)}
    logits = graph.node("Reshape", logits, np.array([-1, model.outputs]))
    for target in model.targets:
        own = graph.node(
            "Gather", logits, np.arange(first, first + target.outputs) if target.classes else np.array(first), axis=1
        )
        if target.task == MULTICLASS:
            own = graph.node("Softmax", own, axis=1)
        elif target.task == REGRESSION:
            own = graph.node("Add", graph.node("Mul", own, np.float32(target.spread)), np.float32(target.centre))
        else:
            own = graph.node("Sigmoid", graph.node("Add", own, np.float32(math.log(model.settings.negative_rate))))
        found[output_name(target.label)], first = (own, len(target.classes) or None), first + target.outputs
    return found
