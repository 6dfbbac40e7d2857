"""A digest of what a data set holds in memory, taken without running any of its code."""

import dataclasses
import hashlib
import json
import mmap
import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, StackDataset, Subset, TensorDataset

from paceline.models.pytorch.tensors import to_array

# The attributes that hold all the data of each of PyTorch's own data set classes.
_DATA_ATTRIBUTES = {
    TensorDataset: ("tensors",),
    Subset: ("dataset", "indices"),
    ConcatDataset: ("datasets",),
    StackDataset: ("datasets",),
}
_CHUNK_BYTES, _CHUNK_ITEMS = 16 << 20, 1024
_MOST_MAPPED_BYTES = 1 << 30  # Reading more from disk would hold up every worker's start.
_MOST_NESTED = 4
_FOLDER = re.compile(r'"/[^"]*/')  # The same files may lie elsewhere on another machine.


class DataDigest:
    """If `is_whole`, `digest` covers every item. Otherwise it covers only the listed `attributes`."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._hashed, self.is_whole = dataset, hashlib.sha256(), True
        self.attributes: list[str] = []
        self._add(dataset, 0)
        self.digest = self._hashed.hexdigest()[:16] if self.is_whole or self.attributes else ""

    def _add(self, value: Any, depth: int) -> None:
        if type(value) in _DATA_ATTRIBUTES:
            self._add_plain([getattr(value, name) for name in _DATA_ATTRIBUTES[type(value)]], depth)
        elif _is_array(value):
            self._add_array(value)
        elif type(value) in (list, tuple) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
            for first in range(0, len(value), _CHUNK_ITEMS):
                self._add_plain(list(value[first : first + _CHUNK_ITEMS]), depth)
        elif isinstance(value, range | bytes | np.generic):
            self._hashed.update(ascii(value.item() if isinstance(value, np.generic) else value).encode())
        elif isinstance(value, PurePath):
            self._hashed.update(ascii(value.name).encode())
            self.is_whole = False
        elif type(value) is dict:
            self._add_plain(value, depth)
        elif dataclasses.is_dataclass(value) and not hasattr(value, "__getitem__") and depth < _MOST_NESTED:
            self._add_plain([getattr(value, each.name) for each in dataclasses.fields(value)], depth + 1)
        else:
            self.is_whole = False
            is_dataset = value is self._dataset or isinstance(value, Dataset)
            if is_dataset and hasattr(value, "__len__") and depth < _MOST_NESTED:
                self._add_attributes(getattr(value, "__dict__", {}), len(value), depth + 1)

    def _add_attributes(self, attributes: Mapping[str, Any], rows: int, depth: int) -> None:
        """Hash the attributes that have an entry for every item. Others may be caches or counters."""
        for name, value in attributes.items():
            for column in _columns(value, rows):
                self._add(column, depth)
                if not isinstance(column, Dataset) or type(column) in _DATA_ATTRIBUTES:
                    self.attributes += [name] * (name not in self.attributes and not _is_too_large(column))

    def _add_plain(self, value: Any, depth: int) -> None:
        """Hash through JSON, which walks numbers, strings and lists fast. Other objects go back to `_add`."""
        text = json.dumps(value, skipkeys=True, default=lambda other: self._add(other, depth))
        self._hashed.update(_FOLDER.sub('"', text).encode())

    def _add_array(self, array: Any) -> None:
        if _is_too_large(array):
            self.is_whole = False
            return
        self._hashed.update(f"{array.dtype}{tuple(array.shape)}".encode())
        array = array if array.ndim else array[None]
        rows = max(1, _CHUNK_BYTES * len(array) // max(1, array.nbytes))
        for first in range(0, len(array), rows):
            chunk = array[first : first + rows] if rows < len(array) else array
            self._hashed.update((to_array(chunk) if isinstance(chunk, Tensor) else chunk).tobytes())


def _is_array(value: Any) -> bool:
    if isinstance(value, Tensor):
        return str(value.layout) == "torch.strided" and not (value.is_nested or value.is_quantized)
    return isinstance(value, np.ndarray) and not value.dtype.hasobject


def _is_too_large(array: Any) -> bool:
    base = array
    while isinstance(base, np.ndarray):
        base = base.base
    return isinstance(base, mmap.mmap) and array.nbytes > _MOST_MAPPED_BYTES


def _columns(value: Any, rows: int) -> list[Any]:
    """Return those parts of an attribute that have an entry for every item."""
    if type(value).__module__.startswith("pandas") and hasattr(value, "to_numpy"):
        return [each.to_numpy() for _, each in value.items()] if value.ndim == 2 else [value.to_numpy()]
    if isinstance(value, Dataset) or _length(value) >= rows:  # Items may be windows on a longer array.
        return [value]
    several = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple) else ()
    return [each for each in several if _length(each) == rows]


def _length(value: Any) -> int:
    if isinstance(value, list | tuple):  # A list that holds None is a cache that is being filled.
        return len(value) * all(each is not None for each in value)
    return len(value) if _is_array(value) and value.ndim else 0
