"""The built-in jobs. Each is only a model, a reader and defaults."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, Protocol, cast

from paceline.data.records import Sniffer
from paceline.settings.schema import Settings
from paceline.training.job import Job
from paceline.training.plan import Dataset


class JobKind(Protocol):
    """What each job's module provides."""

    def sniffer(self, settings: Settings) -> Sniffer: ...

    def on_machine(self, settings: Settings, notify: Callable[[str], None]) -> Settings:
        """Return the settings with the device, and whatever depends on it, resolved."""

    def defaults(self, settings: Settings, train: Dataset, rows: int) -> dict[str, Any]:
        """Return the automatic settings for training on `rows` of these. They never depend on the cluster."""

    def describe(self, settings: Settings, train: Dataset) -> dict[str, Any]:
        """Return the features: what the model must remember about how it reads a row."""

    def create(self, settings: Settings, features: dict[str, Any], worker: int = 0) -> Job: ...


def kind_of(settings: Settings) -> JobKind:
    return cast(JobKind, import_module(f"paceline.jobs.{settings.job}"))
