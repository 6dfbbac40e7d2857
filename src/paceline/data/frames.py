"""Parquet files and tables in memory, as the plain text that every table is read from."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from paceline.data.normalising import CELL_MARK, ITEM_MARK
from paceline.errors import InputError
from paceline.machine import usable_cores

_BATCH_CELLS, _MOST_THREADS = 500_000, 4
_BREAKS = b"\n\r" + CELL_MARK.encode()


def parquet_text(name: str, path: str) -> Iterator[Any]:
    """Yield a line of names, and then a line for each row."""
    threads = min(usable_cores(), _MOST_THREADS)
    try:
        with pq.ParquetFile(path, pre_buffer=False) as file, ThreadPoolExecutor(threads, "parquet") as pool:
            names = file.schema_arrow.names
            yield CELL_MARK.join(" ".join(each.split()) for each in names).encode() + b"\n"
            writing: deque[Future[Any]] = deque()
            for batch in file.iter_batches(max(1, _BATCH_CELLS // max(1, len(names))), use_threads=False):
                writing.append(pool.submit(_lines, batch))
                if len(writing) > threads:
                    yield writing.popleft().result()
            yield from (each.result() for each in writing)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"{name} is a Parquet file that is cut off or damaged ({error!s:.200}). Copy it again."
        ) from None


def save_table(table: Any, path: Path) -> str:
    """Write a pandas, Polars or Arrow table as Parquet. A pandas index is a column if it has a name."""
    try:
        if type(table).__module__.startswith("pandas"):
            table = table.reset_index([name for name in table.index.names if name is not None and name not in table])
            table = pa.Table.from_arrays([_from_pandas(column) for _, column in table.items()], [*map(str, table)])
        pq.write_table(pa.table(table), path, compression="none")
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The {type(table).__name__} cannot be read as a table of named columns: {error}") from None
    return os.fspath(path)


def _from_pandas(column: Any) -> Any:
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # A mixture, such as numbers and "?".
        return pa.array(column.map(str, na_action="ignore"), pa.string(), from_pandas=True)


def _lines(batch: Any) -> Any:
    cells = map(_as_text, batch.columns)
    # The separator before the newline keeps a row of one blank a row.
    return _content(pc.binary_join_element_wise(*cells, "\n", CELL_MARK, null_handling="replace"))


def _content(strings: Any) -> Any:
    _, offsets, content = strings.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[strings.offset, strings.offset + len(strings)]]
    return content[start:stop] if content else pa.py_buffer(b"")


def _as_text(column: Any) -> Any:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return _as_text(column.dictionary).take(column.indices)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lists = column.cast(pa.list_(kind.value_type))
        items = _as_text(lists.values).fill_null("")
        return pc.binary_join(pa.ListArray.from_arrays(pa.array(lists.offsets.to_numpy()), items), ITEM_MARK)
    if pa.types.is_integer(kind):
        return column.cast(pa.string())
    if pa.types.is_floating(kind):  # pandas turns whole ids into floats where one is missing.
        whole = pc.and_(pc.equal(pc.floor(wide := column.cast(pa.float64())), wide), pc.less(pc.abs(wide), 2.0**53))
        wholes = pc.if_else(whole, wide, None).cast(pa.int64()).cast(pa.string())
        return pc.coalesce(wholes, pc.if_else(whole, None, column).cast(pa.string()))
    try:
        text = column.cast(pa.string())
    except pa.ArrowException:  # Such as structs, or bytes that are no text.
        text = pa.array([None if each is None else repr(each) for each in column.to_pylist()], pa.string())
    content = _content(text).to_pybytes()
    if any(byte in content for byte in _BREAKS):
        return pc.replace_substring_regex(text, r"\r?\n|[\r\x1f]", " ")
    return text
