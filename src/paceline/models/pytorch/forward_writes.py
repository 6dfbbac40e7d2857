"""Tensors that a forward pass writes to, such as batch statistics.

Each worker undoes its own writes and pushes them like a gradient. Every copy then applies the combined change once.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, on_host
from paceline.errors import InputError
from paceline.gpu import upload
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import carrier_of, having
from paceline.models.pytorch.inspection import reshaped_buffer_error
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice


class ForwardWrites:
    """Averages the slices' changes by rows. For a running minimum or maximum, it keeps the most extreme value."""

    def __init__(self, built: BuiltModel, features: dict[str, Any], spec: ModelSpec, undoes: bool = True) -> None:
        self._built, self._spec, self._undoes, self.before = built, spec, undoes, dict[str, Tensor]()
        self._seldom = set(spec.seldom)
        self.names = having(features, "moving") + having(features, "rewritten")
        self._infinite = set(having(features, "infinite"))
        self._extremes = dict.fromkeys(having(features, "lowest"), np.min)
        self._extremes |= dict.fromkeys(having(features, "highest"), np.max)
        self._dtype = torch.float64 if spec.double else torch.float32
        # Under --exact, floats are sent as raw bits. Adding the other slices' zeros leaves those unchanged.
        self._row_dtype = np.float64 if spec.double or spec.fixed_point_bits else np.float32

    def remember(self) -> None:
        """Keep the values that the next passes start from."""
        self.before = {name: self._built.tensor(name).detach().clone() for name in self.names if self._undoes}

    def undo(self) -> None:
        for name, was in self.before.items():
            self._built.tensor(name).data.copy_(was)

    def extract(self, piece: Slice, weight: float, rows: dict[str, Array]) -> Iterator[tuple[str, Tensor]]:
        """Undo a pass's writes, and yield each weighted change. New minima and maxima go into `rows` instead."""
        for name, was in self.before.items():
            now, carrier = self._built.tensor(name).data, carrier_of(name)
            if now.shape != was.shape:
                raise reshaped_buffer_error(name)
            same = (now == was) | (now.isnan() & was.isnan()) if name in self._infinite else now == was
            if (carrier in self._spec.carriers or name in self._seldom) and same.all():
                continue
            if name in self._extremes:
                if carrier not in rows:
                    rows[carrier] = np.zeros(self._spec.dense[carrier], self._spec.gradient_dtype)
                rows[carrier].view(self._row_dtype)[piece.start] = [*now.flatten().tolist(), 1]
                now.copy_(was)
                continue
            change = torch.where(same, 0, now.double() - was.double()) * weight
            now.copy_(was)
            # A float change can reach an infinity, but no change can leave one.
            if name in self._infinite and not (change if self._spec.fixed_point_bits else was[~same]).isfinite().all():
                raise InputError(
                    f"{name} changes to or from a value that is not finite, so its changes on the slices of a batch "
                    "cannot be averaged. Give it its final infinities when the model is made, or finite values."
                )
            yield carrier if carrier in self._spec.carriers else name, change.to(self._dtype)

    def apply(self, pushed: str, total: Any, scale: float) -> None:
        name = self._spec.carriers.get(pushed, pushed)
        tensor = self._built.tensor(name).data
        if name in self._extremes:
            rows = on_host(total).view(self._row_dtype).reshape(self._spec.dense[pushed])
            tensor.copy_(torch.from_numpy(self._extremes[name](rows[rows[:, -1] == 1, :-1], axis=0)).view(tensor.shape))
            return
        change = (upload(total, tensor.device).double() * scale).view(tensor.shape)
        moved = tensor.double() + change
        moved = moved if tensor.is_floating_point() else moved.round()
        tensor.copy_(torch.where(change == 0, tensor, moved.to(tensor.dtype)))  # Unchanged entries keep their bits.
