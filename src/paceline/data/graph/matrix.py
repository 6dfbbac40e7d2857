"""Rows of features: a dense array, or a sparse one by rows. Half-precision values are held as their bits."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from paceline.arrays import Array

Matrix = Any  # a numpy array or a csr_array, of float32 or uint16

_CHUNK_BYTES = 16 << 20


def is_sparse(rows: Matrix) -> bool:
    return not isinstance(rows, np.ndarray)


def values_of(rows: Matrix) -> Array:
    values: Array = rows.data if is_sparse(rows) else rows
    return values


def with_values(rows: Matrix, values: Array) -> Matrix:
    return sparse.csr_array((values, rows.indices, rows.indptr), rows.shape) if is_sparse(rows) else values


def widened(rows: Matrix) -> Matrix:
    values = values_of(rows)
    return rows if values.dtype == np.float32 else with_values(rows, values.view(np.float16).astype(np.float32))


def zeros(count: int, width: int, as_sparse: bool) -> Matrix:
    return sparse.csr_array((count, width), dtype=np.float32) if as_sparse else np.zeros((count, width), np.float32)


def take(rows: Matrix, places: Array) -> Matrix:
    return rows[places] if is_sparse(rows) else rows.take(places, axis=0)


def stack(pieces: Sequence[Matrix]) -> Matrix:
    if len(pieces) == 1:
        return pieces[0]
    return sparse.vstack(pieces, "csr") if is_sparse(pieces[0]) else np.concatenate(pieces)


def nbytes(rows: Matrix) -> int:
    return sum(array.nbytes for array in to_arrays(rows).values())


def chunks(count: int, width: int) -> Iterator[slice]:
    """Cut rows of this many values into stretches that are small beside a machine's memory. There is at least one."""
    step = max(1, _CHUNK_BYTES // (4 * max(1, width)))
    return (slice(start, min(start + step, count)) for start in range(0, max(1, count), step))


def to_arrays(rows: Matrix) -> dict[str, Array]:
    if is_sparse(rows):
        return {"values": rows.data, "columns": rows.indices, "offsets": rows.indptr}
    return {"values": rows}


def from_arrays(arrays: Mapping[str, Array], width: int) -> Matrix:
    """Raise ValueError if they are not rows of this width."""
    if "columns" not in arrays:
        if arrays["values"].shape[1:] != (width,):
            raise ValueError(f"its rows are not {width} wide")
        return arrays["values"]
    offsets = arrays["offsets"]
    rows = sparse.csr_array((arrays["values"], arrays["columns"], offsets), (len(offsets) - 1, width))
    rows.check_format()
    return rows


def canonical(rows: Matrix) -> Matrix:
    """Return float32. Sparse rows have their columns in order, each once, and no zeros."""
    with np.errstate(over="ignore"):
        rows = rows.astype(np.float32, copy=is_sparse(rows))
    if is_sparse(rows):
        rows.sum_duplicates()
        rows.eliminate_zeros()
    return rows


def side_by_side(pieces: Sequence[Matrix], as_sparse: bool) -> Matrix:
    if as_sparse:
        return canonical(sparse.hstack([*map(sparse.csr_array, pieces)], "csr"))
    dense = [each.toarray() if is_sparse(each) else each for each in pieces]
    return canonical(dense[0] if len(dense) == 1 else np.hstack(dense))


def nonzeros(rows: Matrix) -> int:
    return int(np.count_nonzero(values_of(rows)))
