"""An array that grows without being copied."""

import math
import mmap
from contextlib import suppress
from typing import Any

import numpy as np

from paceline.arrays import Array


class GrowingArray:
    """Rows of zeros in anonymous pages, which cost no memory until they are written.

    Linux moves such pages instead of copying them, so growth never holds the rows twice. Elsewhere,
    or while someone still holds a view, they are copied.
    """

    def __init__(self, row_shape: tuple[int, ...], dtype: Any) -> None:
        self._row_shape, self._dtype = row_shape, np.dtype(dtype)
        self.row_bytes = math.prod(row_shape) * self._dtype.itemsize
        self._pages = _map(self.row_bytes)
        self.array = self._view()

    def reserve(self, rows: int) -> None:
        if rows <= len(self.array):
            return
        size = max(rows, len(self.array) * 3 // 2) * self.row_bytes
        del self.array
        try:
            self._pages.resize(size)
        except (BufferError, SystemError):
            larger = _map(size)
            larger.write(self._pages)
            self._pages = larger
        finally:
            self.array = self._view()

    def _view(self) -> Array:
        return np.frombuffer(self._pages, self._dtype).reshape(-1, *self._row_shape)


def zeros(count: int, dtype: Any) -> Array:
    """Return zeros whose memory goes straight back to the system when they are dropped."""
    return np.frombuffer(_map(count * np.dtype(dtype).itemsize), dtype)


def _map(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)  # Lookups are random, so small pages would thrash the TLB.
    return pages
