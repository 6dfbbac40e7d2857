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
from paceline.models.pytorch.tensors import to_array
from paceline.ps.layout import OPTIMISER

_STATE, _NUMBER, _OUTLINE, _BYTES = "state.", "number.", "outline", "bytes."
_NOT_STATE = ("defaults", "state", "param_groups", "_opt_called")
_SETTINGS = ("params", "lr", "initial_lr", "betas")  # These may be tensors, but only a scheduler writes them.
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}


class _Unsaveable(Exception):
    pass


class OptimiserState:
    """`learning` says which parameters require a gradient at the start of the run."""

    def __init__(self, built: BuiltModel, optimiser: Optimizer, learning: Mapping[str, bool]) -> None:
        self._built, self._optimiser, self._learning = built, optimiser, learning
        self._names = {id(each): name for name, each in built.module.named_parameters()}
        self._custom = [] if is_standard(optimiser) else _with_inner(optimiser)
        self._initial = {place: outline for place, outline, _ in self._candidates()}
        self._stepped: set[tuple[int, int, str]] = set()  # The group entries that are state, and not settings.
        self._loaded: dict[str, Array] = {}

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
        entries = [[place, self._encoded(self._at(place), arrays)] for place in self._changed_places()]
        for number, optimiser in enumerate(self._custom):
            if number and optimiser.state is self._optimiser.state:
                continue
            for key, state in optimiser.state.items():
                if not number and self._names.get(id(key)) in names and isinstance(state, dict):
                    state = {name: each for name, each in state.items() if not self._has_slot(name, each)}
                try:
                    entries.append([(number, "state", self._encoded(key, arrays)), self._encoded(state, arrays)])
                except _Unsaveable as error:
                    raise InputError(
                        f"The optimiser's state holds a {error}, which cannot be saved. Keep tensors, numbers, "
                        "texts, and lists or dicts of them."
                    ) from None
        parameters = self._built.parameters
        learning = {name: not was for name, was in self._learning.items() if parameters[name].requires_grad != was}
        if not entries and not learning:
            return {}
        outline = json.dumps({"arrays": len(arrays), "entries": entries, "requires_grad": learning})
        slots = {f"{_BYTES}{number}": each for number, each in enumerate(arrays)}
        slots[_OUTLINE] = np.frombuffer(outline.encode(), np.uint8)
        return {(OPTIMISER, slot): array for slot, array in slots.items()}

    def load(self, name: str, slot: str, array: Array) -> dict[str, bool]:
        """Load one saved array. After the last, return the parameters whose requires_grad had changed."""
        if name != OPTIMISER:
            tensor, key = self._built.tensor(name), slot.partition(".")[2]
            state: Any = array.item() if slot.startswith(_NUMBER) else torch.tensor(array)
            # As in load_state_dict, a count of steps stays on the CPU unless the optimiser is fused.
            fused = any(group.get("fused") or group.get("capturable") for group in self._optimiser.param_groups)
            follows = isinstance(state, Tensor) and (key != "step" or fused)
            self._optimiser.state[tensor][key] = state.to(tensor.device) if follows else state
            return {}
        self._loaded[slot] = array.copy()  # They may come in several parts, in any order.
        outline = json.loads(self._loaded[_OUTLINE].tobytes()) if _OUTLINE in self._loaded else None
        if outline is None or len(self._loaded) <= outline["arrays"]:
            return {}
        for (number, kind, key), value in outline["entries"]:
            if number < len(self._custom):
                self._restore(number, kind, key, self._decoded(value))
        self._loaded = {}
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
            state, key = optimiser.state, self._decoded(key)
            if isinstance(state.get(key), dict) and isinstance(value, dict):
                state[key].update(value)
            else:
                state[key] = value
        elif kind == "attribute":
            vars(optimiser)[key] = _copy_into(vars(optimiser).get(key), value)
        elif isinstance(kind, int) and kind < len(optimiser.param_groups):
            group = optimiser.param_groups[kind]
            group[key] = _copy_into(group.get(key), value)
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
            with suppress(_Unsaveable):  # Such as a function.
                arrays: list[Array] = []
                outline = json.dumps(self._encoded(self._at(place), arrays))
                yield place, outline, bool(arrays)

    def _changed_places(self) -> Iterator[tuple[int, Any, str]]:
        """Yield the entries that are state. Settings are left out, so a resumed run takes them from the job."""
        for place, outline, has_tensors in self._candidates():
            # A plain entry that changed outside a step belongs to the scheduler.
            is_container = isinstance(self._at(place), Tensor | np.ndarray | list | dict | deque)
            may_be_state = place[1] == "attribute" or (is_container and place[2] not in _SETTINGS)
            if place in self._stepped or (may_be_state and (has_tensors or outline != self._initial.get(place))):
                yield place

    def _encoded(self, value: Any, arrays: list[Array]) -> Any:
        if type(value) is int and value in self._names:  # An address means nothing in another process.
            return {"id_of": self._names[value]}
        if isinstance(value, bool | int | float | str | None) and not isinstance(value, np.generic):
            return value
        if id(value) in self._names:
            return {"parameter": self._names[id(value)]}
        if isinstance(value, Tensor) and value.layout == torch.strided:
            flat = torch.empty(value.numel(), dtype=value.dtype)
            flat.view(value.shape).copy_(value.detach())
            arrays.append(flat.view(torch.uint8).numpy())
            described = {"tensor": str(value.dtype).removeprefix("torch."), "on_cpu": value.is_cpu}
            described["strides"] = torch.empty_like(value, device="cpu").stride()
            return described | {"shape": list(value.shape), "bytes": len(arrays) - 1}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
            arrays.append(np.frombuffer(value.tobytes(), np.uint8))
            return {"array": value.dtype.str, "shape": list(value.shape), "bytes": len(arrays) - 1}
        if isinstance(value, dict):
            return {"dict": [[self._encoded(each, arrays) for each in pair] for pair in value.items()]}
        if type(value) in _SEQUENCES.values():
            items = [self._encoded(each, arrays) for each in value]
            return {"sequence": type(value).__name__, "items": items, "maxlen": getattr(value, "maxlen", None)}
        raise _Unsaveable(type(value).__name__)

    def _decoded(self, outline: Any) -> Any:
        if not isinstance(outline, dict):
            return outline
        if "parameter" in outline:
            return self._built.module.get_parameter(outline["parameter"])
        if "id_of" in outline:
            return id(self._built.module.get_parameter(outline["id_of"]))
        if "dict" in outline:
            return {self._decoded(key): self._decoded(value) for key, value in outline["dict"]}
        if "sequence" in outline:
            items, most = map(self._decoded, outline["items"]), outline["maxlen"]
            return _SEQUENCES[outline["sequence"]](items) if most is None else deque(items, most)
        content = self._loaded[f"{_BYTES}{outline['bytes']}"]
        if "array" in outline:
            return content.view(outline["array"]).reshape(outline["shape"])[()]
        tensor = torch.empty_strided(outline["shape"], outline["strides"], dtype=getattr(torch, outline["tensor"]))
        if len(content):
            tensor.copy_(torch.from_numpy(content).view(tensor.dtype).view(tensor.shape))
        # A run may resume on another device. Only scalars usually stay on the CPU.
        return tensor if outline["on_cpu"] and not tensor.ndim else tensor.to(self._built.device)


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


def _copy_into(old: Any, new: Any) -> Any:
    """Return `new`, copied into the objects of `old` where they fit, since the optimiser may hold references."""
    if old is new or isinstance(old, torch.nn.Parameter):
        return new
    if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.data.copy_(new)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [*map(_copy_into, old, new), *new[len(old) :]]
    elif isinstance(old, dict) and isinstance(new, dict):
        merged = {key: _copy_into(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(merged)
    else:
        return new
    return old
