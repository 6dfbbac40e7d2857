"""A click model whose network is the user's MODEL.py. Training runs that file, and scoring only its stored graph."""

import base64
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from paceline.arrays import Floats
from paceline.errors import InputError
from paceline.models.ctr.settings import CtrSettings
from paceline.models.layers import traced
from paceline.models.layers.mlp import FixedValues
from paceline.models.layers.pooling import pooled
from paceline.models.rows.embedding_job import EmbeddingModel, Shape
from paceline.models.rows.fields import TABLE, FieldBatch
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.trainer.batch import Gradient, RowNetwork


class OwnModel(EmbeddingModel):
    settings: CtrSettings
    has_own_layers = True

    @property
    def precision(self) -> str:
        return self.settings.precision

    @cached_property
    def graph(self) -> dict[str, Any] | None:
        """Return the stored graph, unless --from has changed the shape for which it was made."""
        stored: dict[str, Any] | None = self.features.get("graph")
        return stored if stored and stored["shape"] == [*self.shape, self.shape.outputs] else None

    def dense_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: tuple(shape) for name, shape in self.graph["tensors"]} if self.graph else super().dense_shapes()

    def stored_network(self, dense: Mapping[str, Floats]) -> Any:
        """Return the ONNX model from the embeddings and the numbers to the logits."""
        assert self.graph is not None
        return traced.with_values(base64.b64decode(self.graph["onnx"]), [dense[name] for name in self.spec.dense])

    def network(self, values: Values, piece: Slice | None = None) -> RowNetwork:
        if not isinstance(values.dense, FixedValues):
            return super().network(values, piece)
        if (key := (OwnModel, "")) not in values.dense.layers:
            try:
                values.dense.layers[key] = [traced.Session(self.stored_network(values.dense))]
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"The model's graph cannot be loaded: {error}. Export it again.") from None
        return StoredNetwork(values.dense.layers[key][0], self.shape, self.logits_shape, values.rows[TABLE])


class StoredNetwork:
    def __init__(self, session: traced.Session, shape: Shape, logits_shape: tuple[int, ...], rows: Floats) -> None:
        self._session, self._shape, self._logits_shape, self._embeddings = session, shape, logits_shape, rows

    def logits(self, batch: FieldBatch, rows: slice) -> Floats:
        (fields, dim, _), numbers = self._shape, batch.numbers[rows]
        features = batch.offsets[rows.start : rows.stop + 1], batch.places, batch.fields, batch.values
        embedded = pooled(features, self._embeddings, fields, dim, numbers[:, :0].copy())
        return self._session([embedded.reshape(-1, fields, dim), numbers])[0].reshape(-1, *self._logits_shape)

    def gradients(self, batch: FieldBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        raise AssertionError("a stored graph only scores")
