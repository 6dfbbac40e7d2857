"""Reading some columns of a graph's table a piece at a time, so that its size does not matter."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import accumulate, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from paceline.arrays import Array, Indices
from paceline.data import files
from paceline.data.arrow_sources import open_source
from paceline.data.arrow_text import as_text
from paceline.data.dialect import Dialect, check_names, column_key, find_dialect, is_unnamed
from paceline.data.headers import listed, resolved_name, table_warnings
from paceline.data.normalising import CELL_MARK, ITEM_MARK
from paceline.data.options import ReadOptions
from paceline.data.packing import is_list, plain_strings
from paceline.data.tables import as_numbers, open_head
from paceline.data.text_files import DataFile, FileLayout, tidied
from paceline.errors import InputError, warn_of_data

_COMMENT = re.compile(rb"[#%]([\s#%]|$)")  # As SNAP and KONECT write them. A hashtag is an id.
_TITLE_LINES = 50


class TablePiece(NamedTuple):
    files: list[tuple[int, DataFile]]  # each with the first of its rows
    cells: dict[str, Any]  # Arrow strings, by `column_key`
    lines: Indices  # each row's line in its file

    def file_of(self, row: int) -> DataFile:
        return next(file for first, file in reversed(self.files) if first <= row)

    def place(self, row: int) -> str:
        return self.file_of(row).name_line(int(self.lines[row]))

    def numbers(self, key: str) -> Array:
        """Return a column as floats, with NaN for what is no number."""
        column = pa.chunked_array([self.cells[key]])
        with suppress(pa.ArrowInvalid):
            return np.asarray(column.cast(pa.float64()).to_numpy())
        return as_numbers(column)[0]

    def refuse(self, faulty: Array, key: str, why: str) -> None:
        """Raise for the first of the faulty rows, if there is one. `why` has a {} for its cell in that column."""
        if faulty.any():
            cell = f"{self.cells[key][row := int(faulty.argmax())].as_py()!r:.60}"
            raise InputError(f"{self.place(row)}: {why.replace('{}', cell, 1)}")


class GraphTable:
    """A table in one file or several. `headers` are sets of names, of which the header must have one: its `roles`.

    With `numbers_first`, a file with no header will do too if its rows start with so many numbers.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        spool: Path,
        settings: ReadOptions,
        headers: Sequence[Sequence[str]],
        remedy: str,
        numbers_first: int = 0,
    ) -> None:
        self._spool, self._settings, self._remedy = spool, settings, remedy
        self._headers, self._numbers_first = [[*map(column_key, each)] for each in headers], numbers_first
        # Spark writes an empty file for a part with no rows.
        self.paths = [path for path in paths if len(paths) == 1 or path.stat().st_size] or [paths[0]]
        self._parts = [*map(self._opened, self.paths)]
        (first, self._dialect), *others = self._parts
        self.name, self.columns = first.name, _columns_of(self._dialect)
        for file, dialect in others:
            if _columns_of(dialect).keys() != self.columns.keys():
                raise InputError(
                    f"{file.name} has the columns {listed(dialect.names)}, but {self.name} has "
                    f"{listed(self._dialect.names)}. Give all the parts of a table the same ones."
                )

    def column(self, typed: str | None, option: str, *usual: str) -> str | None:
        """Return the key of the column that an option names, or else of the first that has a usual name."""
        if typed is None:
            return next((key for key in usual if key in self.columns), None)
        if (key := column_key(resolved_name(typed, self._dialect.names))) not in self.columns:
            names = listed(self._dialect.names, 40)
            raise InputError(f"{self.name} has no column {typed!r} for {option}. Its columns are {names}.")
        return key

    def pieces(self, keys: Sequence[str | None]) -> Iterator[TablePiece]:
        """Yield the rows that are not empty. Cells have no spaces around them, and 3.0 is 3."""
        wanted = [*dict.fromkeys(filter(None, keys))]
        for file, dialect in self._parts:
            for cells, lines in (self._of_arrow if file.is_arrow else _of_text)(file, dialect, wanted):
                plain = dict(zip(wanted, map(_plain, cells), strict=True))
                filled = reduce(pc.or_, (pc.not_equal(each, "") for each in plain.values()))
                if filled.false_count:
                    plain, lines = {key: each.filter(filled) for key, each in plain.items()}, lines[np.asarray(filled)]
                if len(lines):
                    yield TablePiece([(0, file)], plain, lines)

    def whole(self, keys: Sequence[str | None]) -> TablePiece:
        pieces, nothing = list(self.pieces(keys)), pa.array([], pa.large_string())
        cells = {key: pa.concat_arrays([nothing, *(each.cells[key] for each in pieces)]) for key in filter(None, keys)}
        firsts = accumulate((len(each.lines) for each in pieces), initial=0)
        parts = [(first, each.file_of(0)) for first, each in zip(firsts, pieces, strict=False)]
        return TablePiece(parts, cells, np.concatenate([np.empty(0, np.int64), *(each.lines for each in pieces)]))

    def _opened(self, path: Path) -> tuple[DataFile, Dialect]:
        file = open_head(path, self._sniff, self._settings, self._spool)
        if not file.is_arrow and any(file.looks_untidy(text) for _, text in file.stretches()):
            file = tidied(file, self._settings.encoding, self._spool)
        if file.layout.dialect is None:
            raise self._headless(file.name, "is empty")
        check_names(file.name, file.cell_names, by_key=True)
        for text in file.layout.warnings:
            warn_of_data(text)
        return file, file.layout.dialect

    def _sniff(self, name: str, head: list[bytes]) -> FileLayout:
        comments = len([*takewhile(_COMMENT.match, head)])
        words = [column_key(line.decode(errors="replace")) for line in head[: comments + _TITLE_LINES]]
        for roles in self._headers:
            has_names = [all(key in line for key in roles) for line in words]
            if any(has_names):
                # The header itself may be one of the comments, and often is the last.
                above = max((number for number in range(comments) if has_names[number]), default=comments)
                rest = head[above:comments][:1] + [b""] * (comments - above - 1) + head[comments:]
                dialect, rows = find_dialect(name, [b""] * above + rest, self._settings, roles)
                if set(roles) <= set(map(column_key, dialect.names)):
                    self.roles, dialect = roles, replace(dialect, skipped=max(comments, dialect.skipped))
                    return FileLayout("table", None, dialect, (*table_warnings(name, dialect, rows),))
        if self._numbers_first and any(head[comments:]):
            dialect, rows = find_dialect(name, head[comments:], replace(self._settings, header=False))
            first = rows[0][: self._numbers_first] if rows and not dialect.header else []
            if len(first) == self._numbers_first and all(re.fullmatch(r"[-+.0-9eE]+|nan", each) for each in first):
                names = tuple(f"column_{number + 1}" for number in range(len(rows[0])))
                self.roles = list(names[: self._numbers_first])
                return FileLayout("table", None, replace(dialect, names=names, skipped=comments))
        start = next(filter(None, head)).decode(errors="replace").strip().replace(CELL_MARK, ",")
        raise self._headless(name, f"starts with {start!r:.100}")

    def _headless(self, name: str, found: str) -> InputError:
        needs = f"a header that names {' and '.join(self._headers[0])}" if self._headers else "rows of numbers"
        return InputError(f"{name} needs {needs}, but {found}. {self._remedy}")

    def _of_arrow(self, file: DataFile, dialect: Dialect, keys: list[str]) -> Iterator[tuple[list[Any], Indices]]:
        with open_source(file.name, files.located(file.path, self._spool)) as source:
            leaves, line = dict(zip(map(column_key, dialect.names), source.columns(), strict=True)), 2
            for batch in source.batches([leaves[key] for key in keys]):
                yield [_as_text(batch.column(leaves[key].path[0])) for key in keys], np.arange(len(batch)) + line
                line += len(batch)


def _columns_of(dialect: Dialect) -> dict[str, str]:
    return {column_key(name): name for name in dialect.names if not is_unnamed(name)}


def _of_text(file: DataFile, dialect: Dialect, keys: list[str]) -> Iterator[tuple[list[Any], Indices]]:
    line = dialect.skipped + 1
    for _, text in file.stretches():
        table, odd = _parsed(text, dialect, file.separator, keys)
        if odd and not file.is_tidy:  # Such as empty cells after the last column.
            table, odd = _parsed(dialect.tidying(True).whole(text), dialect, CELL_MARK, keys)
        for row in (row for row in odd if row.text.strip() and not _COMMENT.match(row.text.encode())):
            raise InputError(
                f"{file.name_line(line + row.number - 1)}: {row.expected_columns} columns are expected, but the "
                f"row has {row.actual_columns}. Mend it."
            )
        lines = np.delete(np.arange(len(table) + len(odd)), [row.number - 1 for row in odd]) + line
        yield [table[key].combine_chunks() for key in keys], lines
        line += len(table) + len(odd)


def _parsed(text: bytes, dialect: Dialect, separator: str, keys: list[str]) -> tuple[Any, list[Any]]:
    """Return the rows that have all their cells, and the others."""
    names = [f"\0{place}" if is_unnamed(name) else column_key(name) for place, name in enumerate(dialect.names)]
    odd: list[Any] = []

    def note(row: Any) -> str:
        odd.append(row)
        return "skip"

    table = csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(column_names=names, block_size=len(text) + 1, use_threads=False),  # So it knows a row's line.
        csv.ParseOptions(delimiter=separator, quote_char=False, ignore_empty_lines=False, invalid_row_handler=note),
        csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.large_string()), include_columns=keys),
    )
    return table, odd


def _as_text(column: Any) -> Any:
    text = as_text(column)
    if is_list(column.type):  # The bar at its end tells a list of one item or none from a plain value or a blank.
        items = pc.binary_join_element_wise(pc.replace_substring(text, ITEM_MARK, "|"), "", "|")
        text = pc.if_else(pc.is_valid(column), items, None)
    return plain_strings(text.fill_null("")).cast(pa.large_string())


def _plain(column: Any) -> Any:
    column = pc.utf8_trim_whitespace(column)
    if pc.any(pc.ends_with(column, "0")).as_py() and b".0" in column.buffers()[2].to_pybytes():
        return pc.replace_substring_regex(column, r"^(-?[0-9]+)\.0+$", r"\1")
    return column


def coded(column: Any) -> tuple[list[str], Indices]:
    """Return a column's distinct texts, and each cell's place among them."""
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), np.asarray(encoded.indices).astype(np.int64)
