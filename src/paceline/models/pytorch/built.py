"""One process's instance of a user's model: its tensors by name, its tables, and its optimiser."""

import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.models.pytorch.eager_optimisers import without_compile_guard
from paceline.models.pytorch.embedding import _TableModule
from paceline.models.pytorch.tensors import to_tensor
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code
from paceline.user_job import Job


class Parameters(list[torch.nn.Parameter]):
    """The argument of the job's `optimizer`. `module` lets it group the parameters by name."""

    module: torch.nn.Module


class BuiltModel:
    def __init__(self, job: Job, seed: int, device: str = "cpu") -> None:
        self.job, self.device, self._seed = job, torch.device(device), seed
        seed_all(seed)
        with user_code():
            module = job.model()
            if not isinstance(module, torch.nn.Module):
                raise InputError(f"The job's model returned a {type(module).__name__}, not a torch.nn.Module.")
            self.module = module.to(self.device)
        named = dict(module.named_modules())
        if any(isinstance(each, torch.nn.parallel.DistributedDataParallel) for each in named.values()):
            raise InputError("The job's model is wrapped in DistributedDataParallel. Return the plain module.")
        if lazy := [name for name, each in module.named_parameters() if torch.nn.parameter.is_lazy(each)]:
            raise InputError(f"{lazy[0]} has no shape yet. Call the model once on an example before returning it.")
        self.tables = {name: each for name, each in named.items() if isinstance(each, _TableModule)}
        # A submodule left in eval mode, such as a frozen backbone, stays so. A whole model is put in training mode.
        self._modes = [(each, each.training or not module.training) for each in named.values()]
        self.set_training(True)
        self._requires_grad = [(each, each.requires_grad) for each in module.parameters()]

    def seed(self, *purpose: int | str) -> None:
        """Seed the global generators for one use of the user's code."""
        seed_all(seed := seed_for(self._seed, *purpose))
        if self.device.type == "cuda":
            torch.cuda.manual_seed_all(seed)

    def set_training(self, training: bool) -> None:
        self.module.train(training)
        for each, mode in self._modes if training else ():
            each.training = each.training and mode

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

    def versions(self, names: Iterable[str]) -> dict[str, tuple[int, int]]:
        """Return a value for each tensor that changes when the tensor is replaced or written to."""
        return {name: (id(tensor := self.tensor(name)), tensor._version) for name in names}

    def make_optimiser(self, step: int) -> tuple[torch.optim.Optimizer, Any]:
        """Return the user's optimiser, and their scheduler advanced to `step`."""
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
            for _ in range(step if scheduler else 0):
                scheduler.step()
        return optimiser, scheduler

    def metrics(self, batch: Any) -> dict[str, float]:
        with user_code():
            found = {} if self.job.metrics is None else self.job.metrics(self.module, batch)
        try:
            means = {str(name): float(value) for name, value in found.items()}
        except (AttributeError, TypeError, ValueError, RuntimeError):
            raise InputError("The job's metrics must return a dict of numbers, each a mean over the rows.") from None
        if taken := sorted(means.keys() & {"loss", "rows"}):
            raise InputError(f"The job's metrics hold {taken[0]!r}, which is reported already. Give it another name.")
        return means

    def loss(self, batch: Any) -> Tensor:
        with user_code():
            loss = self.job.loss(self.module, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            found = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise InputError(f"The job's loss returned {found}, but must return one tensor value: the rows' mean.")
        return loss.reshape(())
