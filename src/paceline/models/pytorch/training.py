"""A user's own model in training: its data sets, the checks before the start, and its state in one process."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from paceline.arrays import digest
from paceline.embedding.table import PAGE_BYTES
from paceline.errors import InputError
from paceline.kernels.keyed import key_for, permutation
from paceline.models.pytorch import diagnosis
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.data_digest import DataDigest
from paceline.models.pytorch.features import spec_of
from paceline.models.pytorch.forking import in_fork_or_here
from paceline.models.pytorch.inspection import attribute_digests, inspect_model
from paceline.models.pytorch.item_reader import SAMPLED_ITEMS, ItemReader
from paceline.models.pytorch.learner import ModuleLearner
from paceline.models.pytorch.optimiser import ModuleOptimiser
from paceline.models.pytorch.plain_loop import PlainLoop
from paceline.models.pytorch.preflight import run_trials, startup_warnings
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.tensors import to_array
from paceline.models.pytorch.user_code import fresh_job, list_parts, load_job, user_code
from paceline.ps.layout import CONSTANT, VALUE, Layout, Part
from paceline.ps.ledger import Slice
from paceline.ps.step_blocks import TakeStepBlock
from paceline.trainer.items import IndexedDataset, IndexedPlan
from paceline.trainer.plan import cut_for_holdout
from paceline.trainer.setup import Setup

_EXAMPLE_ROWS = 8


def open_datasets(settings: ModuleSettings, spool: Path, notify: Callable[[str], None]) -> dict[str, IndexedDataset]:
    job = load_job(settings.source)
    if settings.holdout and job.valid is not None:
        raise InputError("The job's valid and --holdout both choose the validation rows. Give only one.")
    spans = {}
    for split, source in (("train", "data"), ("valid", "valid"), ("test", "test")):
        if (dataset := getattr(job, source)) is not None:
            with user_code():
                spans[split] = source, 0, len(dataset)
            if not spans[split][2]:
                raise InputError(f"The job's {source} has no items.")
    if settings.holdout:
        count = spans["train"][2]
        cut = cut_for_holdout(count, settings.holdout)
        spans |= {"train": ("data", 0, cut), "valid": ("data", cut, count)}
    if not settings.check_data:
        return {split: IndexedDataset(*span, "") for split, span in spans.items()}
    samples = {split: ItemReader(job, span[0], settings.seed).digest(*span[1:]) for split, span in spans.items()}
    with user_code():
        held = {source: DataDigest(getattr(job, source)) for source in {span[0] for span in spans.values()}}
    if not held["data"].is_whole:
        also = f", and by its {list_parts(names)}" if (names := held["data"].attributes) else ""
        notify(
            f"The data is identified by its length and {SAMPLED_ITEMS} of its items{also}. "
            "Workers and --resume will not notice a change elsewhere."
        )
    return {split: IndexedDataset(*span, samples[split], held[span[0]].digest) for split, span in spans.items()}


def validate(
    settings: ModuleSettings,
    datasets: dict[str, IndexedDataset],
    stored: dict[str, Any] | None,
    notify: Callable[[str], None],
) -> dict[str, Any]:
    built = BuiltModel(load_job(settings.source), settings.seed)
    example = np.arange(min(_EXAMPLE_ROWS, len(datasets["train"])))
    features = inspect_model(
        built, lambda: ItemReader(built.job, "data", settings.seed).read(example, 0), settings.batch
    )
    # Try the metrics now, so that a mistake in them shows before an epoch has passed.
    if built.job.metrics and (held_out := datasets.get("valid") or datasets.get("test")):
        rows = ItemReader(built.job, held_out.source, settings.seed).read(example[: len(held_out)] + held_out.first, 0)
        built.set_training(False)
        with torch.no_grad():
            in_fork_or_here(lambda: built.metrics(rows))
        built.set_training(True)
    if stored is not None:
        _check_same_model(features, stored)
        features["tables"] = stored["tables"]
        if features["custom_optimizer"] and "custom_optimizer" not in stored:
            notify(
                f"Warning: the release that saved this run kept only what {features['optimizer']} holds for each "
                "parameter. Any state in its groups or attributes starts afresh."
            )
    # Sample the whole data set, since it may be sorted by label or length.
    spread = permutation(key_for(settings.seed, "trial"), len(datasets["train"]))
    run_trials(built, settings, features, spread, notify)
    for line in startup_warnings(built, settings, features):
        notify(line)
    return features


def _check_same_model(now: dict[str, Any], stored: dict[str, Any]) -> None:
    def parts(features: dict[str, Any]) -> dict[str, Any]:
        tensors = {name: f"{each['dtype']} {each['shape']}" for name, each in features["tensors"].items()}
        tables = {name: f"a table of {spec['dim']}" for name, spec in features["tables"].items()}
        return tensors | tables | {"the optimiser": features["optimizer"]}

    has, had = parts(now), parts(stored)
    for name in sorted(has.keys() | had.keys()):
        if has.get(name) != had.get(name):
            raise InputError(
                f"The job has changed: {name} was {had.get(name, 'absent')} and is {has.get(name, 'absent')}. "
                "Put it back, or train from scratch."
            )


class ModuleTraining:
    """A `Training`. The model is built when it is first needed."""

    counts_nonzero = False
    take_step_block: TakeStepBlock | None = None

    def __init__(self, setup: Setup, device: str) -> None:
        self._setup, self._device, self._has_made_optimiser = setup, device, False
        self._source = setup.settings.as_type(ModuleSettings).source
        self.spec = spec_of(setup.settings, setup.features)
        if setup.settings.exact and device != "cpu":
            torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False

    @cached_property
    def _built(self) -> BuiltModel:
        built = BuiltModel(load_job(self._source), self._setup.settings.seed, self._device)
        shapes = {name: list(built.tensor(name).shape) for name in [*built.parameters, *built.buffer_names]}
        expected = {name: each["shape"] for name, each in self._setup.features["tensors"].items()}
        for name in sorted(shapes.keys() | expected.keys()):
            if shapes.get(name) != expected.get(name):
                raise InputError(
                    f"The model differs from the coordinator's: {name} is {shapes.get(name, 'absent')} here, and "
                    f"{expected.get(name, 'absent')} there. Give every process the same job."
                )
        return built

    def initial_parts(self) -> Iterator[Part]:
        if not self._has_made_optimiser:  # Building an optimiser may write to the model, as in one process.
            self._built.make_optimiser(0)
            self._has_made_optimiser = True
        slots = {name: CONSTANT if name in self.spec.constants else VALUE for name in self._setup.features["tensors"]}
        yield from Part.bounded({(name, slot): to_array(self._built.tensor(name)) for name, slot in slots.items()})
        for name, table in self._built.tables.items():
            ids, rows = table._loaded()
            count = max(1, PAGE_BYTES // (4 * table.dim))
            for first in range(0, len(ids), count):
                yield Part({}, {name: (ids[first : first + count], rows[first : first + count, None])})

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> ModuleOptimiser:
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
        plan, reader = self._setup.plan(), ItemReader(self._built.job, "data", self._setup.settings.seed)
        assert isinstance(plan, IndexedPlan)
        return diagnosis.diagnose(self._reference_model, reader, plan.indices(piece))

    def reference(self, origin: list[Part], age: int) -> PlainLoop:
        return PlainLoop(self._setup, self._reference_model, origin, age)

    @cached_property
    def _reference_model(self) -> BuiltModel:
        """A second model for `check`, which shares nothing with the one that is trained."""
        job, trained = fresh_job(self._source), set(map(id, self._built.module.parameters()))

        def model() -> Any:
            made = job.model()  # It may reuse layers that another file built at import.
            return made if trained.isdisjoint(map(id, made.parameters())) else copy.deepcopy(made)

        built = BuiltModel(replace(job, model=model), self._setup.settings.seed, self._device)
        for name, table in built.tables.items():
            table._spec = self.spec.tables[name]
        return built
