"""All that scoring needs of a model, whether it comes from a checkpoint or an export."""

import hashlib
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.config.schema import Settings
from paceline.jobs import job_type
from paceline.ps.layout import AVERAGE, CONSTANT, VALUE, Part
from paceline.serving.mapped import MappedFile, Opener
from paceline.serving.sorted_table import SortedTable, TableRows
from paceline.serving.sorting import Sorter
from paceline.trainer import health
from paceline.trainer.checkpoints import Checkpoint


@dataclass(frozen=True)
class StoredModel:
    """It has no optimiser state. Its tensors are in memory, and its tables mapped. A table with no ids is left out."""

    settings: Settings
    features: dict[str, Any]
    step: int
    tensors: dict[str, Array]
    tables: dict[str, SortedTable]
    failure: str | None = None  # Why the run's model is of no use, if it is not.
    warnings: Sequence[str] = ()  # Why it is in doubt.
    given: dict[str, str] = field(default_factory=dict)  # The paths that `serve` was given: a `graph`, and a `job`.

    @classmethod
    def of(cls, checkpoint: Checkpoint, open_file: Opener = MappedFile) -> "StoredModel":
        deque(checkpoint.fetch(), 0)
        settings, features = replace(checkpoint.settings, device="cpu"), checkpoint.features
        shapes = job_type(settings.job).dense_shapes(settings, features)
        tensors: dict[str, Array] = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
        sorters: dict[str, Sorter] = {}
        averages: dict[str, Array] = {}
        for file_name, checksum in checkpoint.checksums.items():
            file = open_file(checkpoint.path / file_name, checksum)
            part = Part.from_arrays(file.arrays)
            tensors |= {name: array.copy() for (name, slot), array in part.whole.items() if slot in (VALUE, CONSTANT)}
            averages |= {name: array.copy() for (name, slot), array in part.whole.items() if slot == AVERAGE}
            for (name, offset), block in part.dense.items():
                tensors[name].reshape(-1)[offset : offset + block.shape[1]] = block[-1 if settings.has_average() else 0]
            for name, (ids, rows) in part.tables.items():
                if len(ids):
                    sorters.setdefault(name, Sorter(rows.shape[2])).add(TableRows(ids, rows[:, 0]))
            file.check()
        # By name, so that an export does not depend on the order of the parts.
        tables = {name: sorters[name].table() for name in sorted(sorters)}
        found = health.of_model(checkpoint.progress)
        return cls(
            settings, features, checkpoint.progress.step, tensors | averages, tables, found.failure, found.warnings
        )

    def table(self, name: str, dim: int) -> SortedTable:
        return self.tables.get(name, SortedTable(dim))

    def check(self) -> None:
        """Raise if a file that is mapped has been overwritten."""
        for table in self.tables.values():
            table.check()

    def digest(self) -> str:
        """Of the parameters. A table is hashed as if its ids were one array, and its rows another."""
        arrays = {f"tensors/{name}": (each.shape, [each]) for name, each in self.tensors.items()}
        for name, table in self.tables.items():
            arrays[f"ids/{name}"] = (len(table),), [each.ids for each in table.pieces]
            arrays[f"rows/{name}"] = (len(table), table.dim), [each.values for each in table.pieces]
        hashed = hashlib.sha256()
        for key, (shape, pieces) in sorted(arrays.items()):
            hashed.update(f"{key} {pieces[0].dtype.str} {shape}".encode())
            for piece in pieces:
                hashed.update(np.ascontiguousarray(piece).data)
        return hashed.hexdigest()
