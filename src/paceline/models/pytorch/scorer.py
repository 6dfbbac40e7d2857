"""A user's trained model as arrays, or as a state_dict. It runs their code only if it is given that."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array
from paceline.errors import InputError
from paceline.models.pytorch.features import spec_of
from paceline.models.pytorch.settings import ModuleSettings
from paceline.serving.scorer import Data, Scorer
from paceline.serving.stored import StoredModel

if TYPE_CHECKING:
    from paceline.models.pytorch.loaded import LoadedJob


class ModuleScorer(Scorer):
    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self._specs = spec_of(self.settings, self.features).tables
        self._tables = {name: stored.table(name, spec.dim) for name, spec in self._specs.items()}
        self._loaded: LoadedJob | None = None

    def use_job(self, job: object) -> None:
        from paceline.models.pytorch.loaded import LoadedJob

        tensors = {name: self._widened(name) for name in self.features["tensors"]}
        self._loaded = LoadedJob(job, self.settings.as_type(ModuleSettings), self.features, self.state_dict(), tensors)

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        return self._job().predict_batches(data, bad_rows)

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        return self._job().evaluate(data, bad_rows)

    def _job(self) -> "LoadedJob":
        if self._loaded is None:  # A run names its file, but what is stored must never decide which code runs.
            raise InputError(
                "This run is of your own model, so scoring needs its code. Add --job "
                f"{self.settings.as_type(ModuleSettings).source or 'JOB.py'}. In Python, write "
                "paceline.load(RUN, job=job), or module.load_state_dict(paceline.load(RUN).state_dict())."
            )
        return self._loaded

    def _widened(self, name: str) -> Array:
        stored = self._tensors[name]
        if self.features["tensors"][name]["dtype"] == "bfloat16" and stored.dtype == np.int16:
            return np.asarray(stored.astype(np.int32) << 16).view(np.float32)  # The top half of a float32's bits.
        return stored

    def arrays(self) -> dict[str, Array]:
        arrays: dict[str, Array] = {}
        for name, (kind, holder) in self.features["state_dict"].items():
            if kind != "tensor":
                arrays[name] = self._tables[holder].copy("ids" if kind == "ids" else "rows")
            else:
                arrays[name] = self._widened(holder).copy()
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
