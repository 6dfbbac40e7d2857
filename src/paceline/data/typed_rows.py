"""Rows whose cells keep their types. Arrow batches and JSON records are read in this form.

Shuffling takes whole rows at random, which Parquet cannot give and columns give slowly. So the columns in use are
turned into rows once. After its header, a row is its cells. A cell is a tag, which names its type, and its bytes.
"""

import struct
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from typing import Any

import numpy as np

from paceline.arrays import Bytes, Indices
from paceline.data.lines import TYPED_HEADER_BYTES, TYPED_ROW
from paceline.data.normalising import ITEM_MARK
from paceline.decoding import cleaned
from paceline.kernels.jit import inlined
from paceline.kernels.memory import load_half, load_word

# A tag below NULL is a text of that many bytes. NULL + n is a whole number of n bytes, from 1 to 8.
NULL = 223
NEGATIVE, FLOAT, TIME, TRUE, FALSE = range(NULL + 9, NULL + 14)  # A time is a float: the seconds since 1970.
# These are followed by four bytes of length. A list holds cells, and a map a key's cell and a weight's in turn.
LONG_TEXT, BYTES, LIST, MAP = range(252, 256)
TEXT = 0  # The tag that a cell of a text file is given, whatever its length.

_SIZES = np.zeros(256, np.uint8)
_SIZES[: FALSE + 1] = [*range(NULL), *range(9), 8, 8, 8, len("true"), len("false")]
_EPOCH = datetime(1970, 1, 1)


@inlined
def cell_at(text: Bytes, at: int, limit: int) -> tuple[int, int, int]:
    """Return a cell's tag, and where its bytes start and stop. They stop past `limit` only if the row is damaged."""
    tag = int(np.int64(text[np.uint64(at)]))
    start, size = at + 1, int(np.int64(_SIZES[np.uint64(tag)]))
    if tag >= LONG_TEXT:
        start += 4
        size = int(np.int64(load_half(np.int64(text.ctypes.data) + at + 1))) if start <= limit else 0
    return tag, start, start + size


@inlined
def find_cells(text: Bytes, start: int, stop: int, marks: Indices) -> int:
    """Note where each of a row's cells starts, and where the last ends. Return their count, or -1 for damage."""
    at, count = start + TYPED_HEADER_BYTES, 0
    while at < stop:
        marks[np.uint64(count)], count = at, count + 1
        at = cell_at(text, at, stop)[2]
    marks[np.uint64(count)] = at
    return count if at == stop else -1


@inlined
def word_in(text: Bytes, start: int, stop: int) -> np.uint64:
    """Return a cell's one to eight bytes as a number. The row's header leaves room to read before them."""
    word: np.uint64 = load_word(np.int64(text.ctypes.data) + stop - 8)
    return word >> np.uint64((64 - 8 * (stop - start)) & 63)


def cells_in(content: bytes) -> Iterator[bytes]:
    """Yield the cells, each with its tag, of a row past its header or of a list past its length."""
    at = 0
    while at < len(content):
        tag = content[at]
        size = 5 + int.from_bytes(content[at + 1 : at + 5], "little") if tag >= LONG_TEXT else 1 + int(_SIZES[tag])
        yield content[at : at + size]
        at += size


def as_text(cell: bytes) -> str:
    """Return a cell as a CSV file would hold it, for samples and messages."""
    tag = cell[0]
    if tag <= NULL or tag in (TRUE, FALSE):
        return cell[1:].decode(errors="replace").strip()
    if tag <= NEGATIVE:
        return str(int.from_bytes(cell[1:], "little", signed=tag == NEGATIVE))
    if tag in (FLOAT, TIME):
        return (float_text if tag == FLOAT else time_text)(struct.unpack_from("<d", cell, 1)[0])
    if tag in (LONG_TEXT, BYTES):
        return cell[5:].decode(errors="backslashreplace")
    items = [*map(as_text, cells_in(cell[5:]))]
    return ITEM_MARK.join(items if tag == LIST else map(":".join, zip(items[::2], items[1::2], strict=False)))


def float_text(number: float) -> str:
    return str(int(number)) if number.is_integer() and abs(number) < 2**53 else repr(number)


def time_text(seconds: float) -> str:
    moment = _EPOCH + timedelta(seconds=min(max(seconds, -62e9), 253e9))  # Within the years 1 to 9999.
    return moment.isoformat(" ").removesuffix(" 00:00:00")


def typed_row(values: Iterable[Any]) -> bytes:
    """Return the row of a JSON record's values."""
    return _with_header(b"".join(map(_typed_cell, values)))


class RowEncoder:
    """It gives what `typed_row` does. A list that rows share, as candidates do a user's history, is encoded once."""

    def __init__(self) -> None:
        self._lists: dict[int, tuple[list[Any], bytes]] = {}  # The last one in each column.

    def row(self, values: Iterable[Any]) -> bytes:
        return _with_header(
            b"".join(
                [self._list(*each) if type(each[1]) is list else _typed_cell(each[1]) for each in enumerate(values)]
            )
        )

    def _list(self, column: int, value: list[Any]) -> bytes:
        if column not in self._lists or self._lists[column][0] is not value:
            self._lists[column] = value, _typed_cell(value)
        return self._lists[column][1]


def _with_header(content: bytes) -> bytes:
    return (TYPED_ROW | (TYPED_HEADER_BYTES + len(content)) << 8).to_bytes(TYPED_HEADER_BYTES, "little") + content


def plain_text(raw: bytes) -> bytes:
    """Return a string as it would be read from a CSV file: in one Unicode spelling, with spaces for line breaks."""
    return cleaned(raw).replace(b"\r\n", b" ").replace(b"\n", b" ").replace(b"\r", b" ")


def _typed_cell(value: Any) -> bytes:
    if isinstance(value, str):
        raw = value.encode(errors="replace")
        raw = raw if value.isascii() and value.isprintable() else plain_text(raw)
        return bytes([len(raw)]) + raw if len(raw) < NULL else _sized(LONG_TEXT, raw)
    if value is None or value != value:
        return bytes([NULL])
    if isinstance(value, bool):
        return bytes([TRUE]) + b"true" if value else bytes([FALSE]) + b"false"
    if isinstance(value, float):
        return struct.pack("<Bd", FLOAT, value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**64:
            return _typed_cell(str(value))
        return struct.pack("<Bq", NEGATIVE, value) if value < 0 else struct.pack("<BQ", NULL + 8, value)
    if isinstance(value, list):
        return _sized(LIST, b"".join(map(_typed_cell, value)))
    if any(isinstance(each, str) for each in value.values()):  # Texts are no weights, so each pair is one item.
        return _typed_cell([f"{key}={each}" for key, each in value.items() if each is not None])
    return _sized(MAP, b"".join(_typed_cell(each) for pair in value.items() for each in pair))


def _sized(tag: int, content: bytes) -> bytes:
    return struct.pack("<BI", tag, len(content)) + content
