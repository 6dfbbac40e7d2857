"""A snapshot of a module's state, so that whatever its code writes can be undone."""

from typing import Any

import torch
from torch import Tensor, nn


class ModuleSnapshot:
    """Copies parameters, buffers and attributes. A list or dict attribute is copied one level deep."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._attributes = _attributes(module)
        held = [*(vars(each) for each in module.modules()), *self._attributes.values()]
        self._containers = [(each, each.copy()) for each in held if isinstance(each, dict | list)]
        named = dict(module.named_parameters()) | dict(module.named_buffers()) | self._attributes
        self._tensors = {name: (each, each.detach().clone()) for name, each in named.items() if torch.is_tensor(each)}
        self._requires_grad = {name: (each, each.requires_grad) for name, each in module.named_parameters()}

    def restore(self) -> None:
        """Undo all changes. Tensors are compared by value, since a write through `.data` bumps no version."""
        for container, contents in self._containers:
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)
        for tensor, was in self._tensors.values():
            if tensor.layout != torch.strided or not torch.equal(tensor, was):
                overwrite(tensor, was)
        for parameter, requires_grad in self._requires_grad.values():
            parameter.requires_grad = requires_grad

    def changed_tensors(self) -> list[str]:
        """Return the names of the parameters and buffers that have changed."""
        now = dict(self._module.named_parameters()) | dict(self._module.named_buffers())
        return [name for name in now if name in self._tensors and not _is_same(now[name], self._tensors[name][1])]

    def changed_flags(self) -> list[str]:
        """Return the names of changed number attributes, such as counters, and of changed requires_grad flags."""
        now = _attributes(self._module)
        toggled = [
            f"{name}.requires_grad" for name, (each, was) in self._requires_grad.items() if each.requires_grad != was
        ]
        return toggled + [
            name
            for name, was in self._attributes.items()
            if type(was) in (bool, int, float) and repr(now.get(name)) != repr(was)
        ]


def overwrite(tensor: Tensor, value: Tensor) -> None:
    """Set a tensor's value, in place if possible, so that its views stay valid."""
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
