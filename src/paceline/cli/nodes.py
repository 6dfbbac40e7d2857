"""A graph's predictions as CSV."""

import io
import re
from typing import IO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from paceline.arrays import Array
from paceline.cli.options import as_text, echo, encoded_for
from paceline.data.graph.matrix import chunks


def write_csv(found: dict[str, Array], file: IO[bytes]) -> None:
    count = len(found["node"])
    embeddings = found.get("embedding", np.empty((count, 0), np.float32))
    names = ["node", "prediction", "probability", *(f"embedding_{number}" for number in range(embeddings.shape[1]))]
    file.write(",".join(names).encode() + b"\n")
    guarded = 0
    for span in chunks(count, len(names)):
        numbers, text = [found["probability"][span], *embeddings[span].T], io.BytesIO()
        csv.write_csv(pa.table(numbers, names[2:]), text, csv.WriteOptions(include_header=False))
        nodes, labels = found["node"][span].tolist(), found["prediction"][span].astype(str).tolist()
        guarded += sum(as_text(each) != each for each in nodes + labels)
        rows = zip(map(_cell, nodes), map(_cell, labels), text.getvalue().decode().splitlines(), strict=True)
        file.write(encoded_for(file, "".join(",".join(row) + "\n" for row in rows)))
    if guarded:
        echo(f"Warning: {guarded:,} ids or labels look like formulas, and have a ' before them.", err=True)


def _cell(text: str) -> str:
    text = as_text(text)
    return '"' + text.replace('"', '""') + '"' if re.search(r'[",;\t\r\n]', text) else text
