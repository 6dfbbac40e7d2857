"""Predictions as Arrow tables and as Parquet."""

from collections.abc import Iterable
from itertools import chain
from typing import IO, Any

import numpy as np
import pyarrow as pa

from paceline.errors import InputError
from paceline.serving.scorer import Piece

_GROUP_ROWS = 1 << 17


def as_table(piece: Piece) -> Any:
    return pa.table({name: _as_arrow(each) for name, each in piece.columns.items()})


def _as_arrow(column: Any) -> Any:
    """Several values for a row are a list, and a skipped row's prediction is null."""
    if not isinstance(column, np.ndarray):
        return column
    if column.ndim > 1:
        return pa.FixedSizeListArray.from_arrays(column.reshape(-1), int(np.prod(column.shape[1:])))
    return pa.array(column, from_pandas=True)


def joined_tables(tables: Iterable[Any]) -> Any:
    try:
        return pa.concat_tables([*tables] or [pa.table({})], promote_options="permissive")
    except pa.ArrowException as error:
        raise _unlike(error) from None


def write_parquet(tables: Iterable[Any], file: IO[bytes]) -> None:
    from pyarrow import parquet

    writer, waiting = None, list[Any]()
    for table in chain(tables, [None]):
        waiting += [] if table is None else [table]
        if (table is None and (waiting or writer is None)) or sum(map(len, waiting)) >= _GROUP_ROWS:
            group, waiting = joined_tables(waiting), []
            writer = writer or parquet.ParquetWriter(file, group.schema)
            try:
                writer.write_table(group.cast(writer.schema))
            except pa.ArrowException as error:
                raise _unlike(error) from None
    assert writer is not None
    writer.close()


def _unlike(error: Exception) -> InputError:
    return InputError(f"A kept column has different types in different files: {error}. Score them one at a time.")
