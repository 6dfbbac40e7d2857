"""Tables and records that a Python caller gives in place of files. Each gets a name that serves as its path."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from paceline.errors import InputError
from paceline.temporary import scratch_folder

ENDING = " in memory>"


class HeldTable(NamedTuple):
    table: Any  # An Arrow table or dataset.
    of_records: bool  # If so, a column that none of the records has is blank.


_HELD: dict[str, HeldTable] = {}


def is_held(path: str) -> bool:
    return path in _HELD


def held(path: str) -> HeldTable:
    return _HELD[path]


class TableNames:
    def __init__(self, folder: Path) -> None:
        self.folder, self.paths = folder, list[str]()

    def of(self, data: Any, name: str) -> Any:
        """Return paths as they are, and a name for each table among them."""
        is_records = isinstance(data, list | tuple) and bool(data) and all(isinstance(each, Mapping) for each in data)
        if isinstance(data, list | tuple) and not is_records:
            return [self.of(each, f"{name} {number}") for number, each in enumerate(data, 1)]
        if hasattr(type(data), "collect"):
            raise InputError(f"A {type(data).__name__} holds no rows yet. Give what its collect() returns.")
        is_table = any(hasattr(data, each) for each in ("__arrow_c_stream__", "columns", "scanner"))
        if not (is_table or is_records or isinstance(data, Mapping)):
            return data
        self.paths.append(path := str(self.folder / f"<{name}{ENDING}"))
        _HELD[path] = _as_arrow(data)
        return path

    def save(self) -> None:
        """Write the tables to their paths as Parquet, for readers in other processes."""
        for path in self.paths:
            import pyarrow.parquet as pq

            table = _HELD.pop(path).table
            pq.write_table(table.to_table() if hasattr(table, "scanner") else table, path, compression="none")


@contextmanager
def table_names() -> Iterator[TableNames]:
    with scratch_folder() as folder:
        names = TableNames(folder)
        try:
            yield names
        finally:
            for path in names.paths:
                _HELD.pop(path, None)


def _as_arrow(data: Any) -> HeldTable:
    import pyarrow as pa

    try:
        if isinstance(data, Mapping) and not _holds_columns(data):
            data = [data]
        if isinstance(data, list | tuple):
            names = dict.fromkeys(name for record in data for name in record)
            return HeldTable(_from_columns({name: [each.get(name) for each in data] for name in names}), True)
        if isinstance(data, Mapping):
            return HeldTable(_from_columns(data), False)
        if type(data).__module__.startswith("pandas"):  # An index is a column if it has a name.
            data = data.reset_index([name for name in data.index.names if name is not None and name not in data])
            return HeldTable(pa.Table.from_arrays([_array(each) for _, each in data.items()], [*map(str, data)]), False)
        return HeldTable(data if hasattr(data, "scanner") else pa.table(data), False)
    except (pa.ArrowException, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"The {type(data).__name__} cannot be read as a table of named columns: {error}") from None


def _holds_columns(data: Mapping[Any, Any]) -> bool:
    """A dict is one record unless every value is a sequence."""
    return all(hasattr(each, "__len__") and not isinstance(each, str | bytes | Mapping) for each in data.values())


def _from_columns(columns: Mapping[Any, Sequence[Any]]) -> Any:
    import pyarrow as pa

    return pa.Table.from_arrays([*map(_array, columns.values())], [*map(str, columns)])


def _holds_pairs(column: Any) -> bool:
    """Whether a column's lists are maps, as pandas and Arrow give them to Python."""
    if str(getattr(column, "dtype", "object")) != "object" or hasattr(column, "type"):
        return False
    first = next((each for each in column if isinstance(each, str) or (isinstance(each, list) and each)), "")
    return isinstance(first, list) and all(isinstance(each, tuple) and len(each) == 2 for each in first)


def _array(column: Any) -> Any:
    import pyarrow as pa

    column = list(column) if getattr(column, "ndim", 1) > 1 else column  # A matrix is a column of vectors.
    if str(getattr(column, "dtype", "")) == "category" and column.cat.categories.dtype.name.startswith("interval"):
        column = column.cat.rename_categories(str)  # as `pandas.cut` makes them
    if _holds_pairs(column):
        pairs = (each if isinstance(each, list) else () for each in column)
        column = [[{"key": key, "value": value} for key, value in each] for each in pairs]
    with suppress(pa.ArrowException, OverflowError, TypeError):
        return pa.array(column, from_pandas=True)
    # It is a mixture, such as numbers and "?".
    blanks = column.isna() if hasattr(column, "isna") else [each is None or each != each for each in column]
    return pa.array([None if blank else str(each) for each, blank in zip(column, blanks, strict=True)], pa.string())
