"""The definition of the click models. `compiled.py` computes the same without PyTorch."""

import torch
from torch import Tensor, nn

from paceline.models.ctr.settings import CtrSettings
from paceline.models.layers.modules import MLP, in_float32
from paceline.models.rows.autograd import Inputs
from paceline.models.rows.embedding_job import Shape


class ClickModule(nn.Module):
    """An MLP over the embeddings and numbers. DeepFM adds a factorisation machine, and DCNv2 a cross network."""

    def __init__(self, settings: CtrSettings, shape: Shape) -> None:
        super().__init__()
        self._kind, self._shape, width = settings.model, shape, shape.fields * shape.dim + shape.numbers
        self.layers = MLP([width, *settings.hidden, 1])
        if settings.model == "dcn":
            self.cross = nn.ModuleList(nn.Linear(width, each) for each in [*[width] * settings.cross_layers, 1])

    def forward(self, inputs: Inputs) -> Tensor:
        embedded = inputs.by_field(self._shape.fields)[:, :, : self._shape.dim]
        joined = torch.cat([embedded.flatten(1), inputs.numbers], 1)
        logits: Tensor = self.layers(joined, inputs.dropout)[:, 0]
        if self._kind == "deepfm":
            return logits + _factorisation_machine(inputs)
        return logits + self._cross_network(joined) if self._kind == "dcn" else logits

    def _cross_network(self, first: Tensor) -> Tensor:
        *layers, last = self.cross
        values = first
        for layer in layers:
            values = first * layer(values) + values
        return in_float32(last, values)[:, 0]


def _factorisation_machine(inputs: Inputs) -> Tensor:
    """Σ wᵢxᵢ + Σᵢ<ⱼ ⟨vᵢ, vⱼ⟩ xᵢxⱼ, where an id's row of the table is v and then w."""
    terms = inputs.embeddings * inputs.values[:, None]
    factors, linear = terms[:, :-1], terms[:, -1]
    pairs = inputs.sum_by_row(factors).square() - inputs.sum_by_row(factors.square())
    return inputs.sum_by_row(linear) + pairs.sum(1) / 2
