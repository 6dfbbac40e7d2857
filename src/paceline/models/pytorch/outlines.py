"""Nested Python data as a JSON outline and the bytes of its tensors, so that a checkpoint holds only data."""

import json
from collections import Counter, deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array
from paceline.models.pytorch.built import BuiltModel
from paceline.ps.layout import OPTIMISER

_OUTLINE, _BYTES = "outline", "bytes."
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "deque": deque}

SAVEABLE = "Keep tensors, numbers, texts, and lists or dicts of them."


class Unsaveable(Exception):
    """The message is the name of a type."""


class Outlines:
    """Its slots in a checkpoint start with `prefix`. A parameter of the model is saved as its name."""

    def __init__(self, built: BuiltModel, prefix: str = "") -> None:
        self._built, self._prefix = built, prefix
        self._names = {id(each): name for name, each in built.module.named_parameters()}
        self._loaded: dict[str, Array] = {}

    def slots(self, outline: dict[str, Any], arrays: list[Array]) -> dict[tuple[str, str], Array]:
        slots = {f"{_BYTES}{number}": each for number, each in enumerate(arrays)}
        slots[_OUTLINE] = np.frombuffer(json.dumps({"arrays": len(arrays)} | outline).encode(), np.uint8)
        return {(OPTIMISER, self._prefix + slot): array for slot, array in slots.items()}

    def collect(self, slot: str, array: Array) -> tuple[dict[str, Any], list[Array]] | None:
        """Take a saved slot, if it is one of these. After the last, return what `slots` was given."""
        if not slot.startswith((self._prefix + _OUTLINE, self._prefix + _BYTES)):
            return None
        self._loaded[slot.removeprefix(self._prefix)] = array.copy()  # They may come in several parts, in any order.
        outline = json.loads(self._loaded[_OUTLINE].tobytes()) if _OUTLINE in self._loaded else None
        if outline is None or len(self._loaded) <= outline["arrays"]:
            return None
        loaded, self._loaded = self._loaded, {}
        return outline, [loaded[f"{_BYTES}{number}"] for number in range(outline["arrays"])]

    def encoded(self, value: Any, arrays: list[Array]) -> Any:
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
            pairs = {"dict": [[self.encoded(each, arrays) for each in pair] for pair in value.items()]}
            return pairs | {"counter": True} if isinstance(value, Counter) else pairs
        if type(value) in _SEQUENCES.values():
            items = [self.encoded(each, arrays) for each in value]
            return {"sequence": type(value).__name__, "items": items, "maxlen": getattr(value, "maxlen", None)}
        raise Unsaveable(type(value).__name__)

    def decoded(self, outline: Any, arrays: Sequence[Array]) -> Any:
        if not isinstance(outline, dict):
            return outline
        if "parameter" in outline:
            return self._built.module.get_parameter(outline["parameter"])
        if "id_of" in outline:
            return id(self._built.module.get_parameter(outline["id_of"]))
        if "dict" in outline:
            pairs = {self.decoded(key, arrays): self.decoded(value, arrays) for key, value in outline["dict"]}
            return Counter(pairs) if "counter" in outline else pairs
        if "sequence" in outline:
            items, most = [self.decoded(each, arrays) for each in outline["items"]], outline["maxlen"]
            return _SEQUENCES[outline["sequence"]](items) if most is None else deque(items, most)
        content = arrays[outline["bytes"]]
        if "array" in outline:
            return content.view(outline["array"]).reshape(outline["shape"])[()]
        tensor = torch.empty_strided(outline["shape"], outline["strides"], dtype=getattr(torch, outline["tensor"]))
        if len(content):
            tensor.copy_(torch.from_numpy(content).view(tensor.dtype).view(tensor.shape))
        # A run may resume on another device. Only scalars usually stay on the CPU.
        return tensor if outline["on_cpu"] and not tensor.ndim else tensor.to(self._built.device)


def copy_into(old: Any, new: Any) -> Any:
    """Return `new`, copied into the objects of `old` where they fit, since the optimiser may hold references."""
    if old is new or isinstance(old, torch.nn.Parameter):
        return new
    if isinstance(old, Tensor) and isinstance(new, Tensor) and (old.shape, old.dtype) == (new.shape, new.dtype):
        old.data.copy_(new)
    elif isinstance(old, list) and isinstance(new, list):
        old[:] = [*map(copy_into, old, new), *new[len(old) :]]
    elif isinstance(old, dict) and isinstance(new, dict):
        merged = {key: copy_into(old.get(key), value) for key, value in new.items()}
        old.clear()
        old.update(merged)
    else:
        return new
    return old
