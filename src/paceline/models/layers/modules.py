"""PyTorch modules that several jobs' definitions share. The other files here are their compiled fast paths."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from paceline.arrays import Floats, Indices
from paceline.gpu import upload
from paceline.models.layers.dropout import FIRST_MIX, SECOND_MIX, UNIT_STEP, drop, row_keys

_ALIGNMENT = 64  # bytes. How BLAS rounds depends on where a matrix starts.


class MLP(nn.ModuleList):
    """Linear layers with a ReLU between each two."""

    def __init__(self, widths: Sequence[int]) -> None:
        super().__init__(nn.Linear(*pair) for pair in pairwise(widths))

    def forward(self, values: Tensor, dropout: Callable[[Tensor, int], Tensor] = lambda values, _: values) -> Tensor:
        """`dropout` is given each hidden layer's values, and its number."""
        *hidden, last = self
        for number, layer in enumerate(hidden):
            values = dropout(layer(values).relu(), number)
        return in_float32(last, values)


def in_precision(device: str | torch.device, precision: str) -> AbstractContextManager[Any]:
    """Return the context for a forward pass. With bf16, products are in bfloat16, and parameters stay float32."""
    return torch.autocast(torch.device(device).type, torch.bfloat16) if precision == "bf16" else nullcontext()


def in_float32(layer: nn.Module, values: Tensor) -> Tensor:
    """Apply an output layer in full precision, since bfloat16 logits would tie in the AUC."""
    kind = values.device.type
    if not torch.is_autocast_enabled(kind):
        return cast(Tensor, layer(values))
    with torch.autocast(kind, enabled=False):
        return cast(Tensor, layer(values.float()))


def dropped(values: Tensor, rows: Indices, key: np.uint64, rate: float) -> Tensor:
    """Return what `dropout.drop` makes of the values. A GPU makes the same draws from one word for each row."""
    if values.is_cpu:
        drop(factors := np.ones(values.shape, np.float32), rows, key, rate)
        return values * torch.from_numpy(factors)
    # PyTorch has no unsigned arithmetic. Signed words have the same bits, once a shift's copies of the sign are cut.
    units = torch.arange(values.shape[1], dtype=torch.int32, device=values.device) * (UNIT_STEP - 2**32)
    words = upload(row_keys(rows[: len(values)], key).view(np.int32), values.device)[:, None] + units
    for shift, multiplier in ((16, FIRST_MIX), (13, SECOND_MIX)):
        words = (words ^ (words >> shift) & (2 ** (32 - shift) - 1)) * (multiplier - 2**32)
    return values * ((words ^ -(2**31)) >= int(rate * 2**32) - 2**31) * (1 / (1 - rate))


def bind(module: nn.Module, values: Mapping[str, Floats], device: str) -> dict[str, Tensor]:
    """Make one step's values the module's parameters, and return those."""
    parameters = dict[str, Tensor](module.named_parameters())
    for name, parameter in parameters.items():
        value = upload(values[name], device)
        if value.is_cpu and value.data_ptr() % _ALIGNMENT:
            value = value.clone()
        if not parameter.is_set_to(value):  # Threads that score share the module, and always bring the same values.
            parameter.data = value
    return parameters


def for_summing(gradient: Tensor) -> Any:
    """A CPU adds up arrays, and a GPU its own tensors."""
    return gradient.detach().contiguous().numpy() if gradient.is_cpu else gradient
