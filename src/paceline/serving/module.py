"""A user's trained model as arrays, or as a state_dict. Reading it runs none of their code."""

from collections import OrderedDict
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.modules.features import spec_of
from paceline.ps.layout import CONSTANT, VALUE
from paceline.tables.table import Table
from paceline.training.checkpoints import Checkpoint


class StoredModule:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._features, self._tensors = checkpoint.features, dict[str, Array]()
        self._tables = {
            name: Table(spec, 0) for name, spec in spec_of(checkpoint.settings, self._features).tables.items()
        }
        for part in checkpoint.parts():
            self._tensors |= {name: array for (name, slot), array in part.whole.items() if slot in (VALUE, CONSTANT)}
            for name, (ids, rows) in part.tables.items():
                self._tables[name].restore(ids, rows)

    def arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, (kind, holder) in self._features["state_dict"].items():
            if kind != "tensor":
                table = self._tables[holder]
                arrays[name] = (table.ids if kind == "ids" else table.rows[:, 0])[table.ids.argsort()]
            elif self._features["tensors"][holder]["dtype"] == "bfloat16":  # Its bits are the top half of a float32's.
                arrays[name] = np.asarray(self._tensors[holder].astype(np.int32) << 16).view(np.float32)
            else:
                arrays[name] = self._tensors[holder].copy()
        return arrays

    def state_dict(self) -> dict[str, Any]:
        import torch

        state: Any = OrderedDict((name, torch.from_numpy(array)) for name, array in self.arrays().items())
        # Beside the tensors, as PyTorch keeps such things: what gives an unseen id its first values.
        state._metadata = {
            name.rpartition(".")[0]: {"key": self._tables[holder].spec.key}
            for name, (kind, holder) in self._features["state_dict"].items()
            if kind == "ids"
        }
        return state  # type: ignore[no-any-return]
