"""What follows an optimiser's step, wherever that runs: the schedule, the average of the weights, and callbacks."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, MultiStepLR, StepLR

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.models.pytorch.built import BuiltModel, needs_an_argument
from paceline.models.pytorch.in_step import rank, within
from paceline.models.pytorch.outlines import SAVEABLE, Outlines, Unsaveable
from paceline.models.pytorch.tensors import to_array, widened
from paceline.models.pytorch.user_code import user_code
from paceline.ps.layout import AVERAGE, OPTIMISER

Slots = dict[tuple[str, str], Array]

_AVERAGED, _VALIDATIONS = "averaged", "validations"


def counts_epochs(scheduler: Any, epochs: int, epoch_steps: int) -> bool:
    """Whether one of PyTorch's schedulers seems written to be stepped once in each epoch."""
    if isinstance(scheduler, ExponentialLR):
        return bool(scheduler.gamma**epoch_steps < 1e-3)
    if isinstance(scheduler, StepLR):
        period = scheduler.step_size
    elif isinstance(scheduler, MultiStepLR):
        period = max(scheduler.milestones, default=epoch_steps)
    else:
        period = scheduler.T_max if isinstance(scheduler, CosineAnnealingLR) else epoch_steps
    return bool(period <= min(epochs, epoch_steps // 2))


class Scheduler:
    """A user's scheduler, if there is one. It is stepped after each step or, if it needs a metric, each validation.

    None of its state is saved. A new one is advanced to the step, or hears all validations again.
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler, self._heard = scheduler, list[tuple[int, float]]()
        self._needs_metric = bool(scheduler) and needs_an_argument(scheduler.step)

    def step(self) -> None:
        if self._scheduler and not self._needs_metric:
            with user_code(), warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                self._scheduler.step()

    def validated(self, step: int, figure: float) -> None:
        if self._needs_metric and not (self._heard and step <= self._heard[-1][0]):
            self._heard.append((step, figure))
            with user_code():
                self._scheduler.step(figure)

    def slots(self) -> Slots:
        return {(OPTIMISER, _VALIDATIONS): np.array(self._heard, np.float64)} if self._heard else {}

    def load(self, slot: str, array: Array) -> None:
        for step, figure in array.tolist() if slot == _VALIDATIONS else ():
            self.validated(int(step), figure)


class WeightAverage:
    """The average of some parameters over the steps, as torch.optim.swa_utils.AveragedModel would keep it."""

    def __init__(self, built: BuiltModel, names: Iterable[str]) -> None:
        self._built, self._decay = built, built.job.average
        self._names = [name for name in names if name in built.parameters and self._decay is not None]
        self._averages: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}

    def update(self, step: int) -> None:
        for name in self._names if step > self._built.job.average_from else ():
            parameter = self._built.parameters[name]
            if name in self._averages:
                self._counts[name] += 1
                rate = 1 - self._decay if isinstance(self._decay, float) else 1 / self._counts[name]
                self._averages[name].lerp_(widened(parameter.detach()), rate)
            elif parameter.requires_grad:
                self._averages[name], self._counts[name] = widened(parameter.detach()).clone(), 1

    def values(self) -> dict[str, Array]:
        return {
            name: to_array(each.to(self._built.parameters[name].dtype)).reshape(-1)
            for name, each in self._averages.items()
        }

    def slots(self, name: str) -> Slots:
        if name not in self._averages:
            return {}
        return {(name, AVERAGE): to_array(self._averages[name]), (name, _AVERAGED): np.array(self._counts[name])}

    def load(self, name: str, slot: str, array: Array) -> None:
        if name in self._names and slot == AVERAGE:
            self._averages[name] = torch.tensor(array, device=self._built.device)
        elif name in self._names and slot == _AVERAGED:
            self._counts[name] = int(array.item())


class Callbacks:
    """One that has `state_dict` and `load_state_dict` is saved and rolled back with the model."""

    def __init__(self, built: BuiltModel, callbacks: Sequence[Any]) -> None:
        self._built, self._callbacks, self._outlines = built, callbacks, Outlines(built, "callbacks.")
        stateful = [each for each in callbacks if hasattr(each, "state_dict") and hasattr(each, "load_state_dict")]
        self._stateful = {f"{number} {type(each).__name__}": each for number, each in enumerate(stateful)}

    def run(self, step: int, in_worker: bool = True) -> dict[str, float]:
        """Return what they have logged."""
        logged: dict[str, float] = {}
        if not self._callbacks:
            return logged
        self._built.seed("callbacks", step)
        with ExitStack() as held, user_code(), within(rank=rank() * in_worker, whole_batch=None, logged=logged):
            for table in self._built.tables.values():
                held.callback(setattr, table, "_source", table._source)
                table._source = _refuse_lookup
            for callback in self._callbacks:
                callback(step, self._built.module)
        return logged

    def slots(self) -> Slots:
        arrays: list[Array] = []
        try:
            with user_code():
                states = {name: each.state_dict() for name, each in self._stateful.items()}
            outline = {"states": self._outlines.encoded(states, arrays)}
        except Unsaveable as error:
            raise InputError(f"A callback's state_dict holds a {error}, which cannot be saved. {SAVEABLE}") from None
        return self._outlines.slots(outline, arrays) if states else {}

    def load(self, slot: str, array: Array) -> None:
        if self._stateful and (collected := self._outlines.collect(slot, array)):
            states = self._outlines.decoded(collected[0]["states"], collected[1])
            with user_code():
                for name in self._stateful.keys() & states.keys():
                    self._stateful[name].load_state_dict(states[name])


def _refuse_lookup(*_: object) -> Tensor:
    raise InputError("A callback cannot look up a table's rows, which lie elsewhere. Use the job's metrics.")
