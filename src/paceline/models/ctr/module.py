"""The definition of the click models. `compiled.py` computes the same without PyTorch."""

from typing import cast

import torch
from torch import Tensor, nn

from paceline.models.ctr.attention import ATTENTION_WIDTH
from paceline.models.ctr.settings import CtrSettings
from paceline.models.ctr.wiring import Wiring
from paceline.models.layers.modules import MLP, in_float32
from paceline.models.rows.autograd import Inputs
from paceline.models.rows.embedding_job import Shape


class ClickModule(nn.Module):
    """An MLP over the embeddings and numbers. DeepFM adds a factorisation machine, DCNv2 a cross network, and DIN more
    inputs. MMoE has several MLPs, which each label mixes in its own way."""

    def __init__(self, settings: CtrSettings, shape: Shape, wiring: Wiring) -> None:
        super().__init__()
        self._kind, self._shape, self._wiring = settings.model, shape, wiring
        width, hidden = shape.fields * shape.dim + shape.numbers, settings.hidden
        if settings.model == "mmoe":
            self.experts = nn.ModuleList(MLP([width, *hidden]) for _ in range(settings.experts))
            self.gates = nn.ModuleDict({str(key): MLP([width, settings.experts]) for key, _ in wiring.heads})
            self.heads = nn.ModuleDict({str(key): MLP([hidden[-1], outputs]) for key, outputs in wiring.heads})
            return
        attended = wiring.sequences if settings.model == "din" else ()
        self.layers = MLP([width + 2 * shape.dim * len(attended), *hidden, shape.outputs])
        self.attention = nn.ModuleDict({name: MLP([3 * shape.dim + 1, ATTENTION_WIDTH, 1]) for *_, name in attended})
        if settings.model == "dcn":
            self.cross = nn.ModuleList(
                nn.Linear(width, each) for each in [*[width] * settings.cross_layers, shape.outputs]
            )
        if settings.model == "deepfm" and wiring.has_targets:
            self.gains = nn.Parameter(torch.zeros(shape.outputs))

    def forward(self, inputs: Inputs) -> Tensor:
        """Return [rows, outputs]."""
        embedded = inputs.by_field(self._shape.fields)[:, :, : self._shape.dim]
        joined = torch.cat([embedded.flatten(1), inputs.numbers], 1)
        if self._kind == "mmoe":
            return self._mixture(joined, inputs)
        if self._kind == "din":
            attended = [
                self._attended(inputs, field, embedded[:, item], name) for field, item, name in self._wiring.sequences
            ]
            joined = torch.cat([joined, *attended], 1)
        logits: Tensor = self.layers(joined, inputs.dropout)
        if self._kind == "deepfm":
            return logits + self._factorisation_machine(inputs)[:, None] * (1 + getattr(self, "gains", 0))
        return logits + self._cross_network(joined) if self._kind == "dcn" else logits

    def _cross_network(self, first: Tensor) -> Tensor:
        *layers, last = self.cross
        values = first
        for layer in layers:
            values = first * layer(values) + values
        return in_float32(last, values)

    def _factorisation_machine(self, inputs: Inputs) -> Tensor:
        """Σ wᵢxᵢ + Σᵢ<ⱼ ⟨vᵢ, vⱼ⟩ xᵢxⱼ, where an id's row of the table is v and then w."""
        values = inputs.values
        for field in self._wiring.added_fields:
            values = values * (inputs.fields != field)
        terms = inputs.embeddings * values[:, None]
        factors, linear = terms[:, :-1], terms[:, -1]
        pairs = inputs.sum_by_row(factors).square() - inputs.sum_by_row(factors.square())
        return inputs.sum_by_row(linear) + pairs.sum(1) / 2

    def _attended(self, inputs: Inputs, field: int, item: Tensor, name: str) -> Tensor:
        """Other fields' features are scored too, and count for nothing, so that no shape depends on the data."""
        is_own, vectors, targets = (inputs.fields == field).long(), inputs.embeddings, item[inputs.rows]
        counts = inputs.sum_by_row(is_own)
        from_end = counts.cumsum(0)[inputs.rows] - is_own.cumsum(0) + 1
        scores = self.attention[name](
            torch.cat([vectors, targets, vectors * targets, 1 / from_end[:, None].float()], 1)
        )
        sums = inputs.sum_by_row(scores * is_own[:, None] * vectors) / counts.float().clamp(min=1).sqrt()[:, None]
        return torch.cat([sums, sums * item], 1)

    def _mixture(self, joined: Tensor, inputs: Inputs) -> Tensor:
        outputs = []
        for number, expert in enumerate(self.experts):
            first = number * (len(cast(MLP, expert)) - 1)
            outputs.append(expert(joined, lambda values, layer, first=first: inputs.dropout(values, first + layer)))
        experts = torch.stack(outputs, 1).relu()
        mixed = {key: (gate(joined).softmax(1)[:, :, None] * experts).sum(1) for key, gate in self.gates.items()}
        return torch.cat([head(mixed[key]) for key, head in self.heads.items()], 1)
