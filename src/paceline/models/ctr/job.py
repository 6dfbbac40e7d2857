"""The click job: an embedding for each category and the scaled numbers, through a network."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.arrays import Floats
from paceline.data.reading import columns_of
from paceline.errors import InputError
from paceline.models.ctr.branches import Architecture
from paceline.models.ctr.compiled import MODELS, ClickNetwork
from paceline.models.ctr.own_model import OwnModel
from paceline.models.ctr.settings import CtrSettings
from paceline.models.ctr.wiring import Wiring
from paceline.models.layers import mlp
from paceline.models.layers.choice import choose, has_bfloat16, make_kernel
from paceline.models.rows.axes import NamedAxis, Tensors, named_axes, shape_of
from paceline.models.rows.embedding_job import EmbeddingJob, EmbeddingModel, Shape
from paceline.models.rows.model import RowModel
from paceline.models.rows.targets import output_names
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.trainer.batch import RowNetwork
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.devices import resolved_devices
from paceline.trainer.job_type import Features, Notify, Outline
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from torch import nn

_MANY_CATEGORIES, _WIDEST_CROSS = 20, 8192
_WIDE_LAYER, _SMALL_BATCH, _WIDE_RATE = 200, 256, 5e-4
_RATES_OF_ALL_FIELDS = {"deepfm": 0.5} | dict.fromkeys(("dnn", "din", "mmoe"), math.inf)
_EXPERT_WIDTHS = (200, 200)


class CtrJob(EmbeddingJob[CtrSettings]):
    settings = CtrSettings
    default_layout = "shards"

    def module(self, settings: CtrSettings, shape: Shape) -> "nn.Module":
        """Return the user's own. A built-in one also needs the model's wiring, so `ClickModel` makes it."""
        from paceline.models.ctr.own_module import OwnModule

        return OwnModule(settings.model, shape)

    def model(self, settings: CtrSettings, features: Features, device: str = "cpu") -> EmbeddingModel:
        kind = OwnModel if settings.has_own_model else ClickModel
        return kind(settings, features, device, partial(self.module, settings))

    def validate(
        self, settings: CtrSettings, datasets: dict[str, RowDataset], features: Features, notify: Notify
    ) -> Features:
        if settings.has_own_model:
            from paceline.models.ctr.own_module import with_graph

            features = with_graph(OwnModel(settings, features, "cpu", partial(self.module, settings)), notify)
        return super().validate(settings, datasets, features, notify)

    def continued(self, stored: dict[str, Any], given: dict[str, Any], features: Features) -> dict[str, Any]:
        """A MODEL.py may have moved. `validate` sees whether it is the same."""
        is_own = stored["model"].endswith(".py") and given.get("model", "").endswith(".py")
        return super().continued(stored, given, features) | ({"model": given["model"]} if is_own else {})

    def starting_point(self, settings: CtrSettings, features: Features, origin: Checkpoint, spool: Path) -> Path:
        moved = replace(origin, settings=replace(origin.settings.as_type(CtrSettings), model=settings.model))
        return super().starting_point(settings, features, moved, spool)

    def on_machine(self, settings: CtrSettings, notify: Notify) -> CtrSettings:
        cpu_only = settings.device == "auto" and settings.kernel in ("native", "amx", "blas")
        device = "cpu" if cpu_only else resolved_devices(settings)
        kernel = "autograd"
        if not settings.has_own_model:
            kernel = choose("cpu" not in device, settings.kernel, settings.precision, settings.exact)
        elif settings.kernel not in ("auto", kernel):
            raise InputError(f"kernel={settings.kernel} computes only the built-in models. Leave it out.")
        if settings.precision == "bf16" and device == "cpu" and not has_bfloat16():
            notify("Warning: this processor has no bfloat16 instructions, so --precision bf16 is slower than fp32.")
        return replace(settings, device=device, kernel=kernel)

    def defaults(self, settings: CtrSettings, train: RowDataset, rows: int, features: Features) -> dict[str, Any]:
        # Beside many categories, the plain network gains too little from the numbers' buckets to pay for their width.
        columns = columns_of(features)
        found = super().defaults(settings, train, rows, features)
        found["embed_numbers"] &= columns is not None and (
            settings.model != "dnn" or len(columns.categories) < _MANY_CATEGORIES
        )
        return found | ({"hidden": _EXPERT_WIDTHS} if settings.model == "mmoe" else {})

    def tuned(
        self, settings: CtrSettings, given: Collection[str], train: RowDataset, rows: int, features: Features
    ) -> dict[str, Any]:
        """In many small steps, wide layers would learn to trust the embeddings of rows that they have seen."""
        found = super().tuned(settings, given, train, rows, features)
        is_wide = not settings.has_own_model and max(settings.hidden) >= _WIDE_LAYER
        return found | (
            {"lr": _WIDE_RATE} if "optimizer" not in given and is_wide and settings.batch <= _SMALL_BATCH else {}
        )

    def rate_of_all_fields(self, settings: CtrSettings) -> float:
        return _RATES_OF_ALL_FIELDS.get(settings.model, super().rate_of_all_fields(settings))

    def row_seconds(self, setup: Setup) -> float:
        shapes = self.dense_shapes(setup.settings.as_type(CtrSettings), setup.features)
        return 3e-6 + 6e-11 * sum(map(math.prod, shapes.values()))

    def outline(self, setup: Setup) -> Outline:
        given = setup.settings.as_type(CtrSettings)
        return (
            super()
            .outline(setup)
            ._replace(model=[Path(given.model).name], running=[given.precision, f"{given.kernel} kernel"])
        )


class ClickModel(EmbeddingModel):
    """The click model. A CPU computes it with `compiled.py`. A GPU, or kernel=autograd, uses `ClickModule`."""

    settings: CtrSettings
    rows_per_thread = 48

    @cached_property
    def architecture(self) -> Architecture:
        wiring = Wiring.of(self.features, self.settings.embed_numbers)
        inputs, outputs = (
            NamedAxis(self.reader.input_names(self.shape.dim)),
            NamedAxis(output_names(self.targets), False),
        )
        return Architecture(self.settings, wiring, inputs, outputs)

    def module(self) -> "nn.Module":
        from paceline.models.ctr.module import ClickModule

        return ClickModule(self.settings, self.shape, self.architecture.wiring)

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
        return {name: shape_of(axes) for name, axes in self._tensors().items()}

    def axes(self) -> dict[str, tuple[NamedAxis | None, ...]]:
        return {name: named_axes(axes) for name, axes in self._tensors().items()}

    def check_adaptation(self, earlier: RowModel) -> None:
        """Its axes are known."""

    def _tensors(self) -> Tensors:
        return {
            name: axes for each in MODELS[self.settings.model] for name, axes in each.tensors(self.architecture).items()
        }

    def table_width(self) -> int:
        return self.shape.dim + sum(branch.spare_columns for branch in MODELS[self.settings.model])

    def initial_values(self) -> dict[str, Floats]:
        return mlp.initial_values(self.settings.seed, self.spec.dense)

    def network(self, values: Values, piece: Slice | None = None) -> RowNetwork:
        if self.device != "cpu" or (piece is not None and self.settings.kernel == "autograd"):
            return super().network(values, piece)
        kernel = self._scoring_kernel if piece is None else self._training_kernel
        branches = [each(self.architecture, kernel, values.dense) for each in MODELS[self.settings.model]]
        dropout = partial(self.dropout_for, piece)
        return ClickNetwork(self.settings, self.shape.fields, self.objective, branches, values, dropout)

    # Made on first use, so that servers never import PyTorch.
    @cached_property
    def _training_kernel(self) -> mlp.Kernel:
        return make_kernel(self.settings.kernel, self.settings.precision)

    @cached_property
    def _scoring_kernel(self) -> mlp.Kernel:
        """Scores are always fp32, and from the kernel that `predict` uses."""
        return make_kernel("native")
