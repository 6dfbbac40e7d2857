"""A model in one scratch file, which several processes map, so that its tables are in memory once.

The file has no name, so nobody can overwrite it, and it is still there for a process that starts after the export
has gone. It is written whatever the model came from: a run, a chain of deltas or a bucket.
"""

import json
import mmap
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import IO

import numpy as np

from paceline.arrays import Array
from paceline.config.sources import build_stored
from paceline.serving import scratch, tensor_files
from paceline.serving.served import ServedModel
from paceline.serving.sorted_table import SortedTable, TableRows
from paceline.serving.stored import StoredModel


def write(stored: StoredModel, model: str | None) -> IO[bytes]:
    about = {"settings": stored.settings.stored(), "features": stored.features, "step": stored.step, "model": model}
    about |= {"shapes": {name: each.shape for name, each in stored.tensors.items()}, "tables": list(stored.tables)}
    about["given"] = stored.given
    arrays: dict[str, Sequence[Array]] = {"about": [np.frombuffer(json.dumps(about).encode(), np.uint8)]}
    arrays |= {f"tensors/{name}": [each.reshape(-1)] for name, each in stored.tensors.items()}
    for name, table in stored.tables.items():
        arrays[f"ids/{name}"], arrays[f"rows/{name}"] = zip(*table.pieces, strict=True)
    widest_first = dict(sorted(arrays.items(), key=lambda each: -each[1][0].itemsize))
    with scratch.explaining_failure(), ExitStack() as on_failure:
        file = on_failure.enter_context(scratch.new_file())
        stored.check()
        file.writelines(tensor_files.buffers(widest_first))
        file.flush()
        stored.check()
        on_failure.pop_all()
    return file


def mapped(descriptor: int) -> ServedModel:
    arrays = tensor_files.views(np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ), np.uint8))
    about = json.loads(arrays["about"].tobytes())
    tensors = {name: arrays[f"tensors/{name}"].reshape(shape).copy() for name, shape in about["shapes"].items()}
    rows = {name: TableRows(arrays[f"ids/{name}"], arrays[f"rows/{name}"]) for name in about["tables"]}
    tables = {name: SortedTable(each.values.shape[1], [each]) for name, each in rows.items()}
    stored = StoredModel(build_stored(about["settings"], ""), about["features"], about["step"], tensors, tables)
    return ServedModel.of(replace(stored, given=about["given"]), about["model"])
