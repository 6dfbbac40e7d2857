"""The compiled loops around GraphSAGE's matrix products: means of neighbours, and their backward pass."""

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph.sampling import Block
from paceline.data.graph.topology import read_only
from paceline.kernels.jit import borrowing
from paceline.kernels.memory import prefetch, widen

_AHEAD = 12  # Rows lie all over memory, so this many are kept in flight.


def joined(rows: tuple[Array, Array], own: Indices, block: Block) -> Floats:
    """Return each target's mean of its neighbours, then its own row. Places run through `rows[0]` into `rows[1]`."""
    out = np.empty((len(own), 2, rows[0].shape[1]), np.float32)
    _join(read_only(rows[0]), read_only(rows[1]), own, block.offsets, block.places, out)
    return out.reshape(len(own), 2 * rows[0].shape[1])


def joined_block(rows: Floats, block: Block) -> Floats:
    return joined((rows, rows), np.arange(block.targets), block)


def spread(grads: Floats, block: Block, sources: int) -> Floats:
    """The backward pass of `joined_block`."""
    out = np.zeros((sources, grads.shape[1] // 2), np.float32)
    _spread(grads.reshape(len(grads), 2, out.shape[1]), block.offsets, block.places, out)
    return out


@borrowing
def _join(held: Array, more: Array, own: Indices, offsets: Indices, places: Indices, out: Floats) -> None:
    width, row_bytes = held.shape[1], held.strides[0]
    for target in range(len(own)):
        total = out[target, 0]
        for column in range(width):
            total[column] = 0
        for edge in range(offsets[target], offsets[target + 1]):
            coming = places[np.uint64(min(edge + _AHEAD, len(places) - 1))]
            address = np.int64(held.ctypes.data if coming < len(held) else more.ctypes.data)
            address += row_bytes * (coming if coming < len(held) else coming - len(held))
            for line in range(0, min(row_bytes + 63, 1024), 64):
                prefetch(address + line)
            place = places[np.uint64(edge)]
            row = held[np.uint64(place)] if place < len(held) else more[np.uint64(place - len(held))]
            for column in range(width):
                total[column] += widen(row[column])
        row = held[own[target]] if own[target] < len(held) else more[own[target] - len(held)]
        share, beside = np.float32(1 / max(1, offsets[target + 1] - offsets[target])), out[target, 1]
        for column in range(width):
            total[column] *= share
        for column in range(width):
            beside[column] = widen(row[column])


@borrowing
def _spread(grads: Floats, offsets: Indices, places: Indices, out: Floats) -> None:
    for target in range(len(grads)):
        share, grad = np.float32(1 / max(1, offsets[target + 1] - offsets[target])), grads[target, 0]
        for edge in range(offsets[target], offsets[target + 1]):
            row = out[np.uint64(places[edge])]
            for column in range(len(row)):
                row[column] += share * grad[column]
        for column in range(out.shape[1]):
            out[target, column] += grads[target, 1, column]


@borrowing
def gate(grads: Floats, outputs: Floats, scale: np.float32) -> None:
    """Take gradients back through dropout and a ReLU, both of which leave a zero where they let nothing pass."""
    for row in range(len(grads)):
        for column in range(grads.shape[1]):
            grads[row, column] = grads[row, column] * scale if outputs[row, column] > 0 else np.float32(0)
