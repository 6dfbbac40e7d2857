"""The one plug-in. A job says what its settings, inputs, model, objective and scoring are; the core does the rest."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple

from paceline.arrays import Array
from paceline.config.schema import JobSettings, Settings
from paceline.errors import InputError
from paceline.jobs import job_type
from paceline.trainer.devices import resolved_devices
from paceline.trainer.learning import Training
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.serving.predictor import Predictor
    from paceline.serving.scorer import Scorer
    from paceline.serving.stored import StoredModel
    from paceline.trainer.checkpoints import Checkpoint
    from paceline.trainer.trainer import Trainer

Notify = Callable[[str], None]
Features = dict[str, Any]  # What a model remembers of its data, such as its columns and classes. Stored as JSON.


class JobType(ABC, Generic[JobSettings]):
    """What every job provides: its settings, and a way to score with what it has saved."""

    settings: type[JobSettings]

    runs_user_code = False  # If so, each process builds the data and the model for itself, from the user's file.
    restores_finished = False  # Whether --auto-resume loads a finished run into the workers, and does not just exit.
    goal_metric = "auc"  # What `paceline tune` improves by default.
    metrics: tuple[str, ...] = ("auc", "logloss")  # The figures that it reports on held-out rows.
    serve_options: tuple[str, ...] = ()  # Those of `StoredModel.given` that its predictor reads.

    def goal_for(self, task: str | None) -> str:
        """Return what `paceline tune` improves by default, for the task that the settings name."""
        return "rmse" if task == "regression" else self.goal_metric

    def imports(self) -> list[str]:
        """Return the slow imports that are worth making once, before a job's processes are forked."""
        return [type(self).__module__]

    def compiling_ahead(self) -> AbstractContextManager[None]:
        """Return a context for a whole run, in which its later kernels may be compiled beside its first ones."""
        return nullcontext()

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        raise InputError("This job has no synthetic data. Give it files of your own.")

    def from_memory(self, data: Any, folder: Path) -> dict[str, Any]:
        """Return the settings that stand for a Python caller's `data`, if only this job can read such an object."""
        return {}

    @abstractmethod
    def scorer(self, stored: "StoredModel") -> "Scorer":
        """Return what serves `eval`, `predict` and `paceline.load`."""

    def predictor(self, stored: "StoredModel") -> "Predictor":
        """Return what answers the requests of `serve`, with everything compiled."""
        raise InputError(
            f"serve does not take a {stored.settings.job} model. "
            "Use paceline predict, or paceline.load in a server of your own."
        )

    def export_files(self, stored: "StoredModel", onnx: bool) -> Iterator[tuple[str, Iterable[bytes]]]:
        """Yield the name and the content of each file for other tools that goes into a full export."""
        if onnx:
            raise InputError(f"--onnx does not take a {stored.settings.job} model. Leave it out.")
        return iter(())

    def dense_shapes(self, settings: JobSettings, features: Features) -> Mapping[str, tuple[int, ...]]:
        """Return the shapes of the tensors that checkpoints hold flat, and cut into ranges."""
        return {}

    def defining_features(self, features: Features) -> Features:
        """Return the features that two models must share for a delta export to lead from one to the other."""
        return features

    def lineage(self, features: Features) -> str:
        """Return what a model shares with those that --from has made of it, even if they have other features."""
        defining = json.dumps(self.defining_features(features), sort_keys=True)
        return features.get("lineage") or hashlib.sha256(defining.encode()).hexdigest()[:16]


class StepJob(JobType[JobSettings]):
    """A job that takes steps on one global batch, and so runs on the trainer, on any cluster.

    `runs/prepare.py` calls the methods from `on_machine` to `has_tables` in the order in which they stand here.
    """

    # Where the parameters go when only --workers is given. "shards" puts the dense ones on the servers too, if the
    # workers share one machine's processors. "one server" suits steps that are too short to share.
    default_layout: Literal["all-reduce", "shards", "one server"] = "all-reduce"
    reading = "reading"  # What a worker that waits for its input is waiting for.
    fetches_features = False  # Whether workers fetch input from each other, so that they report a cache's hit rate.
    validation_source = "--valid DATA"  # How a user gives it validation rows.

    def continued(self, stored: dict[str, Any], given: dict[str, Any], features: Features) -> dict[str, Any]:
        """Return the settings of the model that --from changes, as they are to be. It refuses any other change."""
        return {}

    def on_machine(self, settings: JobSettings, notify: Notify) -> JobSettings:
        """Return the settings with the device, and whatever depends on it, resolved."""
        return replace(settings, device=resolved_devices(settings))

    @abstractmethod
    def open_datasets(self, settings: JobSettings, spool: Path, notify: Notify) -> dict[str, Any]:
        """Return the splits train, valid and test, as far as there are any. `spool` is a scratch folder."""

    def open_datasets_for(
        self, stored: Features | None, settings: JobSettings, spool: Path, notify: Notify
    ) -> dict[str, Any]:
        """Return `open_datasets`. A job overrides this if the features of a model to go on with shape them."""
        return self.open_datasets(settings, spool, notify)

    def reopen_datasets(self, setup: Setup, spool: Path) -> dict[str, Any]:
        """Return `open_datasets` as a worker that cannot use the coordinator's copies opens them."""
        return self.open_datasets_for(setup.features, setup.settings.as_type(self.settings), spool, lambda _: None)

    def describe(
        self, settings: JobSettings, train: Any, stored: Features | None, notify: Notify
    ) -> tuple[JobSettings, Features | None]:
        """Add what the data shows to the settings and the features. `stored` are those of a model to go on with."""
        return settings, stored

    @abstractmethod
    def defaults(self, settings: JobSettings, train: Any, rows: int, features: Any) -> dict[str, Any]:
        """Return the automatic settings, `batch` among them, for so many rows. They never depend on the cluster."""

    def tuned(
        self, settings: JobSettings, given: Collection[str], train: Any, rows: int, features: Any
    ) -> dict[str, Any]:
        """Return better `defaults` that suit only each other, unless the user has `given` a setting that they need."""
        return {}

    @abstractmethod
    def validate(self, settings: JobSettings, datasets: dict[str, Any], features: Any, notify: Notify) -> Features:
        """Refuse what cannot work, and return the final features."""

    def with_new_data(self, features: Features, train: Any) -> Features:
        """Return the features of a model that goes on to new rows, under --from."""
        return features

    def attachments(
        self, settings: JobSettings, features: Features, train: Any, origin: "Checkpoint | None", resumed: bool
    ) -> dict[str, Array]:
        """Return `Setup.attachments`."""
        return {}

    def starting_point(self, settings: JobSettings, features: Features, origin: "Checkpoint", spool: Path) -> Path:
        """Return the checkpoint that --from loads: the origin, or a copy that suits a model which has changed."""
        return origin.path

    def has_tables(self, features: Features) -> bool:
        return False

    def may_balance(self, settings: JobSettings) -> bool:
        """Return whether slices follow the workers' speeds by default."""
        return True

    def row_seconds(self, setup: Setup) -> float | None:
        """Estimate one core's time to learn from a row, to within a few times. None if that cannot be known."""
        return None

    def outline(self, setup: Setup) -> "Outline":
        """Return the job's own words for the lines that are printed at the start."""
        return Outline()

    def observer(self, setup: Setup) -> Callable[[str, dict[str, Any]], None] | None:
        """Return a function that hears the run's events, in the process that started it. See `Observer`."""
        return None

    def trainer(self, setup: Setup) -> "type[Trainer] | None":
        """Return a training loop to use in place of `Trainer`, as a stream needs."""
        return None

    @abstractmethod
    def training(self, setup: Setup, device: str) -> Training:
        """Return the job as one process holds it: a worker, a server or the coordinator."""


class RoundJob(JobType[JobSettings]):
    """A job whose unit is a round among clients. It has no global batch, so it runs its own loop."""

    @abstractmethod
    def run(
        self, given: dict[str, Any], out: Path, resume: bool, observe: Callable[[str, dict[str, Any]], None]
    ) -> dict[str, Any]:
        """Train, and return the summary."""


class Outline(NamedTuple):
    model: Sequence[str] = ()  # before the optimiser
    remarks: Sequence[str] = ()  # after its rates
    running: Sequence[str] = ()
    lines: Sequence[str] = ()


def step_job(settings: Settings) -> StepJob[Settings]:
    job = job_type(settings.job)
    assert isinstance(job, StepJob)
    return job
