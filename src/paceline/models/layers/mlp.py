"""ReLU layers and a linear output layer, with the backward pass written out.

Without autograd a worker needs no PyTorch import, and can send each gradient the moment it is ready.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Floats
from paceline.kernels.keyed import centred_array, key_for
from paceline.models.layers.dropout import Dropout


class Kernel(Protocol):
    """The products of one layer, y = x @ weight.T + bias, on the kernel's own kind of array."""

    def upload(self, values: Floats) -> Any: ...

    def download(self, values: Any) -> Floats: ...

    def layer(self, weight: Floats, bias: Floats) -> Any:
        """Return a layer in whatever form makes the products fastest."""

    def forward(self, layer: Any, inputs: Any, relu: bool) -> Any: ...

    def backward(self, layer: Any, grads: Any, inputs: Any, relu: bool) -> Any:
        """Return the gradients of the inputs; with `relu`, of what they were before their ReLU."""

    def gradients(self, grads: Any, inputs: Any) -> tuple[Floats, Floats]:
        """Return the gradients of the weight and the bias, summed over the rows."""


class FixedValues(dict[str, Floats]):
    """A trained model's tensors, which never change. Their layers are packed once, and not for each batch."""

    def __init__(self, values: Mapping[str, Floats]) -> None:
        super().__init__(values)
        self.layers: dict[tuple[type, str], list[Any]] = {}


def layers_of(kernel: Kernel, values: Mapping[str, Floats], prefix: str, depth: int) -> list[Any]:
    """Return `depth` layers and the output layer, in the kernel's form."""
    kept = values.layers if isinstance(values, FixedValues) else {}
    if (key := (type(kernel), prefix)) not in kept:
        names = (f"{prefix}.{number}" for number in range(depth + 1))
        kept[key] = [kernel.layer(values[f"{name}.weight"], values[f"{name}.bias"]) for name in names]
    return kept[key]


def shapes(inputs: int, hidden: Sequence[int], last: int = 1, prefix: str = "layers") -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}
    for number, (width, outputs) in enumerate(itertools.pairwise([inputs, *hidden, last])):
        found |= {f"{prefix}.{number}.weight": (outputs, width), f"{prefix}.{number}.bias": (outputs,)}
    return found


def initial_values(seed: int, layers: Mapping[str, tuple[int, ...]], divisor: int = 1) -> dict[str, Floats]:
    """Weights are uniform with variance 1 / (divisor * inputs), and biases are zero."""
    return {
        name: centred_array(key_for(seed, "dense", name), shape[0] * shape[1]).reshape(shape)
        * np.float32((divisor * shape[1]) ** -0.5)
        if len(shape) == 2
        else np.zeros(shape, np.float32)
        for name, shape in layers.items()
    }


class Mlp:
    """The layers at one step's values. Several threads may use it at once."""

    def __init__(self, kernel: Kernel, values: Mapping[str, Floats], depth: int, prefix: str = "layers") -> None:
        self._kernel, self._layers, self._prefix = kernel, layers_of(kernel, values, prefix, depth), prefix

    def forward(self, inputs: Floats, dropout: Dropout | None = None) -> tuple[Floats, list[Any]]:
        """Return the logits, and each layer's inputs."""
        seen = [self._kernel.upload(inputs)]
        for number, layer in enumerate(self._layers):
            seen.append(self._kernel.forward(layer, seen[-1], is_hidden := layer is not self._layers[-1]))
            if dropout and is_hidden:
                seen[-1] *= self._kernel.upload(dropout.factors(number, seen[-1].shape[1]))
        return as_logits(self._kernel.download(seen.pop())), seen

    def backward(
        self, seen: list[Any], logit_grads: Floats, dropout: Dropout | None = None
    ) -> tuple[Floats, Iterator[tuple[str, Floats]]]:
        """Return the gradients of the inputs, and the layers' gradients, each computed when asked for."""
        grads = [self._kernel.upload(as_columns(logit_grads))]
        for number in reversed(range(len(seen))):
            grads.insert(0, self._kernel.backward(self._layers[number], grads[0], seen[number], number > 0))
            if dropout and number:  # The ReLU's gate has shut the dropped values out already.
                grads[0] *= 1 / (1 - dropout.rate)
        return self._kernel.download(grads.pop(0)), layer_gradients(self._kernel, self._prefix, grads, seen)


def as_logits(outputs: Floats) -> Floats:
    """One output for each row is a vector."""
    return outputs.reshape(-1) if outputs.shape[1] == 1 else outputs


def as_columns(logits: Floats) -> Floats:
    return logits.reshape(-1, 1) if logits.ndim == 1 else logits


def layer_gradients(kernel: Kernel, prefix: str, grads: list[Any], seen: list[Any]) -> Iterator[tuple[str, Floats]]:
    for number, (grad, inputs) in enumerate(zip(grads, seen, strict=True)):
        weight, bias = kernel.gradients(grad, inputs)
        yield f"{prefix}.{number}.bias", bias
        yield f"{prefix}.{number}.weight", weight
