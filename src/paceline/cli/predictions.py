"""The forms in which `paceline predict` writes. A piece is encoded where it was scored, and written in its turn."""

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from paceline.cli.options import as_text, encoded_for
from paceline.serving.scorer import Piece

TEXT, JSON, PARQUET = "text", "json", "parquet"

_COUNTS = struct.Struct("<QQQ?")  # rows, skipped rows, guarded cells, and whether a header line starts the text
_NOT_PLAIN = re.compile(r'[",;\t\r\n]|(^|\0)\s*[-+@=]')


def encoded(form: str, piece: Piece) -> bytes:
    """One label alone is a value on each line. Anything more is CSV."""
    guarded, has_header = 0, False
    if form == PARQUET:
        import pyarrow as pa

        from paceline.serving.output import as_table

        table, sink = as_table(piece), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write(table)
        content = bytes(sink.getvalue())
    elif form == JSON:
        lists = {name: [*map(_rounded, _values(each))] for name, each in piece.columns.items()}
        rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        content = json.dumps(rows if len(lists) > 1 else next(iter(lists.values()))).encode()
    else:
        has_header = len(piece.columns) > 1 or "embedding" in piece.columns
        columns = _flattened(piece.columns) if has_header else piece.columns
        cells, counts = zip(*(_cells(each, has_header) for each in columns.values()), strict=True)
        header = [json.dumps(",".join(map(csv_cell, map(as_text, columns))))] * has_header
        lines = [*header, *(map(",".join, zip(*cells, strict=True)) if has_header else cells[0]), ""]
        content, guarded = "\n".join(lines).encode(), sum(counts)
    return _COUNTS.pack(piece.rows, piece.skipped, guarded, has_header) + content


class PredictionWriter:
    def __init__(self, form: str) -> None:
        self._form, self._has_started = form, False
        self.rows = self.skipped = self.guarded = 0
        self.predictions: list[Any] = []  # Of JSON, which is printed as a whole.

    def write(self, pieces: Iterable[bytes], file: IO[bytes]) -> None:
        contents = self._counted(pieces)
        if self._form == PARQUET:
            import pyarrow as pa

            from paceline.serving.output import write_parquet

            write_parquet((pa.ipc.open_stream(each).read_all() for each in contents), file)
        for content in contents:
            if self._form == JSON:
                self.predictions += json.loads(content)
            else:
                file.write(encoded_for(file, content.decode()))

    def _counted(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for piece in pieces:
            rows, skipped, guarded, has_header = _COUNTS.unpack_from(piece)
            self.rows, self.skipped, self.guarded = self.rows + rows, self.skipped + skipped, self.guarded + guarded
            content = piece[_COUNTS.size :]
            if has_header:
                header, _, content = content.partition(b"\n")
                content = content if self._has_started else f"{json.loads(header)}\n".encode() + content
            self._has_started = True
            yield content


def _flattened(columns: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, each in columns.items():
        is_wide = isinstance(each, np.ndarray) and each.ndim > 1
        found |= {f"{name}_{at}": own for at, own in enumerate(each.T)} if is_wide else {name: each}
    return found


def _values(column: Any) -> list[Any]:
    if isinstance(column, np.ndarray):
        values: list[Any] = (column.reshape(len(column), -1) if column.ndim > 1 else column).tolist()
        return values
    import pyarrow as pa

    from paceline.data.kept import as_texts

    return column.to_pylist() if pa.types.is_integer(column.type) else as_texts(column)


def _cells(column: Any, is_csv: bool) -> tuple[list[str], int]:
    """Return a column's texts, and how many of them were guarded against a spreadsheet."""
    values, is_prediction = _values(column), isinstance(column, np.ndarray)
    if is_prediction and column.dtype.kind in "fiub":
        return [*map(_line, values)], 0
    texts = [("nan" if is_prediction else "") if each is None else str(each) for each in values]
    if is_prediction and column.ndim > 1:
        return [*map(_line, values)], 0
    if not _NOT_PLAIN.search("\0".join(texts)):
        return texts, 0
    guarded = [*map(as_text, texts)]
    return [*map(csv_cell, guarded)] if is_csv else guarded, sum(map(str.__ne__, guarded, texts))


def csv_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text


def _line(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:#.9g}"
    return ",".join(map(_line, value)) if isinstance(value, list) else as_text(str(value))


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return value if not isinstance(value, float) else float(_line(value)) if math.isfinite(value) else None
