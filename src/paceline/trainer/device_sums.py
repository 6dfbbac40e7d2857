"""Adding up gradients on a GPU."""

from typing import Any

import torch

from paceline.trainer.batch import RowGradients
from paceline.trainer.gradient_sums import FIXED_LIMIT, overflow


class DeviceSum:
    """A `GradientSum` of tensors. In fixed point, it has the same bits."""

    def __init__(self, name: str, bits: int | None, table_shape: tuple[int, ...] | None) -> None:
        self._name, self._bits, self._table_shape = name, bits, table_shape
        self._total: Any = None
        self._fits: Any = True  # A tensor that is read only once, since each reading waits for the GPU.

    @property
    def total(self) -> Any:
        if self._bits is not None and not self._fits & (self._total.abs() < FIXED_LIMIT).all():
            raise overflow(self._name, self._bits)
        return self._total

    def add(self, gradient: Any) -> None:
        terms = self._terms(gradient.values if isinstance(gradient, RowGradients) else gradient)
        if isinstance(gradient, RowGradients):
            if self._total is None:
                self._total = terms.new_zeros(self._table_shape or ())
            self._total.index_add_(0, gradient.places, terms)
        else:
            self._total = terms if self._total is None else self._total + terms

    def _terms(self, values: Any) -> Any:
        if self._bits is None:
            return values
        scaled = values * 2.0**self._bits
        self._fits = self._fits & (scaled.abs() < FIXED_LIMIT).all()
        return scaled.round_().to(torch.int64)
