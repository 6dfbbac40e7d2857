"""Optimiser rules. One implementation steps dense tensors and tables, in one process and on servers.

A rule sees rows of [1 + states, dim]: the values, then its own state. A dense tensor is one long row.
Rows that a step does not touch are left alone, state included, which is what "lazy" means.
"""

import math
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.errors import InputError
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.memory import prefetch
from paceline.kernels.runs import write_scaled

_SGD, _MOMENTUM, _ADAGRAD, _ADAM, _FTRL, _ASSIGN = range(6)

# State that decays into denormal numbers makes every later step many times slower, so it stops at zero.
NEGLIGIBLE = np.float32(1e-30)

_LONG_ROW = 320  # values
_ABOVE_ZERO, _BELOW_ONE = ("alpha", "eps"), ("momentum", "betas")


@dataclass(frozen=True)
class Rule:
    states: ClassVar[int]
    code: ClassVar[int]
    takes_mean: ClassVar[bool] = True  # of a batch's gradients, and not their sum
    counts_steps: ClassVar[bool] = False

    def __post_init__(self) -> None:
        for name, given in list(vars(self).items()):
            if name != "betas":
                checked: Any = self._checked(name, given)
            elif isinstance(given, tuple | list) and len(given) == 2:
                checked = tuple(self._checked(name, each) for each in given)
            else:
                raise InputError(f"{type(self).__name__}'s betas is {given!r}, but must be two numbers.")
            object.__setattr__(self, name, checked)

    def _checked(self, name: str, given: Any) -> float:
        value = float(given) if isinstance(given, Real) else math.nan
        if not 0 <= value < (1 if name in _BELOW_ONE else 1e38) or (name in _ABOVE_ZERO and value < 1e-38):
            limit = "above 0" if name in _ABOVE_ZERO else "of at least 0" + " and below 1" * (name in _BELOW_ONE)
            raise InputError(f"{type(self).__name__}'s {name} is {given!r}, but must be a number {limit}.")
        return value

    def constants(self, step: int) -> tuple[float, ...]:
        """Return what the rule's arithmetic needs at this step, counted from 1."""
        return tuple(vars(self).values())

    def apply(self, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None:
        """Step each of the distinct `slots` by the gradient `sums * scale`."""
        _step_rows(self.code, np.array(self.constants(step), np.float32), rows, slots, np.ravel(sums), scale)


@dataclass(frozen=True)
class SGD(Rule):
    """w -= lr * g"""

    lr: float
    states, code = 0, _SGD


@dataclass(frozen=True)
class Momentum(Rule):
    """v = momentum * v + g; w -= lr * v, as in torch.optim.SGD."""

    lr: float
    momentum: float = 0.9
    states, code = 1, _MOMENTUM


@dataclass(frozen=True)
class Adagrad(Rule):
    """s += g^2; w -= lr * g / (sqrt(s) + eps), as in torch.optim.Adagrad."""

    lr: float
    eps: float = 1e-10
    states, code = 1, _ADAGRAD


@dataclass(frozen=True)
class Adam(Rule):
    """As torch.optim.Adam. The bias is corrected by the global step, however rarely a row is touched."""

    lr: float = 1e-3
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    states, code, counts_steps = 2, _ADAM, True

    def constants(self, step: int) -> tuple[float, ...]:
        first, second = self.betas
        correction = math.sqrt(1 - second**step)
        return self.lr * correction / (1 - first**step), self.eps * correction, 1 - first, 1 - second


@dataclass(frozen=True)
class FTRL(Rule):
    """FTRL-Proximal (McMahan et al., 2013), with the states z and n.

    z += g - w * (sqrt(n + g^2) - sqrt(n)) / alpha; n += g^2
    w = 0 if |z| <= l1, else -(z - sign(z) * l1) / ((beta + sqrt(n)) / alpha + l2)

    A weight that starts away from 0 gets the z that stands for it, and so is not forgotten.
    """

    alpha: float = 0.1
    beta: float = 1.0
    l1: float = 0.0
    l2: float = 0.0
    states, code, takes_mean = 2, _FTRL, False

    def constants(self, step: int) -> tuple[float, ...]:
        return 1 / self.alpha, self.beta / self.alpha + self.l2, self.l1


@dataclass(frozen=True)
class Add(Rule):
    """w += g"""

    states, code = 0, _SGD

    def constants(self, step: int) -> tuple[float, ...]:
        return (-1.0,)


@dataclass(frozen=True)
class Assign(Rule):
    """w = g"""

    states, code = 0, _ASSIGN


RULES: dict[str, type[Rule]] = {rule.__name__: rule for rule in (SGD, Momentum, Adagrad, Adam, FTRL, Add, Assign)}


def rule_named(optimizer: str, lr: float) -> Rule:
    """Return the rule that --optimizer means."""
    return rule_from({"name": next(name for name in RULES if name.lower() == optimizer), "lr": lr})


def describe_rule(rule: Rule) -> dict[str, Any]:
    return {"name": type(rule).__name__} | asdict(rule)


def rule_from(description: dict[str, Any]) -> Rule:
    return RULES[description["name"]](**{key: value for key, value in description.items() if key != "name"})


@compiled
def _flushed(state: np.float32) -> np.float32:
    return np.float32(0) if abs(state) < NEGLIGIBLE else state


@inlined
def _sgd(constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    rate = constants[0]
    for at in range(len(gradient)):
        rows[slot, 0, at] -= rate * gradient[at]


@inlined
def _momentum(constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    rate, momentum = constants[0], constants[1]
    for at in range(len(gradient)):
        velocity = _flushed(momentum * rows[slot, 1, at] + gradient[at])
        rows[slot, 1, at] = velocity
        rows[slot, 0, at] -= rate * velocity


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


@inlined
def _ftrl(constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    per_alpha, damping, l1, zero = constants[0], constants[1], constants[2], np.float32(0)
    # Selections and no branches, so that the loop is vectorised.
    for at in range(len(gradient)):
        weight, z, n, square = rows[slot, 0, at], rows[slot, 1, at], rows[slot, 2, at], gradient[at] * gradient[at]
        given = -weight * damping - (l1 if weight > 0 else -l1)
        z = given if (n == 0) & (z == 0) & (weight != 0) else z
        root = np.sqrt(n + square)
        # The difference of two roots would lose its digits once n is large.
        sigma = square / (root + np.sqrt(n)) * per_alpha
        z += gradient[at] - (sigma * weight if root > 0 else zero)
        solved = ((l1 if z > 0 else -l1) - z) / (root * per_alpha + damping)
        solved = zero if abs(z) <= l1 else solved
        rows[slot, 0, at], rows[slot, 1, at], rows[slot, 2, at] = weight if root == 0 else solved, z, n + square


@inlined
def step_row(code: int, constants: Floats, rows: Floats, slot: np.uint64, gradient: Floats) -> None:
    """Step the first len(gradient) values of one row."""
    if code == _SGD:
        _sgd(constants, rows, slot, gradient)
    elif code == _ADAM:
        _adam(constants, rows, slot, gradient)
    elif code == _FTRL:
        _ftrl(constants, rows, slot, gradient)
    elif code == _ADAGRAD:
        _adagrad(constants, rows, slot, gradient)
    elif code == _MOMENTUM:
        _momentum(constants, rows, slot, gradient)
    else:
        for at in range(len(gradient)):
            rows[slot, 0, at] = gradient[at]


@compiled
def _step_rows(code: int, constants: Floats, rows: Floats, slots: Indices, sums: Array, scale: float) -> None:
    """Short rows are gathered into one long row, so that the rule is vectorised. `sums` is flat."""
    (_, depth, dim), table = rows.shape, np.int64(rows.ctypes.data)
    together = max(1, _LONG_ROW // max(1, dim))
    gradient = np.empty(together * dim, np.float32)
    block = np.empty((1, depth, together * dim if together > 1 else 0), np.float32)
    for first in range(0, len(slots), together):
        count = min(together, len(slots) - first)
        for at in range(count * dim):
            gradient[at] = sums[np.uint64(first * dim + at)] * scale
        for at in range(first + together, min(first + 2 * together, len(slots))):
            for offset in range(0, min(rows.strides[0] + 63, 256), 64):
                prefetch(table + slots[at] * rows.strides[0] + offset)
        if together > 1:
            _move(rows, slots[first : first + count], block, True)
        own, slot = (block, 0) if together > 1 else (rows, slots[first])
        step_row(code, constants, own, np.uint64(slot), gradient[: count * dim])
        if together > 1:
            _move(rows, slots[first : first + count], block, False)


@borrowing
def _move(rows: Floats, slots: Indices, block: Floats, gathers: bool) -> None:
    dim = rows.shape[2]
    for at in range(len(slots)):
        for state in range(rows.shape[1]):
            own = np.int64(rows.ctypes.data) + slots[at] * rows.strides[0] + state * rows.strides[1]
            beside = np.int64(block.ctypes.data) + state * block.strides[1] + 4 * dim * at
            write_scaled(beside if gathers else own, own if gathers else beside, 1, dim)
