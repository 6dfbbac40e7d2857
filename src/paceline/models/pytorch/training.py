"""A user's own model in training: its state in one process."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, wraps
from typing import Any

import torch

from paceline.arrays import Array, digest
from paceline.embedding.table import PAGE_BYTES
from paceline.models.pytorch import diagnosis
from paceline.models.pytorch.after_step import Callbacks
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import spec_of
from paceline.models.pytorch.feeds import Feed, training_feed
from paceline.models.pytorch.inspection import attribute_digests
from paceline.models.pytorch.learner import ModuleLearner
from paceline.models.pytorch.optimiser import ModuleOptimiser
from paceline.models.pytorch.plain_loop import PlainLoop
from paceline.models.pytorch.scoring import measure
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.table_reader import columns_of
from paceline.models.pytorch.tensors import to_array
from paceline.models.pytorch.user_code import fresh_job, load_job
from paceline.ps.layout import CONSTANT, VALUE, Layout, Part
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import Optimiser
from paceline.ps.step_blocks import TakeStepBlock
from paceline.trainer.setup import Setup
from paceline.user_job import Job, is_iterable


class ModuleTraining:
    """A `Training`. The model is built when it is first needed."""

    counts_nonzero = False
    take_step_block: TakeStepBlock | None = None

    def __init__(self, setup: Setup, device: str) -> None:
        self._setup, self._device, self._has_made_optimiser = setup, device, False
        self._settings = setup.settings.as_type(ModuleSettings)
        self.spec = spec_of(setup.settings, setup.features)

    @cached_property
    def _built(self) -> BuiltModel:
        built = self._build()
        built.check_shapes(self._setup.features)
        return built

    @property
    def _job(self) -> Job:
        return load_job(self._settings.source, self._settings.arg)

    def _build(self, job: Job | None = None) -> BuiltModel:
        return BuiltModel(job or self._job, self._settings.seed, self._device, columns_of(self._setup.features))

    def initial_parts(self) -> Iterator[Part]:
        if not self._has_made_optimiser:  # Building an optimiser may write to the model, as in one process.
            self._built.make_optimiser(0)
            self._has_made_optimiser = True
        slots = {name: CONSTANT if name in self.spec.constants else VALUE for name in self._setup.features["tensors"]}
        yield from Part.bounded({(name, slot): to_array(self._built.tensor(name)) for name, slot in slots.items()})
        yield from Part.bounded(Callbacks(self._built, self._job.callbacks).slots())
        for name, table in self._built.tables.items():
            ids, rows = table._loaded()
            count = max(1, PAGE_BYTES // (4 * table.dim))
            for first in range(0, len(ids), count):
                yield Part({}, {name: (ids[first : first + count], rows[first : first + count, None])})

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> Optimiser:
        if not in_worker:
            torch.set_num_threads(1)
        self._has_made_optimiser = True
        return ModuleOptimiser(self._built, self._setup.features, self.spec, layout, index, step, in_worker)

    def learner(self, alone: bool) -> ModuleLearner:
        return ModuleLearner(self._setup, self._built, self.spec, alone)

    def digests(self) -> dict[str, str]:
        built = self._built
        found = {f"tensor {name}": digest([to_array(built.tensor(name))]) for name in self._setup.features["tensors"]}
        return found | {f"attribute {name}": each for name, each in attribute_digests(built).items()}

    def diagnose(self, piece: Slice) -> list[str]:
        return diagnosis.diagnose(self._reference_model, *self._reference_feed.of_step(piece))

    def faults_of_loss(self, piece: Slice) -> list[str]:
        return diagnosis.faults_of_loss(self._reference_model, *self._reference_feed.of_step(piece))

    def measure(self, outputs: list[dict[str, Array]]) -> dict[str, float | None]:
        return measure(self._job, outputs)

    def reference(self, origin: list[Part], age: int) -> PlainLoop:
        return PlainLoop(self._setup, self._reference_model, self._reference_feed, origin, age)

    @cached_property
    def _reference_feed(self) -> Feed:
        job = self._job
        if is_iterable(job.data) and hasattr(job.data, "state_dict"):  # Two readers cannot share its position.
            job = replace(job, data=copy.deepcopy(job.data))
        return training_feed(job, self._settings, self._setup.features, self._setup.datasets["train"])

    @cached_property
    def _reference_model(self) -> BuiltModel:
        """A second model for `check`, which shares nothing with the one that is trained."""
        job, trained = (
            fresh_job(self._settings.source, self._settings.arg),
            set(map(id, self._built.module.parameters())),
        )

        @wraps(job.model, updated=())
        def model(*columns: Any) -> Any:
            made = job.model(*columns)  # It may reuse layers that another file built at import.
            return made if trained.isdisjoint(map(id, made.parameters())) else copy.deepcopy(made)

        built = self._build(replace(job, model=model))
        for name, table in built.tables.items():
            table._spec = self.spec.tables[name]
        return built
