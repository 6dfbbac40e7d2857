"""Conversions between tensors, nested batches of them, and numpy arrays."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Iterator, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.gpu import upload


def to_array(tensor: Tensor) -> Array:
    """numpy has no bfloat16, so such a tensor becomes int16 with the same bits."""
    plain = tensor.detach().cpu()
    plain = plain if plain.layout == torch.strided else plain.to_dense()
    try:
        return (plain.view(torch.int16) if plain.dtype == torch.bfloat16 else plain).contiguous().numpy()
    except TypeError:
        raise InputError(f"The model holds a tensor of {tensor.dtype}, which cannot be stored.") from None


def to_tensor(array: Array, dtype: torch.dtype) -> Tensor:
    tensor = torch.from_numpy(np.require(array, requirements=["C", "W"]))
    return tensor.view(dtype) if dtype == torch.bfloat16 else tensor


def to_device(batch: Any, device: torch.device) -> Any:
    """Return a batch of the same form, with its tensors on the device."""
    return batch if device.type == "cpu" else _moved(batch, device)


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Tensor):
        return upload(value, device)
    if isinstance(value, PackedSequence):  # It is a tuple, but must keep its batch sizes on the CPU.
        return value.to(device)  # type: ignore[arg-type]
    if isinstance(value, MutableMapping):
        moved = copy.copy(value)  # Not built anew, since a subclass may hold more than its items.
        if isinstance(moved, UserDict):
            moved.data = dict(moved.data)
        for key, each in value.items():
            moved[key] = _moved(each, device)
        return moved
    if isinstance(value, Mapping):
        return {key: _moved(each, device) for key, each in value.items()}
    if isinstance(value, list | tuple):
        items = [_moved(each, device) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if callable(getattr(value, "to", None)):
        return value if (result := value.to(device)) is None else result  # Some move in place.
    if dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace):
        names = [each.name for each in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else vars(value)
        copied = copy.copy(value)
        for name in names:
            object.__setattr__(copied, name, _moved(getattr(value, name), device))  # It may be frozen.
        return copied
    return value


def widened(tensor: Tensor) -> Tensor:
    """Half precision becomes float32, in which sums lose little."""
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def arrays_in(value: Any, depth: int = 6) -> Iterator[Array]:
    """Yield the contents of a batch or an attribute, as far as they are plain data."""
    if isinstance(value, Tensor):
        yield to_array(value.values() if value.is_nested else value.coalesce().values() if value.is_sparse else value)
    elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        yield np.asarray(value)
    elif isinstance(value, str | bytes | int | float | None):
        yield np.frombuffer(ascii(value).encode(), np.uint8)
    elif depth and isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from arrays_in(each, depth - 1)
    elif depth and dataclasses.is_dataclass(value):
        yield from arrays_in([getattr(value, field.name) for field in dataclasses.fields(value)], depth - 1)
