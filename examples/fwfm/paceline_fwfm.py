"""A field-weighted factorisation machine (Pan et al., 2018), as a job that another package adds to paceline."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from paceline.plugins import EmbeddingJob, EmbeddingSettings, Inputs, Scope, Shape, kinds, setting


@dataclass(frozen=True, kw_only=True)
class FwfmSettings(EmbeddingSettings):
    pair_init: float = setting(0.1, kinds.positive, Scope.MODEL, "The first weight of each pair of fields.", flag="X")


class Fwfm(nn.Module):
    """A linear term, plus the dot product of each two fields' embeddings times a weight for that pair."""

    def __init__(self, shape: Shape, pair_init: float) -> None:
        super().__init__()
        self.fields = shape.fields
        self.linear = nn.Linear(shape.fields * shape.dim + shape.numbers, 1)
        self.pairs = nn.Parameter(torch.full((shape.fields, shape.fields), pair_init).triu(1))

    def forward(self, inputs: Inputs) -> Tensor:
        embedded = inputs.by_field(self.fields)
        products = embedded @ embedded.transpose(1, 2)
        joined = torch.cat([embedded.flatten(1), inputs.numbers], 1)
        return self.linear(inputs.dropout(joined, 0))[:, 0] + (products * self.pairs.triu(1)).sum((1, 2))


class FwfmJob(EmbeddingJob[FwfmSettings]):
    settings = FwfmSettings

    def module(self, settings: FwfmSettings, shape: Shape) -> nn.Module:
        return Fwfm(shape, settings.pair_init)
