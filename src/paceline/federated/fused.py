"""Plain SGD on fully connected layers. One compiled call runs a client's whole epoch.

The weights stay packed in the matrix kernel's layout. The product that computes a gradient also adds it to them.
"""

import numpy as np

from paceline.arrays import Floats, Indices
from paceline.federated.stopping import StopCheck, never_stop
from paceline.federated.strategies import Tensors
from paceline.kernels.jit import compiled
from paceline.kernels.tile import PLAIN, RELU
from paceline.models.layers.panels import pack, pack_transposed
from paceline.models.layers.products import multiply


def train(
    values: Tensors,
    inputs: Floats,
    labels: Indices,
    orders: list[Indices],
    batch: int,
    rate: float,
    check: StopCheck = never_stop,
) -> tuple[Tensors, float]:
    """Train one epoch for each row order. Return the weights and the last epoch's mean loss."""
    names = [f"layers.{number}" for number in range(len(values) // 2)]
    panels = tuple(pack_transposed(values[f"{name}.weight"]) for name in names)
    biases = tuple(values[f"{name}.bias"].reshape(1, -1).copy() for name in names)
    for order in orders:
        check()
        loss = _epoch(panels, biases, inputs, labels, order, batch, np.float32(rate), (PLAIN, RELU))
    trained: Tensors = {}
    for name, own, bias in zip(names, panels, biases, strict=True):
        trained |= {
            f"{name}.weight": own.transpose(0, 2, 1).reshape(-1, own.shape[1])[: bias.size],
            f"{name}.bias": bias[0],
        }
    return trained, loss / len(labels)


@compiled
def _epoch(
    panels: tuple[Floats, ...], biases: tuple[Floats, ...], inputs: Floats, labels: Indices, order: Indices, batch: int,
    rate: np.float32, epilogues: tuple[int, int],
) -> float:  # fmt: skip
    loss, (plain, relu) = 0.0, epilogues
    for start in range(0, len(order), batch):
        rows = order[start : start + batch]
        activations = [np.empty((len(rows), inputs.shape[1]), np.float32)]
        for row in range(len(rows)):
            for column in range(inputs.shape[1]):
                activations[0][row, column] = inputs[np.uint64(rows[row]), column]
        for layer in range(len(panels)):
            out = np.empty((len(rows), biases[layer].size), np.float32)
            multiply(
                activations[layer], panels[layer], biases[layer], out, relu if layer < len(panels) - 1 else plain, out
            )
            activations.append(out)
        steps = activations.pop()
        for row in range(len(rows)):
            loss += _to_step(steps[row], labels[rows[row]], rate / np.float32(len(rows)))
        for layer in range(len(panels) - 1, -1, -1):
            below = _backpropagate(panels[layer], steps, activations[layer], plain) if layer else steps
            transposed, packed = _transposed(activations[layer]), pack(steps)
            for panel in range(len(packed)):
                own = panels[layer][panel]
                multiply(transposed, packed[panel : panel + 1], own, own, plain, own)
            for row in range(len(rows)):
                for column in range(steps.shape[1]):
                    biases[layer][0, column] += steps[row, column]
            steps = below
    return loss


@compiled
def _to_step(logits: Floats, label: int, rate: np.float32) -> float:
    """Turn a row's logits into -rate times the loss's derivative, and return the loss."""
    largest, total = logits[0], 0.0
    for each in logits:
        largest = max(largest, each)
    for each in logits:
        total += np.exp(np.float64(each - largest))
    loss = np.log(total) - (logits[label] - largest)
    for at in range(len(logits)):
        grad = np.exp(np.float64(logits[at] - largest)) / total - (at == label)
        logits[at] = 0 if abs(grad) < 1e-12 else -rate * grad  # Smaller ones would make slow denormal numbers.
    return float(loss)


@compiled
def _transposed(matrix: Floats) -> Floats:
    transposed = np.empty((matrix.shape[1], matrix.shape[0]), np.float32)
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            transposed[column, row] = matrix[row, column]
    return transposed


@compiled
def _backpropagate(panels: Floats, steps: Floats, inputs: Floats, plain: int) -> Floats:
    """Return steps @ weight where the inputs are positive. It is computed transposed, since a panel holds weight.T."""
    total, padded = np.zeros((inputs.shape[1], len(steps)), np.float32), pack(steps)
    for panel in range(len(panels)):
        multiply(panels[panel], pack(_transposed(padded[panel])), total, total, plain, total)
    passed = _transposed(total)
    for row in range(len(passed)):
        for column in range(passed.shape[1]):
            passed[row, column] = passed[row, column] if inputs[row, column] > 0 else np.float32(0)
    return passed
