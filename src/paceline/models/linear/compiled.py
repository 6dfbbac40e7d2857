"""The linear job's arithmetic: the pieces of one step for a cluster, and many whole steps for one process."""

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding.limited import LimitedTable, rows_holding
from paceline.embedding.rules import step_row
from paceline.kernels.jit import borrowing, compiled, inlined
from paceline.kernels.logistic import logit_gradient
from paceline.kernels.memory import prefetch
from paceline.ps.shard import Shard
from paceline.trainer.gradient_sums import FIXED_LIMIT, fixed

Features = tuple[Indices, Array, Floats]  # each row's offset; each feature's place and value
Targets = tuple[Floats, Floats, bool]  # each row's label and weight; whether the loss is the squared one
Cuts = tuple[Indices, Indices]  # where each step's rows start, and its ids; and where the last one's end
Placed = tuple[Indices, Indices, Indices]  # each id's slot; the slots to clear first; where each step's of those start

_SCATTER, _ONE = np.uint64(0x9E3779B97F4A7C15), np.uint64(1)


@compiled
def distinct_by_step(ids: Ids, cuts: Indices) -> tuple[Ids, Array, Indices]:
    """Return the distinct ids of each stretch between `cuts`, each id's place in its own, and where those start."""
    bits = 4
    for step in range(len(cuts) - 1):
        # Roomy while it fits the cache, since every collision is a mispredicted branch.
        while 1 << bits < min(6 * (cuts[step + 1] - cuts[step]), 2 * (cuts[step + 1] - cuts[step]) + 32768):
            bits += 1
    shift, mask = np.uint64(64 - bits), np.uint64((1 << bits) - 1)
    # An entry below the step's first is left from an earlier step, and counts as empty. Place 0 is never used.
    entries = np.zeros(1 << bits, np.uint32)
    found, places = np.empty(len(ids) + 2, np.uint64), np.empty(len(ids), np.uint32)
    starts, count = np.zeros(len(cuts), np.int64), np.uint64(1)
    for step in range(len(cuts) - 1):
        first = count
        for at in range(np.uint64(cuts[step]), np.uint64(cuts[step + 1])):
            wanted = ids[at]
            home = (wanted * _SCATTER) >> shift
            # The id is noted as if it were new, so that whether it is costs no branch.
            found[count] = wanted
            place = np.uint64(entries[home]) if entries[home] >= first else count
            while found[place] != wanted:
                home = (home + np.uint64(1)) & mask
                place = np.uint64(entries[home]) if entries[home] >= first else count
            entries[home], places[at] = place, place - first
            count += np.uint64(place == count)
        starts[step + 1] = count - np.uint64(1)
    return found[1:count], places, starts


@inlined
def _logit(features: Features, row: int, weights: Floats, intercept: np.float32) -> np.float32:
    offsets, places, values = features
    even, odd, at, stop = intercept, np.float32(0), np.uint64(offsets[row]), np.uint64(offsets[row + 1])
    while at + _ONE < stop:  # Two sums, since each addition waits for the one before.
        even += weights[places[at]] * values[at]
        odd += weights[places[at + _ONE]] * values[at + _ONE]
        at += _ONE + _ONE
    return even + odd + (weights[places[at]] * values[at] if at < stop else np.float32(0))


@compiled
def logits(features: Features, weights: Floats, intercept: np.float32) -> Floats:
    found = np.empty(len(features[0]) - 1, np.float32)
    for row in range(len(found)):
        found[row] = _logit(features, row, weights, intercept)
    return found


@inlined
def _gradient(logit: np.float32, label: np.float32, weight: np.float32, is_squared: bool) -> np.float32:
    """A label under the squared loss has been standardised."""
    return np.float32((logit - label) * weight) if is_squared else logit_gradient(logit, label, weight)


@compiled
def terms(offsets: Indices, values: Floats, logits: Floats, targets: Targets) -> tuple[Floats, Floats]:
    """Return each row's term of the intercept's gradient, and each feature's term of its weight's."""
    labels, weights, is_squared = targets
    grads, found = np.empty(len(logits), np.float32), np.empty(offsets[-1] - offsets[0], np.float32)
    for row in range(len(logits)):
        grads[row] = _gradient(logits[row], labels[row], weights[row], is_squared)
        for at in range(offsets[row], offsets[row + 1]):
            found[at - offsets[0]] = grads[row] * values[at]
    return grads, found


def is_consistent(features: Features, cuts: Cuts, ids: int) -> bool:
    """Return whether `take_steps`, which checks no bounds, would stay within these arrays and so many ids."""
    (offsets, places, _), (step_rows, step_ids) = features, cuts
    for edges, end in ((offsets, len(places)), (step_rows, len(offsets) - 1), (step_ids, ids)):
        if not len(edges) or edges[0] != 0 or edges[-1] != end or (edges[1:] < edges[:-1]).any():
            return False
    starts = offsets[step_rows]
    filled = np.flatnonzero(np.diff(starts))
    return len(step_rows) > 1 and bool((np.maximum.reduceat(places, starts[filled]) < np.diff(step_ids)[filled]).all())


def scratch(step_ids: Indices, depth: int, outputs: int) -> tuple[Floats, Floats, Indices]:
    """Return room for one step's weights, its gradient, and its gradient in fixed point."""
    widest = (int(np.diff(step_ids).max()) + 1) * outputs
    return np.empty((1, depth, widest), np.float32), np.zeros(widest, np.float32), np.zeros(widest, np.int64)


def placed(shard: Shard, name: str, ids: Ids, features: Features, cuts: Cuts) -> Placed:
    """Admit the ids of some steps to a table. Under limits, a step may take over a row that an earlier one used."""
    table, (step_rows, step_ids) = shard.tables[name], cuts
    if not isinstance(table, LimitedTable):
        return table.admit(ids), step_ids[:0], np.zeros_like(step_ids)
    sightings = _sightings(features, cuts) if shard.spec.counts_sightings else None
    steps = shard.age + shard.ledger.step + np.arange(1, len(step_rows))
    return table.sight_steps(ids, step_ids, sightings, steps * (np.diff(step_rows) > 0))  # No good row, no change.


@compiled
def _sightings(features: Features, cuts: Cuts) -> Array:
    (offsets, places, _), (step_rows, step_ids) = features, cuts
    sightings = np.empty(step_ids[-1], np.uint32)
    for step in range(len(step_rows) - 1):
        own = rows_holding(
            offsets[step_rows[step] : step_rows[step + 1] + 1], places, step_ids[step + 1] - step_ids[step]
        )
        for at in range(len(own)):
            sightings[np.uint64(step_ids[step] + at)] = own[at]
    return sightings


@borrowing
def clear_rows(table: Floats, slots: Indices) -> None:
    for slot in slots:
        for state in range(table.shape[1]):
            for output in range(table.shape[2]):
                table[slot, state, output] = 0


@borrowing
def take_steps(
    features: Features,
    targets: Targets,
    steps: Cuts,
    parameters: tuple[Floats, Placed, Floats],
    optimiser: tuple[int, Floats, bool, int],
    room: tuple[Floats, Floats, Indices],
    found: Floats,
) -> bool:
    """Fill `found` with the logits that the rows had before their steps. Return whether fixed-point sums fitted.

    A step's weights are gathered into one long row, with the intercept last, so that the rule is vectorised.
    """
    offsets, places, values = features
    (labels, row_weights, is_squared), (step_rows, step_ids), (table, own, intercept) = targets, steps, parameters
    slots, fresh, fresh_starts = own
    (rule, constants, takes_mean, bits), (block, gradient, exact) = optimiser, room
    weights, depth = block[0, 0], table.shape[1]
    scale, largest, address = np.float32(2.0**bits), 0, np.int64(table.ctypes.data)
    for step in range(len(step_rows) - 1):
        first, count, rows = step_ids[step], step_ids[step + 1] - step_ids[step], step_rows[step + 1] - step_rows[step]
        if not rows:
            continue
        clear_rows(table, fresh[fresh_starts[step] : fresh_starts[step + 1]])
        for at in range(count):
            prefetch(address + slots[np.uint64(min(first + at + 48, len(slots) - 1))] * table.strides[0])
            slot = np.uint64(slots[np.uint64(first + at)])
            block[0, 0, at] = table[slot, 0, 0]
            if depth == 3:
                block[0, 1, at], block[0, 2, at] = table[slot, 1, 0], table[slot, 2, 0]
        for state in range(depth):
            block[0, state, count] = intercept[0, state, 0]
        for row in range(step_rows[step], step_rows[step + 1]):
            found[row] = _logit(features, row, weights, weights[count])
        for row in range(step_rows[step], step_rows[step + 1]):
            grad = _gradient(found[row], labels[row], row_weights[row], is_squared)
            if bits:
                exact[count] += fixed(grad, scale)
                largest = max(largest, abs(exact[count]))
                for at in range(offsets[row], offsets[row + 1]):
                    exact[places[at]] += fixed(grad * values[at], scale)
                    largest = max(largest, abs(exact[places[at]]))
            else:
                gradient[count] += grad
                for feature in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
                    gradient[np.uint64(places[feature])] += grad * values[feature]
        if largest >= FIXED_LIMIT:
            return False
        if bits or takes_mean:
            share = 2.0**-bits / (rows if takes_mean else 1)
            for at in range(count + 1):
                gradient[at] = (np.float64(exact[at]) if bits else np.float64(gradient[at])) * share
                exact[at] = 0
        step_row(rule, constants, block, np.uint64(0), gradient[: count + 1])
        for at in range(count):
            slot = np.uint64(slots[np.uint64(first + at)])
            table[slot, 0, 0], gradient[at] = block[0, 0, at], 0
            if depth == 3:
                table[slot, 1, 0], table[slot, 2, 0] = block[0, 1, at], block[0, 2, at]
        for state in range(depth):
            intercept[0, state, 0] = block[0, state, count]
        gradient[count] = 0
    return True
