"""The base of the jobs that read rows from files. It gives them the readers, scoring, export and serving."""

import json
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from paceline.data import changes, reading
from paceline.embedding.limited import Limits
from paceline.models.rows import row_files
from paceline.models.rows.adapting import adapted
from paceline.models.rows.learner import RowTraining
from paceline.models.rows.model import RowModel
from paceline.models.rows.settings import RowSettings
from paceline.models.rows.targets import check_targets, with_every_class
from paceline.storage import replacing
from paceline.trainer.checkpoints import Checkpoint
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


def as_json(features: Features) -> Features:
    """Return features as they are once stored, with lists for tuples."""
    return cast(Features, json.loads(json.dumps(features)))


class RowJob(StepJob[OwnSettings]):
    synthetic_format = "criteo"

    @abstractmethod
    def model(self, settings: OwnSettings, features: Features, device: str = "cpu") -> RowModel: ...

    def new_features(self, settings: OwnSettings, train: RowDataset, notify: Notify) -> Features:
        """Decide, from a sample, how rows become a new model's inputs."""
        rows = train.expected_rows if isinstance(train, StreamDataset) else 0
        features = reading.describe(settings, train.records, train.sample(reading.SAMPLE_BLOCKS), notify, rows)
        return with_every_class(settings, features, train.records)

    def changed_features(self, settings: OwnSettings, train: RowDataset, stored: Features, notify: Notify) -> Features:
        """Return the features of a model that goes on, with the columns, labels and classes that it gains or loses."""
        changed = changes.changed(settings, stored, train.records, lambda: train.sample(reading.SAMPLE_BLOCKS), notify)
        changed = with_every_class(settings, changed, train.records)
        return stored if as_json(changed) == stored else changed | {"lineage": self.lineage(stored)}

    def continued(self, stored: dict[str, Any], given: dict[str, Any], features: Features) -> dict[str, Any]:
        return changes.merged_settings(stored, given, features)

    def starting_point(self, settings: OwnSettings, features: Features, origin: Checkpoint, spool: Path) -> Path:
        if self.defining_features(as_json(features)) == self.defining_features(origin.features):
            return origin.path
        earlier = self.model(origin.settings.as_type(self.settings), origin.features)
        return adapted(origin, earlier, self.model(settings, features), spool / "start")

    def open_datasets(self, settings: OwnSettings, spool: Path, notify: Notify) -> dict[str, RowDataset]:
        return row_files.open_datasets(settings, spool, notify)

    def reopen_datasets(self, setup: Setup, spool: Path) -> dict[str, RowDataset]:
        """A stream's rows come from the coordinator."""
        return row_files.open_datasets(setup.settings.as_type(RowSettings), spool, lambda _: None, setup.stream)

    def describe(
        self, settings: OwnSettings, train: RowDataset, stored: Features | None, notify: Notify
    ) -> tuple[OwnSettings, Features]:
        settings = reading.with_found(settings, train.records)
        if stored:
            features = self.changed_features(settings, train, stored, notify)
            if features is not stored and settings.format == "table":
                settings = changes.with_columns(settings, features)
            features = reading.regrouped(settings, features)
        else:
            features = self.new_features(settings, train, notify)
        is_early = isinstance(train, StreamDataset) and len(train) < min(_FEW_ROWS, train.expected_rows)
        if is_early and not stored and settings.format == "table":
            notify(
                f"Warning: the columns' types and buckets are inferred from only the first {len(train):,} rows. "
                "They will not change. For better ones, start --from a run on more rows."
            )
        for line in reading.summary(features) if settings.format == "table" else ():
            notify(line)
        return settings, features

    def reading_defaults(self, settings: OwnSettings, train: RowDataset, features: Features) -> dict[str, Any]:
        return {"bucket_values": row_files.large_values(settings, features, train) > _HUGE_VALUE}

    def validate(
        self, settings: OwnSettings, datasets: dict[str, RowDataset], features: Features, notify: Notify
    ) -> Features:
        self.check_rows(settings, features, datasets, notify)
        return features

    def check_rows(
        self, settings: OwnSettings, features: Features, datasets: dict[str, RowDataset], notify: Notify
    ) -> None:
        if targets := reading.every_target(features):
            check_targets(settings, targets)
        row_files.check_rows(settings, features, self.model(settings, features), datasets, notify)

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

    def export_files(self, stored: "StoredModel", onnx: bool) -> Iterator[tuple[str, Iterable[bytes]]]:
        if onnx:
            from paceline.models.rows.onnx_export import onnx_files

            yield from onnx_files(self.scorer(stored))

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
