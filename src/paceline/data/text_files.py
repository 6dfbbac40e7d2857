"""From one DATA file to text that the parsers can read at any offset: the file itself, or a plain copy."""

import codecs
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, dropwhile
from pathlib import Path
from typing import Any

import numpy as np

from paceline.data import files
from paceline.data.dialect import Dialect
from paceline.data.lines import MAX_LINE_BYTES
from paceline.data.normalising import CELL_MARK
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


@dataclass(frozen=True)
class TextFile:
    name: str  # as the user knows it
    path: str  # where its plain text lies
    start: int  # past any byte-order mark and header
    size: int
    layout: FileLayout
    is_tidy: bool = False  # Whether it is known to need no rewriting.
    stamp: str | None = None  # Of the user's own file, from before it was indexed. A copy has none.

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "TextFile":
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

    @property
    def is_parquet(self) -> bool:
        return self.layout.dialect is not None and self.layout.dialect.separator == CELL_MARK

    @property
    def drops_empty_rows(self) -> bool:
        """Spreadsheets leave lines of bare separators. With no header and no label, such a line may be a row."""
        dialect = self.layout.dialect
        return dialect is not None and not self.is_parquet and (dialect.header or not self.layout.unlabelled)

    def looks_untidy(self, text: bytes) -> bool:
        quoted = self.layout.dialect is not None and not self.is_parquet and (b'"' in text or text.endswith(b"\x1a"))
        return not self.is_tidy and (quoted or cleaned(text) != text)

    def name_line(self, line: int) -> str:
        return f"{self.name}, row {line - 1}" if self.is_parquet else f"{self.name}, line {line}"

    def locate(self, position: int) -> str:
        """Name the line at a position. Lines are counted only now, when one is to be shown."""
        line = 1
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


def open_text(name: str, sniff: Sniffer, spool: Path, encoding: str | None) -> TextFile:
    """Look only at the file's first lines. What comes later may still call for `tidied`."""
    given, path, name = name, files.plain_file(name, spool), files.shown_name(name)
    if files.is_parquet(path):
        from paceline.data.frames import parquet_text

        path = files.written(parquet_text(name, path), spool)
    stamp = files.settled_stamp(path) if path == given else None
    head, ends = _head(name, path)
    filled = [line for line in head if line.strip(b" ")]
    if sum(b"\0" in line for line in filled) > len(filled) // 2:
        raise InputError(f"{name} is binary, and no table or text. Save it as CSV or Parquet.")
    layout = sniff(name, [cleaned(line, encoding) for line in head]) if filled else FileLayout()
    dialect = layout.dialect
    file = TextFile(name, path, ends[dialect.skipped if dialect else 0], os.path.getsize(path), layout, stamp=stamp)
    return tidied(file, encoding, spool) if dialect and (dialect.padded or dialect.respelled) else file


def tidied(file: TextFile, encoding: str | None, spool: Path) -> TextFile:
    """Return a copy in UTF-8 and, of a table, in the plain form. Every row keeps its line."""
    layout, path, start = file.layout, file.path, file.start
    above = [b"\n" * (layout.dialect.skipped if layout.dialect else 0)]
    if copy := _cleaned_copy(file, above[0], encoding, spool):
        (path, is_guess), start = copy, len(above[0])
        guess = f"{file.name} is not UTF-8, and is read as Windows-1252. If it is not that, add --encoding NAME."
        layout = replace(layout, warnings=(*layout.warnings, *[guess] * is_guess))
    if layout.dialect is not None and not file.is_parquet and os.path.getsize(path) > start:
        text = np.asarray(np.memmap(path, np.uint8, "r", start))
        path = files.written(chain(above, layout.dialect.tidying(file.drops_empty_rows).apply(text)), spool)
        start = len(above[0])
    return TextFile(
        file.name, path, start, os.path.getsize(path), layout, True, file.stamp if path == file.path else None
    )


def _cleaned_copy(file: TextFile, above: bytes, encoding: str | None, spool: Path) -> tuple[str, bool] | None:
    """Return a copy's path, and whether its encoding was guessed. None if the text is clean as it is."""
    rest, is_guess = dropwhile(lambda stretch: cleaned(stretch[1]) == stretch[1], file.stretches()), False
    if (first := next(rest, None)) is None:
        return None

    def pieces() -> Iterator[Any]:
        nonlocal is_guess
        yield from (above, np.memmap(file.path, np.uint8, "r")[file.start : first[0]])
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
