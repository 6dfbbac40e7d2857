"""Writing and reading .npy files in pieces, so that neither takes memory in proportion to the file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array

_PIECE_ROWS = 1 << 20


def mapped(file: Path) -> Array:
    return np.asarray(np.load(file, mmap_mode="r"))


def piece_of(file: Path, span: slice) -> Array:
    """The file is mapped anew, so that the pages which were read are let go at once."""
    return mapped(file)[span].copy()


def spans_of(count: int) -> Iterator[slice]:
    return (slice(start, min(count, start + _PIECE_ROWS)) for start in range(0, count, _PIECE_ROWS))


class ArrayFile:
    """An array that grows by rows. It is whole after each `append`."""

    def __init__(self, path: Path, dtype: Any, *row_shape: int) -> None:
        self.path, self.count, self._dtype, self._row_shape = path, 0, np.dtype(dtype), row_shape
        path.write_bytes(b"")
        self.append(np.empty((0, *row_shape), dtype))

    def append(self, rows: Array) -> None:
        self.count += len(rows)
        about = {"descr": np.lib.format.dtype_to_descr(self._dtype), "fortran_order": False}
        with self.path.open("r+b") as file:
            # numpy leaves room in a header for the count of rows to grow.
            np.lib.format.write_array_header_1_0(file, about | {"shape": (self.count, *self._row_shape)})
            file.seek(0, 2)
            file.write(np.ascontiguousarray(rows, self._dtype).reshape(-1).view(np.uint8).data)
