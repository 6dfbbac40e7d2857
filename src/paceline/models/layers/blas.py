"""The matrix kernel on numpy's BLAS. It is also the plain reference for the other kernels."""

import numpy as np
from threadpoolctl import threadpool_limits

from paceline.arrays import Floats


class BlasKernel:
    def __init__(self) -> None:
        threadpool_limits(1, "blas")  # The worker's own threads share out the rows.

    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, values: Floats) -> Floats:
        return values

    def layer(self, weight: Floats, bias: Floats) -> tuple[Floats, Floats]:
        return weight, bias

    def forward(self, layer: tuple[Floats, Floats], inputs: Floats, relu: bool) -> Floats:
        with np.errstate(all="ignore"):  # The step loop reports divergence, in better words.
            outputs = inputs @ layer[0].T
            outputs += layer[1]
        return np.maximum(outputs, 0, out=outputs) if relu else outputs

    def backward(self, layer: tuple[Floats, Floats], grads: Floats, inputs: Floats, relu: bool) -> Floats:
        passed: Floats = np.dot(grads, layer[0])
        if relu:
            passed *= inputs > 0
        return passed

    def gradients(self, grads: Floats, inputs: Floats) -> tuple[Floats, Floats]:
        return grads.T @ inputs, grads.sum(axis=0)
