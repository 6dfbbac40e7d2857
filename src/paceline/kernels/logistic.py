"""The log loss's derivative, which the click job and the linear job share."""

import numpy as np

from paceline.arrays import Floats
from paceline.kernels.jit import compiled


@compiled
def logit_gradient(logit: np.float32, label: np.float32, weight: np.float32) -> np.float32:
    """Return (sigmoid(logit) - label) * weight."""
    gradient = (1 / (1 + np.exp(-np.float64(logit))) - label) * weight
    # Smaller values teach nothing, and their products would be slow denormal numbers.
    return np.float32(0 if abs(gradient) < 1e-12 else gradient)


@compiled
def logit_gradients(logits: Floats, labels: Floats, weights: Floats) -> Floats:
    gradients = np.empty(len(logits), np.float32)
    for row in range(len(logits)):
        gradients[row] = logit_gradient(logits[row], labels[row], weights[row])
    return gradients
