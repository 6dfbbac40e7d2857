"""Adding up gradients: in floats, or under --exact in fixed point, where order does not matter."""

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.embedding.repeats import add_rows
from paceline.errors import PacelineError
from paceline.kernels.jit import compiled
from paceline.trainer.batch import Gradient, RowGradients

# Every thread's sum stays below this, so that the sums of MAX_EXACT_THREADS fit 64 bits.
FIXED_LIMIT = 1 << 50
MAX_EXACT_THREADS = 1 << 12

_ROUNDER = np.float64(3 << 51)
_ROUNDER_BITS = _ROUNDER.view(np.int64)


class GradientSum:
    """One parameter's gradient over the rows seen so far. `table_shape` is (distinct ids, dim)."""

    def __init__(self, name: str, bits: int | None, table_shape: tuple[int, ...] | None) -> None:
        self._name, self._bits = name, bits
        self._total: Array | None = None
        if table_shape is not None:
            self._total = np.zeros(table_shape, np.float32 if bits is None else np.int64)

    @property
    def total(self) -> Array:
        assert self._total is not None
        return self._total

    def add(self, gradient: Gradient | Array) -> None:
        if self._bits is not None:
            self._add_exactly(gradient, self._bits)
        elif isinstance(gradient, RowGradients):
            add_rows(self.total, gradient.places, gradient.values)
        else:
            self._total = gradient if self._total is None else self._total + gradient

    def _add_exactly(self, gradient: Gradient | Array, bits: int) -> None:
        scale = np.float32(2.0**bits)
        if isinstance(gradient, RowGradients):
            fits = _add_rows_fixed(self.total, gradient.places, np.ascontiguousarray(gradient.values), scale)
        else:
            if self._total is None:
                self._total = np.zeros(gradient.shape, np.int64)
            fits = _add_fixed(self._total.reshape(-1), gradient.reshape(-1), scale)
        if not fits:
            raise overflow(self._name, bits)


def overflow(name: str, bits: int) -> PacelineError:
    return PacelineError(
        f"The gradient of {name} is beyond {FIXED_LIMIT >> bits:,}, the most that --exact can add. If training "
        "has diverged, lower the learning rate (--lr). If the values are that large, lower --set exact_bits."
    )


@compiled
def fixed(value: np.float32, scale: np.float32) -> np.int64:
    """Round to fixed point. What does not fit, NaN too, becomes a number that no sum's check lets pass."""
    scaled = value * scale
    scaled = scaled if abs(scaled) < np.float32(FIXED_LIMIT) else np.float32(2 * FIXED_LIMIT)
    # A sum with _ROUNDER has the nearest integer in its low bits. Before AVX-512, no vector instruction converts.
    return np.int64(np.float64(np.float64(scaled) + _ROUNDER).view(np.int64) - _ROUNDER_BITS)


@compiled
def _overflow_bits(total: np.int64) -> np.int64:
    """Return 0 if the total fits. Unlike a maximum, these are cheap to gather in vectors."""
    return (total + FIXED_LIMIT) & -(2 * FIXED_LIMIT)


@compiled
def _add_fixed(total: Indices, values: Floats, scale: np.float32) -> bool:
    excess = np.int64(0)
    for at in range(len(total)):
        total[at] += fixed(values[at], scale)
        excess |= _overflow_bits(total[at])
    return not excess


@compiled
def _add_rows_fixed(total: Indices, places: Array, values: Floats, scale: np.float32) -> bool:
    dim, excess = total.shape[1], np.int64(0)
    flat, terms = values.reshape(-1), np.empty(values.size, np.int64)
    for at in range(len(flat)):  # By itself, so that it is vectorised.
        terms[at] = fixed(flat[at], scale)
    for row in range(len(places)):
        place = np.uint64(places[row])
        for column in range(dim):
            total[place, column] += terms[np.uint64(row * dim + column)]
            excess |= _overflow_bits(total[place, column])
    return not excess
