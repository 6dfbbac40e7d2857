"""The cells of some columns as the files have them, to stand beside the rows' scores."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from paceline.data.dialect import matched
from paceline.data.headers import listed
from paceline.data.lines import Lines
from paceline.data.normalising import ITEM_MARK
from paceline.data.records import Records
from paceline.data.text_files import KEPT_SUFFIX, DataFile
from paceline.errors import InputError


class KeptCells:
    """The records' sniffer must have been told the names. A column of Parquet keeps its type, and text stays text."""

    def __init__(self, records: Records, names: Sequence[str], option: str) -> None:
        self._records, self._names, self._typed = records, names, lru_cache(4)(_mapped)
        for file in (file for file in records.files if file.layout.format):
            if file.layout.dialect is None:
                raise InputError(f"{option} applies to a table's columns, and {file.layout.format} has none.")
            for name, place in zip(names, matched(names, file.layout.dialect.names), strict=True):
                if place < 0:
                    columns = listed(file.layout.dialect.names, 40)
                    raise InputError(f"{file.name} has no column {name!r} for {option}. Its columns are {columns}.")

    def of(self, lines: Lines) -> dict[str, Any]:
        """Return an Arrow array for each name. The lines must be in the files' order."""
        numbers, parts = self._records.file_numbers(lines), []
        for number in dict.fromkeys(numbers.tolist()):
            file, own = self._records.files[number], lines.take(np.flatnonzero(numbers == number))
            if file.is_typed:
                starts, table = self._typed(file.path)
                first = int(starts.searchsorted(own.spans[0, 2] - self._records.file_offsets[number]))
                parts.append([each.combine_chunks() for each in table.slice(first, len(own)).columns])
            else:
                parts.append(self._texts(file, own))
        arrays = zip(*parts, strict=True) if parts else ([pa.array([], pa.string())] for _ in self._names)
        return {name: pa.concat_arrays(_alike(each)) for name, each in zip(self._names, arrays, strict=True)}

    def _texts(self, file: DataFile, lines: Lines) -> list[Any]:
        places, separator = matched(self._names, file.cell_names), file.separator.encode()
        rows = [lines.record(row).split(separator, max(places) + 1) for row in range(len(lines))]
        cells = (
            [row[place].decode(errors="replace").strip() if place < len(row) else "" for row in rows]
            for place in places
        )
        return [pa.array([cell.replace(ITEM_MARK, "|") or None for cell in each], pa.string()) for each in cells]


def _mapped(path: str) -> tuple[Any, Any]:
    """Return where each typed row starts, and the kept columns."""
    table = pa.ipc.open_stream(pa.memory_map(path + KEPT_SUFFIX)).read_all()
    return table.column(0).to_numpy(), table.remove_column(0)


def _alike(arrays: Sequence[Any]) -> list[Any]:
    return (
        [*arrays]
        if len({each.type for each in arrays}) == 1
        else [pa.array(as_texts(each), pa.string()) for each in arrays]
    )


def as_texts(array: Any) -> list[str | None]:
    """Return the cells as a CSV file would hold them."""
    if pa.types.is_nested(array.type) or pa.types.is_binary(array.type) or pa.types.is_large_binary(array.type):
        return [None if each is None else _text(each) for each in array.to_pylist()]
    texts: list[str | None] = array.cast(pa.string()).to_pylist()
    return texts


def _text(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(map(_text, value))
    if isinstance(value, tuple):
        return ":".join(map(_text, value))
    return value.hex() if isinstance(value, bytes) else "" if value is None else str(value)
