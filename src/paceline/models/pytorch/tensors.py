"""Conversions between tensors, nested batches of them, and numpy arrays."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree

from paceline.arrays import Array
from paceline.errors import InputError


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
    if device.type == "cpu":
        return batch
    return _pytree.tree_map(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, batch)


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
