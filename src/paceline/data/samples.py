"""Some of a table's rows as columns of text, with the types that their files declare. Kinds are told from these."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np

from paceline.arrays import Bytes, Ids, Indices
from paceline.data import typed_rows as typed
from paceline.data.dialect import matched
from paceline.data.lines import Lines
from paceline.embedding.index import distinct
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import compiled

if TYPE_CHECKING:
    from paceline.data.records import Records

_LISTS_LOOKED_AT = 200  # They can be long.


class Declared(Enum):
    """A later one wins where files differ."""

    NOTHING = auto()  # Text files, booleans and whole numbers do not say what a column is.
    FLOAT = auto()
    STRING = auto()
    BYTES = auto()
    TIME = auto()
    LIST = auto()
    VECTOR = auto()
    MAP = auto()


_BY_TAG = dict.fromkeys([*range(1, typed.NULL), typed.LONG_TEXT], Declared.STRING) | {
    typed.FLOAT: Declared.FLOAT,
    typed.BYTES: Declared.BYTES,
    typed.TIME: Declared.TIME,
    typed.LIST: Declared.LIST,
    typed.MAP: Declared.MAP,
}


@dataclass
class SampleColumn:
    cells: list[str]
    declared: Declared = Declared.NOTHING
    has_strings: bool = False  # Whether its cells, or their items, are declared to be strings.

    def extend(self, other: "SampleColumn") -> None:
        self.cells += other.cells
        self.declared = max(self.declared, other.declared, key=lambda each: each.value)
        self.has_strings |= other.has_strings

    def where(self, kept: Sequence[bool]) -> "SampleColumn":
        return SampleColumn(
            [cell for cell, keep in zip(self.cells, kept, strict=True) if keep], self.declared, self.has_strings
        )


def sample_columns(records: "Records", sample: Lines, names: Sequence[str]) -> dict[str, SampleColumn]:
    """Return each named column's cells, in those of the sampled rows that have all their columns."""
    numbers, found = records.file_numbers(sample), {name: SampleColumn([]) for name in names if name}
    for number in dict.fromkeys(numbers.tolist()):
        file, lines = records.files[number], sample.take((numbers == number).nonzero()[0])
        width = len(file.cell_names)
        own = typed_columns(lines, width) if file.is_typed else _text_columns(lines, file.separator, width)
        for column, place in zip(found.values(), matched([*found], file.cell_names), strict=True):
            column.extend(own[place] if place >= 0 else SampleColumn([""] * len(own[0].cells if own else lines)))
    return found


def _text_columns(lines: Lines, separator: str, width: int) -> list[SampleColumn]:
    rows = (lines.record(row).decode(errors="replace").split(separator) for row in range(len(lines)))
    whole = [row for row in rows if len(row) >= width and not any(row[width:])]
    columns = zip(*whole, strict=False) if whole else [()] * width
    return [SampleColumn([*map(str.strip, cells)]) for cells, _ in zip(columns, range(width), strict=False)]


def typed_columns(lines: Lines, width: int) -> list[SampleColumn]:
    lines = lines.compact()
    marks, hashes = _cells_by_column(lines.text, lines.spans, width, lines.room_for_marks())
    raw = lines.text.tobytes()
    return [_typed_column(raw, marks[place], marks[place + 1], hashes[place]) for place in range(width)]


@compiled
def _cells_by_column(text: Bytes, spans: Indices, width: int, marks: Indices) -> tuple[Indices, Ids]:
    """Return where each cell starts and the last ones end, and each cell's hash."""
    found, hashes = np.zeros((width + 1, len(spans)), np.int64), np.zeros((width, len(spans)), np.uint64)
    for row in range(len(spans)):
        for column in range(min(width, typed.find_cells(text, spans[row, 0], spans[row, 1], marks))):
            found[column, row], found[column + 1, row] = marks[column], marks[column + 1]
            hashes[column, row] = hash_text(text, marks[column], marks[column + 1], np.uint64(0))
    return found, hashes


def _typed_column(raw: bytes, starts: Indices, stops: Indices, hashes: Ids) -> SampleColumn:
    found, places = distinct(hashes)
    rows = np.empty(len(found), np.int64)
    rows[places] = np.arange(len(places))
    cells = [raw[start:stop] for start, stop in zip(starts[rows].tolist(), stops[rows].tolist(), strict=True)]
    kinds = {_BY_TAG.get(tag, Declared.NOTHING) for tag in {cell[0] for cell in cells}}
    declared = max(kinds, key=lambda each: each.value, default=Declared.NOTHING)
    if declared in (Declared.LIST, Declared.MAP):
        step = 1 + len(cells) // _LISTS_LOOKED_AT
        cells = [cell if number % step == 0 else bytes([typed.NULL]) for number, cell in enumerate(cells)]
        kinds = {
            _BY_TAG.get(item[0], Declared.NOTHING)
            for cell in cells
            if cell[0] >= typed.LIST
            for item in typed.cells_in(cell[5:])
        }
        declared = Declared.VECTOR if declared is Declared.LIST and Declared.FLOAT in kinds else declared
    texts = np.array([*map(typed.as_text, cells)], object)
    return SampleColumn(texts[places].tolist(), declared, Declared.STRING in kinds)
