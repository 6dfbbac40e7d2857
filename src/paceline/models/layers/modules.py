"""PyTorch modules that several jobs' definitions share. The other files here are their compiled fast paths."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from paceline.arrays import Floats


class MLP(nn.ModuleList):
    """Linear layers with a ReLU between each two."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, values: Tensor, dropout: Callable[[Tensor, int], Tensor] = lambda values, _: values) -> Tensor:
        """`dropout` is given each hidden layer's values, and its number."""
        for number, layer in enumerate(self):
            values = layer(dropout(values.relu(), number - 1) if number else values)
        return values


def bind(module: nn.Module, values: Mapping[str, Floats], device: str) -> dict[str, Tensor]:
    """Make one step's values the module's parameters, and return those. On a CPU nothing is copied."""
    parameters = dict[str, Tensor](module.named_parameters())
    for name, parameter in parameters.items():
        value = torch.from_numpy(values[name]).to(device)
        if not parameter.is_set_to(value):  # Threads that score share the module, and always bring the same values.
            parameter.data = value
    return parameters
