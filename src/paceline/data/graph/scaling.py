"""Bringing features of any size to about 1, without filling in the zeros of a sparse one."""

from typing import Any

import numpy as np
from scipy import sparse

from paceline.arrays import Array, Floats
from paceline.data.graph.matrix import Matrix, is_sparse, with_values
from paceline.data.numbers import LARGEST

_LIMIT = 10.0  # One absurd value must not swamp its neighbours.
_LARGE = 20.0  # A file's features are left as they are, but for those whose values are typically beyond this.


def scaled(values: Array, centres: Any, spreads: Any) -> Floats:
    """x becomes (sign(x) * log(1 + |x|) - centre) / spread, as in the click model. A blank becomes 0."""
    standard: Array = np.nan_to_num((_logs(values) - centres) / spreads)
    return standard.clip(-_LIMIT, _LIMIT).astype(np.float32)


def fit_scaling(sample: Array) -> dict[str, list[float]]:
    """Return the `centres` and `spreads` of columns with NaN for blanks. Flags and counts of mostly 0 keep their 0."""
    known = np.abs(sample) < LARGEST
    logs, counts = _logs(np.where(known, sample, 0)), np.maximum(1, known.sum(axis=0))
    nonzero = np.count_nonzero(logs, axis=0)
    keeps_zero = (2 * nonzero <= counts) | (~known | (sample == 0) | (sample == 1)).all(axis=0)
    centres = np.where(keeps_zero, 0, logs.sum(axis=0) / counts)
    squares = (np.square(logs - centres) * known).sum(axis=0)
    spreads = np.sqrt(squares / np.where(keeps_zero, np.maximum(1, nonzero), counts))
    return {"centres": centres.tolist(), "spreads": np.where(spreads > 1e-9 * abs(centres), spreads, 1).tolist()}


def fit_large_columns(sample: Matrix) -> dict[str, list[Any]] | None:
    """Return the `columns` of a feature file that need scaling, with their `centres` and `spreads`, if any do."""
    rows = sparse.csr_array(sample, dtype=np.float64)
    rows = rows[np.diff(rows.indptr) > 0]  # A row of zeros is a node with no features.
    counts, squares = (np.bincount(rows.indices, each, rows.shape[1]) for each in (None, np.nan_to_num(rows.data) ** 2))
    if not len(columns := np.flatnonzero(squares > _LARGE**2 * counts)):
        return None
    by_column, fits = rows[:, columns].tocsc(), []
    for number in range(len(columns)):
        values = by_column.data[by_column.indptr[number] : by_column.indptr[number + 1]]
        # Zeros stay, so a column that has any is not centred.
        fits.append(fit_scaling(np.pad(values, (0, len(values) * (len(values) < rows.shape[0])))[:, None]))
    return {"columns": columns.tolist()} | {name: [each[name][0] for each in fits] for name in fits[0]}


def with_large_columns_scaled(rows: Matrix, fit: dict[str, list[Any]]) -> Matrix:
    centres, spreads = np.zeros(rows.shape[1]), np.zeros(rows.shape[1])
    centres[fit["columns"]], spreads[fit["columns"]] = fit["centres"], fit["spreads"]
    values = (rows.data if is_sparse(rows) else rows).copy()
    places = np.nonzero((spreads[rows.indices] if is_sparse(rows) else spreads) * (values != 0))
    columns = rows.indices[places] if is_sparse(rows) else places[1]
    values[places] = scaled(values[places].astype(np.float64), centres[columns], spreads[columns])
    return with_values(rows, values)


def _logs(values: Array) -> Array:
    logs: Array = np.sign(values) * np.log1p(np.abs(values))
    return logs
