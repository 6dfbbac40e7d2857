"""What a forward pass writes to the model: taken out on each slice, and put back in once for the whole batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, on_host
from paceline.errors import InputError
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import carrier_of, having
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice


class ForwardWrites:
    """Changes are averaged by rows. Of a running minimum or maximum, the slices' most extreme is kept."""

    def __init__(self, built: BuiltModel, features: dict[str, Any], spec: ModelSpec) -> None:
        self._built, self._spec = built, spec
        self.names = having(features, "moving") + having(features, "rewritten")
        self._infinite = set(having(features, "infinite"))
        self._extremes = dict.fromkeys(having(features, "lowest"), np.min)
        self._extremes |= dict.fromkeys(having(features, "highest"), np.max)
        self._dtype = torch.float64 if spec.double else torch.float32
        # Under --exact, floats are sent as their bits, which a sum with zeros leaves alone.
        self._row_dtype = np.float64 if spec.double or spec.fixed_point_bits else np.float32

    def take(
        self, before: dict[str, Tensor], grain: Slice, weight: float, rows: dict[str, Array]
    ) -> Iterator[tuple[str, Tensor]]:
        """Undo a pass's writes. Yield each weighted change, but add new extremes to `rows`, ready to be pushed."""
        for name, was in before.items():
            now, carrier = self._built.tensor(name).data, carrier_of(name)
            same = (now == was) | (now.isnan() & was.isnan()) if name in self._infinite else now == was
            if carrier in self._spec.carriers and same.all():
                continue
            if name in self._extremes:
                if carrier not in rows:
                    rows[carrier] = np.zeros(self._spec.dense[carrier], self._spec.gradient_dtype)
                rows[carrier].view(self._row_dtype)[grain.start] = [*now.flatten().tolist(), 1]
                now.copy_(was)
                continue
            change = torch.where(same, 0, now.double() - was.double()) * weight
            now.copy_(was)
            # Floats can add an infinity, but nothing can take one away.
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
        change = (torch.as_tensor(total).double() * scale).view(tensor.shape).to(tensor.device)
        moved = tensor.double() + change
        moved = moved if tensor.is_floating_point() else moved.round()
        tensor.copy_(torch.where(change == 0, tensor, moved.to(tensor.dtype)))  # What is untouched keeps its bits.
