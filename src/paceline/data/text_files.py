"""From one DATA file to text that the parsers can read at any offset: the file itself, or a plain copy."""

import codecs
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, dropwhile, takewhile
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Bytes
from paceline.data import files
from paceline.data.dialect import Dialect, Row
from paceline.data.lines import MAX_LINE_BYTES, count_records
from paceline.data.normalising import CELL_MARK
from paceline.data.options import ReadOptions
from paceline.decoding import cleaned, is_utf8
from paceline.errors import InputError

_HEAD_LINES, _HEAD_BYTES, _STRETCH_BYTES = 1000, 1 << 19, 2 << 20


@dataclass(frozen=True)
class FileLayout:
    """What a format learns from a file's first lines. It holds for the whole file."""

    format: str = ""  # Empty if the file is.
    unlabelled: str | None = None  # What to tell someone who needs labels, if there are none.
    dialect: Dialect | None = None  # Of a table.
    warnings: tuple[str, ...] = ()
    label: str | None = None  # The name of a table's label, whether or not this file has it.


Sniffer = Callable[[str, list[bytes]], FileLayout]


KEPT_SUFFIX = ".kept"  # Beside typed rows, a file with it has the kept columns as they were.


class RowSniffer(Protocol):
    """A `Sniffer` that holds many files to one format and one set of columns. `formats.FormatSniffer` is it."""

    settings: ReadOptions
    kept: Sequence[str]  # The columns that `kept.KeptCells` will be asked for.

    def __call__(self, name: str, head: list[bytes]) -> FileLayout: ...

    def of_columns(self, name: str, dialect: Dialect, rows: list[Row]) -> FileLayout:
        """Return the layout of a file that declares its columns."""

    def partition(self, name: str, names: Sequence[str]) -> dict[str, str]:
        """Return the columns that a file's folders add to its own, with their values."""

    def unread(self, names: Sequence[str], narrow: Collection[int]) -> set[int]:
        """Return the places of the columns that nothing uses."""

    def left_out(self, names: Sequence[str]) -> list[str]:
        """Return the columns that records leave blank by not naming them."""

    def fields_of(self, name: str) -> list[str]:
        """Return the known columns that are fields of a struct of this name."""

    def is_one_column(self, name: str) -> bool:
        """Whether a struct of this name stands for a map, and not for its fields."""


@dataclass(frozen=True)
class DataFile:
    name: str  # as the user knows it
    path: str  # where its plain text, or its typed rows, lie
    start: int  # past any byte-order mark and header
    size: int
    layout: FileLayout
    is_tidy: bool = False  # Whether it is known to need no rewriting.
    stamp: str | None = None  # Of the user's own file, from before it was indexed. A copy has none.
    is_typed: bool = False

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "DataFile":
        """Undo `asdict`, and a trip through JSON."""

        def tuples(values: dict[str, Any]) -> dict[str, Any]:
            return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

        layout = tuples(fields["layout"])
        layout["dialect"] = layout["dialect"] and Dialect(**tuples(layout["dialect"]))
        return replace(cls(**fields), layout=FileLayout(**layout))

    @property
    def separator(self) -> str:
        """Of a table's cells, as they lie at `path`."""
        return CELL_MARK if self.is_tidy or self.layout.dialect is None else self.layout.dialect.separator

    @cached_property
    def cell_names(self) -> tuple[str, ...]:
        """Of a row's cells, as they lie at `path`. A column that is not read has no typed cell, and an empty text."""
        if (dialect := self.layout.dialect) is None:
            return ()
        if not (unread := set(dialect.unread)):
            return dialect.names
        names = (None if place in unread else name for place, name in enumerate(dialect.names))
        return tuple(name or "" for name in names if name is not None or not self.is_typed)

    @property
    def is_arrow(self) -> bool:
        """Whether it came from Parquet or another of Arrow's containers, and so has rows and not lines."""
        return self.layout.dialect is not None and self.layout.dialect.separator == CELL_MARK

    @property
    def drops_empty_rows(self) -> bool:
        """Spreadsheets leave lines of bare separators. With no header and no label, such a line may be a row."""
        dialect = self.layout.dialect
        return dialect is not None and not self.is_arrow and (dialect.header or not self.layout.unlabelled)

    def looks_untidy(self, text: bytes) -> bool:
        quoted = self.layout.dialect is not None and not self.is_arrow and (b'"' in text or text.endswith(b"\x1a"))
        return not self.is_tidy and (quoted or cleaned(text) != text)

    def name_line(self, line: int) -> str:
        return f"{self.name}, row {line - 1}" if self.is_arrow else f"{self.name}, line {line}"

    def locate(self, position: int) -> str:
        """Name the line at a position. Lines are counted only now, when one is to be shown."""
        line = 1
        if self.is_typed:
            return self.name_line(2 + count_records(np.asarray(np.memmap(self.path, np.uint8, "r")), position))
        with open(self.path, "rb") as source:
            while position > 0 and (chunk := source.read(min(position, 1 << 22))):
                line += chunk.count(b"\n")
                position -= len(chunk)
        return self.name_line(line)

    def stretches(self) -> Iterator[tuple[int, bytes]]:
        """Yield stretches of the file that end with a line, and their positions."""
        return ((position, self.read(position, size)) for position, size in self.cuts())

    def cuts(self) -> Iterator[tuple[int, int]]:
        """Yield each stretch's position and size. Its end is found first, since cutting it later would copy it."""
        position = self.start
        with open(self.path, "rb") as source:
            while position < self.size:
                source.seek(min(position + _STRETCH_BYTES, self.size))
                source.readline(MAX_LINE_BYTES + 1)
                yield position, (size := min(source.tell(), self.size) - position)
                position += size

    def read(self, position: int, size: int) -> bytes:
        with open(self.path, "rb", buffering=0) as source:
            if len(text := os.pread(source.fileno(), size, position)) != size:
                raise changed(self.name)
        if size - (last := text.rfind(b"\n", 0, _STRETCH_BYTES) + 1) > MAX_LINE_BYTES + 1:
            raise files.too_long(self.locate(position + last))
        return text


def open_text(name: str, source: files.LocatedFile, sniff: Sniffer, spool: Path, encoding: str | None) -> DataFile:
    """Look only at the file's first lines. What comes later may still call for `tidied`."""
    given, path, name = name, source.path, files.shown_name(name)
    if source.container != files.TEXT:
        from paceline.data.arrow_sources import open_source
        from paceline.data.arrow_text import text_lines

        with open_source(name, source) as opened:
            path = files.written(text_lines(opened), spool)
    stamp = files.settled_stamp(path) if path == given else None
    head, ends = _head(name, path)
    filled = [line for line in head if line.strip(b" ")]
    if sum(b"\0" in line for line in filled) > len(filled) // 2:
        raise InputError(f"{name} is binary, and no table or text. Save it as CSV or Parquet.")
    layout = sniff(name, [cleaned(line, encoding) for line in head]) if filled else FileLayout()
    dialect = layout.dialect
    file = DataFile(name, path, ends[dialect.skipped if dialect else 0], os.path.getsize(path), layout, stamp=stamp)
    return tidied(file, encoding, spool) if dialect and dialect.needs_tidying else file


def tidied(file: DataFile, encoding: str | None, spool: Path) -> DataFile:
    """Return a copy in UTF-8 and, of a table, in the plain form. Every row keeps its line."""
    layout, path, start = file.layout, file.path, file.start
    above = [b"\n" * (layout.dialect.skipped if layout.dialect else 0)]
    if copy := _cleaned_copy(file, above[0], encoding, spool):
        (path, is_guess), start = copy, len(above[0])
        guess = f"{file.name} is not UTF-8, and is read as Windows-1252. If it is not that, add --encoding NAME."
        layout = replace(layout, warnings=(*layout.warnings, *[guess] * is_guess))
    if layout.dialect is not None and not file.is_arrow and os.path.getsize(path) > start:
        pieces = layout.dialect.tidying(file.drops_empty_rows).apply(partial(_mapped, path, start))
        path = files.written(chain(above, pieces), spool)
        start = len(above[0])
    return DataFile(
        file.name, path, start, os.path.getsize(path), layout, True, file.stamp if path == file.path else None
    )


def _mapped(path: str, start: int, at: int, size: int) -> Bytes:
    """Map a piece at a time, since all that is mapped and read counts as memory."""
    size = min(size, os.path.getsize(path) - start - at)
    return np.asarray(np.memmap(path, np.uint8, "r", start + at, size)) if size > 0 else np.zeros(0, np.uint8)


def _cleaned_copy(file: DataFile, above: bytes, encoding: str | None, spool: Path) -> tuple[str, bool] | None:
    """Return a copy's path, and whether its encoding was guessed. None if the text is clean as it is."""
    rest, is_guess = dropwhile(lambda stretch: cleaned(stretch[1]) == stretch[1], file.stretches()), False
    if (first := next(rest, None)) is None:
        return None

    def pieces() -> Iterator[Any]:
        nonlocal is_guess
        yield above
        yield from (text for _, text in takewhile(lambda stretch: stretch[0] < first[0], file.stretches()))
        for _, text in chain([first], rest):
            is_guess = is_guess or (encoding is None and not is_utf8(text))
            yield cleaned(text, encoding)

    return files.written(pieces(), spool), is_guess


def changed(name: str) -> InputError:
    return InputError(
        f"{name} changed while it was being read. Put it back as it was and go on with --resume, or start again once "
        "nothing writes to it."
    )


def _head(name: str, path: str) -> tuple[list[bytes], list[int]]:
    """Return the first lines, and where each starts and the last one ends."""
    with open(path, "rb") as source:
        ends = [source.seek(len(codecs.BOM_UTF8) if source.read(3) == codecs.BOM_UTF8 else 0)]
        head: list[bytes] = []
        filled = 0
        while filled < _HEAD_LINES and (ends[-1] < _HEAD_BYTES or (filled < 20 and ends[-1] < 4 * MAX_LINE_BYTES)):
            if not (line := source.readline(MAX_LINE_BYTES + 1)):
                break
            if len(line) > MAX_LINE_BYTES:
                raise files.too_long(f"{name}, line {len(head) + 1}")
            head.append(line.rstrip(b"\r\n"))
            ends.append(source.tell())
            filled += bool(head[-1])
    return head, ends
