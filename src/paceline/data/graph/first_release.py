"""The columns of a node table as a model of the first release reads them: only numbers, and unscaled."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from paceline.arrays import Array
from paceline.data.dialect import column_key, find_dialect, is_unnamed
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.nodes import Warn
from paceline.data.graph.options import GraphOptions
from paceline.data.headers import resolved_name
from paceline.data.numbers import BLANKS
from paceline.data.tables import open_head, read_table
from paceline.data.text_files import FileLayout
from paceline.errors import InputError

_ROLES = ("node", "label", "split")
_ANY_NUMBER = re.compile(r"[-+]?[0-9.,'\s]+(e[-+]?[0-9]+)?")  # with any country's marks


class PlainColumns:
    """`names` are those that the model was trained on. With none, all columns of numbers are read."""

    def __init__(self, file: Path, spool: Path, settings: GraphOptions, names: Sequence[str], warn: Warn) -> None:
        self.names, self.width = list[str](), 0
        if not (names := names or _of_numbers(file, spool, settings)):
            return
        nodes = read_table(file, spool, settings, _ROLES[:1], _ROLES[1:], set(names))
        self.names, self.width = list(nodes.numbers), len(nodes.numbers)
        if not self.names:
            return
        self._rows = columns = nodes.matrix()
        for row, column in np.argwhere(np.isinf(columns))[:1]:
            raise InputError(f"{nodes.place(row)}: {self.names[column]} is beyond float32's range. Scale it.")
        if (blanks := np.isnan(columns)).any():
            row, column = divmod(int(blanks.argmax()), self.width)
            where = f"{nodes.place(row)}, column {self.names[column]}"
            warn(f"Missing features are read as 0: {blanks.sum():,} in all. The first: {where}.")
        np.nan_to_num(columns, copy=False)

    def rows(self, span: slice) -> tuple[Matrix, Array]:
        return self._rows[span], np.zeros(span.stop - span.start, bool)


def _of_numbers(file: Path, spool: Path, settings: GraphOptions) -> list[str]:
    """Return all but those ignored, and those whose first rows hold only text."""
    names, rows = _head(file, spool, settings)
    ignored, features = {resolved_name(typed, names) for typed in settings.ignore}, []
    for place, name in enumerate(names):
        cells = {row[place].strip().lower() for row in rows if place < len(row)}.difference(BLANKS)
        is_text = cells and not any(map(_ANY_NUMBER.fullmatch, cells))
        if not (is_text or is_unnamed(name) or name in ignored or column_key(name) in _ROLES):
            features.append(column_key(name))
    return features


def _head(file: Path, spool: Path, settings: GraphOptions) -> tuple[Sequence[str], list[list[str]]]:
    names, rows = list[str](), list[list[str]]()

    def sniff(name: str, head: list[bytes]) -> FileLayout:
        dialect, found = find_dialect(name, head, settings, ["node"])
        names.extend(dialect.names)
        rows.extend(map(list, found))
        return FileLayout()

    open_head(file, sniff, settings, spool)
    return names, rows
