"""The base of the jobs that read rows from files. It gives them the readers, scoring, export and serving."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from paceline.data import reading
from paceline.embedding.limited import Limits
from paceline.models.rows import row_files
from paceline.models.rows.learner import RowTraining
from paceline.models.rows.model import RowModel
from paceline.models.rows.settings import RowSettings
from paceline.storage import replacing
from paceline.trainer.job_type import Features, Notify, Outline, StepJob
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup
from paceline.trainer.streams import StreamDataset
from paceline.trainer.trainer import Trainer

if TYPE_CHECKING:
    from paceline.models.rows.scorer import RowScorer
    from paceline.serving.predictor import Predictor
    from paceline.serving.stored import StoredModel

OwnSettings = TypeVar("OwnSettings", bound=RowSettings)

_ROWS_IN_FILE, _FEW_ROWS = 1_000_000, 1000
_HUGE_VALUE = 1000.0  # No model learns from such values as they are.


class RowJob(StepJob[OwnSettings]):
    synthetic_format = "criteo"

    @abstractmethod
    def model(self, settings: OwnSettings, features: Features, device: str = "cpu") -> RowModel: ...

    def new_features(self, settings: OwnSettings, train: RowDataset, notify: Notify) -> Features:
        """Decide, from a sample, how rows become a new model's inputs."""
        rows = train.expected_rows if isinstance(train, StreamDataset) else 0
        return reading.describe(settings, train.records, train.sample(reading.SAMPLE_BLOCKS), notify, rows)

    def open_datasets(self, settings: OwnSettings, spool: Path, notify: Notify) -> dict[str, RowDataset]:
        return row_files.open_datasets(settings, spool, notify)

    def reopen_datasets(self, setup: Setup, spool: Path) -> dict[str, RowDataset]:
        """A stream's rows come from the coordinator."""
        return row_files.open_datasets(setup.settings.as_type(RowSettings), spool, lambda _: None, setup.stream)

    def describe(
        self, settings: OwnSettings, train: RowDataset, stored: Features | None, notify: Notify
    ) -> tuple[OwnSettings, Features]:
        settings = reading.with_found(settings, train.records)
        features = reading.regrouped(settings, stored) if stored else self.new_features(settings, train, notify)
        is_early = isinstance(train, StreamDataset) and len(train) < min(_FEW_ROWS, train.expected_rows)
        if is_early and not stored and settings.format == "table":
            notify(
                f"Warning: the columns' kinds and buckets are told from the first {len(train):,} rows alone, and stay. "
                "For better ones, start --from a run on more rows."
            )
        for line in reading.summary(features) if settings.format == "table" else ():
            notify(line)
        return settings, features

    def reading_defaults(self, settings: OwnSettings, train: RowDataset, features: Features) -> dict[str, Any]:
        return {"bucket_values": row_files.large_values(settings, features, train) > _HUGE_VALUE}

    def validate(
        self, settings: OwnSettings, datasets: dict[str, RowDataset], features: Features, notify: Notify
    ) -> Features:
        row_files.check_rows(settings, features, self.model(settings, features), datasets, notify)
        return features

    def with_new_data(self, features: Features, train: RowDataset) -> Features:
        return reading.with_habits_of(features, train.records, train.sample(reading.SAMPLE_BLOCKS))

    def has_tables(self, features: Features) -> bool:
        return True

    def outline(self, setup: Setup) -> Outline:
        given = setup.settings.as_type(RowSettings)
        corrected = [f"scores corrected for a negative rate of {given.negative_rate:g}"] * (given.negative_rate < 1)
        corrected += ["values beyond ±1 in buckets"] * given.bucket_values
        return Outline(remarks=corrected, lines=Limits(given.min_count, given.max_ids, given.max_age).described())

    def trainer(self, setup: Setup) -> type[Trainer] | None:
        if setup.stream is None:
            return None
        from paceline.models.rows.stream_trainer import StreamTrainer

        return StreamTrainer

    def training(self, setup: Setup, device: str) -> RowTraining:
        return RowTraining(setup, self.model(setup.settings.as_type(self.settings), setup.features, device))

    def scorer(self, stored: "StoredModel") -> "RowScorer":
        from paceline.models.rows.scorer import RowScorer

        return RowScorer(stored, self.model(stored.settings.as_type(self.settings), stored.features))

    def predictor(self, stored: "StoredModel") -> "Predictor":
        from paceline.models.rows.predictor import RowPredictor

        return RowPredictor(self.scorer(stored))

    def dense_shapes(self, settings: OwnSettings, features: Features) -> Mapping[str, tuple[int, ...]]:
        return self.model(settings, features).spec.dense

    def defining_features(self, features: Features) -> Features:
        """Leave out the group, which only sorts the results, and the columns' habits, which only give warnings."""
        if "columns" not in features:
            return features
        return features | {"columns": features["columns"] | {"group": None}, "habits": None}

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        from paceline.data.synthetic import rows_text

        files, format = files or -(-rows // _ROWS_IN_FILE), format or self.synthetic_format
        paths = [out / f"part-{number:05d}.{'tsv' if format == 'criteo' else format}" for number in range(files)]
        for number, path in enumerate(paths):
            with replacing(path) as file:
                file.writelines(rows_text(format, seed, rows * number // files, rows * (number + 1) // files))
        return paths
