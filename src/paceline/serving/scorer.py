"""What `Model` asks of each kind of model. Whatever a kind does not provide is refused, with the reason."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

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


@dataclass(frozen=True)
class Wanted:
    """What `predict` is to give for each row."""

    bad_rows: str = "error"
    keep: Sequence[str] = ()
    probabilities: bool = False
    top: int | None = None
    items: Sequence[str] = ()
    embeddings: bool = False


class Piece(NamedTuple):
    """The predictions of some rows, as numpy or Arrow arrays."""

    columns: dict[str, Any]
    rows: int
    skipped: int

    @classmethod
    def of(cls, predictions: dict[str, Array], kept: Mapping[str, Any] | None = None) -> "Piece":
        """A skipped row's first prediction is NaN or None. A kept column that is named like one gets a prefix."""
        first = next(iter(predictions.values()))
        first = first.reshape(len(first), -1)[:, 0] if len(first) else first
        skipped = sum(each is None for each in first) if first.dtype == object else np.count_nonzero(first != first)
        own = {f"true_{name}" if name in predictions else name: each for name, each in (kept or {}).items()}
        return cls(own | predictions, len(first), int(skipped))


class Pieces(NamedTuple):
    """Predictions that can be computed in any order, and by any process. The piece after the last has no rows."""

    total: int
    compute: Callable[[int], Piece]


class Scorer:
    """It keeps the tensors. Tables are for each kind to hold in its own way."""

    predicts_nodes = False  # Whether `predict` writes what `predict_nodes` gives, and not one value a line.
    numbers_rows = False  # Whether its predictions say which row of all they are for.

    def __init__(self, stored: StoredModel) -> None:
        self.settings, self.features, self.step = stored.settings, stored.features, stored.step
        self._tensors = stored.tensors

    def use_job(self, job: object) -> None:
        raise InputError(f"This is a {self.settings.job} model, which needs no job of yours. Leave that out.")

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        raise NotImplementedError

    def predict_columns(self, data: Data, bad_rows: str, probabilities: bool) -> Iterator[dict[str, Array]]:
        """Yield a column for each label and, with `probabilities`, one named LABEL=CLASS for each class."""
        if probabilities:
            raise InputError(f"--probabilities does not apply to a {self.settings.job} model. Leave it out.")
        return ({"prediction": each} for each in self.predict_batches(data, bad_rows))

    def predict_pieces(self, data: Data, wanted: Wanted) -> Iterator[Piece]:
        for flag in (name for name in ("keep", "top", "items", "embeddings") if getattr(wanted, name)):
            raise InputError(f"--{flag} does not apply to a {self.settings.job} model. Leave it out.")
        return map(Piece.of, self.predict_columns(data, wanted.bad_rows, wanted.probabilities))

    def pieces(self, data: Data, wanted: Wanted, threads: int | None = None) -> AbstractContextManager[Pieces]:
        raise InputError(f"A {self.settings.job} model scores in one process. Leave --workers and --on out.")

    def evaluate_by(self, data: Data, bad_rows: str, negative_rate: float, column: str) -> dict[str, Any]:
        raise InputError(f"--by does not apply to a {self.settings.job} model. Leave it out.")

    def explain(self, data: Data, bad_rows: str, rows: int, top: int) -> dict[str, Any]:
        raise InputError(f"explain does not take a {self.settings.job} model.")

    def onnx_inputs(self, data: Data) -> dict[str, Array]:
        raise InputError(f"This is a {self.settings.job} model, which has no ONNX export.")

    def item_vectors(self, items: Sequence[str]) -> dict[str, Array]:
        raise InputError(f"This is a {self.settings.job} model, and only one for retrieval has items.")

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
