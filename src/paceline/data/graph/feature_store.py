"""Joining a graph's sources of features, and storing them as its one part, a piece at a time."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Array
from paceline.data.graph import matrix
from paceline.data.graph.array_files import ArrayFile, mapped
from paceline.data.graph.feature_files import FeatureFile
from paceline.data.graph.matrix import Matrix

_MOST_FILLED = 0.25  # Features are held sparse if under this share of their values are not zero.
_SAMPLED_SPANS, _SAMPLED_ROWS = 16, 128
_LEAST_ROW_VALUES = 64  # A table's text takes memory too, however few its features.


class FeatureSource(Protocol):
    width: int

    def rows(self, span: slice) -> tuple[Matrix, Array]:
        """Return these nodes' features, and which of the nodes have none here."""


class NoFeatures:
    """One column of zeros, so that a graph with no features is stored, cut and fetched like any other."""

    width = 1

    def rows(self, span: slice) -> tuple[Matrix, Array]:
        return np.zeros((span.stop - span.start, 1), np.float32), np.ones(span.stop - span.start, bool)


def store_features(
    sources: Sequence[FeatureSource], counted: Array, as_sparse: bool | None, folder: Path
) -> dict[str, Any]:
    """Return what `Graph.about` says of them. Means and spreads are of the `counted` nodes.

    Unless a trained model says whether they are sparse, their values decide.
    """
    count, width, part = len(counted), sum(each.width for each in sources), folder / "part-0"
    if as_sparse is None:
        as_sparse = width > 1 and _filled_share(sources, count) < _MOST_FILLED
    part.mkdir()
    first, featureless = sources[0], np.empty(count, bool)
    is_linked = len(sources) == 1 and isinstance(first, FeatureFile) and first.is_plain and not first.scaling
    if is_linked := is_linked and not as_sparse:
        assert isinstance(first, FeatureFile)
        (part / "values.npy").symlink_to(first.path.absolute())
    else:
        values = ArrayFile(part / "values.npy", np.float32, *[width] * (not as_sparse))
    columns, sizes = ArrayFile(part / "columns.npy", np.int32) if as_sparse else None, [np.zeros(1, np.int64)]
    moments = _Moments(0 if as_sparse else width)
    for span in matrix.chunks(count, max(_LEAST_ROW_VALUES, min(width, 1024 if as_sparse else width))):
        pieces, blanks = zip(*(each.rows(span) for each in sources), strict=True)
        rows, featureless[span] = matrix.side_by_side(pieces, as_sparse), np.all(blanks, axis=0)
        if not is_linked:
            values.append(matrix.values_of(rows))
        if columns is None:
            moments.add(rows[counted[span]])
        else:
            columns.append(rows.indices)
            sizes.append(np.diff(rows.indptr))
    if columns is not None:
        np.save(
            part / "offsets.npy", np.concatenate(sizes).cumsum(dtype=np.int32 if columns.count < 2**31 else np.int64)
        )
    if featureless.any():
        np.save(folder / "featureless.npy", featureless)
    return moments.figures() | {
        "width": width,
        "sparse": as_sparse,
        "values": count * width if columns is None else columns.count,
        "featureless": int(featureless.sum()),
        "feature_digest": _digest(part, count, width, as_sparse),
    }


def _filled_share(sources: Sequence[FeatureSource], count: int) -> float:
    starts = np.unique(np.linspace(0, max(0, count - _SAMPLED_ROWS), _SAMPLED_SPANS).astype(int)).tolist()
    spans = [slice(start, min(count, start + _SAMPLED_ROWS)) for start in starts]
    filled = sum(matrix.nonzeros(each.rows(span)[0]) for each in sources for span in spans)
    return float(filled / sum(span.stop - span.start for span in spans) / sum(each.width for each in sources))


def _digest(part: Path, count: int, width: int, is_sparse: bool) -> str:
    """--resume compares it with that of the first release, so it must not change."""
    hashed = hashlib.sha256()
    for span in matrix.chunks(count, 1 if is_sparse else width):
        if not is_sparse:
            hashed.update(mapped(part / "values.npy")[span].data)
            continue
        offsets = mapped(part / "offsets.npy")[span.start : span.stop + 1].astype(np.int64)
        for name, dtype in (("values", np.float32), ("columns", np.int64)):
            for within in matrix.chunks(offsets[-1] - offsets[0], 1):
                hashed.update(mapped(part / f"{name}.npy")[offsets[0] :][within].astype(dtype).data)
        hashed.update((offsets - offsets[0]).data)
    return hashed.hexdigest()[:16]


class _Moments:
    def __init__(self, width: int) -> None:
        self._count, self._origin, self._sums = 0, np.zeros(width), np.zeros((2, width))

    def add(self, rows: Array) -> None:
        if len(rows) and not self._count:
            self._origin = rows[0].astype(np.float64)  # Keeps large offsets out of the squares.
        centred = rows - self._origin
        self._sums += centred.sum(axis=0), np.einsum("ij,ij->j", centred, centred)
        self._count += len(rows)

    def figures(self) -> dict[str, Any]:
        mean, square = self._sums / max(1, self._count)
        return {"mean": (mean + self._origin).tolist(), "spread": np.sqrt(np.maximum(0, square - mean**2)).tolist()}
