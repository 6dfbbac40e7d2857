"""Cross layers, x ← x₀ ⊙ (Wx + b) + x, and a linear output layer."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline.arrays import Floats
from paceline.models.layers.mlp import Kernel, as_columns, as_logits, layer_gradients, layers_of


class CrossNetwork:
    """The layers at one step's values. Several threads may use it at once."""

    def __init__(self, kernel: Kernel, values: Mapping[str, Floats], depth: int) -> None:
        self._kernel, self._layers = kernel, layers_of(kernel, values, "cross", depth)

    def forward(self, inputs: Floats) -> tuple[Floats, tuple[list[Any], list[Any]]]:
        """Return the logits, with each layer's x and each cross layer's Wx + b."""
        kernel, seen, products = self._kernel, [self._kernel.upload(inputs)], []
        with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
            for layer in self._layers[:-1]:
                products.append(kernel.forward(layer, seen[-1], False))
                seen.append(seen[0] * products[-1] + seen[-1])
        return as_logits(kernel.download(kernel.forward(self._layers[-1], seen[-1], False))), (seen, products)

    def backward(
        self, kept: tuple[list[Any], list[Any]], logit_grads: Floats
    ) -> tuple[Floats, Iterator[tuple[str, Floats]]]:
        """Return the gradients of the inputs, and the layers' gradients, each computed when asked for."""
        kernel, (seen, products) = self._kernel, kept
        grads = [kernel.upload(as_columns(logit_grads))]
        carried, direct = kernel.backward(self._layers[-1], grads[0], seen[-1], False), 0
        with np.errstate(all="ignore"):
            for number in reversed(range(len(products))):
                grads.insert(0, carried * seen[0])
                direct = direct + carried * products[number]
                carried = carried + kernel.backward(self._layers[number], grads[0], seen[number], False)
            return kernel.download(carried + direct), layer_gradients(kernel, "cross", grads, seen)
