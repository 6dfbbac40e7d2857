"""The definition of the two towers and their loss. `compiled.py` computes the same without PyTorch."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline.arrays import Floats, Indices, on_host
from paceline.gpu import upload
from paceline.metrics.retrieval import LOSS, PLACE
from paceline.models.layers.dropout import Dropout
from paceline.models.layers.modules import MLP, bind, for_summing
from paceline.models.retrieval.batch import ITEM, QUERY, PairBatch
from paceline.models.retrieval.compiled import LEAST_LENGTH
from paceline.models.retrieval.settings import RetrievalSettings
from paceline.models.rows.autograd import Inputs, RowTensors
from paceline.models.rows.fields import TABLE, FieldBatch
from paceline.ps.layout import Values
from paceline.trainer.batch import Gradient, RowGradients


class TowersModule(nn.Module):
    """`sizes` are each tower's fields and numbers."""

    def __init__(self, settings: RetrievalSettings, sizes: dict[str, tuple[int, int]]) -> None:
        super().__init__()
        self._sizes, self._temperature = sizes, settings.temperature
        for tower, (fields, numbers) in sizes.items():
            self.add_module(
                tower, MLP([fields * settings.embedding_dim + numbers, *settings.hidden, settings.vector_dim])
            )

    def forward(self, inputs: Inputs, tower: str = QUERY) -> Tensor:
        """Return the vectors, so that a query's times an item's is their score."""
        joined = torch.cat([inputs.by_field(self._sizes[tower][0]).flatten(1), inputs.numbers], 1)
        vectors = functional.normalize(self.get_submodule(tower)(joined, inputs.dropout), eps=LEAST_LENGTH)
        return vectors / self._temperature if tower == QUERY else vectors


class AutogradTowers:
    """The module, bound to one step's parameters."""

    def __init__(
        self,
        module: nn.Module,
        settings: RetrievalSettings,
        device: str,
        values: Values,
        dropout: Callable[[Indices], Dropout | None],
    ) -> None:
        self._module, self._l2, self._device, self._dropout = module, settings.embedding_l2, device, dropout
        self._table_rows, self._parameters = upload(values.rows[TABLE], device), bind(module, values.dense, device)

    def logits(self, batch: FieldBatch, rows: slice) -> Floats:
        with torch.no_grad():
            return on_host(self._module(self._inputs(batch, rows)[0]))

    def item_vectors(self, batch: FieldBatch) -> Floats:
        with torch.no_grad():
            return on_host(self._module(self._inputs(batch, slice(0, len(batch)))[0], ITEM))

    def gradients(self, batch: PairBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        queries, own = self._inputs(batch, rows, self._dropout(batch.positions[rows]))
        items, of_items = self._inputs(batch.items, slice(0, len(batch.items)))
        answers, corrections = upload(batch.answers[rows], self._device), upload(batch.corrections, self._device)
        with torch.enable_grad():
            leaves = [
                queries.embeddings.requires_grad_(),
                items.embeddings.requires_grad_(),
                *self._parameters.values(),
            ]
            scores = self._module(queries) @ self._module(items, ITEM).T - corrections
            totals = losses = functional.cross_entropy(scores, answers, reduction="none")
            if self._l2:
                norms = [each.sum_by_row(each.embeddings.square().sum(1)) for each in (queries, items)]
                totals = losses + self._l2 / 2 * (norms[0] + norms[1][answers])
            grads = torch.autograd.grad(totals @ own.weights, leaves, materialize_grads=True)
        logits[rows, LOSS], logits[rows, PLACE] = on_host(losses), 0
        yield (
            TABLE,
            RowGradients(for_summing(torch.cat([own.places, of_items.places])), for_summing(torch.cat(grads[:2]))),
        )
        yield from zip(self._parameters, map(for_summing, grads[2:]), strict=True)

    def _inputs(self, batch: Any, rows: slice, dropout: Dropout | None = None) -> tuple[Inputs, RowTensors]:
        tensors = RowTensors.of(batch, rows, self._device)
        features = self._table_rows.index_select(0, tensors.places), tensors.values, tensors.rows, tensors.fields
        return Inputs(len(tensors.numbers), *features, tensors.numbers, dropout), tensors
