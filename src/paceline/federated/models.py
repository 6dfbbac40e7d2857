"""The model of a federated job, either a built-in one or the user's own."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Floats
from paceline.errors import InputError
from paceline.federated.examples import Examples
from paceline.federated.rows import width_of
from paceline.federated.settings import FederatedSettings
from paceline.federated.strategies import Tensors
from paceline.metrics import evaluation
from paceline.metrics.objectives import MULTICLASS
from paceline.metrics.scores import Scores
from paceline.models.layers import mlp
from paceline.models.layers.native import NativeKernel

if TYPE_CHECKING:
    from paceline.federated.torch_module import FederatedModule

_SCORED_ROWS = 2048


class FederatedModel:
    def __init__(self, settings: FederatedSettings, features: dict[str, Any], worker: int = 0) -> None:
        self.settings, self.features, self._worker = settings, features, worker
        self.is_dense = settings.model in ("linear", "mlp")
        if settings.model == "cnn" and (features["columns"] or min(features["shape"]) < 4):
            raise InputError("--model cnn needs images of at least 4 by 4. For tables, give linear or mlp.")

    @cached_property
    def module(self) -> "FederatedModule":
        """The PyTorch module. It is built on first use, since plain SGD on fully connected layers needs none."""
        from paceline.federated.torch_module import FederatedModule

        return FederatedModule(self.settings, self.features, self.shapes if self.is_dense else None, self._worker)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.settings.hidden if self.settings.model == "mlp" else ()
        return mlp.shapes(width_of(self.features), hidden, len(self.features["classes"]))

    @property
    def scored_classes(self) -> int:
        """The number of classes if the loss is a log loss, or 0 for a user's own loss."""
        return 0 if self.settings.model.endswith(".py") else len(self.features["classes"])

    @property
    def buffers(self) -> list[str]:
        return [] if self.is_dense else self.module.buffers

    @property
    def unshared(self) -> Tensors:
        return {} if self.is_dense else self.module.unshared

    def initial_values(self) -> Tensors:
        if not self.is_dense:
            return {name: each for name, each in self.module.values().items() if name not in self.unshared}
        values = mlp.initial_values(self.settings.seed, self.shapes)
        return {name: each * np.float32(self.settings.model == "mlp") for name, each in values.items()}

    def logits(self, values: Tensors, inputs: Floats) -> Floats:
        forward: Callable[[Floats], Floats]
        if self.is_dense:
            layers = mlp.Mlp(NativeKernel(), values, len(values) // 2 - 1)
            forward = lambda rows: layers.forward(rows)[0].reshape(len(rows), -1)  # noqa: E731
        else:
            forward = self.module.scorer(values)
        pieces = [forward(inputs[start : start + _SCORED_ROWS]) for start in range(0, len(inputs), _SCORED_ROWS)]
        return np.concatenate(pieces) if pieces else np.empty((0, len(self.features["classes"])), np.float32)

    def evaluate(self, values: Tensors, examples: Examples) -> dict[str, Any]:
        return self.evaluation(values, examples).figures

    def evaluation(self, values: Tensors, examples: Examples) -> evaluation.Evaluation:
        if examples.inputs is None or examples.labels is None:
            return self.module.evaluation(values, examples)
        with np.errstate(invalid="ignore", over="ignore"):  # The health check reports a model that has diverged.
            logits = self.logits(values, examples.inputs)
            found = evaluation.Evaluation(
                [Scores(MULTICLASS, logits, examples.labels.astype(np.float32), 0, examples.weights)]
            )
        found.figures = {
            name: each if each is None or math.isfinite(each) else None for name, each in found.figures.items()
        }
        return found


def state_of(values: Tensors, features: dict[str, Any]) -> Tensors:
    """Return the tensors under their state_dict names. A tied tensor appears under each of its names."""
    names = features.get("state_dict") or {name: name for name in values}
    return {name: values[holder] for name, holder in names.items()}
