"""Computing a slice in pieces, each on one thread.

A piece is a thread's share of the rows or, under --exact, a grain: the same rows on any cluster.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from paceline.arrays import Array, Floats, Indices, on_host
from paceline.ps.layout import Layout, ModelSpec
from paceline.ps.optimiser import RuleOptimiser
from paceline.trainer.batch import Batch, Differentiable, Gradient, RowGradients, RowNetwork
from paceline.trainer.gradient_sums import GradientSum

Item = TypeVar("Item")
Result = TypeVar("Result")

_GPU_ROWS = 1024


def rule_optimiser(layout: Layout, server: int, device: str) -> RuleOptimiser:
    """Return one that holds the dense tensors on the device, if that can step by their rule."""
    if device != "cpu" and layout.ranges[server]:
        from paceline.ps.device_optimiser import DESCENTS, DeviceOptimiser

        if type(layout.spec.rule) in DESCENTS:
            return DeviceOptimiser(layout, server, device)
    return RuleOptimiser(layout, server)


class ComputePool:
    def __init__(self, spec: ModelSpec, threads: int, rows_per_thread: int, device: str = "cpu") -> None:
        self._spec, self._threads, self._rows_per_thread = spec, threads, rows_per_thread
        self._new_sum: Callable[..., Any] = GradientSum
        if device != "cpu":  # One thread feeds a GPU, and in large pieces.
            from paceline.trainer.device_sums import DeviceSum

            self._threads, self._rows_per_thread, self._new_sum = 1, _GPU_ROWS, DeviceSum
        self._pool = ThreadPoolExecutor(max(1, self._threads - 1), "compute")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def logits(self, network: RowNetwork, batch: Batch, shape: tuple[int, ...] = ()) -> Floats:
        """`shape` is that of one row's."""
        # Pieces of one size, so that no kernel's rounding depends on the number of threads.
        size = 4 * self._rows_per_thread
        pieces = [slice(start, start + size) for start in range(0, len(batch), size)]
        done = self._each(lambda lane: [network.logits(batch, rows) for rows in lane], self._lanes(pieces))
        return np.concatenate([*itertools.chain(*done)] or [np.empty((0, *shape), np.float32)])

    def gradients(
        self, network: Differentiable, batch: Batch, grain: int | None, logits: Floats
    ) -> Iterator[tuple[str, Array]]:
        """Fill `logits`, and yield each parameter's gradient as soon as it is summed over the batch."""
        spec = self._spec
        lanes = self._lanes([network.gradients(batch, rows, logits) for rows in self.pieces(batch.positions, grain)])

        def advance(lane: Sequence[Iterator[tuple[str, Gradient]]]) -> tuple[str, Array]:
            name, first = next(lane[0])
            shape = None
            if isinstance(first, RowGradients):  # To these, a dense tensor is one row.
                shape = (len(batch.ids[name]), spec.tables[name].dim) if name in spec.tables else (1, *spec.dense[name])
            total = self._new_sum(name, spec.fixed_point_bits, shape)
            total.add(first)
            for piece in lane[1:]:
                total.add(next(piece)[1])
            return name, on_host(total.total) if name in spec.tables else total.total

        count, finished = len(spec.dense) + len(spec.tables), [deque[tuple[str, Array]]() for _ in lanes]

        def run(lane: int) -> None:
            for _ in range(count):
                finished[lane].append(advance(lanes[lane]))

        def summed() -> Iterator[tuple[str, Array]]:
            while all(finished):
                (name, total), *terms = (each.popleft() for each in finished)
                for _, term in terms:
                    total = total + term
                yield name, total

        # No thread waits for another until its own rows are done, since every wait would cost the slower one's delay.
        others = [self._pool.submit(run, lane) for lane in range(1, len(lanes))]
        for _ in range(count if lanes else 0):
            finished[0].append(advance(lanes[0]))
            yield from summed()
        for other in others:
            other.result()
        yield from summed() if lanes else ()

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        """Yield the results in order, computing one on each thread at a time."""
        for first in range(0, len(items), self._threads):
            yield from self._each(work, items[first : first + self._threads])

    def pieces(self, positions: Indices, grain: int | None) -> list[slice]:
        if grain is None:
            count = max(1, min(self._threads, len(positions) // self._rows_per_thread))
            cuts = [len(positions) * piece // count for piece in range(count + 1)]
        else:
            cuts = [*np.flatnonzero(np.diff(positions // grain, prepend=-1)).tolist(), len(positions)]
        return [slice(start, stop) for start, stop in itertools.pairwise(cuts) if start < stop]

    def _lanes(self, pieces: list[Item]) -> list[list[Item]]:
        count = min(self._threads, len(pieces))
        return [pieces[len(pieces) * lane // count : len(pieces) * (lane + 1) // count] for lane in range(count)]

    def _each(self, work: Callable[[Item], Result], lanes: Sequence[Item]) -> list[Result]:
        others = [self._pool.submit(work, lane) for lane in lanes[1:]]
        return [*map(work, lanes[:1]), *(other.result() for other in others)]
