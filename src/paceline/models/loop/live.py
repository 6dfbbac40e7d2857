"""A loop as its own script holds it."""

import math
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import nn

from paceline.errors import InputError
from paceline.models.loop.learner import Body, LoopLearner
from paceline.models.loop.objects import LoopObjects
from paceline.models.loop.optimiser import LoopOptimiser
from paceline.models.pytorch import datasets
from paceline.models.pytorch.features import spec_of
from paceline.models.pytorch.feeds import training_feed
from paceline.models.pytorch.inspection import describe_model
from paceline.models.pytorch.preflight import slicing_warnings
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.validation import of_training
from paceline.ps.layout import Layout, Part
from paceline.ps.ledger import Slice
from paceline.ps.step_blocks import TakeStepBlock
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features, Notify
from paceline.trainer.setup import Setup

_MOST_WATCHED_VALUES = 1 << 18  # A larger buffer would be slow to compare at every step.


class LiveLoop:
    """A `LoopSource`."""

    def __init__(self, objects: LoopObjects, body: Body, has_valid_loss: bool) -> None:
        self.objects, self.body, self._has_valid_loss = objects, body, has_valid_loss
        self.notices: list[str] = []  # All that it has had to say.

    def open_datasets(self, settings: ModuleSettings, notify: Notify) -> dict[str, IndexedDataset]:
        found = datasets.open_datasets(self.objects.job, settings, partial(self._say, notify))
        if "valid" in found and not self._has_valid_loss:
            raise InputError("To validate, the loop needs valid_loss=lambda model, batch: the loss of those rows.")
        return found

    def inspect(self, settings: ModuleSettings, datasets: dict[str, Any], notify: Notify) -> Features:
        objects = self.objects
        features = describe_model(objects, objects.optimisers)
        features["lockstep"] = True
        self._watch_buffers(features["tensors"])
        features["several_optimizers"] = len(objects.optimisers) > 1
        features["handed"] = [type(each).__name__ for each in (*objects.schedulers, *objects.state)]
        features["groups"] = {
            f"{key} of group {number}": value
            for number, group in enumerate(objects.side_state()["groups"])
            for key, value in group.items()
            if isinstance(value, float) and math.isfinite(value)
        }
        if objects.plateaus and "valid" in datasets:
            features |= {"plateau": True, "plateau_mode": getattr(objects.plateaus[0], "mode", None)}
        for line in slicing_warnings(objects, settings):
            self._say(notify, line)
        with closing(training_feed(objects.job, settings, features, datasets["train"])) as feed:
            return features | of_training(objects, settings, features, datasets, feed.depth)

    def training(self, setup: Setup) -> "LoopTraining":
        return LoopTraining(setup, self)

    def _say(self, notify: Notify, text: str) -> None:
        self.notices.append(text)
        notify(text)

    def _watch_buffers(self, tensors: dict[str, Any]) -> None:
        """The body cannot be tried out, so any buffer may move. Each checkpoint compares those that are not watched."""
        modules, saved = dict(self.objects.module.named_modules()), self.objects.module.state_dict().keys()
        for name in saved & self.objects.buffer_names:
            buffer, owner = self.objects.tensor(name), modules[name.rpartition(".")[0]]
            is_plain = buffer.layout == torch.strided and not (buffer.is_complex() or buffer.dtype == torch.bool)
            if is_plain and 0 < buffer.numel() <= _MOST_WATCHED_VALUES and not tensors[name].get("infinite"):
                is_usual = isinstance(owner, nn.modules.batchnorm._BatchNorm) and owner.training
                tensors[name] |= {"role": "moving", "left_out": False} | ({} if is_usual else {"watched": True})


class LoopTraining:
    """A `Training`."""

    counts_nonzero = False
    take_step_block: TakeStepBlock | None = None

    def __init__(self, setup: Setup, live: LiveLoop) -> None:
        self._setup, self._objects, self._body = setup, live.objects, live.body
        self.spec, self._objects.base_seed = spec_of(setup.settings, setup.features), setup.settings.seed
        self._objects.check_shapes(setup.features)

    def initial_parts(self) -> Iterator[Part]:
        return self._optimiser().parts()

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> LoopOptimiser:
        return self._optimiser()

    def learner(self, alone: bool) -> LoopLearner:
        return LoopLearner(self._setup, self._objects, self.spec, alone, self._body)

    def digests(self) -> dict[str, str]:
        raise AssertionError("check takes no loop")

    def diagnose(self, piece: Slice) -> list[str]:
        raise AssertionError("check takes no loop")

    def _optimiser(self) -> LoopOptimiser:
        return LoopOptimiser(self._objects, self._setup.features, self.spec)
