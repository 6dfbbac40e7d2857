"""Naming the columns of each file of a table, so that later files match the first by name."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from paceline.data import criteo
from paceline.data.dialect import Dialect, Row, column_key, find_dialect, is_unnamed
from paceline.data.labels import guess_label, two_valued
from paceline.data.normalising import CELL_MARK
from paceline.data.options import ReadOptions
from paceline.data.text_files import FileLayout
from paceline.errors import InputError

# As a spreadsheet shows 12 digits or more, and as Python prints a float that no longer holds every whole number.
_ROUNDED_ID = re.compile(r"[1-9]([.,][0-9]{1,5})?E\+(1[1-9]|2[0-9])|[1-9](\.[0-9]{1,16})?e\+1[5-9]")


class TableSniffer:
    """Remembers the first file's format, columns and label, unless the settings hold them."""

    def __init__(self, settings: ReadOptions) -> None:
        self._settings = settings
        self.format, self.columns = settings.format, settings.columns
        self.label = settings.label and resolved_name(settings.label, self.columns)

    def __call__(self, name: str, head: list[bytes]) -> FileLayout:
        dialect, rows = self.named(name, head)
        if self.label is None and (self.format == "table" or len(dialect.names) > criteo.FEATURES):
            others = [each for each in dialect.names if each not in criteo.COLUMNS[1:]]
            self.label = guess_label(dialect.names, rows) or (others[0] if self.format == "criteo" else None)
        warnings = (*table_warnings(name, dialect, rows),)
        return FileLayout(self.format, self._why_unlabelled(dialect, rows), dialect, warnings, self.label)

    def named(self, name: str, head: list[bytes]) -> tuple[Dialect, list[Row]]:
        """Return the file's dialect, with a name for every column, and its first rows."""
        known = criteo.COLUMNS if self.format == "criteo" else self.columns
        named = [self.label] if self.label and not self.label.isdigit() else []
        dialect, rows = find_dialect(name, head, self._settings, known or named)
        if self.format == "auto":
            self.format = "criteo" if not self.columns and criteo.is_criteo(dialect, rows) else "table"
        if self.format == "criteo" and not criteo.has_names(dialect):
            names = criteo.names_by_position(name, dialect, rows, self.label or criteo.COLUMNS[0])
            if dialect.header and len(dialect.names) != len(names):
                raise InputError(f"{name} has neither Criteo's 40 columns nor their names, I1 to C26. Check the file.")
        else:
            names = dialect.names or self._by_position(name, dialect, rows)
        if self.format == "table" and not self.columns:
            self.columns = all_named(names)
            self.label = self.label and resolved_name(self.label, names)
        respelled = tuple(place for place in dialect.respelled if place < len(names))
        return replace(dialect, names=names, respelled=respelled), rows

    def _by_position(self, name: str, dialect: Dialect, rows: list[Row]) -> tuple[str, ...]:
        widths = Counter(map(len, rows)) or Counter([len(self.columns)])
        width = max(widths) if dialect.padded else widths.most_common(1)[0][0]
        if not self.columns and width < 2:
            raise InputError(
                f"{name}, line 1: {rows[0][0] if rows else ''!r:.60} is not a row of a table, or of libsvm, libffm "
                "or Vowpal Wabbit text. If it is a table, name its --separator."
            )
        if not self.columns:
            return tuple(f"column_{place + 1}" for place in range(width))
        unlabelled = tuple(each for each in self.columns if column_key(each) != column_key(self.label or ""))
        if width not in (len(self.columns), len(unlabelled)):
            raise InputError(
                f"{name} has no header, and {width} columns where {len(self.columns)} are expected: "
                f"{listed(self.columns)}. Add a header, or give those columns in that order."
            )
        return self.columns if width == len(self.columns) else unlabelled

    def _why_unlabelled(self, dialect: Dialect, rows: list[Row]) -> str | None:
        if self.label is not None and column_key(self.label) in map(column_key, dialect.names):
            return None
        if self.format == "criteo" and len(dialect.names) == criteo.FEATURES:
            return " (or lack their last one)."
        if self.label is not None:
            return f" named {self.label!r}, but {listed(dialect.names)}. Add it, or name another with --label."
        binary = two_valued(dialect.names, rows)
        return " that can be told by its name. Name it with --label" + (f": {listed(binary)}?" if binary else ".")


def resolved_name(typed: str, names: Sequence[str]) -> str:
    """A column may be named by its number, from 1."""
    by_key = {column_key(name): name for name in names}
    by_number = names[int(typed) - 1] if typed.isdecimal() and 0 < int(typed) <= len(names) else typed
    return by_key.get(column_key(typed), by_number)


def all_named(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name or f"unnamed_{place + 1}" for place, name in enumerate(names))


def listed(names: Sequence[str], most: int = 12) -> str:
    named = [f"{name:.40}" for name in names if not is_unnamed(name)]
    return ", ".join(named[:most]) + (f" and {len(named) - most:,} more" if len(named) > most else "")


def is_rounded_id(cell: str) -> bool:
    return bool(_ROUNDED_ID.fullmatch(cell))


def table_warnings(name: str, dialect: Dialect, rows: list[Row]) -> list[str]:
    found = []
    if dialect.padded:
        found += [f"{name}: no row ends with an empty cell, and many are short. The cells that they lack are blank."]
    parts = re.findall(r"/([^/=]+)=[^/]*(?=/)", name) if dialect.separator == CELL_MARK else []
    if lost := listed([each for each in parts if column_key(each) not in map(column_key, dialect.names)]):
        found += [f"Folders' names are not read, so {lost} is no column. To use it, save the table unpartitioned."]
    suspects = (row for row in rows if "e+" in "".join(row).lower())
    for column, cell in (each for row in suspects for each in zip(dialect.names, row, strict=False)):
        if is_rounded_id(cell):
            return [
                *found,
                f"{name}: {column} holds {cell}, as a spreadsheet or a float rounds a long id. It is kept as it is, "
                "but ids that differed may now be one. Export that column as text.",
            ]
    return found
