"""Optimiser rules. One implementation steps dense tensors and tables, in one process and on servers.

A rule sees rows of [1 + states, dim]: the values, then its own state. A dense tensor is one long row.
Rows that a step does not touch are left alone, state included, which is what "lazy" means.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.compiled.jit import compiled, inlined
from paceline.compiled.memory import prefetch

_SGD, _ADAGRAD, _ADAM = range(3)

# State that decays into denormal numbers makes every later step many times slower, so it stops at zero.
_NEGLIGIBLE = np.float32(1e-30)


@dataclass(frozen=True)
class Rule:
    states: ClassVar[int]
    code: ClassVar[int]

    def constants(self, step: int) -> tuple[float, ...]:
        """Return what the rule's arithmetic needs at this step, counted from 1."""
        raise NotImplementedError

    def apply(self, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None:
        """Step each of the distinct `slots` by the gradient `sums * scale`."""
        _step_rows(self.code, np.array(self.constants(step), np.float32), rows, slots, sums, scale)


@dataclass(frozen=True)
class SGD(Rule):
    """w -= lr * g"""

    lr: float
    states, code = 0, _SGD

    def constants(self, step: int) -> tuple[float, ...]:
        return (self.lr,)


@dataclass(frozen=True)
class Adagrad(Rule):
    """s += g^2; w -= lr * g / (sqrt(s) + eps), as in torch.optim.Adagrad."""

    lr: float
    eps: float = 1e-10
    states, code = 1, _ADAGRAD

    def constants(self, step: int) -> tuple[float, ...]:
        return self.lr, self.eps


@dataclass(frozen=True)
class Adam(Rule):
    """As torch.optim.Adam. The bias is corrected by the global step, however rarely a row is touched."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    states, code = 2, _ADAM

    def constants(self, step: int) -> tuple[float, ...]:
        first, second = self.betas
        correction = math.sqrt(1 - second**step)
        return self.lr * correction / (1 - first**step), self.eps * correction, 1 - first, 1 - second


@compiled
def _flushed(state: np.float32) -> np.float32:
    return np.float32(0) if abs(state) < _NEGLIGIBLE else state


@inlined
def _sgd(constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    rate = constants[0]
    for at in range(len(gradient)):
        rows[slot, 0, at] -= rate * gradient[at]


@inlined
def _adagrad(constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    rate, eps = constants[0], constants[1]
    for at in range(len(gradient)):
        squares = rows[slot, 1, at] + gradient[at] * gradient[at]
        rows[slot, 1, at] = squares
        rows[slot, 0, at] -= rate * gradient[at] / (np.sqrt(squares) + eps)


@inlined
def _adam(constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    rate, eps, mean_gain, square_gain = constants[0], constants[1], constants[2], constants[3]
    for at in range(len(gradient)):
        mean, square = rows[slot, 1, at], rows[slot, 2, at]
        mean = _flushed(mean + mean_gain * (gradient[at] - mean))
        square = _flushed(square + square_gain * (gradient[at] * gradient[at] - square))
        rows[slot, 1, at], rows[slot, 2, at] = mean, square
        rows[slot, 0, at] -= rate * mean / (np.sqrt(square) + eps)


@compiled
def _step_rows(code: int, constants: Floats, rows: Floats, slots: Indices, sums: Array, scale: float) -> None:
    gradient = np.empty(rows.shape[2], np.float32)
    for at in range(len(slots)):
        if at + 8 < len(slots):
            upcoming = np.int64(rows.ctypes.data) + slots[at + 8] * rows.strides[0]
            for offset in range(0, min(rows.strides[0] + 63, 256), 64):
                prefetch(upcoming + offset)
        for column in range(len(gradient)):
            gradient[column] = sums[at, column] * scale
        slot = np.uint64(slots[at])
        if code == _SGD:
            _sgd(constants, rows, slot, gradient)
        elif code == _ADAGRAD:
            _adagrad(constants, rows, slot, gradient)
        else:
            _adam(constants, rows, slot, gradient)
