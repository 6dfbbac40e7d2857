"""The base of the jobs that give each category an embedding, and map those and the numbers to a logit."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from paceline.data.lines import Lines
from paceline.data.reading import SAMPLE_BLOCKS, columns_of, parser_for
from paceline.data.records import Records
from paceline.data.sparse import SparseRows
from paceline.embedding.index import distinct
from paceline.embedding.rules import rule_named
from paceline.embedding.table import TableSpec
from paceline.kernels.keyed import key_for
from paceline.models.rows.fields import TABLE, FieldBatch, FieldReader, describe_inputs
from paceline.models.rows.job import RowJob
from paceline.models.rows.model import RowModel
from paceline.models.rows.settings import EmbeddingSettings
from paceline.ps.layout import ModelSpec
from paceline.trainer.job_type import Features, Notify
from paceline.trainer.plan import RowDataset

if TYPE_CHECKING:
    from torch import nn

OwnSettings = TypeVar("OwnSettings", bound=EmbeddingSettings)

_RATE, _OTHER_RATES = 1e-3, {"adagrad": 0.005, "sgd": 0.2}
_BATCH_FOR_ROWS = ((32, 2_000), (64, 20_000), (128, 256_000), (256, 512_000), (512, 1_000_000))
# Adam learns as well from these as from batches of 1,000, and a cluster pays for each step. Other rules are untried.
_ADAM_BATCH_FROM_ROWS = ((4096, 1_500_000), (2048, 1_000_000))
_LARGEST_BATCH, _LARGEST_BATCH_ROWS, _LARGEST_BATCH_RATE = 8192, 1_750_000, 2e-3
_ONE_EPOCH_ROWS = 100_000


class Shape(NamedTuple):
    """The size of a module's inputs."""

    fields: int  # the columns that have embeddings
    dim: int  # the values in one embedding
    numbers: int  # the numeric columns


class EmbeddingJob(RowJob[OwnSettings]):
    """Subclass it to add a job: set `settings` to your settings class, and write `module`. See docs/new-jobs.md."""

    @abstractmethod
    def module(self, settings: OwnSettings, shape: Shape) -> "nn.Module":
        """Return a module that maps `Inputs` to one logit for each row."""

    def model(self, settings: OwnSettings, features: Features, device: str = "cpu") -> "EmbeddingModel":
        return EmbeddingModel(settings, features, device, partial(self.module, settings))

    def new_features(self, settings: OwnSettings, train: RowDataset, notify: Notify) -> Features:
        features = super().new_features(settings, train, notify)
        inputs = describe_inputs(settings.format, _sample(settings, train, features))
        return features | inputs | {"table_key": int(key_for(settings.seed, "table", TABLE))}

    def defaults(self, settings: OwnSettings, train: RowDataset, rows: int, features: Features) -> dict[str, Any]:
        """Return values for the settings that the user left out, given the number of training rows.

        Small data needs small batches to take enough steps. Further epochs soon overfit rare ids.
        """
        batch = next((size for size, below in _BATCH_FOR_ROWS if rows < below), 1000)
        rate = _OTHER_RATES.get(settings.optimizer, _RATE)
        if settings.optimizer == "adam":
            batch = next((size for size, least in _ADAM_BATCH_FROM_ROWS if rows >= least), batch)
            # The largest batch needs its own rate, so it is taken only where neither has been chosen.
            if rows >= _LARGEST_BATCH_ROWS and (settings.batch, settings.lr) == (self.settings.batch, self.settings.lr):
                batch, rate = _LARGEST_BATCH, _LARGEST_BATCH_RATE
        epochs = 1
        if rows < _ONE_EPOCH_ROWS:
            sample = _sample(settings, train, features)
            epochs = 3 if 10 * len(distinct(sample.ids)[0]) <= len(sample) else 2
        # SGD does not enlarge small gradients, so from tiny embeddings it barely starts to learn.
        spread = 0.3 if settings.optimizer == "sgd" else 0.01
        learning = {"batch": batch, "epochs": epochs, "lr": rate, "dropout": 0.0}
        learning |= self.reading_defaults(settings, train, features)
        return learning | {"embedding_init": spread, "embed_numbers": columns_of(features) is not None}


def _sample(settings: EmbeddingSettings, train: RowDataset, features: Features) -> SparseRows:
    parse = parser_for(settings, features, buckets=False, blanks=True)
    return train.parse_sample(SAMPLE_BLOCKS, parse, settings.bad_rows == "skip")


class EmbeddingModel(RowModel):
    """Joins a job's module to the reader of its inputs and to one embedding table."""

    def __init__(
        self, settings: EmbeddingSettings, features: Features, device: str, module: Callable[[Shape], "nn.Module"]
    ) -> None:
        super().__init__(settings, device)
        self._reader, self._module = FieldReader(settings, features), module
        self.shape = Shape(self._reader.fields, settings.embedding_dim, self._reader.numbers)
        self.dropout, self.table_l2 = settings.dropout, settings.embedding_l2
        self.spec = ModelSpec(
            dict(self.dense_shapes()),
            {TABLE: TableSpec(self.table_width(), settings.embedding_init, features["table_key"])},
            rule_named(settings.optimizer, settings.lr),
            settings.exact_bits if settings.exact else None,
        )

    def dense_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: each.shape for name, each in self.initial_values().items()}

    def table_width(self) -> int:
        return self.shape.dim

    def module(self) -> "nn.Module":
        return self._module(self.shape)

    def parse(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> FieldBatch:
        return self._reader.parse(records, lines, need_labels=need_labels, skip_bad=skip_bad)
