"""Scaling counts that span many orders of magnitude into inputs of similar size."""

import math
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array, Floats
from paceline.data.numbers import LARGEST
from paceline.kernels.jit import compiled

# One absurd value must not swamp its batch.
_LIMIT = 10.0


@dataclass(frozen=True)
class Scaling:
    """x becomes (sign(x) * log(1 + |x|) - centre) / spread, within +-10. A blank counts as x = 0."""

    centres: list[float]
    spreads: list[float]

    @classmethod
    def fit(cls, sample: Array) -> "Scaling":
        known = np.nan_to_num(sample)
        if (is_infinite := np.abs(known) >= LARGEST).any():  # These count as the largest of the others.
            finite = np.where(is_infinite, 0, known)
            known = known.clip(finite.min(axis=0), finite.max(axis=0))
        logs = np.sign(known) * np.log1p(np.abs(known))
        spreads = logs.std(axis=0)
        return cls(logs.mean(axis=0).tolist(), np.where(spreads > 1e-6, spreads, 1.0).tolist())

    def apply(self, numbers: Array) -> Floats:
        return _scale(numbers, np.array(self.centres), np.array(self.spreads))


@compiled
def _scale(numbers: Array, centres: Array, spreads: Array) -> Floats:
    scaled = np.empty(numbers.shape, np.float32)
    for row in range(len(numbers)):
        for column in range(len(centres)):
            value = numbers[row, column]
            log = math.copysign(math.log(1 + abs(value)), value) if abs(value) > 0 else 0.0
            scaled[row, column] = min(max((log - centres[column]) / spreads[column], -_LIMIT), _LIMIT)
    return scaled
