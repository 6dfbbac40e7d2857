"""Gradient compression with error feedback. The residuals are what compression has dropped so far."""

import math
from collections.abc import Iterator

import numpy as np

from paceline.ps.layout import ModelSpec, Part
from paceline.ps.ledger import Slice
from paceline.transport.codecs import ErrorFeedback, codec_named

RESIDUAL = "residual"


class Compression:
    """A user's buffers are never compressed. The other dense tensors lie side by side in one residual."""

    def __init__(self, spec: ModelSpec, name: str = "none", pulls: bool = False) -> None:
        self.name, self.pulls = name, pulls
        self._codec, self._takes_mean = codec_named(name), spec.takes_mean
        self.places: dict[str, slice] = {}
        size = 0
        for tensor, shape in spec.dense.items() if self._codec else ():
            if tensor not in spec.buffers and tensor not in spec.seldom:
                self.places[tensor] = slice(size, size := size + math.prod(shape))
        self._residual = np.zeros(size, np.float32)

    def lossy(self, names: list[str], piece: Slice) -> ErrorFeedback | None:
        """Return how to compress some tensors that follow each other, if any of them is compressed."""
        places = [self.places[name] for name in names if name in self.places]
        if self._codec is None or not places:
            return None
        # Kept as a share of the mean, or an epoch's short last batch would multiply what longer ones left.
        unit = piece.size if self._takes_mean else 1
        return ErrorFeedback(self._codec, self._residual[places[0].start : places[-1].stop], unit)

    def clear(self) -> None:
        self._residual.fill(0)

    def parts(self, worker: int) -> Iterator[Part]:
        return Part.bounded({(f"{worker}/{name}", RESIDUAL): self._residual[at] for name, at in self.places.items()})

    def load(self, part: Part, rank: int, workers: int) -> None:
        """Take over the residuals that fall to this worker. Only their total matters, so any cluster can."""
        for (key, slot), residual in part.whole.items():
            worker, _, name = key.partition("/")
            if slot == RESIDUAL and name in self.places and int(worker) % workers == rank:
                self._residual[self.places[name]] += residual
