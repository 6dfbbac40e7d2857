"""The job of a user's own loop. Only the script has the model, so the coordinator works from a description."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import safetensors.numpy

from paceline.cluster.running_job import GIVEN
from paceline.errors import InputError
from paceline.models.loop.settings import LoopSettings
from paceline.models.pytorch.features import check_same_model, spec_of
from paceline.models.pytorch.job import ModuleJob
from paceline.models.pytorch.settings import ModuleSettings
from paceline.ps.layout import Part
from paceline.ps.step_blocks import TakeStepBlock
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features, Notify
from paceline.trainer.learning import Training
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    pass


class LoopSource(Protocol):
    """The loop itself, in the script; or its `Description`, elsewhere."""

    def open_datasets(self, settings: ModuleSettings, notify: Notify) -> dict[str, IndexedDataset]: ...

    def inspect(self, settings: ModuleSettings, datasets: dict[str, Any], notify: Notify) -> Features: ...

    def training(self, setup: Setup) -> Training: ...


class LoopJob(ModuleJob):
    settings = LoopSettings
    restores_finished = True  # The script goes on with the trained model.
    validation_source = "the loop valid= and valid_loss="

    def imports(self) -> list[str]:
        return [__name__]

    def open_datasets(self, settings: ModuleSettings, spool: Path, notify: Notify) -> dict[str, Any]:
        return _source().open_datasets(settings, notify)

    def validate(
        self, settings: ModuleSettings, datasets: dict[str, Any], stored: Features | None, notify: Notify
    ) -> Features:
        features = _source().inspect(settings, datasets, notify)
        if stored is None:
            return features
        check_same_model(features, stored)
        if features["handed"] != stored["handed"]:
            was, now = (", ".join(each["handed"]) or "nothing" for each in (stored, features))
            raise InputError(f"The loop's schedule and state were {was}, and are {now}. Put them back, or change out.")
        for name, value in features["groups"].items():
            if stored["groups"].get(name, value) != value:
                notify(
                    f"Warning: the optimiser's {name} is {value}, but this run began with {stored['groups'][name]}, "
                    "and goes on as it was saved. To train anew, name another out."
                )
        return features | {"groups": stored["groups"]}

    def observer(self, setup: Setup) -> None:
        return None

    def training(self, setup: Setup, device: str) -> Training:
        return _source().training(setup)


def _source() -> LoopSource:
    if (source := GIVEN.get().job) is None or not hasattr(source, "inspect"):
        raise InputError("This run is of a paceline.Loop, which only its script can train. Run that script again.")
    found: LoopSource = source
    return found


@dataclass(frozen=True)
class Description:
    """A `LoopSource`: what one worker's script has found. `first_state` is a file."""

    datasets: dict[str, dict[str, Any]]
    features: Features
    notices: list[str]
    first_state: str

    @classmethod
    def of(cls, setup: Setup, training: Training, notices: list[str], first_state: Path) -> "Description":
        arrays = {key: array for part in training.initial_parts() for key, array in part.arrays().items()}
        safetensors.numpy.save_file(arrays, first_state)
        return cls(
            {split: asdict(each) for split, each in setup.datasets.items()}, setup.features, notices, str(first_state)
        )

    def open_datasets(self, settings: ModuleSettings, notify: Notify) -> dict[str, IndexedDataset]:
        return {split: IndexedDataset(**each) for split, each in self.datasets.items()}

    def inspect(self, settings: ModuleSettings, datasets: dict[str, Any], notify: Notify) -> Features:
        for text in self.notices:
            notify(text)
        return self.features

    def training(self, setup: Setup) -> Training:
        return _DescribedTraining(setup, self.first_state)


class _DescribedTraining:
    """As much of a `Training` as a coordinator needs."""

    counts_nonzero = False
    take_step_block: TakeStepBlock | None = None

    def __init__(self, setup: Setup, first_state: str) -> None:
        self.spec, self._first_state = spec_of(setup.settings, setup.features), first_state

    def initial_parts(self) -> Iterator[Part]:
        return Part.bounded(Part.from_arrays(safetensors.numpy.load_file(self._first_state)).whole)

    def _in_script(self, *_: object, **__: object) -> NoReturn:
        raise AssertionError("only the script has the model")

    optimiser = learner = digests = diagnose = _in_script
