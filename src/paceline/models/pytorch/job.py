"""The job of a user's own PyTorch model. PyTorch is imported only to train, since reading a run needs none."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.errors import InputError
from paceline.models.pytorch.settings import ModuleSettings
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features, Notify, StepJob
from paceline.trainer.learning import Training
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.serving.predictor import Predictor
    from paceline.serving.scorer import Scorer
    from paceline.serving.stored import StoredModel

_BATCH = 64


class ModuleJob(StepJob[ModuleSettings]):
    settings = ModuleSettings
    runs_user_code = True
    goal_metric, validation_source = "loss", "the job a valid set"

    def imports(self) -> list[str]:
        return [__name__, "paceline.models.pytorch.training"]

    def open_datasets(self, settings: ModuleSettings, spool: Path, notify: Notify) -> dict[str, IndexedDataset]:
        from paceline.models.pytorch.training import open_datasets

        return open_datasets(settings, spool, notify)

    def defaults(self, settings: ModuleSettings, train: Any, rows: int, features: Any) -> dict[str, Any]:
        return {"batch": _BATCH, "epochs": 1}

    def validate(
        self, settings: ModuleSettings, datasets: dict[str, IndexedDataset], stored: Features | None, notify: Notify
    ) -> Features:
        from paceline.models.pytorch.training import validate

        return validate(settings, datasets, stored, notify)

    def has_tables(self, features: Features) -> bool:
        return bool(features["tables"])

    def training(self, setup: Setup, device: str) -> Training:
        from paceline.models.pytorch.training import ModuleTraining

        return ModuleTraining(setup, device)

    def scorer(self, stored: "StoredModel") -> "Scorer":
        from paceline.models.pytorch.scorer import ModuleScorer

        return ModuleScorer(stored)

    def predictor(self, stored: "StoredModel") -> "Predictor":
        raise InputError("serve does not take a model of your own. Use paceline.load in a server of your own.")
