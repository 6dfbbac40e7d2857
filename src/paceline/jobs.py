"""The kinds of job. Each is only a model, a reader and defaults."""

from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, Protocol, cast

from paceline.config.schema import Settings
from paceline.models.rows.protocols import RowJob
from paceline.trainer.learning import Training
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

Notify = Callable[[str], None]


class JobKind(Protocol):
    """What each job's module provides."""

    def on_machine(self, settings: Settings, notify: Notify) -> Settings:
        """Return the settings with the device, and whatever depends on it, resolved."""

    def open_datasets(self, settings: Settings, spool: Path, notify: Notify) -> dict[str, Any]: ...

    def defaults(self, settings: Settings, train: Any, rows: int, features: dict[str, Any] | None) -> dict[str, Any]:
        """Return the automatic settings for training on `rows` of these. They never depend on the cluster.

        `features` are those of the model that it starts from, or what `RowKind.describe` gave.
        """

    def settle(
        self, settings: Settings, datasets: dict[str, Any], stored: dict[str, Any] | None, notify: Notify
    ) -> dict[str, Any]:
        """Refuse what cannot work, and return the features: what the model must remember, or has `stored`."""

    def has_tables(self, features: dict[str, Any]) -> bool: ...

    def row_seconds(self, setup: Setup) -> float | None:
        """Estimate one core's time to learn from a row, to within a few times. None if that cannot be known."""

    def training(self, setup: Setup, device: str) -> Training: ...


class RowKind(JobKind, Protocol):
    """A built-in job, which can also score files."""

    def describe(self, settings: Settings, train: RowDataset, notify: Notify) -> dict[str, Any]:
        """Return a new model's features: how rows become its inputs."""

    def create(self, settings: Settings, features: dict[str, Any], device: str = "cpu") -> RowJob: ...


def kind_of(settings: Settings) -> JobKind:
    return cast(JobKind, import_module(f"paceline.jobs.{settings.job}"))
