"""Some of a table's rows as columns of text, with the types that their files declare. Kinds are told from these."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from paceline.data import typed_rows as typed
from paceline.data.dialect import matched
from paceline.data.lines import Lines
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


def sample_columns(records: Records, sample: Lines, names: Sequence[str]) -> dict[str, SampleColumn]:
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
    marks, raw = typed.cell_marks(lines, width), lines.text.tobytes()
    return [
        _typed_column(raw, lines.text[marks[:, place]], marks[:, place : place + 2].T.tolist())
        for place in range(width)
    ]


def _typed_column(raw: bytes, tags: np.ndarray, bounds: list[list[int]]) -> SampleColumn:
    kinds = {_BY_TAG.get(tag, Declared.NOTHING) for tag in np.flatnonzero(np.bincount(tags)).tolist()}
    declared = max(kinds, key=lambda each: each.value, default=Declared.NOTHING)
    cells = [raw[start:stop] for start, stop in zip(*bounds, strict=True)]
    if declared not in (Declared.LIST, Declared.MAP):
        texts = {cell: typed.as_text(cell) for cell in set(cells)}
        return SampleColumn([*map(texts.__getitem__, cells)], declared, Declared.STRING in kinds)
    filled = [cell for cell in cells if len(cell) > 5]
    texts = {cell: typed.as_text(cell) for cell in filled[:: 1 + len(filled) // _LISTS_LOOKED_AT]}
    items = Counter(_BY_TAG.get(item[0]) for cell in texts for item in typed.cells_in(cell[5:]))
    is_vector = declared is Declared.LIST and Declared.FLOAT in items
    return SampleColumn(
        [texts.get(cell, "") for cell in cells], Declared.VECTOR if is_vector else declared, Declared.STRING in items
    )
