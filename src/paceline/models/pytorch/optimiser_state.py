"""Saving and loading all the state of a user's optimiser as checkpoint arrays.

The usual state is a tensor or number for each parameter, and each of those gets its own slot. The rest is saved as a
JSON outline plus its tensors' bytes. It covers what a step changes in groups and attributes, the state of wrapped
optimisers, and which parameters have been frozen or unfrozen.
"""

import json
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.eager_optimisers import is_standard
from paceline.models.pytorch.outlines import SAVEABLE, Outlines, Unsaveable, copy_into
from paceline.models.pytorch.tensors import to_array
from paceline.ps.layout import OPTIMISER

_STATE, _NUMBER = "state.", "number."
_NOT_STATE = ("defaults", "state", "param_groups", "_opt_called")
_SETTINGS = ("params", "lr", "initial_lr", "betas")  # These may be tensors, but only a scheduler writes them.


class OptimiserState:
    """`learning` says which parameters require a gradient at the start of the run."""

    def __init__(self, built: BuiltModel, optimiser: Optimizer, learning: Mapping[str, bool]) -> None:
        self._built, self._optimiser, self._learning = built, optimiser, learning
        self._names = {id(each): name for name, each in built.module.named_parameters()}
        self._outlines = Outlines(built)
        self._custom = [] if is_standard(optimiser) else _with_inner(optimiser)
        self._initial = {place: outline for place, outline, _ in self._candidates()}
        self._stepped: set[tuple[int, int, str]] = set()  # The group entries that are state, and not settings.

    def track_step(self, step: Callable[[], Any]) -> None:
        """Take a step, and note which entries of the groups it sets."""
        before = [(place, group, dict(group)) for place, group in self._groups()]
        step()
        for place, group, was in before:
            self._stepped.update((*place, key) for key, now in group.items() if key not in was or now is not was[key])

    def of_parameter(self, name: str) -> dict[tuple[str, str], Array]:
        state = self._optimiser.state.get(self._built.tensor(name))
        return {
            (name, _STATE + key if isinstance(value, Tensor) else _NUMBER + key): _array(value)
            for key, value in (state.items() if isinstance(state, dict) else ())
            if self._has_slot(key, value)
        }

    def rest(self, names: Collection[str]) -> dict[tuple[str, str], Array]:
        """Return the state that `of_parameter` leaves out for these parameters, and the state of no parameter."""
        arrays: list[Array] = []
        entries = [[place, self._outlines.encoded(self._at(place), arrays)] for place in self._changed_places()]
        for number, optimiser in enumerate(self._custom):
            if number and optimiser.state is self._optimiser.state:
                continue
            for key, state in optimiser.state.items():
                if not number and self._names.get(id(key)) in names and isinstance(state, dict):
                    state = {name: each for name, each in state.items() if not self._has_slot(name, each)}
                try:
                    entries.append(
                        [(number, "state", self._outlines.encoded(key, arrays)), self._outlines.encoded(state, arrays)]
                    )
                except Unsaveable as error:
                    raise InputError(
                        f"The optimiser's state holds a {error}, which cannot be saved. {SAVEABLE}"
                    ) from None
        parameters = self._built.parameters
        learning = {name: not was for name, was in self._learning.items() if parameters[name].requires_grad != was}
        if not entries and not learning:
            return {}
        return self._outlines.slots({"entries": entries, "requires_grad": learning}, arrays)

    def load(self, name: str, slot: str, array: Array) -> dict[str, bool]:
        """Load one saved array. After the last, return the parameters whose requires_grad had changed."""
        if name != OPTIMISER:
            if not slot.startswith((_STATE, _NUMBER)):
                return {}
            tensor, key = self._built.tensor(name), slot.partition(".")[2]
            state: Any = array.item() if slot.startswith(_NUMBER) else torch.tensor(array)
            if tensor.dtype == torch.bfloat16 and array.dtype == np.int16:
                state = state.view(torch.bfloat16)
            # As in load_state_dict, a count of steps stays on the CPU unless the optimiser is fused.
            fused = any(group.get("fused") or group.get("capturable") for group in self._optimiser.param_groups)
            follows = isinstance(state, Tensor) and (key != "step" or fused)
            self._optimiser.state[tensor][key] = state.to(tensor.device) if follows else state
            return {}
        if (collected := self._outlines.collect(slot, array)) is None:
            return {}
        outline, arrays = collected
        for (number, kind, key), value in outline["entries"]:
            if number < len(self._custom):
                key = self._outlines.decoded(key, arrays) if kind == "state" else key
                self._restore(number, kind, key, self._outlines.decoded(value, arrays))
        return dict(outline["requires_grad"])

    def _has_slot(self, key: Any, value: Any) -> bool:
        if not isinstance(key, str) or "/" in key:
            return False
        if isinstance(value, Tensor) and value.layout == torch.strided and self._custom:
            # Only the outline can store bfloat16, and the strides, which affect a product's rounding.
            return value.dtype != torch.bfloat16 and value.stride() == torch.empty(value.shape).stride()
        return isinstance(value, Tensor | int | float)

    def _restore(self, number: int, kind: int | str, key: Any, value: Any) -> None:
        optimiser = self._custom[number]
        if kind == "state":
            state = optimiser.state
            if isinstance(state.get(key), dict) and isinstance(value, dict):
                state[key].update(value)
            else:
                state[key] = value
        elif kind == "attribute":
            vars(optimiser)[key] = copy_into(vars(optimiser).get(key), value)
        elif isinstance(kind, int) and kind < len(optimiser.param_groups):
            group = optimiser.param_groups[kind]
            group[key] = copy_into(group.get(key), value)
            self._stepped.add((number, kind, key))

    def _groups(self) -> Iterator[tuple[tuple[int, int], dict[str, Any]]]:
        for number, optimiser in enumerate(self._custom):
            yield from (((number, at), group) for at, group in enumerate(optimiser.param_groups))

    def _at(self, place: tuple[int, Any, str]) -> Any:
        optimiser = self._custom[place[0]]
        return (vars(optimiser) if place[1] == "attribute" else optimiser.param_groups[place[1]])[place[2]]

    def _candidates(self) -> Iterator[tuple[tuple[int, Any, str], str, bool]]:
        """Yield the place and outline of each attribute and group entry that is data, and whether it has tensors."""
        places: list[tuple[int, Any, str]] = [(*place, key) for place, group in self._groups() for key in group]
        for number, optimiser in enumerate(self._custom):
            places += [(number, "attribute", name) for name in vars(optimiser) if name not in _NOT_STATE]
        for place in places:
            with suppress(Unsaveable):  # Such as a function.
                arrays: list[Array] = []
                outline = json.dumps(self._outlines.encoded(self._at(place), arrays))
                yield place, outline, bool(arrays)

    def _changed_places(self) -> Iterator[tuple[int, Any, str]]:
        """Yield the entries that are state. Settings are left out, so a resumed run takes them from the job."""
        for place, outline, has_tensors in self._candidates():
            # A plain entry that changed outside a step belongs to the scheduler.
            is_container = isinstance(self._at(place), Tensor | np.ndarray | list | dict | deque)
            may_be_state = place[1] == "attribute" or (is_container and place[2] not in _SETTINGS)
            if place in self._stepped or (may_be_state and (has_tensors or outline != self._initial.get(place))):
                yield place


def numbers_in(optimiser: Optimizer) -> dict[str, float]:
    return {
        f"param_groups[{number}][{key!r}]": float(value)
        for number, group in enumerate(optimiser.param_groups)
        for key, value in group.items()
        if isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    }


def _with_inner(optimiser: Optimizer) -> list[Optimizer]:
    """Return an optimiser and those that it wraps."""
    found = [optimiser]
    for outer in found:
        for value in vars(outer).values():
            several = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else [value]
            found += [each for each in several if isinstance(each, Optimizer) and each not in found]
    return found


def _array(value: Tensor | float) -> Array:
    return to_array(value) if isinstance(value, Tensor) else np.array(value)
