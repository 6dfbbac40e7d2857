"""A graph's predictions as CSV or Parquet."""

import io
from itertools import groupby
from typing import IO

import pyarrow as pa
from pyarrow import csv

from paceline.arrays import Array
from paceline.cli.options import as_text, echo, encoded_for
from paceline.cli.predictions import csv_cell
from paceline.data.graph.matrix import chunks
from paceline.serving.output import as_table, write_parquet
from paceline.serving.scorer import Piece


def write_nodes(found: dict[str, Array], file: IO[bytes], as_parquet: bool) -> None:
    if as_parquet:
        write_parquet([as_table(Piece(found, len(found["node"]), 0))], file)
    else:
        _write_csv(found, file)


def _write_csv(found: dict[str, Array], file: IO[bytes]) -> None:
    """An `embedding` becomes a column for each of its dimensions."""
    columns = {name: each for name, each in found.items() if each.ndim == 1}
    if "embedding" in found:
        columns |= {f"embedding_{number}": each for number, each in enumerate(found["embedding"].T)}
    file.write(encoded_for(file, ",".join(csv_cell(as_text(name)) for name in columns) + "\n"))
    guarded = 0
    for span in chunks(len(found["node"]), len(columns)):
        cells = []
        for is_float, group in groupby((each[span] for each in columns.values()), lambda each: each.dtype.kind == "f"):
            if is_float:
                cells.append(_lines_of([*group]))
                continue
            for texts in ([*map(str, each.tolist())] for each in group):
                written = {text: csv_cell(as_text(text)) for text in set(texts)}
                formulas = {text for text in written if as_text(text) != text}
                guarded += sum(text in formulas for text in texts) if formulas else 0
                cells.append([written[text] for text in texts])
        file.write(encoded_for(file, "".join(",".join(row) + "\n" for row in zip(*cells, strict=True))))
    if guarded:
        echo(f"Warning: {guarded:,} ids or labels look like formulas, and have a ' before them.", err=True)


def _lines_of(numbers: list[Array]) -> list[str]:
    text, names = io.BytesIO(), [*map(str, range(len(numbers)))]
    csv.write_csv(pa.table(numbers, names), text, csv.WriteOptions(include_header=False))
    return text.getvalue().decode().splitlines()
