"""The linear job's arithmetic where an id has several weights: for several labels, or several classes."""

import math
from collections.abc import Sequence

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.data.targets import MULTICLASS, REGRESSION, Target
from paceline.embedding.rules import step_row
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.logistic import logit_gradient
from paceline.kernels.memory import prefetch
from paceline.models.linear.compiled import Cuts, Features, Placed, clear_rows
from paceline.trainer.gradient_sums import FIXED_LIMIT, fixed

# Each head's [kind, first output, end], and its [centre, spread, weight].
HeadForm = tuple[Indices, Floats]

_LOGISTIC, _SOFTMAX, _SQUARED = range(3)
_MOST_UNROLLED = 4


def head_form(targets: Sequence[Target], weights: Sequence[float]) -> HeadForm:
    kinds = [{MULTICLASS: _SOFTMAX, REGRESSION: _SQUARED}.get(each.task, _LOGISTIC) for each in targets]
    ends = np.cumsum([0, *(each.outputs for each in targets)])
    pairs = zip(targets, weights or [1.0] * len(targets), strict=True)
    constants = [(each.centre, each.spread, weight) for each, weight in pairs]
    return np.stack([kinds, ends[:-1], ends[1:]], 1), np.array(constants, np.float32)


def scratch(outputs: int) -> tuple[Floats, tuple[int, ...]]:
    """Return room for a row's gradient and, for a few outputs, a tuple of that length.

    A tuple's length is a part of its type, so the compiler knows it, and unrolls the loops over the outputs.
    """
    return np.empty(outputs, np.float32), (0,) * outputs if outputs <= _MOST_UNROLLED else ()


@inlined
def _fill_logits(
    features: Features, row: int, weights: Floats, intercept: int, width: np.uint64, found: Floats
) -> None:
    """`weights` is flat, and has the intercepts at `intercept`."""
    offsets, places, values = features
    for output in range(width):
        total = weights[np.uint64(intercept) + output]
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            total += weights[np.uint64(places[at]) * width + output] * values[at]
        found[row, output] = total


@inlined
def _fill_gradient(
    heads: HeadForm, logits: Floats, labels: Floats, row: int, weight: np.float32, grads: Floats
) -> None:
    """It is `Heads.gradient`, for one row."""
    places, constants = heads
    for head in range(len(places)):
        first, end, label, own = places[head, 1], places[head, 2], labels[row, head], weight * constants[head, 2]
        if math.isnan(label):
            for output in range(first, end):
                grads[output] = 0
        elif places[head, 0] == _LOGISTIC:
            grads[first] = logit_gradient(logits[row, first], label, own)
        elif places[head, 0] == _SQUARED:
            grads[first] = (logits[row, first] - (label - constants[head, 0]) / constants[head, 1]) * own
        else:
            largest, total = logits[row, first], 0.0
            for output in range(first, end):
                largest = max(largest, logits[row, output])
            for output in range(first, end):
                grads[output] = math.exp(max(logits[row, output] - largest, -60.0))
                total += grads[output]
            for output in range(first, end):
                gradient = (grads[output] / total - (output - first == label)) * own
                grads[output] = 0 if abs(gradient) < 1e-12 else gradient


@compiled
def logits(features: Features, weights: Floats, width: int) -> Floats:
    """`weights` has each id's, and then the intercepts."""
    found = np.empty((len(features[0]) - 1, width), np.float32)
    for row in range(len(found)):
        _fill_logits(features, row, weights, len(weights) - width, np.uint64(width), found)
    return found


@compiled
def terms(
    offsets: Indices, values: Floats, logits: Floats, targets: tuple[Floats, Floats, HeadForm]
) -> tuple[Floats, Floats]:
    """Return each row's terms of the intercepts' gradients, and each feature's of its weights'."""
    labels, weights, heads = targets
    grads, found = np.empty_like(logits), np.empty((offsets[-1] - offsets[0], logits.shape[1]), np.float32)
    for row in range(len(logits)):
        _fill_gradient(heads, logits, labels, row, weights[row], grads[row])
        for at in range(offsets[row], offsets[row + 1]):
            for output in range(logits.shape[1]):
                found[at - offsets[0], output] = grads[row, output] * values[at]
    return grads, found


@borrowing
def take_steps(
    features: Features,
    targets: tuple[Floats, Floats, HeadForm],
    steps: Cuts,
    parameters: tuple[Floats, Placed, Floats],
    optimiser: tuple[int, Floats, bool, int],
    room: tuple[Floats, Floats, Indices, Floats, tuple[int, ...]],
    found: Floats,
) -> bool:
    """It is `compiled.take_steps`, with each id's weights side by side in the long row."""
    offsets, places, values = features
    (labels, row_weights, heads), (step_rows, step_ids), (table, placed, intercept) = targets, steps, parameters
    slots, fresh, fresh_starts = placed
    (rule, constants, takes_mean, bits), (block, gradient, exact, grads, unrolled) = optimiser, room
    weights, depth, width = block[0, 0], table.shape[1], np.uint64(len(unrolled) or table.shape[2])
    scale, largest, address = np.float32(2.0**bits), 0, np.int64(table.ctypes.data)
    for step in range(len(step_rows) - 1):
        first, count, rows = step_ids[step], step_ids[step + 1] - step_ids[step], step_rows[step + 1] - step_rows[step]
        if not rows:
            continue
        clear_rows(table, fresh[fresh_starts[step] : fresh_starts[step + 1]])
        last = np.uint64(count) * width
        for at in range(count):
            prefetch(address + slots[np.uint64(min(first + at + 48, len(slots) - 1))] * table.strides[0])
            slot, start = np.uint64(slots[np.uint64(first + at)]), np.uint64(at) * width
            for output in range(width):
                block[0, 0, start + output] = table[slot, 0, output]
                if depth == 3:
                    block[0, 1, start + output], block[0, 2, start + output] = (
                        table[slot, 1, output],
                        table[slot, 2, output],
                    )
        for state in range(depth):
            for output in range(width):
                block[0, state, last + output] = intercept[0, state, output]
        for row in range(step_rows[step], step_rows[step + 1]):
            _fill_logits(features, row, weights, count * table.shape[2], width, found)
            _fill_gradient(heads, found, labels, row, row_weights[row], grads)
            for output in range(width):
                grad = grads[output]
                if bits:
                    exact[last + output] += fixed(grad, scale)
                    largest = max(largest, abs(exact[last + output]))
                    for at in range(offsets[row], offsets[row + 1]):
                        exact[np.uint64(places[at]) * width + output] += fixed(grad * values[at], scale)
                        largest = max(largest, abs(exact[np.uint64(places[at]) * width + output]))
                else:
                    gradient[last + output] += grad
                    for feature in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                        gradient[np.uint64(places[feature]) * width + output] += grad * values[feature]
        if largest >= FIXED_LIMIT:
            return False
        if bits or takes_mean:
            share = 2.0**-bits / (rows if takes_mean else 1)
            for value in range(last + width):
                gradient[value] = (np.float64(exact[value]) if bits else np.float64(gradient[value])) * share
                exact[value] = 0
        step_row(rule, constants, block, np.uint64(0), gradient[: last + width])
        for at in range(count):
            slot, start = np.uint64(slots[np.uint64(first + at)]), np.uint64(at) * width
            for output in range(width):
                table[slot, 0, output] = block[0, 0, start + output]
                if depth == 3:
                    table[slot, 1, output], table[slot, 2, output] = (
                        block[0, 1, start + output],
                        block[0, 2, start + output],
                    )
        for state in range(depth):
            for output in range(width):
                intercept[0, state, output] = block[0, state, last + output]
        for value in range(last + width):
            gradient[value] = 0
    return True
