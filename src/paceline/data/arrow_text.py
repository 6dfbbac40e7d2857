"""Arrow batches as text. A model of the first release reads them so, and graphs and sites take their names so."""

from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.data.arrow_sources import ArrowSource
from paceline.data.normalising import CELL_MARK, ITEM_MARK
from paceline.data.pipeline import in_order
from paceline.machine import usable_cores

_MOST_THREADS = 4
_BREAKS = b"\n\r" + CELL_MARK.encode()


def text_lines(source: ArrowSource) -> Generator[Any, None, None]:
    """Yield a line of names, and then pieces with a line for each row."""
    threads = min(usable_cores(), _MOST_THREADS)
    with ThreadPoolExecutor(threads, "arrow") as pool:
        yield CELL_MARK.join(each.name for each in source.columns()).encode() + b"\n"
        yield from in_order(pool, _lines, source.batches(source.columns()), threads)


def _lines(batch: Any) -> Any:
    cells = map(as_text, batch.columns)
    # The separator before the newline keeps a row of one blank a row.
    return _content(pc.binary_join_element_wise(*cells, "\n", CELL_MARK, null_handling="replace"))


def _content(strings: Any) -> Any:
    _, offsets, content = strings.buffers()
    start, stop = np.frombuffer(offsets, np.int32)[[strings.offset, strings.offset + len(strings)]]
    return content[start:stop] if content else pa.py_buffer(b"")


def as_text(column: Any) -> Any:
    kind = column.type
    if pa.types.is_dictionary(kind):
        return as_text(column.dictionary).take(column.indices)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        lists = column.cast(pa.list_(kind.value_type))
        items = as_text(lists.values).fill_null("")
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
