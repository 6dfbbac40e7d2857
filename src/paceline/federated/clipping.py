"""Bounds on a norm over all tensors."""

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


def factor_for(norm: float, bound: float) -> float:
    return 1.0 if norm <= bound else bound / norm


def clipped(update: Mapping[str, Array], bound: float) -> tuple[dict[str, Array], bool]:
    """Return the update within the bound, and whether it was so already."""
    factor = factor_for(norm_of(update.values()), bound)
    return {name: each.astype(np.float64) * factor for name, each in update.items()}, factor == 1


@dataclass
class Bound:
    """Fixed, or following a `quantile` of the norms (Andrew et al., 2021)."""

    value: float
    quantile: float | None = None
    count_noise: float = 0.0

    @classmethod
    def named(cls, clip: str, first: float, count_noise: float = 0.0) -> "Bound | None":
        kind, _, figure = clip.partition(":")
        if kind == "adaptive":
            return cls(first, float(figure), count_noise)
        return cls(float(figure)) if kind == "fixed" else None

    def adapt(self, unclipped: int, count: int, expected: float) -> float | None:
        """Move after a step in which so many of `count` lay within the bound. Return their share, with its noise."""
        if self.quantile is None:
            return None
        share = (unclipped - count / 2 + float(noise.gaussian((), self.count_noise))) / expected + 0.5
        # The limits only process what is released. They keep a small cohort's noise from throwing the bound far.
        miss = min(max(share, -0.5), 1.5) - self.quantile
        self.value = min(max(self.value * math.exp(-_RATE * miss), _LEAST), _MOST)
        return share
