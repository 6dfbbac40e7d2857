"""What `Model` asks of each kind of model. Whatever a kind does not provide is refused, with the reason."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from paceline.arrays import Array
from paceline.config.sources import read_values
from paceline.data.memory_tables import TableNames
from paceline.errors import InputError
from paceline.serving.stored import StoredModel

PathLike = str | os.PathLike[str]


class Frame(Protocol):
    """A pandas, Polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Data = PathLike | Frame | Mapping[str, Any] | Sequence[PathLike | Frame] | Sequence[Mapping[str, Any]]


def paths_of(data: Data, tables: TableNames | None = None) -> tuple[str, ...]:
    """Given names for them, tables and records in memory will do too."""
    return tuple(read_values({"data": data if tables is None else tables.of(data, "data")})["data"])


class Scorer:
    """It keeps the tensors. Tables are for each kind to hold in its own way."""

    predicts_nodes = False  # Whether `predict` writes what `predict_nodes` gives, and not one value a line.

    def __init__(self, stored: StoredModel) -> None:
        self.settings, self.features, self.step = stored.settings, stored.features, stored.step
        self._tensors = stored.tensors

    def use_job(self, job: object) -> None:
        raise InputError(f"This is a {self.settings.job} model, which needs no job of yours. Leave that out.")

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        raise NotImplementedError

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        raise NotImplementedError

    def evaluate_split(self, data: Data, split: str) -> dict[str, Any]:
        raise InputError(f"This is a {self.settings.job} model, and only a graph has splits. Leave it out.")

    def predict_nodes(self, data: Data, embeddings: bool) -> dict[str, Array]:
        raise InputError(f"This is a {self.settings.job} model, and only a graph's has nodes and their embeddings.")

    def pair_batches(self, data: Data, pairs: Data, bad_rows: str) -> Iterator[Array]:
        raise InputError(f"This is a {self.settings.job} model, and only one of a graph's links scores pairs.")

    def nearest_nodes(self, data: Data, top: int) -> dict[str, Array]:
        raise InputError(f"This is a {self.settings.job} model, and only a graph's has nodes.")

    def arrays(self) -> dict[str, Array]:
        return {name: each.copy() for name, each in sorted(self._tensors.items())}

    def state_dict(self) -> dict[str, Any]:
        raise InputError(f"This is a {self.settings.job} model, which has no module. Use arrays().")

    def inputs(self, data: Data) -> Array:
        raise InputError(f"This is a {self.settings.job} model, and only a federated one gives its inputs.")
