"""Training the final model further on one client's rows alone. Nothing of it is sent, so it costs no budget."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.participant import Participant
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import StopCheck, never_stop
from paceline.federated.strategies import Tensors


class FineTuner:
    def __init__(self, setup: FederatedSetup, epochs: int) -> None:
        plain: dict[str, Any] = {"strategy": "fedavg", "clip": "none", "epsilon": None, "local_epochs": epochs}
        self._model = FederatedModel(replace(setup.settings, **plain), setup.features)

    def tuned(
        self, index: int, values: Tensors, train: Examples, held_out: Examples, check: StopCheck = never_stop
    ) -> tuple[Tensors, dict[str, Any]]:
        """Return the new weights, and the figures on `held_out` before and after. A `gain` above 0 is good."""
        trained = Participant(self._model, index, lambda: train, None, Path()).train_alone(values, check)
        before, after = (self._model.evaluate(each, held_out) for each in (values, trained))
        signs = {"accuracy": 1, "auc": 1, "logloss": -1, "rmse": -1, "mae": -1}
        known = [name for name in signs if None not in (before.get(name), after.get(name))]
        gain = {name: signs[name] * (after[name] - before[name]) for name in known}
        return trained, {"epochs": self._model.settings.local_epochs, "before": before, "after": after, "gain": gain}
