"""All that a module holds, so that whatever its code writes can be undone."""

from typing import Any

import torch
from torch import Tensor, nn


class ModuleSnapshot:
    """Of parameters, buffers and attributes. A list or a dict in an attribute is kept one level deep."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._attributes = _attributes(module)
        held = [*(vars(each) for each in module.modules()), *self._attributes.values()]
        self._containers = [(each, each.copy()) for each in held if isinstance(each, dict | list)]
        named = dict(module.named_parameters()) | dict(module.named_buffers()) | self._attributes
        self._tensors = {name: (each, each.detach().clone()) for name, each in named.items() if torch.is_tensor(each)}
        self._learns = {name: (each, each.requires_grad) for name, each in module.named_parameters()}

    def restore(self) -> None:
        """Values are compared, since a write through `.data` leaves no trace."""
        for container, contents in self._containers:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for tensor, was in self._tensors.values():
            if tensor.layout != torch.strided or not torch.equal(tensor, was):
                overwrite(tensor, was)
        for parameter, learns in self._learns.values():
            parameter.requires_grad = learns

    def changed_tensors(self) -> list[str]:
        """Return the names of parameters and buffers."""
        now = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        return [name for name in now if name in self._tensors and not _is_same(now[name], self._tensors[name][1])]

    def changed_flags(self) -> list[str]:
        """Return the names of plain numbers, such as counters, and of the parameters that were frozen or thawed."""
        now = _attributes(self._module)
        thawed = [f"{name}.requires_grad" for name, (each, was) in self._learns.items() if each.requires_grad != was]
        return thawed + [
            name
            for name, was in self._attributes.items()
            if type(was) in (bool, int, float) and repr(now.get(name)) != repr(was)
        ]


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """In place where that can be done, so that views of it stay views."""
    if tensor.layout == torch.strided and tensor.shape == value.shape and 0 not in tensor.stride():
        tensor.data.copy_(value)
    else:
        tensor.data = value.to(tensor.device, copy=True)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        f"{path}.{name}".removeprefix("."): value
        for path, each in module.named_modules()
        for name, value in vars(each).items()
    }


def _is_same(one: Tensor, other: Tensor) -> bool:
    one, other = one.to_dense(), other.to_dense()
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
