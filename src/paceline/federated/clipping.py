"""Clipping by the L2 norm over all of a model's tensors."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from paceline.arrays import Array
from paceline.federated.privacy import noise

_RATE = 0.2
_LEAST, _MOST = 1e-12, 1e12


def norm_of(tensors: Iterable[Array]) -> float:
    return math.sqrt(math.fsum(float(np.square(each, dtype=np.float64).sum()) for each in tensors))


def clip_factor(norm: float, bound: float) -> float:
    return 1.0 if norm <= bound else bound / norm


def clipped(update: Mapping[str, Array], bound: float) -> tuple[dict[str, Array], bool]:
    """Return the clipped update, and whether it was within the bound already."""
    factor = clip_factor(norm_of(update.values()), bound)
    return {name: each.astype(np.float64) * factor for name, each in update.items()}, factor == 1


@dataclass
class ClipBound:
    """A clipping bound. It is fixed, or it tracks a `quantile` of the norms (Andrew et al., 2021)."""

    value: float
    quantile: float | None = None
    count_noise: float = 0.0

    @classmethod
    def parse(cls, clip: str, first: float, count_noise: float = 0.0) -> "ClipBound | None":
        kind, _, number = clip.partition(":")
        if kind == "adaptive":
            return cls(first, float(number), count_noise)
        return cls(float(number)) if kind == "fixed" else None

    def adapt(self, unclipped: int, count: int, expected: float) -> float | None:
        """Move the bound after `unclipped` of `count` norms were within it. Return their noisy share."""
        if self.quantile is None:
            return None
        share = (unclipped - count / 2 + float(noise.gaussian((), self.count_noise))) / expected + 0.5
        # Clamping a noisy value costs no privacy. It keeps a small sample's noise from moving the bound far.
        miss = min(max(share, -0.5), 1.5) - self.quantile
        self.value = min(max(self.value * math.exp(-_RATE * miss), _LEAST), _MOST)
        return share
