"""The inputs of a model with embeddings: numbers, and features that each belong to a field, such as a column."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.reading import columns_of, parser_for
from paceline.data.scaling import Scaling
from paceline.data.sparse import SparseRows, in_buckets, uneven_weights
from paceline.embedding.index import distinct
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import key_for
from paceline.models.rows.model import FeatureBatch
from paceline.models.rows.settings import EmbeddingSettings

TABLE = "embedding"

_MOST_FIELDS, _HASHED_FIELDS = 256, 32
_FIELD_STRIDE = key_for("field") | np.uint64(1)


@dataclass(frozen=True)
class FieldBatch(FeatureBatch):
    fields: Array  # of each feature
    numbers: Floats  # [rows, numbers], scaled


def describe_inputs(format: str, sample: SparseRows) -> dict[str, Any]:
    """Return a table's scaling, or the fields of sparse rows: libffm's own, or else ranges of libsvm's indices."""
    if sample.numbers is not None:
        counted = sample.numbers[sample.weights > 0] if sample.weights.any() else sample.numbers
        return {"scaling": asdict(Scaling.fit(counted))}
    if sample.fields is not None:
        return {"fields": np.unique(sample.fields)[:_MOST_FIELDS].tolist() or [0]}
    starts = _one_hot_ranges(sample) if format == "libsvm" else []
    return {"ranges": starts if 1 < len(starts) <= 2 * _HASHED_FIELDS else []}


def _one_hot_ranges(sample: SparseRows) -> list[int]:
    """Cut the indices into the fewest ranges of which no row has two, and return where each starts."""
    rows = np.repeat(np.arange(len(sample)), np.diff(sample.offsets))
    order = np.lexsort((sample.ids, rows))
    together = (np.diff(rows[order]) == 0) & (np.diff(sample.ids[order]) != 0)
    lower, upper = sample.ids[order][:-1][together], sample.ids[order][1:][together]
    starts = [0]
    while len(upper) and len(starts) <= 2 * _HASHED_FIELDS:
        starts.append(int(upper.min()))
        lower, upper = lower[(later := lower >= upper.min())], upper[later]
    return starts


class FieldReader:
    """Parses lines into a `FieldBatch`, with the columns and the scaling that `features` recorded at the start."""

    def __init__(self, settings: EmbeddingSettings, features: dict[str, Any]) -> None:
        self.parser = parser_for(settings, features, buckets=settings.embed_numbers, blanks=True)
        self._scaling = Scaling(**features.get("scaling", {"centres": [], "spreads": []}))
        self._known, self._ranges = (
            np.array(features.get("fields", [])),
            np.array(features.get("ranges", []), np.uint64),
        )
        self.numbers, self.fields = len(self._scaling.centres), len(self._known) or len(self._ranges) or _HASHED_FIELDS
        if (columns := columns_of(features)) is not None:
            self.fields = columns.fields(settings.embed_numbers)
        self._buckets_values = settings.bucket_values
        self.field_names: list[Hashable] = [*range(self.fields)]
        self.number_names: list[Hashable] = []
        self._sequences = np.zeros(self.fields, bool)
        if columns is not None:
            # With its key, since a column that --from drops and adds again starts anew.
            self.field_names = [
                (*each, columns.key_of(each[0])) for each in columns.field_names(settings.embed_numbers)
            ]
            self.number_names = [("number", *each, columns.key_of(each[0])) for each in columns.number_names()]
            self._sequences[[*map(columns.hashed.index, columns.sequences)]] = True

    def input_names(self, dim: int) -> list[Hashable]:
        """Name the fields' embeddings, side by side, and then the numbers."""
        return [*((name, at) for name in self.field_names for at in range(dim)), *self.number_names]

    def batch_of(self, rows: SparseRows) -> FieldBatch:
        named, fields = self._in_fields(rows)
        named, values = in_buckets(named, rows.values) if self._buckets_values else (named, rows.values)
        if self._sequences.any():
            values = _by_recency(rows.offsets, fields, values, self._sequences)
        ids, places = distinct(named)
        numbers = self._scaling.apply(np.empty((len(rows), 0)) if rows.numbers is None else rows.numbers)
        inputs, weights = (rows.offsets, places, values, fields, numbers), uneven_weights(rows)
        return FieldBatch(rows.positions, rows.labels, {TABLE: ids}, *inputs, weights=weights, groups=rows.groups)

    def _in_fields(self, rows: SparseRows) -> tuple[Array, Array]:
        """Return each feature's id and field."""
        ids, fields = rows.ids, rows.fields
        if fields is None:
            fields = self._ranges.searchsorted(ids, "right") - 1 if len(self._ranges) else ids % np.uint64(self.fields)
        elif rows.numbers is None:
            # Some files number each field's features from 0. A field that the sample lacked shares a neighbour's place.
            ids = ids + fields.astype(np.uint64) * _FIELD_STRIDE
            fields = self._known.searchsorted(fields) % self.fields
        return ids, fields.astype(np.int32, copy=False)


@compiled
def _by_recency(offsets: Indices, fields: Array, values: Floats, are_sequences: Array) -> Floats:
    """A sequence's items share a weight of 1, each in proportion to 1 / its place from the end."""
    weighed = values.copy()
    for row in range(len(offsets) - 1):
        start = offsets[row]
        while start < offsets[row + 1]:
            stop, total = start + 1, 1.0
            while stop < offsets[row + 1] and fields[stop] == fields[start]:
                stop += 1
                total += 1 / (stop - start)
            for at in range(start, stop if are_sequences[fields[start]] else start):
                weighed[at] = 1 / ((stop - at) * total)
            start = stop
    return weighed
