"""The inputs of an exported ONNX graph, and how another program makes them from raw values."""

from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.columns import Columns
from paceline.data.reading import columns_of
from paceline.kernels.keyed import draw, key_for
from paceline.models.rows.model import FeatureBatch, RowModel

FORMAT = 1


def inputs_of(batch: FeatureBatch) -> dict[str, Array]:
    (ids,) = batch.ids.values()
    return {
        "ids": ids[batch.places].view(np.int64),
        "values": batch.values,
        "rows": np.repeat(np.arange(len(batch)), np.diff(batch.offsets)),
        "fields": getattr(batch, "fields", np.zeros(len(batch.places))).astype(np.int64),
        "numbers": getattr(batch, "numbers", np.empty((len(batch), 0), np.float32)),
    }


def output_name(label: str) -> str:
    """An output cannot have an input's name."""
    return f"{label}_prediction" if label in ("ids", "values", "rows", "fields", "numbers") else label


def described_inputs(model: RowModel) -> dict[str, Any]:
    """Return the content of inputs.json. docs/onnx.md explains it."""
    settings, features = model.settings.stored(), model.input_features
    outputs = [
        {"name": output_name(each.label), "label": each.label, "task": each.task, "classes": [*each.classes]}
        for each in model.targets
    ]
    found = {"format": FORMAT, "rows": model.settings.format, "outputs": outputs}
    if (columns := columns_of(features)) is None:
        return found
    scaling = features.get("scaling", {"centres": [], "spreads": []})
    numbers = zip(columns.number_names(), scaling["centres"], scaling["spreads"], strict=False)
    return found | {
        "blank_is_a_value": settings.get("learn_blanks", True),
        "missing": [*columns.missing],
        "fields": [_field(columns, *each) for each in columns.field_names(settings.get("embed_numbers", True))],
        "numbers": [
            {"column": name, "place": at, "centre": centre, "spread": spread} for (name, at), centre, spread in numbers
        ],
        "crosses": model.crossed_fields(),
    }


def _field(columns: Columns, name: str, part: int | str) -> dict[str, Any]:
    if name in columns.hashed:
        kind = (
            "sequence"
            if name in columns.sequences
            else "weighted"
            if name in columns.weighted
            else columns.kinds()[name]
        )
        return {"column": name, "kind": kind, "seed": columns.key_of(name), "verbatim": name in columns.verbatim}
    if isinstance(part, str) or columns.edges is None:
        return {"column": name, "kind": "time" if isinstance(part, str) else "criteo number", "part": part}
    edges, key = columns.edges_by_number()[name, part], key_for("number", columns.key_of(name) + part)
    blank, *ids = (str(draw(key, bucket)) for bucket in range(-1, len(edges) + 1))  # JSON's numbers are too short.
    return {"column": name, "kind": "bucket", "place": part, "edges": edges, "ids": ids, "blank_id": blank}
