"""A user's trained model as arrays, or as a state_dict. Reading it runs none of their code."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.models.pytorch.features import spec_of
from paceline.serving.scorer import Data, Scorer
from paceline.serving.stored import StoredModel

_ONLY_YOURS = (
    "This run is of your own model, which only your code can feed. In Python, write: "
    "module.load_state_dict(paceline.load(RUN).state_dict())"
)


class ModuleScorer(Scorer):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self._specs = spec_of(self.settings, self.features).tables
        self._tables = {name: stored.table(name, spec.dim) for name, spec in self._specs.items()}

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        raise InputError(_ONLY_YOURS)

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        raise InputError(_ONLY_YOURS)

    def arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, (kind, holder) in self.features["state_dict"].items():
            if kind != "tensor":
                arrays[name] = self._tables[holder].copy("ids" if kind == "ids" else "rows")
            elif self.features["tensors"][holder]["dtype"] == "bfloat16":  # Its bits are the top half of a float32's.
                arrays[name] = np.asarray(self._tensors[holder].astype(np.int32) << 16).view(np.float32)
            else:
                arrays[name] = self._tensors[holder].copy()
        return arrays

    def state_dict(self) -> dict[str, Any]:
        import torch

        state: Any = OrderedDict((name, torch.from_numpy(array)) for name, array in self.arrays().items())
        for name, (kind, holder) in self.features["state_dict"].items():
            if kind == "tensor" and (layout := self.features["tensors"][holder].get("layout")):
                state[name] = state[name].to_sparse(layout=getattr(torch, layout))  # It is stored dense.
        # Each table's key, which gives an unseen id its initial values, goes in PyTorch's metadata.
        state._metadata = {
            name.rpartition(".")[0]: {"key": self._specs[holder].key}
            for name, (kind, holder) in self.features["state_dict"].items()
            if kind == "ids"
        }
        return state  # type: ignore[no-any-return]
