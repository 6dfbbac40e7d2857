"""The federated job's implementation of the job protocol."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline.errors import InputError
from paceline.federated.settings import FederatedSettings
from paceline.mirrors import url_of
from paceline.trainer.job_type import RoundJob
from paceline.trainer.trainer import Observer

if TYPE_CHECKING:
    from paceline.federated.scorer import FederatedScorer
    from paceline.serving.predictor import Predictor
    from paceline.serving.stored import StoredModel

_SITES = 6


class FederatedJob(RoundJob[FederatedSettings]):
    settings = FederatedSettings
    goal_metric, metrics = "accuracy", ("auc", "logloss", "accuracy", "rmse", "mae")

    def imports(self) -> list[str]:
        return [__name__, "paceline.federated.run"]

    def run(self, given: dict[str, Any], out: Path, resume: bool, observe: Observer) -> dict[str, Any]:
        from paceline.federated.run import federate

        if given.get("epsilon") is not None and url_of(out):
            raise InputError(
                "A private run's ledger must be on disk before each round is released, which a bucket cannot promise. "
                "Give --out a folder on a local or mounted file system."
            )
        return federate(given, out, resume=resume, observe=observe)

    def scorer(self, stored: "StoredModel") -> "FederatedScorer":
        from paceline.federated.scorer import FederatedScorer

        return FederatedScorer(stored)

    def predictor(self, stored: "StoredModel") -> "Predictor":
        from paceline.federated.predictor import FederatedPredictor

        is_own = stored.settings.as_type(FederatedSettings).has_own_model
        if is_own or not stored.features.get("columns"):
            raise InputError(
                "serve takes only built-in federated models of tables. "
                f"Use {'' if is_own else 'paceline predict, or '}paceline.load in a server of your own."
            )
        return FederatedPredictor(self.scorer(stored))

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        from paceline.federated.synthetic import write_sites

        if format:
            raise InputError("Federated rows are always CSV, a file for each site. Leave --format out.")
        return write_sites(out, rows, seed, files or _SITES)
