"""What the cells of one column hold: numbers, vectors, times, or the items of a category."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from paceline.arrays import Array, Bytes, Indices
from paceline.data.cells import NO_BLANK_WORDS, USUAL
from paceline.data.column_kinds import holds_vectors, is_id, kind_of_column, list_mark, vector_width
from paceline.data.normalising import ITEM_MARK
from paceline.data.samples import Declared, SampleColumn
from paceline.data.tables import as_numbers, is_blank
from paceline.data.times import from_count, parse_time
from paceline.data.typed_cells import add_text_items
from paceline.errors import warn_of_data

ID_BITS = 48
LARGEST = 1e30

_SEED = 4  # Among 32 inputs, it has no collision of digits, first letters, the sexes, or yes and no.
_SAMPLE_CELLS, _GLANCE_CELLS = 16_384, 200
_WEIGHT_UNIT = 2.0**-100  # The parser clips weights at 10 of these, and here they are scaled only later.
_VECTOR_ITEM = re.compile(rf"[^][()|;, \t{ITEM_MARK}]+")


class Items(NamedTuple):
    """A text column's items, in order of row. `texts` has the cell of each id that fills a cell alone."""

    rows: Indices
    ids: Indices
    weights: Array
    texts: dict[int, str]


def plain_kind(name: str, filled: Any) -> str:
    """Tell numbers from categories. One mistyped number must be a bad row, and not turn one site's column to text."""
    if holds_vectors(Counter(filled[:_GLANCE_CELLS].to_pylist())):
        return "vectors"
    is_text = 2 * np.count_nonzero(~np.isnan(as_numbers(filled)[0])) < len(filled)
    return "categories" if is_text or is_id(name, filled.unique().to_pylist()) else "numbers"


def inferred_kind(name: str, cells: Any, filled: Any, declared: Declared) -> str:
    """Return the kind that the click model would give the column, by the name of the option that chooses it."""
    doubts: list[str] = []
    kind = kind_of_column(name, SampleColumn(_sample(cells), declared), None, doubts.append)
    if kind == "categories" and declared is Declared.NOTHING and plain_kind(name, filled) == "numbers":
        return "numbers"
    for text in doubts:
        warn_of_data(text)
    return kind


def separator_of(filled: Any) -> str:
    return list_mark(Counter(_sample(filled)), sure=True) or "|"


def length_of_vectors(filled: Any) -> int:
    """Return the commonest count of numbers in a cell."""
    return Counter(vector_width([cell]) for cell in filled[:_GLANCE_CELLS].to_pylist()).most_common(1)[0][0]


def _sample(cells: Any) -> list[str]:
    return list(cells[:: 1 + len(cells) // _SAMPLE_CELLS].to_pylist())


def as_column(texts: Sequence[str]) -> Any:
    return pa.chunked_array([pa.array(texts, pa.string())])


def read_numbers(cells: Any) -> tuple[Array, Array]:
    """Return the numbers, with NaN for blanks, and which cells are neither."""
    numbers = as_numbers(cells)[0]
    is_bad = ~(np.abs(numbers) <= LARGEST) & ~np.asarray(is_blank(cells))
    return np.where(is_bad, np.nan, numbers), is_bad


def read_vectors(cells: Any, length: int) -> tuple[Array, Array]:
    parts = [_VECTOR_ITEM.findall(cell) for cell in cells.to_pylist()]
    fits = np.array([len(each) == length for each in parts], bool)
    flat = [part for each in parts for part in (each if len(each) == length else [""] * length)]
    numbers, is_bad = read_numbers(as_column(flat))
    is_empty = np.asarray(is_blank(cells)) | np.array([not each for each in parts], bool)
    return numbers.reshape(-1, length), is_bad.reshape(-1, length).any(axis=1) | ~(fits | is_empty)


def read_times(cells: Any) -> tuple[Array, Array]:
    """Return seconds since 1970. A count too small to be that, such as a spreadsheet's days, is bad."""
    codes, values = _factorised(cells)
    counts = as_numbers(as_column(values))[0].tolist()
    seconds = np.array(
        [
            from_count(count) if 1e8 <= count <= LARGEST else parse_time(text := _bytes(cell), 0, len(text))
            for cell, count in zip(values, counts, strict=True)
        ]
    )[codes]
    return seconds, np.isnan(seconds) & ~np.asarray(is_blank(cells))


def items_of(cells: Array, separators: str, is_weighted: bool = False, is_verbatim: bool = False) -> Items:
    """Split and hash text. Each cell is split at the first of the `separators` that it holds."""
    codes, values = _factorised(pa.array(cells, pa.large_string()))
    form = _SEED, NO_BLANK_WORDS if is_verbatim else USUAL, _WEIGHT_UNIT * is_weighted
    parsed = [_cell_items(cell, separators, form) for cell in values]
    sizes = np.array([*map(len, parsed)], np.int64)
    places = spans(np.cumsum(sizes)[codes] - sizes[codes], sizes[codes])
    ids = np.array([each for cell in parsed for each in cell], np.int64)
    weights = np.array([each / _WEIGHT_UNIT if is_weighted else 1.0 for cell in parsed for each in cell.values()])
    texts = {next(iter(found)): cell for cell, found in zip(values, parsed, strict=True) if len(found) == 1}
    return Items(np.repeat(np.arange(len(cells)), sizes[codes]), ids[places], weights[places], texts)


def spans(starts: Indices, sizes: Indices) -> Indices:
    """Return the ranges of these starts and sizes, one after another."""
    return np.repeat(starts - np.cumsum(sizes) + sizes, sizes) + np.arange(sizes.sum())


def _cell_items(cell: str, separators: str, form: tuple[int, int, float]) -> dict[int, float]:
    text, separator = _bytes(cell), next((each for each in separators if each in cell), "|")
    ids, weights = np.empty(len(text) + 1, np.uint64), np.empty(len(text) + 1, np.float32)
    count = add_text_items(text, 0, len(text), ord(separator), form, (ids, weights, np.empty(len(ids), np.int32)), 0)
    return {each % 2**ID_BITS: own for each, own in zip(ids[:count].tolist(), weights[:count].tolist(), strict=True)}


def _factorised(cells: Any) -> tuple[Indices, list[str]]:
    encoded = (cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells).dictionary_encode()
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def _bytes(cell: str) -> Bytes:
    return np.frombuffer(bytearray(cell.encode()), np.uint8)
