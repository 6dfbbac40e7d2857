"""The job of a user's own PyTorch model. PyTorch is imported only to train, since reading a run needs none."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.data import reading
from paceline.embedding.limited import Limits
from paceline.errors import InputError
from paceline.models.pytorch.loggers import Loggers
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.rows import row_files
from paceline.trainer.job_type import Features, Notify, Outline, StepJob
from paceline.trainer.learning import Training
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.serving.predictor import Predictor
    from paceline.serving.scorer import Scorer
    from paceline.serving.stored import StoredModel
    from paceline.user_job import Job

_BATCH = 64
_OF_DATA_SETS = ("valid", "test", "collate", "sample_weights", "lengths")


class ModuleJob(StepJob[ModuleSettings]):
    settings = ModuleSettings
    runs_user_code = True
    goal_metric, validation_source = "loss", "the job a valid set"

    def imports(self) -> list[str]:
        return [__name__, "paceline.models.pytorch.training", "paceline.models.pytorch.datasets"]

    def open_datasets(self, settings: ModuleSettings, spool: Path, notify: Notify) -> dict[str, Any]:
        from paceline.models.pytorch.datasets import open_datasets

        job = _job_of(settings)
        if not settings.data:
            return open_datasets(job, settings, notify)
        if job.data is not None:
            raise InputError("The job has data of its own, and is given DATA too. Leave one out.")
        for name in [name for name in _OF_DATA_SETS if getattr(job, name) is not None] + ["drop_last"] * job.drop_last:
            raise InputError(f"The job's {name} does not apply to a table that is given as DATA. Leave it out.")
        return row_files.open_datasets(settings, spool, notify)

    def describe(
        self, settings: ModuleSettings, train: Any, stored: Features | None, notify: Notify
    ) -> tuple[ModuleSettings, Features | None]:
        if stored is not None and isinstance(train, RowDataset) != ("columns" in stored):
            raise InputError("A job that reads a table cannot go on from one that has a data set, nor the reverse.")
        if not isinstance(train, RowDataset):
            return settings, stored
        from paceline.models.pytorch.table_reader import describe

        settings = reading.with_found(settings, train.records)
        features = stored or describe(settings, train, notify)
        for line in reading.summary(features):
            notify(line)
        reading.check_columns(features, train.records, notify)
        for text in reading.strange_columns(features, train.records, train.sample(row_files.GLANCE_BLOCKS)):
            notify(f"Warning: {text}")
        return settings, features

    def defaults(self, settings: ModuleSettings, train: Any, rows: int, features: Any) -> dict[str, Any]:
        return {"batch": _BATCH, "epochs": 1, "shuffle": not getattr(train, "bookmark", None)}

    def validate(
        self, settings: ModuleSettings, datasets: dict[str, Any], stored: Features | None, notify: Notify
    ) -> Features:
        from paceline.models.pytorch.validation import validate

        return validate(_job_of(settings), settings, datasets, stored, notify)

    def has_tables(self, features: Features) -> bool:
        return bool(features["tables"])

    def outline(self, setup: Setup) -> Outline:
        given = setup.settings.as_type(ModuleSettings)
        remarks = [f"{name} {value}" for name, value in (given.arg or {}).items()]
        remarks += [f"best by {setup.features['best_by']}"] * bool(given.best_by)
        running = [f"micro-batches of {given.micro_batch}"] * bool(given.micro_batch)
        return Outline((), remarks, running, Limits(given.min_count, given.max_ids, given.max_age).described())

    def observer(self, setup: Setup) -> Callable[[str, dict[str, Any]], None] | None:
        loggers = _job_of(setup.settings.as_type(ModuleSettings)).loggers
        return Loggers(loggers).observe if loggers and not setup.checking else None

    def training(self, setup: Setup, device: str) -> Training:
        from paceline.models.pytorch.training import ModuleTraining

        return ModuleTraining(setup, device)

    def scorer(self, stored: "StoredModel") -> "Scorer":
        from paceline.models.pytorch.scorer import ModuleScorer

        return ModuleScorer(stored)

    def predictor(self, stored: "StoredModel") -> "Predictor":
        raise InputError("serve does not take a model of your own. Use paceline.load in a server of your own.")


def _job_of(settings: ModuleSettings) -> "Job":
    from paceline.models.pytorch.user_code import load_job

    return load_job(settings.source, settings.arg)
