"""Reading a whole table into columns, for graphs and federated sites, which hold all their rows in memory."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from paceline.arrays import Array, Floats, Indices
from paceline.data import files
from paceline.data.arrow_sources import ArrowSource, Leaf, open_source
from paceline.data.arrow_text import as_text, text_lines
from paceline.data.dialect import Dialect, check_names, column_key, find_dialect, in_natural_order, is_unnamed
from paceline.data.headers import TableSniffer, table_warnings
from paceline.data.normalising import ITEM_MARK
from paceline.data.number_format import NUMBER
from paceline.data.numbers import BLANKS
from paceline.data.options import ReadOptions
from paceline.data.packing import is_list, is_map, plain_strings
from paceline.data.samples import Declared
from paceline.data.text_files import DataFile, FileLayout, Sniffer, open_text, tidied
from paceline.decoding import cleaned
from paceline.errors import InputError, warn_of_data
from paceline.storage import as_url

RAGGED = "\0"  # In every cell of a row that has too few or too many, where such rows are allowed.

Opens = Callable[[str], bool] | None  # Whether a struct, given by its `column_key`, is read as its fields.

_HEAD_LINES = 1000
_NUMBER = f"^{NUMBER.pattern}$"
_SPELLED_BLANKS = sorted({*BLANKS, *map(str.upper, BLANKS), *map(str.title, BLANKS), "NaN"})


@dataclass(frozen=True)
class LoadedTable:
    file: DataFile
    text: dict[str, Any]  # Arrow strings, without spaces around them
    numbers: dict[str, Any]  # Arrow floats, with nulls for blanks
    kept: Indices | None = None  # The rows that are not empty, if any is.

    @property
    def path(self) -> Path:
        return Path(self.file.name)

    def place(self, row: int) -> str:
        return self.file.name_line(
            _dialect(self.file).skipped + 1 + (row if self.kept is None else int(self.kept[row]))
        )

    def matrix(self) -> Floats:
        """Return the numbers, with NaN for blanks."""
        rows = np.empty((len(next(iter(self.numbers.values()))), len(self.numbers)), np.float32)
        for number, column in enumerate(self.numbers.values()):
            rows[:, number] = column.to_numpy()
        return rows


def read_table(
    path: Path,
    spool: Path,
    settings: ReadOptions,
    needed: Sequence[str],
    optional: Sequence[str] = (),
    numbers: bool | Collection[str] = False,
) -> LoadedTable:
    """Read the named columns as text, and as floats those in `numbers`, or all others. Names are `column_key`s."""

    def sniff(name: str, head: list[bytes]) -> FileLayout:
        dialect, rows = find_dialect(name, head, settings, needed)
        if not set(needed) <= set(map(column_key, dialect.names)):
            raise _headless(path, needed, f"starts with {next(filter(None, head)).decode().strip()!r:.100}")
        return FileLayout("table", None, dialect, (*table_warnings(name, dialect, rows),))

    if (file := _open(path, sniff, settings, spool)) is None:
        raise _headless(path, needed, "is empty")
    keys = [column_key(name) for name in _dialect(file).names if not is_unnamed(name)]
    text = [key for key in keys if key in (*needed, *optional)]
    floats = [key for key in keys if key not in text and (numbers if isinstance(numbers, bool) else key in numbers)]
    return _read(file, settings, spool, text, in_natural_order(floats))


def read_text(
    path: Path, spool: Path, settings: ReadOptions, skip_ragged: bool = False, opens: Opens = None
) -> LoadedTable:
    """Read every column that has a name as text."""

    def sniff(name: str, head: list[bytes]) -> FileLayout:
        dialect, rows = TableSniffer(replace(settings, format="table")).named(name, head)
        return FileLayout("table", None, dialect, (*table_warnings(name, dialect, rows),))

    if (file := _open(path, sniff, settings, spool, opens)) is None or len(_dialect(file).names) < 2:
        raise InputError(
            f"{path} has no header with two columns or more. Name the label and the features on a first line."
        )
    names = [column_key(name) for name in _dialect(file).names if not is_unnamed(name)]
    return _read(file, settings, spool, names, [], skip_ragged)


def declared_types(table: LoadedTable, spool: Path) -> dict[str, Declared]:
    """Return what the file declares each of the table's columns to be. Text files declare nothing."""
    if not table.file.is_arrow:
        return {}
    with open_source(table.file.name, files.located(table.file.path, spool)) as stored:
        source = _as_named(stored, table.file)
        columns = zip(map(column_key, _dialect(table.file).names), source.columns(), strict=True)
        return {name: _declared(each.type) for name, each in columns if name in table.text}


def _declared(kind: Any) -> Declared:
    if pa.types.is_dictionary(kind):
        return _declared(kind.value_type)
    if is_map(kind):
        return Declared.MAP
    if is_list(kind):
        return Declared.VECTOR if pa.types.is_floating(kind.value_type) else Declared.LIST
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind):
        return Declared.TIME
    if pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return Declared.STRING
    return Declared.FLOAT if pa.types.is_floating(kind) or pa.types.is_decimal(kind) else Declared.NOTHING


def as_numbers(column: Any) -> tuple[Array, int | None]:
    """Return text as numbers, with NaN for blanks and for what is no number; and the first row of that kind."""
    is_number = pc.match_substring_regex(column, _NUMBER)
    numbers = pc.cast(pc.if_else(is_number, column, None), pa.float64())
    return np.asarray(numbers.to_numpy()), first(pc.invert(pc.or_(is_number, is_blank(column))))


def first(mask: Any) -> int | None:
    row = pc.index(mask, True).as_py()
    return None if row < 0 else int(row)


def is_blank(column: Any) -> Any:
    return pc.is_in(pc.ascii_lower(column), pa.array(BLANKS, column.type))


def _headless(path: Path, needed: Sequence[str], found: str) -> InputError:
    return InputError(
        f"{path} needs a header that names {' and '.join(needed)}, but {found}. Add or rename the header."
    )


def _dialect(file: DataFile) -> Dialect:
    assert file.layout.dialect is not None
    return file.layout.dialect


def _with_fields(source: ArrowSource, opens: Opens) -> ArrowSource:
    """Return the source with a column for each field of the structs that are opened."""
    fields = [each for each in source.leaves() if opens and len(each.path) > 1 and opens(column_key(each.path[0]))]
    if not fields:
        return source
    leaves = {
        leaf.name: leaf
        for column in source.columns()
        for leaf in [each for each in fields if each.path[0] == column.path[0]] or [column]
    }

    def flat(batch: Any, names: Sequence[str]) -> Any:
        chosen = (leaves[name] for name in names)
        return pa.record_batch([each.of(batch) if each.path[1:] else batch[each.path[0]] for each in chosen], names)

    def batches(wanted: Sequence[Leaf]) -> Iterator[Any]:
        names = [each.path[0] for each in wanted]
        return (flat(batch, names) for batch in source.batches([leaves[name] for name in names]))

    return ArrowSource(flat(pa.RecordBatch.from_pylist([], source.schema), [*leaves]).schema, batches)


def _as_named(source: ArrowSource, file: DataFile) -> ArrowSource:
    """Open the structs that were opened for the file's header."""
    keys = {*map(column_key, _dialect(file).names)}
    return _with_fields(source, lambda key: key not in keys and any(each.startswith(f"{key}.") for each in keys))


def open_head(path: Path, sniff: Sniffer, settings: ReadOptions, spool: Path, opens: Opens = None) -> DataFile:
    """Look at a table's first rows. One of Arrow's stays where it is, so its `path` is that of no text."""
    name = as_url(path) or str(path)
    if (source := files.located(name, spool)).container == files.TEXT:
        return open_text(name, source, sniff, spool, settings.encoding)
    with (
        open_source(name := files.shown_name(name), source) as opened,
        closing(text_lines(_with_fields(opened, opens))) as pieces,
    ):
        head = cleaned(b"".join(map(bytes, islice(pieces, 2)))).split(b"\n", _HEAD_LINES)[:-1]
    return DataFile(name, source.path, 0, 0, sniff(name, head), is_tidy=True)


def _open(path: Path, sniff: Sniffer, settings: ReadOptions, spool: Path, opens: Opens = None) -> DataFile | None:
    file = open_head(path, sniff, settings, spool, opens)
    if not file.is_arrow and any(file.looks_untidy(text) for _, text in file.stretches()):
        file = tidied(file, settings.encoding, spool)
    check_names(file.name, file.cell_names, by_key=True)
    for text in file.layout.warnings:
        warn_of_data(text)
    return file if file.layout.dialect else None


def _read(
    file: DataFile, settings: ReadOptions, spool: Path, text: list[str], floats: list[str], skip_ragged: bool = False
) -> LoadedTable:
    with suppress(pa.ArrowInvalid):
        found = _of_arrow(file, spool, text, floats) if file.is_arrow else _parsed(file, text, floats)
        return _without_empty_rows(file, found, text, floats)
    file, faults = file if file.is_tidy else tidied(file, settings.encoding, spool), []
    verdict = "skip" if skip_ragged else "error"
    try:
        table = (
            _of_arrow(file, spool, text + floats, [])
            if file.is_arrow
            else _parsed(file, text + floats, [], lambda row: faults.append(row) or verdict)  # type: ignore[func-returns-value]
        )
    except pa.ArrowInvalid as error:
        if not faults:
            raise InputError(f"{file.name} cannot be read. {error!s:.300}. Mend that row.") from None
        raise InputError(
            f"{file.name_line(_dialect(file).skipped + faults[0].number)}: {faults[0].expected_columns} columns are "
            f"expected, but the row has {faults[0].actual_columns}. Mend it."
        ) from None
    if faults:  # The ragged rows keep their places, so that later rows keep their numbers.
        is_ragged = np.isin(np.arange(len(table) + len(faults)), [each.number - 1 for each in faults])
        table = table.take(pa.array(np.cumsum(~is_ragged) - 1, mask=is_ragged))
        table = pa.table({name: table[name].fill_null(RAGGED) for name in table.column_names})
    columns = _without_empty_rows(file, table, text + floats, [])
    for name in floats:
        numbers, row = as_numbers(cells := columns.text.pop(name))
        if row is not None:
            raise InputError(
                f"{columns.place(row)}: column {name} is {cells[row].as_py().replace(ITEM_MARK, ', ')!r:.60}, "
                "but a feature must be a number. Mend it, or turn the column into numbers, or remove it."
            )
        with np.errstate(over="ignore"):
            columns.numbers[name] = pa.chunked_array([pa.array(numbers.astype(np.float32), from_pandas=True)])
    return columns


def _of_arrow(file: DataFile, spool: Path, text: list[str], floats: list[str]) -> Any:
    """Read only these columns. Raise `ArrowInvalid` if one of the `floats` is not declared a number."""
    with open_source(file.name, files.located(file.path, spool)) as stored:
        source = _as_named(stored, file)
        by_key = dict(zip(map(column_key, _dialect(file).names), source.columns(), strict=True))
        declared = all(
            pa.types.is_floating(by_key[key].type) or pa.types.is_integer(by_key[key].type) for key in floats
        )
        columns = {key: list[Any]() for key in (*text, *floats)}
        for batch in source.batches([by_key[key] for key in columns]) if declared else ():
            for key, pieces in columns.items():
                cells = batch.column(by_key[key].path[0])
                pieces.append(_as_float(cells) if key in floats else plain_strings(as_text(cells).fill_null("")))
    if not declared:
        raise pa.ArrowInvalid
    return pa.table(
        {key: pa.chunked_array(each, pa.float32() if key in floats else pa.string()) for key, each in columns.items()}
    )


def _as_float(cells: Any) -> Any:
    numbers = cells.cast(pa.float32(), safe=False)
    return pc.if_else(pc.is_nan(numbers), None, numbers)


def _parsed(file: DataFile, text: list[str], floats: list[str], on_fault: Any = None) -> Any:
    types = dict.fromkeys(text, pa.large_string()) | dict.fromkeys(floats, pa.float32())
    if file.start >= file.size:
        return pa.schema(types).empty_table()
    names = _dialect(file).names
    keys = [f"\0{place}" if is_unnamed(name) else column_key(name) for place, name in enumerate(names)]
    return arrow_csv.read_csv(
        pa.BufferReader(pa.memory_map(file.path).read_buffer()[file.start :]),
        # On one thread, Arrow knows the row of a fault.
        arrow_csv.ReadOptions(column_names=keys, block_size=8 << 20, use_threads=on_fault is None),
        arrow_csv.ParseOptions(
            delimiter=file.separator, quote_char=False, ignore_empty_lines=False, invalid_row_handler=on_fault
        ),
        arrow_csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=_SPELLED_BLANKS),
    )


def _plain(column: Any) -> Any:
    """Without spaces around it, and with 3 for 3.0."""
    column = pc.utf8_trim_whitespace(column)
    if pc.any(pc.match_substring(column, ".0")).as_py():
        return pc.replace_substring_regex(column, r"^(-?[0-9]+)\.0+$", r"\1")
    return column


def _without_empty_rows(file: DataFile, table: Any, text: list[str], floats: list[str]) -> LoadedTable:
    words, numbers = {name: _plain(table[name]) for name in text}, {name: table[name] for name in floats}
    filled = reduce(pc.or_, [*(pc.not_equal(each, "") for each in words.values()), *map(pc.is_valid, numbers.values())])
    if pc.all(filled).as_py() is not False:
        return LoadedTable(file, words, numbers)
    words, numbers = ({name: each.filter(filled) for name, each in group.items()} for group in (words, numbers))
    return LoadedTable(file, words, numbers, np.flatnonzero(filled.to_numpy()))
