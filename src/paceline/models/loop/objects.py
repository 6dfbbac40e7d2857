"""The objects that a script hands to its loop, and reading and restoring their state."""

import copy
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.errors import InputError
from paceline.models.pytorch.built import BuiltModel, needs_an_argument
from paceline.models.pytorch.outlines import copy_into
from paceline.models.pytorch.user_code import part_name
from paceline.user_job import Job


class LoopObjects(BuiltModel):
    """The script's own model, which stays on its device and in its mode, with its optimisers and other state."""

    def __init__(self, job: Job, optimisers: Any, schedulers: Any, state: Any) -> None:
        module = job.model()
        device = next((each.device for each in module.parameters()), torch.device("cpu"))
        super().__init__(job, 0, str(device))
        for name in self.tables:
            raise InputError(f"{part_name(name)} is a table, which needs servers. Train it with a paceline.Job.")
        self.optimisers: list[Optimizer] = _listed(optimisers)
        self.schedulers, self.state = _listed(schedulers), _listed(state)
        if not self.optimisers or not all(isinstance(each, Optimizer) for each in self.optimisers):
            raise InputError("The loop's optimizer must be a torch optimiser, or a list of them.")
        for each in (each for each in self.schedulers if not hasattr(each, "last_epoch")):
            raise InputError(
                f"The loop's schedule is a {type(each).__name__}, and not one of torch's schedulers. Hand it over in "
                "state=[...], and step it in the body."
            )
        for each in self.state:
            _state_of(each)
        self.chosen = self.optimisers  # Those that the update under way is for.
        self.validated_at = -1  # The last step whose validation the schedulers have heard.

    @property
    def plateaus(self) -> list[Any]:
        return [each for each in self.schedulers if needs_an_argument(each.step)]

    def side_state(self) -> dict[str, Any]:
        """Return all but the tensors of the model and of the optimisers. It shares memory with the objects."""
        groups = [{key: each for key, each in group.items() if key != "params"} for group in self._groups()]
        return {"groups": groups, "objects": [*map(_state_of, [*self.schedulers, *self.state])]}

    def load_side_state(self, state: dict[str, Any]) -> None:
        for group, saved in zip(self._groups(), state["groups"], strict=True):
            group.update(saved)
        for each, saved in zip([*self.schedulers, *self.state], state["objects"], strict=True):
            _load(each, saved)

    def whole_state(self) -> dict[str, Any]:
        """Return all but the model's tensors."""
        return self.side_state() | {
            "optimizers": [each.state_dict() for each in self.optimisers],
            "requires_grad": {name: each.requires_grad for name, each in self.parameters.items()},
            "validated_at": self.validated_at,
        }

    def load_whole_state(self, state: dict[str, Any]) -> None:
        for optimiser, saved in zip(self.optimisers, state["optimizers"], strict=True):
            load_optimiser(optimiser, saved)
        self.load_side_state(state)
        for name, learns in state["requires_grad"].items():
            self.parameters[name].requires_grad_(learns)
        self.validated_at = state["validated_at"]

    def _groups(self) -> list[dict[str, Any]]:
        return [group for each in self.optimisers for group in each.param_groups]

    def _make_module(self, columns: object) -> nn.Module:
        module: nn.Module = self.job.model()
        return module

    def _start_training(self) -> None:
        """The script decides the mode."""


def as_module(model: Any) -> nn.Module:
    several = model.values() if isinstance(model, Mapping) else model if isinstance(model, list | tuple) else [model]
    if not all(isinstance(each, nn.Module) for each in several):
        raise InputError(
            f"The loop's model is a {type(model).__name__}, but must be a module, or a list or dict of them."
        )
    if isinstance(model, nn.Module):
        return model
    return nn.ModuleDict(dict(model)) if isinstance(model, Mapping) else nn.ModuleList(model)


def load_optimiser(optimiser: Optimizer, state: dict[str, Any]) -> None:
    """PyTorch would replace the groups, and a script that holds one would then set a rate that nothing reads."""
    groups = optimiser.param_groups
    try:
        optimiser.load_state_dict(state)
    except ValueError as error:
        raise InputError(f"The optimiser is not the one that this run saved: {error}. Put it back.") from None
    for group, loaded in zip(groups, optimiser.param_groups, strict=True):
        group.update(loaded)
    optimiser.param_groups = groups


def cloned(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        result = copy.copy(value)
        for key, each in value.items():
            result[key] = cloned(each)
        return result
    if type(value) in (list, tuple):
        return type(value)(map(cloned, value))
    return value if isinstance(value, int | float | str | None) else copy.deepcopy(value)


def _listed(given: Any) -> list[Any]:
    return [] if given is None else list(given) if isinstance(given, Sequence) else [given]


def _state_of(held: Any) -> Any:
    if hasattr(held, "state_dict") and hasattr(held, "load_state_dict"):
        return held.state_dict()
    if isinstance(held, torch.Generator):
        return held.get_state()
    if isinstance(held, Tensor):
        return held.detach()
    if isinstance(held, np.ndarray | dict | list | deque):
        return held
    raise InputError(
        f"The loop's state holds a {type(held).__name__}, which cannot be restored in place. Hand over objects that "
        "have state_dict and load_state_dict, tensors, dicts, lists or a torch.Generator."
    )


def _load(held: Any, saved: Any) -> None:
    if hasattr(held, "load_state_dict"):
        held.load_state_dict(saved)
    elif isinstance(held, torch.Generator):
        held.set_state(saved.cpu())
    elif isinstance(held, Tensor):
        held.data.copy_(saved)
    elif isinstance(held, np.ndarray):
        held[...] = saved
    elif isinstance(held, deque):
        held.clear()
        held.extend(saved)
    else:
        copy_into(held, saved)
