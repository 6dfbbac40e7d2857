"""Counting distinct values in bounded memory."""

import numpy as np

from paceline.arrays import Ids
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import mix


class DistinctCounter:
    """Keeps the smallest hashes. Up to that many values it is exact; beyond, it errs by about 1 / √kept."""

    def __init__(self, kept: int) -> None:
        self._kept, self._smallest = kept, np.empty(0, np.uint64)

    def add(self, values: Ids) -> None:
        hashes = _hashed(values)
        if not self.is_exact:
            hashes = hashes[hashes < self._smallest[-1]]
        merged = np.sort(np.concatenate([self._smallest, hashes]))
        self._smallest = merged[np.append(True, merged[1:] != merged[:-1])[: len(merged)]][: self._kept]

    @property
    def is_exact(self) -> bool:
        return len(self._smallest) < self._kept

    def count(self) -> int:
        return len(self._smallest) if self.is_exact else round((self._kept - 1) * 2**64 / int(self._smallest[-1]))


@compiled
def _hashed(values: Ids) -> Ids:
    hashes = np.empty(len(values), np.uint64)
    for at in range(len(values)):
        hashes[at] = mix(values[at])
    return hashes
