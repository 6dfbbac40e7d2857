"""How a round's updates change the weights. Buffers bypass the strategy, and are always averaged."""

from collections.abc import Mapping, Sequence

import numpy as np

from paceline.arrays import Array
from paceline.federated.settings import FederatedSettings

Tensors = dict[str, Array]

CONTROL = "control/"  # Starts the name of SCAFFOLD's control variate for a tensor.

_BETAS, _TAU = (0.9, 0.99), 1e-3


class FedAvg:
    """McMahan et al., 2017. FedProx (Li et al., 2020) differs only in what clients do."""

    def __init__(self, settings: FederatedSettings, state: Tensors) -> None:
        self.state, self._settings = state, settings  # The state is checkpointed.

    def combine(self, updates: Sequence[Mapping[str, Array]], weights: Sequence[float]) -> Tensors:
        return weighted_mean(updates, weights)

    def change(self, combined: Tensors) -> Tensors:
        if not (momentum := self._settings.server_momentum):
            return combined
        for name, mean in combined.items():
            self.state[f"m.{name}"] = np.asarray(momentum * self.state.get(f"m.{name}", 0.0) + mean)
        return {name: self.state[f"m.{name}"] for name in combined}


class Median(FedAvg):
    """Takes each coordinate's median, with equal weight for every client."""

    def combine(self, updates: Sequence[Mapping[str, Array]], weights: Sequence[float]) -> Tensors:
        return {name: np.median([each[name] for each in updates], axis=0) for name in updates[0]}


class FedAdam(FedAvg):
    """Reddi et al., 2021."""

    def change(self, combined: Tensors) -> Tensors:
        for name, mean in combined.items():
            for key, beta, term in ((f"m.{name}", _BETAS[0], mean), (f"v.{name}", _BETAS[1], mean**2)):
                self.state[key] = np.asarray(beta * self.state.get(key, 0.0) + (1 - beta) * term)
        rate = self._settings.server_lr
        return {name: rate * self.state[f"m.{name}"] / (np.sqrt(self.state[f"v.{name}"]) + _TAU) for name in combined}


class Scaffold(FedAvg):
    """Karimireddy et al., 2020. The global control variate is the mean of all clients' own, weighted by rows.

    A client adopts its new variate only once it hears that its update was applied, so the two never drift apart.
    """

    def controls(self, learned: Tensors) -> Tensors:
        zeros = {CONTROL + name: np.zeros(each.shape, np.float32) for name, each in learned.items()}
        return {name: self.state.get(name, each) for name, each in zeros.items()}

    def last_applied(self) -> list[int]:
        """Return the last round in which each client's update was applied."""
        return list(self.state.get("last_applied", np.zeros(self._settings.clients, np.int64)).tolist())

    def absorb(self, changes: Tensors, share: float, clients: list[int], number: int) -> None:
        """`changes` are the mean over the `clients`, who hold this `share` of all rows."""
        for name, mean in changes.items():
            self.state[name] = np.asarray(self.state.get(name, 0) + share * mean, np.float32)
        self.state["last_applied"] = last = np.array(self.last_applied())
        last[clients] = number


STRATEGIES = {"fedavg": FedAvg, "fedprox": FedAvg, "fedadam": FedAdam, "scaffold": Scaffold, "median": Median}


def weighted_mean(updates: Sequence[Mapping[str, Array]], weights: Sequence[float]) -> Tensors:
    means = {name: np.zeros(each.shape) for name, each in updates[0].items()}
    for update, weight in zip(updates, weights, strict=True):
        for name, mean in means.items():
            mean += update[name] * np.float64(weight / sum(weights))
    return means
