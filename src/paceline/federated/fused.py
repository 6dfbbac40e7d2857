"""Plain SGD on fully connected layers. One compiled call runs a client's whole epoch.

The weights stay packed in the matrix kernel's layout. The product that computes a gradient also adds it to them.
"""

from collections.abc import Iterator

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.federated.encoding import ModelInputs
from paceline.federated.stopping import StopCheck, never_stop
from paceline.federated.strategies import Tensors
from paceline.kernels.jit import compiled
from paceline.kernels.tile import PLAIN, RELU
from paceline.models.layers.panels import pack, pack_transposed
from paceline.models.layers.products import multiply

_PART_VALUES = 1 << 18


def train(
    values: Tensors,
    inputs: ModelInputs,
    labels: Array,
    orders: list[Indices],
    batch: int,
    rate: float,
    check: StopCheck = never_stop,
    correction: Tensors | None = None,
) -> tuple[Tensors, float]:
    """Train one epoch for each row order. Return the weights and the last epoch's mean loss.

    With one output, the loss is half the squared error. A `correction` is added to every gradient.
    """
    names, targets = [f"layers.{number}" for number in range(len(values) // 2)], labels.astype(np.float32)
    panels, biases = _packed(values, names)
    scaled = {name: -rate * each for name, each in (correction or {}).items()}
    shifts = _packed(scaled, names) if scaled else (panels, biases)  # Those only stand in, to keep the types.
    for order in orders:
        loss = 0.0
        for part, own_targets, rows in _dense_parts(inputs, targets, order, batch):
            check()
            loss += _epoch(
                panels, biases, shifts[0], shifts[1], part, own_targets, rows, batch, np.float32(rate), (PLAIN, RELU),
                correction is not None,
            )  # fmt: skip
    trained: Tensors = {}
    for name, own, bias in zip(names, panels, biases, strict=True):
        trained |= {
            f"{name}.weight": own.transpose(0, 2, 1).reshape(-1, own.shape[1])[: bias.size],
            f"{name}.bias": bias[0],
        }
    return trained, loss / len(labels)


def _packed(values: Tensors, names: list[str]) -> tuple[tuple[Floats, ...], tuple[Floats, ...]]:
    panels = tuple(pack_transposed(values[f"{name}.weight"]) for name in names)
    return panels, tuple(values[f"{name}.bias"].reshape(1, -1).copy() for name in names)


def _dense_parts(
    inputs: ModelInputs, targets: Floats, order: Indices, batch: int
) -> Iterator[tuple[Floats, Floats, Indices]]:
    """Yield matrices of whole batches, each with its targets and the order of its rows."""
    if isinstance(inputs, np.ndarray):
        yield inputs, targets, order
        return
    size = batch * max(1, _PART_VALUES // (batch * inputs.shape[1]))
    for rows in np.split(order, range(size, len(order), size)):
        yield inputs[rows], targets[rows], np.arange(len(rows))


@compiled
def _epoch(
    panels: tuple[Floats, ...], biases: tuple[Floats, ...], panel_shifts: tuple[Floats, ...],
    bias_shifts: tuple[Floats, ...], inputs: Floats, labels: Floats, order: Indices, batch: int, rate: np.float32,
    epilogues: tuple[int, int], is_shifted: bool,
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
            if is_shifted:
                _add(panels[layer].ravel(), panel_shifts[layer].ravel())
                _add(biases[layer].ravel(), bias_shifts[layer].ravel())
            steps = below
    return loss


@compiled
def _add(values: Floats, shifts: Floats) -> None:
    for at in range(len(values)):
        values[at] += shifts[at]


@compiled
def _to_step(logits: Floats, target: np.float32, rate: np.float32) -> float:
    """Turn a row's logits into -rate times the loss's derivative, and return the loss."""
    if len(logits) == 1:
        error = logits[0] - target
        logits[0] = -rate * error
        return float(error) ** 2 / 2
    largest, total, label = logits[0], 0.0, np.int64(target)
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
