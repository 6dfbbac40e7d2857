"""The built-in jobs. Each is only a model, a reader and defaults."""

from typing import Any, Protocol

from paceline.data.records import Sniffer
from paceline.jobs import ctr
from paceline.settings.schema import Settings
from paceline.training.job import Job
from paceline.training.plan import Dataset


class JobKind(Protocol):
    """What each job's module provides."""

    def sniffer(self, settings: Settings) -> Sniffer: ...

    def defaults(self, settings: Settings, train: Dataset, rows: int) -> dict[str, Any]:
        """Return the automatic settings for training on `rows` of these. They never depend on the cluster."""

    def describe(self, settings: Settings, train: Dataset) -> dict[str, Any]:
        """Return the features: what the model must remember about how it reads a row."""

    def create(self, settings: Settings, features: dict[str, Any], worker: int = 0) -> Job: ...


KINDS: dict[str, JobKind] = {"ctr": ctr}
