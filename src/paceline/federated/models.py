"""The model of a federated job, either a built-in one or the user's own."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Floats
from paceline.errors import InputError
from paceline.federated.encoding import ModelInputs, is_regression, outputs_of, width_of
from paceline.federated.examples import Examples
from paceline.federated.settings import FederatedSettings
from paceline.federated.strategies import Tensors
from paceline.metrics import evaluation
from paceline.metrics.objectives import MULTICLASS, Regression, Supervised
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

        shapes = self.shapes if self.is_dense else None
        return FederatedModule(self.settings, self.features, shapes, self.objective, self._worker)

    @property
    def objective(self) -> Supervised:
        """A built-in model learns a standardised target, and a user's model the label as it is."""
        if not is_regression(self.features):
            return MULTICLASS
        scale = None if self.settings.has_own_model else self.features["scaling"].get(self.features["label"])
        return Regression(scale[0], scale[1] or 1.0) if scale else Regression()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        hidden = self.settings.hidden if self.settings.model == "mlp" else ()
        return mlp.shapes(width_of(self.features), hidden, outputs_of(self.features))

    @property
    def scored_classes(self) -> int:
        """The number of classes if the loss is a log loss, or 0 for any other loss."""
        return 0 if self.settings.has_own_model else len(self.features["classes"])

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

    def logits(self, values: Tensors, inputs: ModelInputs) -> Floats:
        """Return a logit for each row and class or, for regression, one output for each row."""
        forward: Callable[[Floats], Floats]
        if self.is_dense:
            layers = mlp.Mlp(NativeKernel(), values, len(values) // 2 - 1)
            forward = lambda rows: layers.forward(rows)[0].reshape(len(rows), -1)  # noqa: E731
        else:
            forward = self.module.scorer(values)
        pieces = [forward(inputs[start : start + _SCORED_ROWS]) for start in range(0, len(inputs), _SCORED_ROWS)]
        found = np.concatenate(pieces) if pieces else np.empty((0, outputs_of(self.features)), np.float32)
        return found[:, -1] if is_regression(self.features) else found

    def evaluate(self, values: Tensors, examples: Examples) -> dict[str, Any]:
        return self.evaluation(values, examples).figures

    def evaluation(self, values: Tensors, examples: Examples) -> evaluation.Evaluation:
        if examples.inputs is None or examples.labels is None:
            return self.module.evaluation(values, examples)
        with np.errstate(invalid="ignore", over="ignore"):  # The health check reports a model that has diverged.
            logits = self.logits(values, examples.inputs)
            found = evaluation.Evaluation(
                [Scores(self.objective, logits, examples.labels.astype(np.float32), examples.skipped, examples.weights)]
            )
        found.figures = {
            name: each if each is None or math.isfinite(each) else None for name, each in found.figures.items()
        }
        return found


def shapes_of(settings: FederatedSettings) -> dict[str, Any] | None:
    """Return the shapes of a user's model, if they do not depend on the columns."""
    if not settings.has_own_model or takes_size(settings):
        return None
    return {name: list(each.shape) for name, each in FederatedModel(settings, {}).initial_values().items()}


def takes_size(settings: FederatedSettings) -> bool:
    """Whether the job's model asks for the counts of its inputs and outputs."""
    from paceline.models.pytorch.built import needs_an_argument
    from paceline.models.pytorch.user_code import load_job

    return needs_an_argument(load_job(settings.model).model)


def state_of(values: Tensors, features: dict[str, Any]) -> Tensors:
    """Return the tensors under their state_dict names. A tied tensor appears under each of its names."""
    names = features.get("state_dict") or {name: name for name in values}
    return {name: values[holder] for name, holder in names.items()}
