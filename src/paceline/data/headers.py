"""Naming the columns of each file of a table, so that later files match the first by name."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import zip_longest

from paceline.data import criteo
from paceline.data.dialect import Dialect, Row, column_key, find_dialect, is_unnamed, matched
from paceline.data.labels import guess_label, rival_labels, two_valued
from paceline.data.normalising import CELL_MARK
from paceline.data.options import ReadOptions
from paceline.data.partitions import common_folder, partition_of
from paceline.data.text_files import FileLayout
from paceline.errors import InputError

# As a spreadsheet shows 12 digits or more, and as Python prints a float that no longer holds every whole number.
_ROUNDED_ID = re.compile(r"[1-9]([.,][0-9]{1,5})?E\+(1[1-9]|2[0-9])|[1-9](\.[0-9]{1,16})?e\+1[5-9]")
_WIDE_BYTES = 1000  # of a row


class TableSniffer:
    """Remembers the first file's format, columns and label, unless the settings hold them.

    With `reads_narrow`, columns that cost little are read even if nothing uses them. So are the `kept` ones.
    """

    def __init__(self, settings: ReadOptions, reads_narrow: bool = False, kept: Sequence[str] = ()) -> None:
        self.settings, self._reads_narrow, self.kept = settings, reads_narrow, kept
        self.format, self.columns = settings.format, settings.columns
        self._guessed: str | None = None

    @property
    def labels(self) -> list[str]:
        named = [resolved_name(each, self.columns) for each in self.settings.label_names(self.columns)]
        return named or ([self._guessed] if self._guessed else [])

    @property
    def label(self) -> str | None:
        return next(iter(self.labels), None)

    def __call__(self, name: str, head: list[bytes]) -> FileLayout:
        dialect, rows = self.named(name, head, self.settings.reading_version > 1)
        if self.settings.reading_version > 1:
            dialect = replace(dialect, unread=self._wide_and_unread(dialect, rows))
        return self._layout(name, dialect, rows)

    def of_columns(self, name: str, dialect: Dialect, rows: list[Row]) -> FileLayout:
        return self._layout(name, *self._completed(name, dialect, rows, with_folders=False))

    def partition(self, name: str, names: Sequence[str]) -> dict[str, str]:
        found = partition_of(name, "" if self.columns else common_folder(self.settings.data))
        own, known = {*map(column_key, names)}, {*map(column_key, self.columns or found)}
        return {key: value for key, value in found.items() if column_key(key) in known - own}

    def unread(self, names: Sequence[str], narrow: Collection[int]) -> set[int]:
        """It follows from the settings alone, so that every process and every resumed run copies the same cells."""
        given, known = self.settings, self.columns or names
        ignored = {*resolved_names(given.ignore, known)} - {given.group and resolved_name(given.group, known)}
        ignored -= {*resolved_names(self.kept, known)}
        is_alike = not self.columns or 2 * sum(place >= 0 for place in matched(known, names)) >= len(known)
        named = [resolved_name(each, known) for each in (*given.label_names(known), given.weight, given.group) if each]
        others = resolved_names([*given.named_features(), *self.kept], known)
        wanted = [
            each for each in dict.fromkeys([*(known if is_alike else names), *named, *others]) if each not in ignored
        ]
        used = {place for place in matched(wanted, names) if place >= 0 and not is_unnamed(names[place])}
        return {*range(len(names))} - used - {*(narrow if self._reads_narrow else ())}

    def left_out(self, names: Sequence[str]) -> list[str]:
        """None if a name is unknown, since it may be a slip for one that is lacking."""
        known = criteo.COLUMNS if self.format == "criteo" else self.columns
        lacking = [each for each, place in zip(known, matched(known, names), strict=True) if place < 0]
        is_known = -1 not in matched(names, known)
        needed = (*self.labels, self.settings.weight, self.settings.group)
        return [each for each in lacking if is_known and each not in needed]

    def fields_of(self, name: str) -> list[str]:
        return [] if name in self.columns else [each for each in self.columns if each.startswith(f"{name}.")]

    def is_one_column(self, name: str) -> bool:
        return column_key(name) in map(column_key, (*self.columns, *self.settings.lists, *self.settings.weighted))

    def named(self, name: str, head: list[bytes], with_folders: bool = False) -> tuple[Dialect, list[Row]]:
        """Return the file's dialect, with a name for every column, and its first rows."""
        known = criteo.COLUMNS if self.format == "criteo" else self.columns
        named = [each for each in self.labels if not each.isdigit()]
        folders = {*map(column_key, partition_of(name))} if with_folders else ()
        own = [each for each in known or named if column_key(each) not in folders]
        return self._completed(name, *find_dialect(name, head, self.settings, own), with_folders)

    def _completed(self, name: str, dialect: Dialect, rows: list[Row], with_folders: bool) -> tuple[Dialect, list[Row]]:
        if self.format == "auto":
            self.format = "criteo" if not self.columns and criteo.is_criteo(dialect, rows) else "table"
        folders = self.partition(name, dialect.names) if with_folders and self.format == "table" else {}
        if self.format == "criteo" and not criteo.has_names(dialect):
            names = criteo.names_by_position(name, dialect, rows, self.label or criteo.COLUMNS[0])
            if dialect.header and len(dialect.names) != len(names):
                raise InputError(f"{name} has neither Criteo's 40 columns nor their names, I1 to C26. Check the file.")
        else:
            names = dialect.names or self._by_position(name, dialect, rows, {*map(column_key, folders)})
        respelled = tuple(place for place in dialect.respelled if place < len(names))
        if folders:
            rows = [[*(row + [""] * len(names))[: len(names)], *folders.values()] for row in rows]
            names, dialect = (*names, *folders), replace(dialect, appended=(*folders.values(),))
        if self.format == "table" and not self.columns:
            self.columns = all_named(names)
        return replace(dialect, names=names, respelled=respelled), rows

    def _layout(self, name: str, dialect: Dialect, rows: list[Row]) -> FileLayout:
        warnings = table_warnings(name, dialect, rows, self.settings.reading_version > 1)
        if not self.settings.has_label:
            return FileLayout(self.format, None, dialect, (*warnings,))
        if self.label is None and (self.format == "table" or len(dialect.names) > criteo.FEATURES):
            others = [each for each in dialect.names if each not in criteo.COLUMNS[1:]]
            self._guessed = guess_label(dialect.names, rows) or (others[0] if self.format == "criteo" else None)
            if self.format == "table" and self.label and (rivals := rival_labels(self.label, dialect.names, rows)):
                warnings.append(
                    f"{self.label} is taken as the label, but {listed(rivals, 5)} could be it as well, with two "
                    "values. Name the label with --label."
                )
        return FileLayout(self.format, self._why_unlabelled(dialect, rows), dialect, (*warnings,), self.label)

    def _wide_and_unread(self, dialect: Dialect, rows: list[Row]) -> tuple[int, ...]:
        """Text is copied without its unused columns only if they would fill the memory that shuffles its rows."""
        if self.format != "table" or sum(len(cell) for row in rows[:20] for cell in row) < _WIDE_BYTES * len(rows[:20]):
            return ()
        sizes = [sum(map(len, cells)) / len(rows) for cells in zip_longest(*rows, fillvalue="")][: len(dialect.names)]
        narrow = [place for place, size in enumerate(sizes) if size < _WIDE_BYTES / 10]
        unread = sorted(self.unread(dialect.names, narrow) & {*range(len(sizes) - len(dialect.appended))})
        return (*unread,) if 2 * sum(sizes[place] for place in unread) > sum(sizes) else ()

    def _by_position(self, name: str, dialect: Dialect, rows: list[Row], folders: set[str]) -> tuple[str, ...]:
        columns = tuple(each for each in self.columns if column_key(each) not in folders)
        widths = Counter(map(len, rows)) or Counter([len(columns)])
        width = max(widths) if dialect.padded else widths.most_common(1)[0][0]
        if not columns and width < 2:
            raise InputError(
                f"{name}, line 1: {rows[0][0] if rows else ''!r:.60} is not a row of a table, or of libsvm, libffm "
                "or Vowpal Wabbit text. If it is a table, name its --separator."
            )
        if not columns:
            return tuple(f"column_{place + 1}" for place in range(width))
        unlabelled = tuple(each for each in columns if column_key(each) not in map(column_key, self.labels))
        if width not in (len(columns), len(unlabelled)):
            raise InputError(
                f"{name} has no header, and {width} columns where {len(columns)} are expected: "
                f"{listed(columns)}. Add a header, or give those columns in that order."
            )
        return columns if width == len(columns) else unlabelled

    def _why_unlabelled(self, dialect: Dialect, rows: list[Row]) -> str | None:
        lacking = [each for each in self.labels if column_key(each) not in map(column_key, dialect.names)]
        if self.labels and not lacking:
            return None
        if self.format == "criteo" and len(dialect.names) == criteo.FEATURES:
            return " (or lack their last one)."
        if lacking:
            return f" named {lacking[0]!r}, but {listed(dialect.names)}. Add it, or name another with --label."
        binary = two_valued(dialect.names, rows)
        return " that can be told by its name. Name it with --label" + (f": {listed(binary)}?" if binary else ".")


def resolved_name(typed: str, names: Sequence[str]) -> str:
    """A column may be named by its number, from 1."""
    by_number = names[int(typed) - 1] if typed.isdecimal() and 0 < int(typed) <= len(names) else typed
    return names[place] if (place := matched([typed], names)[0]) >= 0 else by_number


def resolved_names(typed: Sequence[str], names: Sequence[str]) -> list[str]:
    """A struct's name stands for all its fields."""
    found, known = [], {*names}
    for name in (each if each in known else resolved_name(each, names) for each in typed):
        fields = (
            [] if name in known else [each for each in names if column_key(each).startswith(f"{column_key(name)}.")]
        )
        found += fields or [name]
    return found


def all_named(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name or f"unnamed_{place + 1}" for place, name in enumerate(names))


def listed(names: Sequence[str], most: int = 12) -> str:
    named = [f"{name:.40}" for name in names if not is_unnamed(name)]
    return ", ".join(named[:most]) + (f" and {len(named) - most:,} more" if len(named) > most else "")


def is_rounded_id(cell: str) -> bool:
    return bool(_ROUNDED_ID.fullmatch(cell))


def table_warnings(name: str, dialect: Dialect, rows: list[Row], reads_folders: bool = False) -> list[str]:
    found = []
    if dialect.padded:
        found += [f"{name}: no row ends with an empty cell, and many are short. The cells that they lack are blank."]
    parts = partition_of(name) if dialect.separator == CELL_MARK and not reads_folders else {}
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
