"""Two towers, which map a query and an item to vectors of length 1. Their product over a temperature is the score.

The negatives of a row are the other items of the whole global batch. Each worker reads all of those and computes their
vectors, so a slice's gradient needs nothing from the other workers, and the slices add up as any job's do.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Floats, Ids
from paceline.data.lines import Lines
from paceline.data.reading import columns_of
from paceline.data.records import Records
from paceline.data.sparse import SparseRows, taken
from paceline.kernels.keyed import centred_array, key_for
from paceline.metrics.retrieval import OUTPUTS, Retrieval
from paceline.models.layers import mlp
from paceline.models.layers.choice import make_kernel
from paceline.models.retrieval.batch import ITEM, QUERY, PairBatch, Towers
from paceline.models.retrieval.catalogue import Catalogue, ItemParser
from paceline.models.retrieval.compiled import TowerNetwork
from paceline.models.retrieval.settings import RetrievalSettings
from paceline.models.rows import pretrained
from paceline.models.rows.axes import Axes, NamedAxis, Tensors, layers, named_axes, shape_of
from paceline.models.rows.embedding_job import embedding_spec
from paceline.models.rows.fields import FieldBatch, FieldReader
from paceline.models.rows.model import RowModel
from paceline.ps.layout import Part, Values
from paceline.ps.ledger import Slice

if TYPE_CHECKING:
    from torch import nn

_FIRST_BIAS = np.float32(0.003)


def tower_features(features: dict[str, Any], tower: str) -> dict[str, Any]:
    """Return the features of a model that reads only one tower's columns."""
    columns = columns_of(features)
    assert columns is not None
    own = columns.only(features[tower])
    places = [columns.number_names().index(each) for each in own.number_names()]
    scaling = {kind: [values[at] for at in places] for kind, values in features["scaling"].items()}
    return features | {"columns": own.stored(), "scaling": scaling}


class TwoTowers(RowModel):
    settings: RetrievalSettings
    rows_per_thread = 128

    def __init__(self, settings: RetrievalSettings, features: dict[str, Any], device: str) -> None:
        super().__init__(settings, features, device)
        self.readers = {tower: FieldReader(settings, tower_features(features, tower)) for tower in (QUERY, ITEM)}
        items = columns_of(tower_features(features, ITEM))
        assert items is not None
        self.parser = self.readers[QUERY].parser
        self.item_parser = ItemParser(items, features[ITEM][0], settings.embed_numbers)
        self.retrieval, self.outputs, self.logits_shape = Retrieval(settings.at), settings.vector_dim, (OUTPUTS,)
        self.dropout, self.table_l2 = settings.dropout, settings.embedding_l2
        dense = {name: shape_of(axes) for name, axes in self._tensors().items()}
        self.spec = embedding_spec(settings, features, dense, settings.embedding_dim)

    def _tensors(self) -> Tensors:
        settings, found = self.settings, Tensors()
        for tower, reader in self.readers.items():
            found |= layers(
                tower, NamedAxis(reader.input_names(settings.embedding_dim)), *settings.hidden, settings.vector_dim
            )
        return found

    def axes(self) -> dict[str, Axes]:
        return {name: named_axes(axes) for name, axes in self._tensors().items()}

    def initial_values(self) -> dict[str, Floats]:
        """The last biases are not zero, or a row with only empty lists would have a vector with no direction."""
        values = mlp.initial_values(self.settings.seed, self.spec.dense)
        for name in (f"{tower}.{len(self.settings.hidden)}.bias" for tower in self.readers):
            values[name] = _FIRST_BIAS * centred_array(key_for(self.settings.seed, "dense", name), self.outputs)
        return values

    def initial_rows(self, earlier: dict[str, Any] | None = None) -> Iterator[Part]:
        return pretrained.parts(self.settings, self.features, self.settings.embedding_dim, earlier)

    @cached_property
    def input_features(self) -> dict[str, Any]:
        return tower_features(self.features, QUERY)

    def input_sizes(self) -> tuple[int, int]:
        return self.readers[QUERY].fields, self.readers[QUERY].numbers

    def module(self) -> "nn.Module":
        from paceline.models.retrieval.module import TowersModule

        return TowersModule(self.settings, {tower: (each.fields, each.numbers) for tower, each in self.readers.items()})

    def batch_of(self, rows: SparseRows) -> FieldBatch:
        """Return queries alone."""
        return self.readers[QUERY].batch_of(rows)

    def labelled(self, records: Records, lines: Lines, skip_bad: bool) -> tuple[FieldBatch, Ids]:
        """Return the good rows' queries, and each one's item."""
        queries, answers = self._queries(records, lines, 0, *self.item_parser(records, lines, skip_bad), skip_bad)
        return self.batch_of(queries), answers

    def pairs(self, records: Records, whole: Lines, piece: Slice, catalogue: Catalogue, skip_bad: bool) -> PairBatch:
        """Return a slice's queries, with the distinct items of the whole batch."""
        rows, keys = self.item_parser(records, whole, skip_bad)
        own = whole.take(slice(piece.start, piece.stop))
        queries, answers = self._queries(records, own, piece.start, rows, keys, skip_bad)
        found, firsts = np.unique(keys, return_index=True)
        corrections = np.zeros(len(found), np.float32)
        if self.settings.correct_popularity:  # The logarithm of the chance that a batch holds the item.
            shares = catalogue.shares[catalogue.places(found)].astype(np.float64).clip(1e-12, 1 - 1e-12)
            corrections[:] = np.log(-np.expm1(len(whole) * np.log1p(-shares)))
        batches = self.batch_of(queries), self.readers[ITEM].batch_of(taken(rows, firsts))
        return PairBatch.of(*batches, found.searchsorted(answers), corrections)

    def _queries(
        self, records: Records, lines: Lines, first: int, items: SparseRows, keys: Ids, skip_bad: bool
    ) -> tuple[SparseRows, Ids]:
        """The lines start at position `first` among those of the items."""
        rows = self.parser(records, lines, need_labels=True, skip_bad=skip_bad)
        if not (has_item := np.isin(rows.positions + first, items.positions)).all():
            rows = taken(rows, np.flatnonzero(has_item))
        return replace(rows, labels=np.ones(len(rows), np.float32)), keys[
            items.positions.searchsorted(rows.positions + first)
        ]

    def network(self, values: Values, piece: Slice | None = None) -> Towers:
        dropout = partial(self.dropout_for, piece)
        if self.device != "cpu" or (piece is not None and self.settings.kernel == "autograd"):
            from paceline.models.retrieval.module import AutogradTowers

            return AutogradTowers(self.definition.module, self.settings, self.device, values, dropout)
        fields = {tower: each.fields for tower, each in self.readers.items()}
        return TowerNetwork(self.settings, fields, make_kernel("native"), values, dropout)
