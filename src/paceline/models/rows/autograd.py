"""Computing a `RowModel` from its PyTorch module. The compiled fast paths are tested against this."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from paceline.arrays import Floats, Indices, on_host
from paceline.errors import InputError
from paceline.gpu import upload
from paceline.models.layers.dropout import Dropout
from paceline.models.layers.modules import bind, dropped, for_summing, in_precision
from paceline.models.pytorch.user_code import user_code
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.trainer.batch import Gradient, RowGradients

if TYPE_CHECKING:
    from paceline.models.rows.model import RowModel


@dataclass(frozen=True)
class Inputs:
    """What a module is given. A feature is one category of one row, or one item of a list."""

    size: int  # the number of rows
    embeddings: Tensor  # [features, dim]: each feature's row of the table
    values: Tensor  # [features]: 1, unless the files give another weight
    rows: Tensor  # [features]: the row that each belongs to
    fields: Tensor  # [features]: the column that each came from
    numbers: Tensor  # [rows, numbers]: the numeric columns, scaled
    _dropout: Dropout | None = None

    def sum_by_row(self, terms: Tensor) -> Tensor:
        """Add up a tensor that has an entry for each feature."""
        return self._summed(self.size, self.rows, terms)

    def by_field(self, fields: int) -> Tensor:
        """Return [rows, fields, dim]: in each field, the sum of its features' values times their embeddings."""
        terms = self.embeddings * self.values[:, None]
        return self._summed(self.size * fields, self.rows * fields + self.fields, terms).view(self.size, fields, -1)

    def dropout(self, hidden: Tensor, layer: int) -> Tensor:
        """Apply --dropout to [rows, width]. Its draws depend on the row and the layer, and not on the cluster."""
        return self._dropout_at(hidden, layer, self._dropout.rate if self._dropout else 0)

    def _dropout_at(self, hidden: Tensor, layer: int, rate: float) -> Tensor:
        if self._dropout is None or not rate:
            return hidden
        return dropped(hidden, self._dropout.rows, self._dropout.key_of(layer), rate)

    def _summed(self, size: int, places: Tensor, terms: Tensor) -> Tensor:
        return terms.new_zeros((size, *terms.shape[1:])).index_add(0, places, terms)


class ModelDefinition:
    """A model's module, built once with the run's seed."""

    def __init__(self, model: "RowModel") -> None:
        torch.set_num_threads(1)  # The worker's own threads share out the rows.
        with torch.random.fork_rng([]), user_code():
            torch.default_generator.manual_seed(model.settings.seed)
            self.model, self.module = model, model.module()
        _check(self.module, model.has_own_layers)
        self._initial = {name: on_host(each.detach()).copy() for name, each in self.module.named_parameters()}
        self.module.to(model.device)

    def initial_values(self) -> dict[str, Floats]:
        return {name: each.copy() for name, each in self._initial.items()}

    def at(self, values: Values, piece: Slice | None) -> "AutogradNetwork":
        return AutogradNetwork(self, values, piece)


class RowTensors(NamedTuple):
    """Some rows of a batch, on the device."""

    places: Tensor
    values: Tensor
    rows: Tensor
    fields: Tensor
    numbers: Tensor
    labels: Tensor
    weights: Tensor

    @classmethod
    def of(cls, batch: Any, rows: slice, device: str) -> "RowTensors":
        offsets = batch.offsets[rows.start : rows.stop + 1]
        features, size = slice(offsets[0], offsets[-1]), len(offsets) - 1
        owners = np.repeat(np.arange(size, dtype=np.int32), np.diff(offsets))
        # The linear model's rows have no fields, and its numbers are features.
        fields = batch.fields[features] if hasattr(batch, "fields") else np.zeros_like(owners)
        numbers = batch.numbers[rows] if hasattr(batch, "numbers") else np.empty((size, 0), np.float32)
        places, of_rows, of_fields = (upload(each, device).long() for each in (batch.places[features], owners, fields))
        floats = batch.values[features], numbers, batch.labels[rows], batch.every_weight()[rows]
        values, *of_each_row = (upload(each, device) for each in floats)
        return cls(places, values, of_rows, of_fields, *of_each_row)


def send_ahead(batch: Any, pieces: list[slice], device: str) -> None:
    """Start copying a batch to the GPU, from the thread that has parsed it."""
    batch.sent.update({rows.start: RowTensors.of(batch, rows, device) for rows in pieces})


class AutogradNetwork:
    """The module, bound to one step's parameters. It is the `RowNetwork` of a GPU, and of a model with no fast path."""

    def __init__(self, definition: ModelDefinition, values: Values, piece: Slice | None) -> None:
        self._model, self._module, self._piece = definition.model, definition.module, piece
        ((self._table, table_rows),) = values.rows.items()
        self._table_rows = upload(table_rows, self._model.device)
        self._parameters = bind(self._module, values.dense, self._model.device)

    def logits(self, batch: Any, rows: slice) -> Floats:
        with torch.no_grad():
            tensors = RowTensors.of(batch, rows, self._model.device)
            return on_host(self._forward(self._inputs(tensors, batch.positions[rows])))

    def gradients(self, batch: Any, rows: slice, logits: Floats) -> Iterator[tuple[str, Gradient]]:
        model = self._model
        tensors = batch.sent.get(rows.start) or RowTensors.of(batch, rows, model.device)
        inputs, weights = self._inputs(tensors, batch.positions[rows]), tensors.weights
        with torch.enable_grad():
            inputs.embeddings.requires_grad_()
            with in_precision(model.device, model.precision):
                outputs = self._forward(inputs)
            total, _ = model.objective.loss(outputs, tensors.labels, weights)
            if model.table_l2:  # It is a part of each row's loss, so that it is the same under any slicing.
                total = total + model.table_l2 / 2 * weights[inputs.rows] @ inputs.embeddings.square().sum(1)
        leaves = [inputs.embeddings, *self._parameters.values()]
        of_table, *dense = torch.autograd.grad(total, leaves, materialize_grads=True)
        logits[rows] = on_host(outputs)
        yield self._table, RowGradients(for_summing(tensors.places), for_summing(of_table))
        yield from zip(self._parameters, map(for_summing, dense), strict=True)

    def _forward(self, inputs: Inputs) -> Tensor:
        with user_code():
            logits: Tensor = self._module(inputs)
        wanted, outputs = (inputs.size, *self._model.logits_shape), self._model.outputs
        if not isinstance(logits, Tensor) or logits.shape not in (wanted, (inputs.size, outputs)):
            found = f"the shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"The job's module returned {found} for {inputs.size} rows, which the {self._model.objective.name} "
                f"objective cannot take. Return {'one logit' if outputs == 1 else 'shape.outputs logits'} for each row."
            )
        return logits.reshape(wanted)

    def _inputs(self, tensors: RowTensors, positions: Indices) -> Inputs:
        embeddings = self._table_rows.index_select(0, tensors.places)
        dropout = self._model.dropout_for(self._piece, positions)
        return Inputs(
            len(positions), embeddings, tensors.values, tensors.rows, tensors.fields, tensors.numbers, dropout
        )


def _check(module: nn.Module, may_have_buffers: bool) -> None:
    """Refuse what would make the model depend on the cluster, or would not be saved."""
    for name, _ in () if may_have_buffers else module.named_buffers():
        raise InputError(f"The job's module has the buffer {name}, but only parameters are kept. Remove it.")
    for name, each in module.named_parameters():
        if each.dtype != torch.float32 or not each.requires_grad:
            raise InputError(f"The job's parameter {name} must be float32, and must require a gradient.")
    for name, layer in module.named_modules():
        if "Dropout" in type(layer).__name__ and not hasattr(layer, "keyed"):
            raise InputError(f"The job's {name} would draw differently on each cluster. Use inputs.dropout instead.")
