"""Parquet files, Arrow IPC files and tables in memory, each as a schema and batches of some of its columns."""

import base64
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from paceline.data import files, memory_tables
from paceline.data.packing import is_list, is_map, list_items
from paceline.errors import InputError
from paceline.object_storage import RemoteFile, is_url

_BATCH_BYTES, _FEWEST_ROWS, _MOST_ROWS, _LEAST_CELL_BYTES = 10 << 20, 16, 32_768, 8
_READ_BYTES = 1 << 20


class Leaf(NamedTuple):
    """A column as paceline sees it. Each field of a struct is one, named `struct.field`."""

    path: tuple[str, ...]
    type: Any
    selector: str  # What a Parquet reader is asked for.

    @property
    def name(self) -> str:
        return " ".join(".".join(self.path).split())

    @property
    def is_untyped(self) -> bool:
        return bool(pa.types.is_null(self.type.value_type if is_list(self.type) else self.type))

    def of(self, batch: Any) -> Any:
        array = _field(batch.column(self.path[0]), self.path[1:])
        if pa.types.is_struct(array.type):  # It stands for a map, as a column of Python dicts does.
            pairs = [each and [pair for pair in each.items() if pair[1] is not None] for each in array.to_pylist()]
            is_text = any(pa.types.is_string(field.type) for field in array.type)
            return pa.array(
                [each or [] for each in pairs], pa.map_(pa.string(), pa.string() if is_text else pa.float64())
            )
        # Parquet keeps only dictionaries of strings as such.
        is_plain = pa.types.is_dictionary(self.type) and not pa.types.is_dictionary(array.type)
        return array.dictionary_encode() if is_plain else array


class ArrowSource(NamedTuple):
    schema: Any
    batches: Callable[[Sequence[Leaf]], Iterator[Any]]  # Each is a few megabytes.

    def leaves(self, is_whole: Callable[[str], bool] = lambda _: False) -> list[Leaf]:
        """A struct that `is_whole` names stays one column."""

        def below(path: tuple[str, ...], kind: Any, selector: str, in_list: bool) -> Iterator[Leaf]:
            inner, leaf = kind, Leaf(path, kind, selector)
            while is_list(inner) and not is_map(inner):
                inner, in_list = inner.value_type, True
            if not pa.types.is_struct(inner) or (not in_list and is_whole(leaf.name)):
                yield leaf
                return
            for field in inner:
                deeper = selector if in_list else f"{selector}.{field.name}"
                yield from below((*path, field.name), field.type, deeper, in_list)

        return [leaf for field in self.schema for leaf in below((field.name,), field.type, field.name, False)]

    def columns(self) -> list[Leaf]:
        """Return the columns with their structs unopened, as the first release read them."""
        return [Leaf((field.name,), field.type, field.name) for field in self.schema]


def _field(array: Any, path: Sequence[str]) -> Any:
    if not path:
        return array
    if is_list(array.type):
        items, offsets = list_items(array)
        return pa.LargeListArray.from_arrays(offsets, _field(items, path))
    return _field(array.flatten()[array.type.get_field_index(path[0])], path[1:])


@contextmanager
def open_source(name: str, file: files.LocatedFile) -> Iterator[ArrowSource]:
    """`name` is what messages call it."""
    try:
        if file.container == files.IN_MEMORY:
            yield _of_table(memory_tables.held(file.path).table)
            return
        with pa.PythonFile(RemoteFile(file.path), "r") if is_url(file.path) else pa.OSFile(file.path) as opened:
            yield _of_parquet(opened, file.path) if file.container == files.PARQUET else _of_ipc(opened, file.container)
    except (pa.ArrowException, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        if file.container == files.IN_MEMORY or isinstance(error, pa.ArrowNotImplementedError):
            raise InputError(f"{name} cannot be read ({error!s:.200}). Convert that column, or --ignore it.") from None
        kind = "a Parquet" if file.container == files.PARQUET else "an Arrow"
        raise files.CutOff(
            f"{name} is {kind} file that is cut off or damaged ({error!s:.200}). Copy it again."
        ) from None


def _batch_rows(rows: int, size: int, columns: int) -> int:
    row_bytes = max(1, size // max(1, rows), columns * _LEAST_CELL_BYTES)
    return min(_MOST_ROWS, max(_FEWEST_ROWS, _BATCH_BYTES // row_bytes))


def _top_names(leaves: Collection[Leaf]) -> list[str]:
    return [*dict.fromkeys(leaf.path[0] for leaf in leaves)]


def _sliced(batches: Iterator[Any]) -> Iterator[Any]:
    for batch in batches:
        size = _batch_rows(batch.num_rows, batch.nbytes, batch.num_columns)
        yield from (batch.slice(first, size) for first in range(0, batch.num_rows, size))


def _of_table(table: Any) -> ArrowSource:
    def batches(leaves: Sequence[Leaf]) -> Iterator[Any]:
        names = _top_names(leaves)
        is_dataset = not isinstance(table, pa.Table)
        options = {"columns": names, "batch_size": _MOST_ROWS, "batch_readahead": 2, "fragment_readahead": 1}
        return _sliced(table.to_batches(**options) if is_dataset else table.select(names).to_batches())

    return ArrowSource(table.schema, batches)


def _of_ipc(file: Any, container: str) -> ArrowSource:
    reader = pa.ipc.open_file if container == files.IPC_FILE else pa.ipc.open_stream
    schema = reader(file).schema

    def batches(leaves: Sequence[Leaf]) -> Iterator[Any]:
        file.seek(0)
        places = sorted(map(schema.get_field_index, _top_names(leaves)))
        opened = reader(file, options=pa.ipc.IpcReadOptions(included_fields=places))
        is_file = container == files.IPC_FILE
        for batch in _sliced(map(opened.get_batch, range(opened.num_record_batches)) if is_file else opened):
            batch.validate(full=True)  # Compiled code follows its offsets, and this format has no other check.
            yield batch

    return ArrowSource(schema, batches)


def _of_parquet(file: Any, path: str) -> ArrowSource:
    import pyarrow.parquet as pq

    # Left to itself, Arrow would read the last 64 kB for the footer, and then again for the columns among them.
    length = int.from_bytes((tail := file.read_at(min(8, file.size()), max(0, file.size() - 8)))[:4], "little")
    footer = file.read_at(length, file.size() - 8 - length) if length <= file.size() - 8 else b""
    metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer + tail))
    schema = _declared_schema(metadata)
    coded = _coded_strings(metadata, schema)
    options = {"pre_buffer": True} if is_url(path) else {"pre_buffer": False, "buffer_size": _READ_BYTES}
    opened = pq.ParquetFile(file, metadata=metadata, read_dictionary=coded, **options)

    def batches(leaves: Sequence[Leaf]) -> Iterator[Any]:
        selectors, tops = [*dict.fromkeys(leaf.selector for leaf in leaves)], {*_top_names(leaves)}
        paths = (opened.schema.column(place).path for place in range(len(opened.schema)))
        places = [place for place, each in enumerate(paths) if each in tops or each.partition(".")[0] in tops]
        for number in range(opened.num_row_groups):  # One at a time, since all that are asked for are buffered.
            group = opened.metadata.row_group(number)
            chunks = [*map(group.column, places)]
            size = sum(max(each.total_uncompressed_size, each.num_values * _LEAST_CELL_BYTES) for each in chunks)
            yield from opened.iter_batches(_batch_rows(group.num_rows, size, len(leaves)), [number], selectors)

    return ArrowSource(schema, batches)


def _coded_strings(metadata: Any, schema: Any) -> list[str]:
    """Return the columns of strings that a dictionary holds well. They are read as its indices, which is faster."""
    strings = {field.name for field in schema if pa.types.is_string(field.type) or pa.types.is_large_string(field.type)}
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
    coded = (each for each in chunks if each.has_dictionary_page and each.total_uncompressed_size < 4 * each.num_values)
    return [each.path_in_schema for each in coded if each.path_in_schema in strings]


def _declared_schema(metadata: Any) -> Any:
    """Return the file's schema, with the dictionaries that its writer declared."""
    schema, stored = metadata.schema.to_arrow_schema(), (metadata.metadata or {}).get(b"ARROW:schema")
    for field in pa.ipc.read_schema(pa.py_buffer(base64.b64decode(stored))) if stored else ():
        if pa.types.is_dictionary(field.type) and (place := schema.get_field_index(field.name)) >= 0:
            schema = schema.set(place, field)
    return schema
