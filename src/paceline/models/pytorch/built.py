"""One process's instance of a user's model: its tensors by name, its tables, and its optimiser."""

import inspect
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.gpu import seed_gpu
from paceline.metrics.objectives import count_of
from paceline.models.pytorch.eager_optimisers import without_compile_guard
from paceline.models.pytorch.embedding import _TableModule
from paceline.models.pytorch.in_step import within
from paceline.models.pytorch.losses import Loss
from paceline.models.pytorch.tensors import to_tensor
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code
from paceline.user_job import Job, whole_set_metrics


class Parameters(list[torch.nn.Parameter]):
    """The argument of the job's `optimizer`. `module` lets it group the parameters by name."""

    module: torch.nn.Module


class BuiltModel:
    def __init__(self, job: Job, seed: int, device: str = "cpu", columns: object = None) -> None:
        """`columns` describe a table, for a job that is given one."""
        self.job, self.device, self.base_seed = job, torch.device(device), seed
        self.module = module = self._make_module(columns)
        named = dict(module.named_modules())
        if any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in named.values()):
            raise InputError("The model is wrapped in DistributedDataParallel. Give paceline the plain module.")
        if lazy := [name for name, each in module.named_parameters() if torch.nn.parameter.is_lazy(each)]:
            raise InputError(f"{lazy[0]} has no shape yet. Call the model once on an example before handing it over.")
        self.tables = {name: each for name, each in named.items() if isinstance(each, _TableModule)}
        # A submodule left in eval mode, such as a frozen backbone, stays so. A whole model is put in training mode.
        self._modes = [(each, each.training or not module.training) for each in named.values()]
        self._start_training()
        self._requires_grad = [(each, each.requires_grad) for each in module.parameters()]

    def _make_module(self, columns: object) -> torch.nn.Module:
        seed_all(self.base_seed)
        seed_gpu(self.device, self.base_seed)
        takes_columns = columns is not None and needs_an_argument(self.job.model)
        with user_code():
            module = self.job.model(*[columns] * takes_columns)
            if not isinstance(module, torch.nn.Module):
                raise InputError(f"The job's model returned a {type(module).__name__}, not a torch.nn.Module.")
            return module.to(self.device)

    def _start_training(self) -> None:
        self.set_training(True)

    def seed(self, *purpose: int | str) -> None:
        """Seed the global generators for one use of the user's code."""
        seed_all(seed := seed_for(self.base_seed, *purpose))
        seed_gpu(self.device, seed)

    def set_training(self, training: bool) -> None:
        self.module.train(training)
        for each, mode in self._modes if training else ():
            each.training = each.training and mode

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        modes = [(each, each.training) for each in self.module.modules()]
        self.module.eval()
        try:
            with torch.no_grad(), within(whole_batch=None, logged=None):
                yield
        finally:
            self.module.train(modes[0][1])
            for each, mode in modes:
                each.training = mode

    @cached_property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters by name. Tied ones appear once, and the tables' placeholders are left out."""
        placeholders = {id(table.rows) for table in self.tables.values()}
        return {name: each for name, each in self.module.named_parameters() if id(each) not in placeholders}

    @cached_property
    def buffer_names(self) -> list[str]:
        placeholders = {id(table.ids) for table in self.tables.values()}
        return [name for name, each in self.module.named_buffers() if id(each) not in placeholders]

    def tensor(self, name: str) -> Tensor:
        """Return a parameter or buffer. A buffer is looked up each time, since a module may replace it."""
        return self.parameters[name] if name in self.parameters else self.module.get_buffer(name)

    def assign(self, name: str, array: Array) -> None:
        tensor = self.tensor(name)
        value = to_tensor(array, tensor.dtype)
        with torch.no_grad():
            tensor.copy_(value if tensor.layout == torch.strided else value.to_sparse(layout=tensor.layout))

    def check_shapes(self, features: dict[str, Any]) -> None:
        shapes = {name: list(self.tensor(name).shape) for name in [*self.parameters, *self.buffer_names]}
        expected = {name: each["shape"] for name, each in features["tensors"].items()}
        for name in sorted(shapes.keys() | expected.keys()):
            if shapes.get(name) != expected.get(name):
                raise InputError(
                    f"The model differs from the coordinator's: {name} is {shapes.get(name, 'absent')} here, and "
                    f"{expected.get(name, 'absent')} there. Give every process the same job."
                )

    def versions(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Return a value for each tensor that changes when the tensor is replaced or written to."""
        return {name: (id(tensor := self.tensor(name)), tensor._version) for name in names}

    def make_optimiser(self, step: int) -> tuple[torch.optim.Optimizer, Any]:
        """Return the user's optimiser, and their scheduler advanced to `step`, unless that needs a metric."""
        for parameter, learns in self._requires_grad:  # A rollback may return to before a layer was unfrozen.
            parameter.requires_grad_(learns)
        parameters = Parameters(self.module.parameters())
        parameters.module = self.module
        with user_code(), warnings.catch_warnings(), without_compile_guard():
            optimiser = self.job.optimizer(parameters)
            if not isinstance(optimiser, torch.optim.Optimizer):
                raise InputError(f"The job's optimizer returned a {type(optimiser).__name__}, not one torch optimiser.")
            scheduler: Any = self.job.schedule and self.job.schedule(optimiser)
            if self.job.schedule and not hasattr(scheduler, "step"):
                raise InputError(f"The job's schedule returned a {type(scheduler).__name__}, not a scheduler.")
            warnings.simplefilter("ignore")  # A scheduler warns if it is stepped before its optimiser.
            for _ in range(step if scheduler and not needs_an_argument(scheduler.step) else 0):
                scheduler.step()
        return optimiser, scheduler

    def metric_totals(self, batch: Any, rows: int) -> dict[str, float]:
        """Return the sum of each metric that is computed batch by batch, and its count where that is not the rows."""
        if not callable(self.job.metrics) or whole_set_metrics(self.job):
            return {}
        with user_code():
            found = self.job.metrics(self.module, batch)
        totals = {}
        try:
            for name, value in found.items():
                if isinstance(value, tuple):
                    totals[str(name)], totals[count_of(name)] = map(float, value)
                else:
                    totals[str(name)] = float(value) * rows
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise InputError(
                "The job's metrics must return a dict of numbers, each a mean over the rows or else (sum, count)."
            ) from None
        check_metric_names(totals)
        return totals

    def metrics(self, batch: Any) -> dict[str, float]:
        """Return those metrics as means."""
        totals = self.metric_totals(batch, 1)
        named = (name for name in totals if not name.endswith(count_of("")))
        return {name: totals[name] / (totals.get(count_of(name)) or 1) for name in named}

    def counted_loss(self, batch: Any) -> Loss:
        with user_code():
            return Loss.of(self.job.loss(self.module, batch), "The job's loss returned")

    def loss(self, batch: Any) -> Tensor:
        return self.counted_loss(batch).mean()


def check_metric_names(names: Iterable[str]) -> None:
    for name in sorted({"loss", "rows", "skipped_rows"}.intersection(names)):
        raise InputError(f"The job's metrics hold {name!r}, which is reported already. Give it another name.")


def needs_an_argument(function: Callable[..., Any]) -> bool:
    return any(
        each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD and each.name != "self"
        for each in inspect.signature(function).parameters.values()
    )
