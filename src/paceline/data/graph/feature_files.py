"""A file with a row of features for each node. Whether it is dense or sparse makes no difference to the model."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from paceline.arrays import Array
from paceline.data.graph import matrix
from paceline.data.graph.array_files import mapped
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.scaling import with_large_columns_scaled
from paceline.errors import InputError

_SAMPLE_VALUES, _FEWEST_SAMPLED = 1 << 20, 256


class FeatureFile:
    """`ids` are the nodes'. `held` are the rows, if `path` is not a matrix's own file. `name` is for messages."""

    def __init__(self, path: Path, ids: Any, held: Matrix = None, name: str = "") -> None:
        self.path, self._ids, self._name = path, ids, name or path
        rows = load_matrix(path) if held is None else held
        self._held = rows if held is not None or matrix.is_sparse(rows) else None
        self.is_plain = self._held is None and rows.ndim == 2 and rows.dtype == np.float32 and rows.flags.c_contiguous
        self.scaling: dict[str, list[Any]] | None = None  # See `scaling.fit_large_columns`.
        self.width: int = rows.shape[1] if rows.ndim == 2 else 1
        if rows.ndim not in (1, 2) or rows.shape[0] != len(ids) or not self.width or rows.dtype.kind not in "biuf":
            raise InputError(
                f"{path} holds {rows.dtype} of shape {rows.shape}, but must hold a row of numbers for each of the "
                f"{len(ids):,} nodes, in their order."
            )

    @classmethod
    def beside(cls, folder: Path, ids: Any) -> "FeatureFile | None":
        files = [file for name in ("features.npy", "features.npz") if (file := folder / name).exists()]
        if len(files) == 2:
            raise InputError(f"{folder} has both features.npy and features.npz. Keep one.")
        return cls(files[0], ids) if files else None

    def sample(self) -> Matrix:
        """Return evenly spaced rows, as they are in the file."""
        step = -(-len(self._ids) // max(_FEWEST_SAMPLED, _SAMPLE_VALUES // min(self.width, 256)))
        spans = matrix.chunks(len(self._ids), self._dense_width)
        return matrix.stack([self._read(slice(each.start + -each.start % step, each.stop, step)) for each in spans])

    def rows(self, span: slice) -> tuple[Matrix, Array]:
        """Return these nodes' features, and which of them have only zeros."""
        rows = self._read(span)
        is_zero = np.diff(rows.indptr) == 0 if matrix.is_sparse(rows) else ~rows.any(axis=1)
        return with_large_columns_scaled(rows, self.scaling) if self.scaling else rows, is_zero

    @property
    def _dense_width(self) -> int:
        return 1 if self._held is not None and matrix.is_sparse(self._held) else self.width

    def _read(self, span: slice) -> Matrix:
        # A file is mapped anew each time, so that the pages which were read are let go.
        rows = (mapped(self.path) if self._held is None else self._held)[span]
        rows = matrix.canonical(rows if matrix.is_sparse(rows) else rows.reshape(-1, self.width))
        if not (finite := np.isfinite(matrix.values_of(rows))).all():
            row = span.start + int(np.argwhere(matrix.with_values(rows, ~finite))[0][0]) * (span.step or 1)
            raise InputError(
                f"{self._name}, row {row + 1}: a feature of the node {self._ids[row].as_py()!r:.60} is missing, or is "
                "beyond float32's range. Fill it in."
            )
        return rows


def load_matrix(file: Path) -> Matrix:
    if file.suffix == ".npy":
        with reading(file, "an array of numbers, from numpy.save"):
            return mapped(file)
    with reading(file, "a sparse matrix, from scipy.sparse.save_npz"):
        loaded = sparse.load_npz(file)
        if hasattr(loaded, "check_format"):
            loaded.check_format()
        return sparse.csr_array(loaded)


@contextmanager
def reading(file: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Add it.") from None
    except (OSError, ValueError, KeyError, TypeError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{file} is damaged, or does not hold {expected}. Write it again.") from None
