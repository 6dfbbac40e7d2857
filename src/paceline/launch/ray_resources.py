"""What each worker reserves on Ray. Pure arithmetic: a worker must fit on one node, whatever the cluster's totals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paceline.errors import InputError

_PARTS = 10_000  # Ray counts resources in these parts of one.


class RayNode(NamedTuple):
    id: str
    address: str
    cpus: float
    gpus: int


def gpu_share(nodes: Sequence[RayNode], workers: int) -> float:
    """Return a whole GPU if there is one for each worker, and otherwise the fraction that spreads them evenly."""
    if not (gpus := sum(node.gpus for node in nodes)):
        raise InputError("The job needs a CUDA GPU, but Ray has none. Start a node that has one, or pass --device cpu.")
    return _PARTS // math.ceil(workers / gpus) / _PARTS


def cpu_share(nodes: Sequence[RayNode], workers: int, gpus: float, most: int) -> float:
    """Return the most CPUs, up to `most`, with which all workers fit. `gpus` is what each of them reserves too."""

    def room(node: RayNode, cpus: float) -> int:
        by_gpus = node.gpus * (_PARTS // round(gpus * _PARTS)) if gpus else workers
        return min(by_gpus, round(node.cpus * _PARTS) // round(cpus * _PARTS))

    fractions = (_PARTS // sharing / _PARTS for sharing in range(2, min(workers, _PARTS) + 1))
    shares = (*range(most, 0, -1), *fractions)
    return next((cpus for cpus in shares if sum(room(node, cpus) for node in nodes) >= workers), 0)
