"""The base of the jobs that give each category an embedding, and map those and the numbers to a logit."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from paceline.data.reading import SAMPLE_BLOCKS, columns_of, parser_for
from paceline.data.sparse import SparseRows, usual_weight
from paceline.embedding.index import distinct
from paceline.embedding.rules import Adagrad, rule_named
from paceline.embedding.table import TableSpec
from paceline.kernels.keyed import key_for
from paceline.models.rows import pretrained
from paceline.models.rows.axes import NamedAxis
from paceline.models.rows.fields import TABLE, FieldBatch, FieldReader, describe_inputs
from paceline.models.rows.job import RowJob
from paceline.models.rows.model import RowModel
from paceline.models.rows.row_files import GLANCE_BLOCKS
from paceline.models.rows.settings import EmbeddingSettings
from paceline.models.rows.targets import output_names
from paceline.ps.layout import ModelSpec, Part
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
_EMBEDDING_RATE, _DAMPING, _AVERAGE = 0.2, 0.1, 500
_SMALL_BATCH, _SMALL_BATCH_ROWS, _FEWEST_STEPS, _ROWS_FOR_ID_IN_FURTHER_EPOCHS = 64, 50_000, 50, (10, 50)
_MOST_EMBEDDED_IN_VECTORS = 64  # A bucket's embedding for each number of a long vector would swamp the other fields.


class _InputSizes(NamedTuple):
    fields: int  # the columns that have embeddings
    dim: int  # the values in one embedding
    numbers: int  # the numeric columns


class Shape(_InputSizes):
    """The size of a module's inputs and outputs. As a tuple, it is the inputs' three sizes."""

    outputs: int  # one for each label, or for each class of a label with several

    def __new__(cls, fields: int, dim: int, numbers: int, outputs: int = 1) -> "Shape":
        shape = super().__new__(cls, fields, dim, numbers)
        shape.outputs = outputs
        return shape


class FieldJob(RowJob[OwnSettings]):
    """A job whose inputs are fields of embeddings, and scaled numbers."""

    def compiling_ahead(self) -> AbstractContextManager[None]:
        from paceline.models.rows.rehearsal import rehearsing

        return rehearsing()

    def new_features(self, settings: OwnSettings, train: RowDataset, notify: Notify) -> Features:
        features = super().new_features(settings, train, notify)
        inputs = describe_inputs(settings.format, _sample(settings, train, features))
        return features | inputs | {"table_key": int(key_for(settings.seed, "table", TABLE))}

    def changed_features(self, settings: OwnSettings, train: RowDataset, stored: Features, notify: Notify) -> Features:
        features = super().changed_features(settings, train, stored, notify)
        before, after = columns_of(stored), columns_of(features)
        if before is None or after is None or before.number_names() == after.number_names():
            return features
        fitted = describe_inputs(settings.format, _sample(settings, train, features))["scaling"]
        for kind, values in fitted.items():
            kept = dict(zip(before.number_names(), stored["scaling"][kind], strict=True))
            fitted[kind] = [kept.get(name, each) for name, each in zip(after.number_names(), values, strict=True)]
        return features | {"scaling": fitted}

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
        learning |= {"embedding_dim": pretrained.width(settings)} if settings.pretrained else {}
        columns = columns_of(features)
        embeds = columns is not None and sum(columns.vectors.values()) <= _MOST_EMBEDDED_IN_VECTORS
        return learning | {"embedding_init": spread, "embed_numbers": embeds}

    def tuned(
        self, settings: OwnSettings, given: Collection[str], train: RowDataset, rows: int, features: Features
    ) -> dict[str, Any]:
        """Adam moves an id that one row holds as far as a common one, and damped Adagrad moves it by its evidence.

        An optimiser that is named steps everything, as it would in PyTorch.
        """
        is_small = rows < _ONE_EPOCH_ROWS
        sample = _sample(settings, train, features, SAMPLE_BLOCKS if is_small else GLANCE_BLOCKS)
        found: dict[str, Any] = {"embedding_damping": float(f"{_DAMPING * usual_weight(sample.weights):.2g}")}
        if "optimizer" not in given:
            rate = min(_EMBEDDING_RATE, self.rate_of_all_fields(settings) / FieldReader(settings, features).fields)
            found |= {"embedding_lr": float(f"{rate:.2g}"), "average": _AVERAGE}
        elif not settings.embedding_lr:  # Under --from, both are the earlier run's.
            return found
        batch = settings.batch if "batch" in given or rows >= _SMALL_BATCH_ROWS else min(settings.batch, _SMALL_BATCH)
        if is_small and rows >= _FEWEST_STEPS * batch:  # In a second epoch, the network learns rare ids by heart.
            rows_for_id = len(sample) / max(1, len(distinct(sample.ids)[0]))
            found["epochs"] = 1 + sum(rows_for_id >= each for each in _ROWS_FOR_ID_IN_FURTHER_EPOCHS)
        return found | {"batch": batch}

    def rate_of_all_fields(self, settings: OwnSettings) -> float:
        """Return the most that the table's rate times the fields may be.

        Where embeddings are multiplied, a step moves the logit once for each pair of fields.
        """
        return 1.0

    def validate(
        self, settings: OwnSettings, datasets: dict[str, RowDataset], features: Features, notify: Notify
    ) -> Features:
        if unchecked := pretrained.fresh(settings, features, features.get("pretrained", ())):
            for line in pretrained.check(settings, features, _sample(settings, datasets["train"], features), unchecked):
                notify(line)
            features = features | {"pretrained": [*features.get("pretrained", ()), *unchecked]}
        return super().validate(settings, datasets, features, notify)


class EmbeddingJob(FieldJob[OwnSettings]):
    """Subclass it to add a job: set `settings` to your settings class, and write `module`. See docs/new-jobs.md."""

    @abstractmethod
    def module(self, settings: OwnSettings, shape: Shape) -> "nn.Module":
        """Return a module that maps `Inputs` to one logit for each row, or to [rows, shape.outputs]."""

    def model(self, settings: OwnSettings, features: Features, device: str = "cpu") -> "EmbeddingModel":
        return EmbeddingModel(settings, features, device, partial(self.module, settings))


def _sample(
    settings: EmbeddingSettings, train: RowDataset, features: Features, blocks: int = SAMPLE_BLOCKS
) -> SparseRows:
    parse = parser_for(settings, features, buckets=False, blanks=True)
    return train.parse_sample(blocks, parse, settings.bad_rows == "skip")


def embedding_spec(
    settings: EmbeddingSettings, features: Features, dense: Mapping[str, tuple[int, ...]], width: int
) -> ModelSpec:
    return ModelSpec(
        dict(dense),
        {TABLE: TableSpec(width, settings.embedding_init, features["table_key"])},
        rule_named(settings.optimizer, settings.lr),
        settings.exact_bits if settings.exact else None,
        table_rule=Adagrad(settings.embedding_lr, settings.embedding_damping) if settings.embedding_lr else None,
        average=settings.average,
    )


class EmbeddingModel(RowModel):
    """Joins a job's module to the reader of its inputs and to one embedding table."""

    settings: EmbeddingSettings

    def __init__(
        self, settings: EmbeddingSettings, features: Features, device: str, module: Callable[[Shape], "nn.Module"]
    ) -> None:
        super().__init__(settings, features, device)
        self.reader, self._module = FieldReader(settings, features), module
        self.parser = self.reader.parser
        self.shape = Shape(self.reader.fields, settings.embedding_dim, self.reader.numbers, self.outputs)
        self.dropout, self.table_l2 = settings.dropout, settings.embedding_l2
        self.spec = embedding_spec(settings, features, self.dense_shapes(), self.table_width())

    def dense_shapes(self) -> Mapping[str, tuple[int, ...]]:
        return {name: each.shape for name, each in self.initial_values().items()}

    def table_width(self) -> int:
        return self.shape.dim

    def module(self) -> "nn.Module":
        return self._module(self.shape)

    def batch_of(self, rows: SparseRows) -> FieldBatch:
        return self.reader.batch_of(rows)

    def input_sizes(self) -> tuple[int, int]:
        return self.reader.fields, self.reader.numbers

    def initial_rows(self, earlier: Features | None = None) -> Iterator[Part]:
        return pretrained.parts(self.settings, self.features, self.table_width(), earlier)

    def axes(self) -> dict[str, tuple[NamedAxis | None, ...]]:
        from paceline.models.rows.probing import probed_axes

        return probed_axes(self._module, self.shape, self.reader, output_names(self.targets))

    def check_adaptation(self, earlier: RowModel) -> None:
        from paceline.models.rows.probing import check_adaptation

        assert isinstance(earlier, EmbeddingModel)
        check_adaptation(earlier, self)
