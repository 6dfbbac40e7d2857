"""The log loss's derivative, which the click job and the linear job share."""

import numpy as np

from paceline.kernels.jit import compiled


@compiled
def logit_error(logit: np.float32, label: np.float32, weight: np.float32) -> np.float32:
    """Return (sigmoid(logit) - label) * weight."""
    error = (1 / (1 + np.exp(-np.float64(logit))) - label) * weight
    # Smaller errors teach nothing, and their products would be slow denormal numbers.
    return np.float32(0 if abs(error) < 1e-12 else error)
