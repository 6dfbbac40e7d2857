"""The click job: an embedding for each category and the scaled numbers, through a network to one logit."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

from paceline.arrays import Floats
from paceline.config.schema import Settings
from paceline.data.reading import columns_of, parser_for
from paceline.data.sparse import SparseRows
from paceline.embedding.index import distinct
from paceline.embedding.rules import rule_named
from paceline.embedding.table import TableSpec
from paceline.errors import InputError
from paceline.kernels.keyed import key_for
from paceline.models.ctr.compiled import MODELS, ClickNetwork
from paceline.models.ctr.inputs import TABLE, ClickReader, describe_inputs
from paceline.models.layers import mlp
from paceline.models.layers.choice import choose, has_bfloat16, make_kernel
from paceline.models.rows import row_files
from paceline.models.rows.learner import RowTraining
from paceline.ps.layout import ModelSpec, Values
from paceline.ps.ledger import Slice
from paceline.trainer.devices import resolved_devices
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

_RATE, _OTHER_RATES = 1e-3, {"adagrad": 0.005, "sgd": 0.2}
_BATCH_FOR_ROWS = ((32, 2_000), (64, 20_000), (128, 256_000), (256, 512_000), (512, 1_000_000))
# Adam learns as well from these as from batches of 1,000, and a cluster pays for each step. Other rules are untried.
_ADAM_BATCH_FROM_ROWS = ((4096, 1_500_000), (2048, 1_000_000))
_LARGEST_BATCH, _LARGEST_BATCH_ROWS, _LARGEST_BATCH_RATE = 8192, 1_750_000, 2e-3
_ONE_EPOCH_ROWS = 100_000
_MANY_CATEGORIES, _WIDEST_CROSS = 20, 8192

open_datasets = row_files.open_datasets


def on_machine(settings: Settings, notify: Callable[[str], None]) -> Settings:
    cpu_only = settings.device == "auto" and settings.kernel not in ("auto", "torch")
    device = "cpu" if cpu_only else resolved_devices(settings)
    kernel = choose("cuda" in device, settings.kernel, settings.precision, settings.exact)
    if settings.precision == "bf16" and device == "cpu" and not has_bfloat16():
        notify("Warning: this processor has no bfloat16 instructions, so --precision bf16 is slower than fp32.")
    return replace(settings, device=device, kernel=kernel)


def describe(settings: Settings, train: RowDataset, notify: Callable[[str], None]) -> dict[str, Any]:
    features = row_files.describe_rows(settings, train, notify)
    inputs = describe_inputs(settings.format, _sample(settings, train, features))
    return features | inputs | {"table_key": int(key_for(settings.seed, "table", TABLE))}


def defaults(settings: Settings, train: RowDataset, rows: int, features: dict[str, Any]) -> dict[str, Any]:
    """Small data needs small batches to take enough steps. Further epochs soon overfit rare ids."""
    batch = next((size for size, below in _BATCH_FOR_ROWS if rows < below), 1000)
    rate = _OTHER_RATES.get(settings.optimizer, _RATE)
    if settings.optimizer == "adam":
        batch = next((size for size, least in _ADAM_BATCH_FROM_ROWS if rows >= least), batch)
        # The largest batch needs its own rate, so it is taken only where neither has been chosen.
        if rows >= _LARGEST_BATCH_ROWS and (settings.batch, settings.lr) == (Settings.batch, Settings.lr):
            batch, rate = _LARGEST_BATCH, _LARGEST_BATCH_RATE
    epochs = 1
    if rows < _ONE_EPOCH_ROWS:
        sample = _sample(settings, train, features)
        epochs = 3 if 10 * len(distinct(sample.ids)[0]) <= len(sample) else 2
    # SGD does not enlarge small gradients, so from tiny embeddings it barely starts to learn.
    spread = 0.3 if settings.optimizer == "sgd" else 0.01
    # Beside many categories, the plain network gains too little from the numbers' buckets to pay for their width.
    columns = columns_of(features)
    embeds = columns is not None and (settings.model != "dnn" or len(columns.categories) < _MANY_CATEGORIES)
    learning = {"batch": batch, "epochs": epochs, "lr": rate, "dropout": 0.0}
    return learning | {"embedding_init": spread, "embed_numbers": embeds}


def _sample(settings: Settings, train: RowDataset, features: dict[str, Any]) -> SparseRows:
    parse = parser_for(settings.format, features, buckets=False, blanks=True)
    return train.parse_sample(row_files.SAMPLE_BLOCKS, parse, settings.bad_rows == "skip")


def settle(
    settings: Settings, datasets: dict[str, RowDataset], features: dict[str, Any], notify: Callable[[str], None]
) -> dict[str, Any]:
    row_files.check_rows(settings, features, create(settings, features), datasets, notify)
    return features


def has_tables(features: dict[str, Any]) -> bool:
    return True


def row_seconds(setup: Setup) -> float:
    weights = sum(map(math.prod, create(setup.settings, setup.features).spec.dense.values()))
    return 3e-6 + 6e-11 * weights


def training(setup: Setup, device: str) -> RowTraining:
    return RowTraining(setup, create(setup.settings, setup.features, device))


class ClickJob:
    rows_per_thread = 48
    counts_nonzero = False

    def __init__(self, settings: Settings, features: dict[str, Any], device: str = "cpu") -> None:
        self._settings, self._device, self.negative_rate = settings, device, settings.negative_rate
        self._reader, branches = ClickReader(settings, features), MODELS[settings.model]
        self.parse = self._reader.parse
        width = self._reader.fields * settings.embedding_dim + self._reader.numbers
        if settings.model == "dcn" and width > _WIDEST_CROSS:
            raise InputError(
                f"The rows give {width:,} inputs, and a cross layer has their square in weights. For --model dcn, "
                f"bring them under {_WIDEST_CROSS:,} with --ignore or --embedding-dim."
            )
        dim = settings.embedding_dim + sum(branch.spare_columns for branch in branches)
        self.spec = ModelSpec(
            {name: shape for branch in branches for name, shape in branch.shapes(settings, width).items()},
            {TABLE: TableSpec(dim, settings.embedding_init, features["table_key"])},
            rule_named(settings.optimizer, settings.lr),
            settings.exact_bits if settings.exact else None,
        )

    def initial_values(self) -> dict[str, Floats]:
        return mlp.initial_values(self._settings.seed, self.spec.dense)

    def network(self, values: Values, piece: Slice | None = None) -> ClickNetwork:
        kernel = self._scoring_kernel if piece is None else self._training_kernel
        return ClickNetwork(self._settings, self._reader.fields, kernel, values, piece)

    # Made on first use, so that servers never import PyTorch.
    @cached_property
    def _training_kernel(self) -> mlp.Kernel:
        return make_kernel(self._settings.kernel, self._device, self._settings.precision)

    @cached_property
    def _scoring_kernel(self) -> mlp.Kernel:
        """Scores are always fp32, and on a CPU always from the kernel that `predict` uses."""
        return make_kernel("native" if self._device == "cpu" else "torch", self._device)


create = ClickJob
