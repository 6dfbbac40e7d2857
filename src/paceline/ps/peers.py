"""Exchanging values among the workers within a step, as a loss over the whole batch needs."""

import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

import numpy as np
import safetensors.numpy

from paceline.arrays import Array, on_host
from paceline.transport.ring import Collective
from paceline.transport.shared_sums import OutOfStep


class Peers:
    """The workers of this generation. All must make the same calls, in the same order. Waiting counts in `costs`."""

    def __init__(
        self,
        rank: int = 0,
        size: int = 1,
        collective: Collective | None = None,
        costs: defaultdict[str, float] | None = None,
    ) -> None:
        self.rank, self.size, self._collective = rank, size, collective
        self._costs = defaultdict(float) if costs is None else costs

    def sum(self, values: Array) -> Array:
        """Return the sum of every worker's array. All get the same bits."""
        if self.size == 1 or not values.size:
            return values
        assert self._collective is not None
        began, buffer = time.perf_counter(), self._collective.buffer(values.size, values.dtype.type)
        self._collective.put(buffer, values)
        self._collective.start_sum(buffer)()
        self._costs["wait_seconds"] += time.perf_counter() - began
        return on_host(buffer).reshape(values.shape).copy()

    def gather(self, arrays: Mapping[str, Array]) -> list[dict[str, Array]]:
        """Return every worker's arrays, by rank. They may differ in name, shape and type."""
        if self.size == 1:
            return [dict(arrays)]
        # A sum serves, since each worker leaves zeros where the others write.
        own, sizes = safetensors.numpy.save(dict(arrays)), np.zeros(self.size, np.int64)
        sizes[self.rank] = len(own)
        ends = [0, *self.sum(sizes).cumsum().tolist()]
        if ends[self.rank + 1] - ends[self.rank] != len(own):
            raise OutOfStep
        words = np.zeros(-(-ends[-1] // 8), np.int64)
        words.view(np.uint8)[ends[self.rank] : ends[self.rank + 1]] = np.frombuffer(own, np.uint8)
        content = self.sum(words).view(np.uint8)
        return [safetensors.numpy.load(content[start:stop].tobytes()) for start, stop in pairwise(ends)]


ALONE = Peers()
