"""The click job: an embedding for each category and the scaled numbers, through a network to one logit."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from paceline.arrays import Floats
from paceline.data.reading import columns_of
from paceline.errors import InputError
from paceline.models.ctr.compiled import MODELS, ClickNetwork
from paceline.models.ctr.settings import CtrSettings
from paceline.models.layers import mlp
from paceline.models.layers.choice import choose, has_bfloat16, make_kernel
from paceline.models.rows.embedding_job import EmbeddingJob, EmbeddingModel, Shape
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.trainer.batch import RowNetwork
from paceline.trainer.devices import resolved_devices
from paceline.trainer.job_type import Features, Notify, Outline
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from torch import nn

_MANY_CATEGORIES, _WIDEST_CROSS = 20, 8192


class CtrJob(EmbeddingJob[CtrSettings]):
    settings = CtrSettings
    default_layout = "shards"

    def module(self, settings: CtrSettings, shape: Shape) -> "nn.Module":
        from paceline.models.ctr.module import ClickModule

        return ClickModule(settings, shape)

    def model(self, settings: CtrSettings, features: Features, device: str = "cpu") -> "ClickModel":
        return ClickModel(settings, features, device, partial(self.module, settings))

    def on_machine(self, settings: CtrSettings, notify: Notify) -> CtrSettings:
        cpu_only = settings.device == "auto" and settings.kernel in ("native", "blas")
        device = "cpu" if cpu_only else resolved_devices(settings)
        kernel = choose("cpu" not in device, settings.kernel, settings.precision, settings.exact)
        if settings.precision == "bf16" and device == "cpu" and not has_bfloat16():
            notify("Warning: this processor has no bfloat16 instructions, so --precision bf16 is slower than fp32.")
        return replace(settings, device=device, kernel=kernel)

    def defaults(self, settings: CtrSettings, train: RowDataset, rows: int, features: Features) -> dict[str, Any]:
        # Beside many categories, the plain network gains too little from the numbers' buckets to pay for their width.
        columns = columns_of(features)
        embeds = columns is not None and (settings.model != "dnn" or len(columns.categories) < _MANY_CATEGORIES)
        return super().defaults(settings, train, rows, features) | {"embed_numbers": embeds}

    def row_seconds(self, setup: Setup) -> float:
        shapes = self.dense_shapes(setup.settings.as_type(CtrSettings), setup.features)
        return 3e-6 + 6e-11 * sum(map(math.prod, shapes.values()))

    def outline(self, setup: Setup) -> Outline:
        given = setup.settings.as_type(CtrSettings)
        return super().outline(setup)._replace(model=[given.model], running=[given.precision, f"{given.kernel} kernel"])


class ClickModel(EmbeddingModel):
    """The click model. A CPU computes it with `compiled.py`. A GPU, or kernel=autograd, uses `ClickModule`."""

    settings: CtrSettings
    rows_per_thread = 48

    @property
    def precision(self) -> str:
        return self.settings.precision

    def dense_shapes(self) -> Mapping[str, tuple[int, ...]]:
        settings, width = self.settings, self.shape.fields * self.shape.dim + self.shape.numbers
        if settings.model == "dcn" and width > _WIDEST_CROSS:
            raise InputError(
                f"The rows give {width:,} inputs, and a cross layer has their square in weights. For --model dcn, "
                f"bring them under {_WIDEST_CROSS:,} with --ignore or --embedding-dim."
            )
        branches = MODELS[settings.model]
        return {name: shape for branch in branches for name, shape in branch.shapes(settings, width).items()}

    def table_width(self) -> int:
        return self.shape.dim + sum(branch.spare_columns for branch in MODELS[self.settings.model])

    def initial_values(self) -> dict[str, Floats]:
        return mlp.initial_values(self.settings.seed, self.spec.dense)

    def network(self, values: Values, piece: Slice | None = None) -> RowNetwork:
        if self.device != "cpu" or (piece is not None and self.settings.kernel == "autograd"):
            return super().network(values, piece)
        kernel = self._scoring_kernel if piece is None else self._training_kernel
        return ClickNetwork(self.settings, self.shape.fields, kernel, values, partial(self.dropout_for, piece))

    # Made on first use, so that servers never import PyTorch.
    @cached_property
    def _training_kernel(self) -> mlp.Kernel:
        return make_kernel(self.settings.kernel, self.settings.precision)

    @cached_property
    def _scoring_kernel(self) -> mlp.Kernel:
        """Scores are always fp32, and from the kernel that `predict` uses."""
        return make_kernel("native")
