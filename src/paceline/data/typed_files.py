"""From an Arrow source to a file of typed rows, which holds only the columns in use."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa

from paceline.arrays import Bytes
from paceline.data import files, memory_tables
from paceline.data.arrow_sources import ArrowSource, Leaf, open_source
from paceline.data.dialect import Dialect, Row, check_names, matched
from paceline.data.lines import MAX_LINE_BYTES, Lines, joined
from paceline.data.normalising import CELL_MARK
from paceline.data.packing import packed
from paceline.data.partitions import typed_value
from paceline.data.pipeline import in_order
from paceline.data.samples import typed_columns
from paceline.data.text_files import KEPT_SUFFIX, DataFile, FileLayout, RowSniffer
from paceline.decoding import cleaned
from paceline.errors import InputError

Scan = TypeVar("Scan")

_HEAD_ROWS, _HEAD_BYTES = 1000, 1 << 19


class TypedCopy(Generic[Scan]):
    """`write` yields what `scan` finds in each piece, given its position. After that, `file` describes the copy."""

    file: DataFile

    def __init__(self, name: str, source: files.LocatedFile, sniff: RowSniffer, spool: Path) -> None:
        self._name, self._source, self._sniff, self._spool = files.shown_name(name), source, sniff, spool

    def write(self, scan: Callable[[Bytes], Scan], pool: ThreadPoolExecutor, ahead: int) -> Iterator[tuple[int, Scan]]:
        size, head, rows = 0, list[Lines](), 0
        with (
            open_source(self._name, self._source) as source,
            files.spool_file(self._spool) as copy,
            ExitStack() as held,
        ):
            dialect, leaves, constants = self._columns(source)
            read = [name for place, name in enumerate(dialect.names) if place not in dialect.unread]
            kept, writer = [place for place in matched(self._sniff.kept, read) if place >= 0], None

            def pack(batch: Any) -> tuple[Lines, Scan, list[Any]]:
                try:
                    arrays = [leaf.of(batch) for leaf in leaves] + [pa.repeat(each, len(batch)) for each in constants]
                    text, starts = packed(arrays, len(batch))
                except pa.ArrowException:
                    self._refuse_type(leaves, batch)
                    raise
                return (
                    Lines(text, np.stack([starts[:-1], starts[1:], starts[:-1]], axis=1)),
                    scan(text),
                    [*map(_plain, (arrays[place] for place in kept))],
                )

            for lines, found, cells in in_order(pool, pack, source.batches(leaves), ahead):
                for row in np.flatnonzero(lines.spans[:, 1] - lines.spans[:, 0] > MAX_LINE_BYTES)[:1]:
                    raise InputError(
                        f"{self._name}, row {rows + row + 1}: the cells in use take more than "
                        f"{MAX_LINE_BYTES >> 20} MiB. Leave the long column out with --ignore."
                    )
                if rows < _HEAD_ROWS and size < _HEAD_BYTES:
                    head.append(lines.take(slice(_HEAD_ROWS - rows)).compact())
                if kept:
                    table = pa.table([lines.spans[:, 0] + size, *cells], [*map(str, range(len(kept) + 1))])
                    writer = writer or held.enter_context(pa.ipc.new_stream(copy.name + KEPT_SUFFIX, table.schema))
                    writer.write(table)
                copy.write(lines.text.data)
                yield size, found
                size, rows = size + len(lines.text), rows + len(lines)
        # Spark writes parts that have no rows. They say nothing of the label, and so count as empty files.
        layout = self._sniff.of_columns(self._name, dialect, _as_text(head, dialect)) if rows else FileLayout()
        self.file = DataFile(self._name, copy.name, 0, size, layout, is_tidy=True, is_typed=True)

    def _refuse_type(self, leaves: Sequence[Leaf], batch: Any) -> None:
        for leaf in leaves:
            try:
                packed([leaf.of(batch)], len(batch))
            except pa.ArrowException:
                why = (
                    "but the first file has no such fields" if pa.types.is_struct(leaf.type) else "which cannot be read"
                )
                raise InputError(
                    f"{self._name}: the column {leaf.name} is {leaf.type!s:.200}, {why}. "
                    f"Give it one plain type in all files, or add --ignore {leaf.name}."
                ) from None

    def _columns(self, source: ArrowSource) -> tuple[Dialect, list[Leaf], list[Any]]:
        """Return the dialect, the file's columns in use, and the values of those that are the same in every row."""
        sniff, leaves = self._sniff, source.leaves(self._sniff.is_one_column)
        # A struct that is null in every row has no type, and so no fields.
        blanks = {leaf: fields for leaf in leaves if leaf.is_untyped and (fields := sniff.fields_of(leaf.name))}
        leaves = [leaf for leaf in leaves if leaf not in blanks]
        names = [cleaned(leaf.name.encode()).decode() for leaf in leaves]
        constants = {key: typed_value(value) for key, value in sniff.partition(self._name, names).items()}
        constants |= {field: None for fields in blanks.values() for field in fields}
        if self._source.container == files.IN_MEMORY and memory_tables.held(self._source.path).of_records:
            constants |= dict.fromkeys(sniff.left_out([*names, *constants]))
        names += constants
        check_names(self._name, names)
        narrow = [place for place, leaf in enumerate(leaves) if pa.types.is_primitive(leaf.type)]
        unread = sniff.unread(names, narrow)
        used = [each for place, each in enumerate([*leaves, *constants.values()]) if place not in unread]
        own = [each for each in used if isinstance(each, Leaf)]
        return Dialect(CELL_MARK, tuple(names), True, 1, unread=tuple(sorted(unread))), own, used[len(own) :]


def _plain(array: Any) -> Any:
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _as_text(head: Sequence[Lines], dialect: Dialect) -> list[Row]:
    lines, read = joined(head), [place for place in range(len(dialect.names)) if place not in dialect.unread]
    cells = dict(zip(read, (each.cells for each in typed_columns(lines, len(read))), strict=True))
    blank = [""] * len(lines)
    return [*map(list, zip(*(cells.get(place, blank) for place in range(len(dialect.names))), strict=True))]
