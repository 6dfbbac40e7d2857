"""The model that a server answers with."""

from typing import NamedTuple, Protocol

from paceline.errors import InputError
from paceline.jobs import job_type
from paceline.serving.predictor import Predictor
from paceline.serving.stored import StoredModel


class ServedModel(NamedTuple):
    answerer: Predictor
    stored: StoredModel
    model: str | None  # An export's digest.

    @classmethod
    def of(cls, stored: StoredModel, model: str | None) -> "ServedModel":
        answerer = (job := job_type(stored.settings.job)).predictor(stored)
        for name in sorted(stored.given.keys() - job.serve_options):
            raise InputError(f"--{name} does not apply to a {stored.settings.job} model. Leave it out.")
        return cls(answerer, stored, model)

    @property
    def job(self) -> str:
        return self.stored.settings.job

    @property
    def step(self) -> int:
        return self.stored.step

    def about(self) -> dict[str, object]:
        return {"job": self.job, "step": self.step, "model": self.model}


class ModelSource(Protocol):
    """Another thread may replace `served` at any moment."""

    served: ServedModel
