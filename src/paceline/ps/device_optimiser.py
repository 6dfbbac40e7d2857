"""A built-in model's dense tensors and their optimiser's state, held and stepped on a GPU.

Each operation here rounds once, as the compiled rules do. So a GPU's copy of the model keeps the bits of a CPU's.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, on_host
from paceline.embedding.rules import NEGLIGIBLE, SGD, Adagrad, Adam, Momentum, Rule
from paceline.gpu import upload
from paceline.ps.layout import Layout, Part
from paceline.ps.optimiser import RuleOptimiser

_ALIGNED_VALUES = 64  # Matrix products are fastest where a tensor starts at a multiple of 256 bytes.
_LARGEST_FLUSHED = float(np.nextafter(NEGLIGIBLE, np.float32(0)))


def _flushed(state: Tensor) -> Tensor:
    return torch.hardshrink(state, _LARGEST_FLUSHED, out=state)


def _root(squares: Tensor) -> Tensor:
    return squares.double().sqrt_().float()  # A library's float32 root may be off in its last bit.


def _sgd(state: Tensor, gradient: Tensor, rate: float) -> Tensor:
    return gradient * rate


def _momentum(state: Tensor, gradient: Tensor, rate: float, momentum: float) -> Tensor:
    return _flushed(state[0].mul_(momentum).add_(gradient)) * rate


def _adagrad(state: Tensor, gradient: Tensor, rate: float, eps: float) -> Tensor:
    return (gradient * rate).div_(_root(state[0].add_(gradient * gradient)).add_(eps))


def _adam(state: Tensor, gradient: Tensor, rate: float, eps: float, mean_gain: float, square_gain: float) -> Tensor:
    mean, square = state[0], state[1]
    mean.add_((gradient - mean).mul_(mean_gain))
    square.add_((gradient * gradient).sub_(square).mul_(square_gain))
    _flushed(state)
    return (mean * rate).div_(_root(square).add_(eps))


# Each updates the state, and returns what to take from the values.
DESCENTS: dict[type[Rule], Callable[..., Tensor]] = {SGD: _sgd, Momentum: _momentum, Adagrad: _adagrad, Adam: _adam}


class DeviceOptimiser(RuleOptimiser):
    """The tensors lie side by side, so that a step is a few operations however many there are. Tables stay behind."""

    def __init__(self, layout: Layout, server: int, device: str) -> None:
        super().__init__(layout, server)
        self._device, self._places, size = device, {}, 0
        for name, span in self._ranges.items():
            self._places[name] = slice(size, size + span.stop - span.start)
            size = -(-self._places[name].stop // _ALIGNED_VALUES) * _ALIGNED_VALUES
        self._all = torch.zeros((1 + self._states + bool(self._average), size), device=device)
        self._host_sums: Array = np.zeros(size, layout.spec.gradient_dtype)
        self._sums = upload(self._host_sums, device)
        self._decay: Tensor | None = None
        if any(self._decays.values()):
            self._decay = torch.zeros(size, device=device)
            for name, place in self._places.items():
                self._decay[place].fill_(self._decays.get(name, 0))
        self._values: dict[str, Any] = {name: self._all[0, place] for name, place in self._places.items()}
        self._sums_of = [self._sums[place] for place in self._places.values()]
        self.blocks = {}

    @property
    def nbytes(self) -> int:
        return self._all.nbytes

    def values(self) -> dict[str, Array]:
        return dict(self._values)

    def step_dense(self, sums: Mapping[str, Array], scale: float, clipped: float, step: int) -> None:
        assert sums.keys() == self._places.keys(), "a built-in model has a gradient for every tensor"
        totals, values = self._side_by_side(sums), self._all[0]
        gradient = totals.double().mul_(scale * clipped).float()
        if self._decay is not None:
            decayed = (totals.float() * (scale * clipped)).add_(self._decay * values)
            gradient = torch.where(self._decay > 0, decayed, gradient)
        values.sub_(DESCENTS[type(self._rule)](self._all[1 : 1 + self._states], gradient, *self._rule.constants(step)))
        if self._average:
            self._all[-1].add_((values - self._all[-1]).mul_(self._average_gain(step)))

    def averages(self) -> dict[str, Any]:
        return {name: self._all[-1, place] for name, place in self._places.items() if self._average}

    def _side_by_side(self, sums: Mapping[str, Any]) -> Tensor:
        flat = [sums[name].reshape(-1) for name in self._places]
        if isinstance(flat[0], Tensor):
            torch._foreach_copy_(self._sums_of, flat)
            return self._sums
        for place, total in zip(self._places.values(), flat, strict=True):  # The workers have summed in main memory.
            self._host_sums[place] = total
        return upload(self._host_sums, self._device)

    def parts(self) -> Iterator[Part]:
        held = on_host(self._all)
        yield Part({(name, self._ranges[name].start): held[:, at].copy() for name, at in self._places.items()}, {})

    def load(self, part: Part) -> None:
        for (name, offset), block in part.dense.items():
            start, kept = self._places[name].start + offset - self._ranges[name].start, block[: len(self._all)]
            self._all[: len(kept), start : start + kept.shape[1]] = upload(kept, self._device)
            if self._average and len(block) == 1:
                self._all[-1, start : start + kept.shape[1]] = self._all[0, start : start + kept.shape[1]]
