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
    serve_options = ("job",)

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

        if not stored.features.get("columns"):
            raise InputError("serve takes only federated models of tables. Use paceline.load in a server of your own.")
        scorer = self.scorer(stored)
        if "job" in stored.given:
            scorer.use_job(stored.given["job"])
        elif scorer.settings.has_own_model:
            raise InputError("This run is of your own model, so scoring needs its code. Add --job JOB.py.")
        return FederatedPredictor(scorer)

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        from paceline.federated.synthetic import write_sites

        if format:
            raise InputError("Federated rows are always CSV, a file for each site. Leave --format out.")
        return write_sites(out, rows, seed, files or _SITES)
