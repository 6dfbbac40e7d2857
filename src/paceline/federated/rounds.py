"""Collecting one round's updates, and applying them to the global model. This module has no sockets or clock."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.federated import updates
from paceline.federated.clipping import ClipBound, clipped
from paceline.federated.privacy import noise
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.settings import FederatedSettings
from paceline.federated.strategies import STRATEGIES, Tensors
from paceline.kernels.keyed import key_for, permutation, unit
from paceline.ps.layout import CONSTANT, VALUE, Part
from paceline.transport.codecs import codec_named, decoded
from paceline.transport.message import BadMessage, Message

_OF_CLIPPING = ("bound", "clipped_share")
_FIGURES = ("loss", "first_loss", "skipped_steps", *_OF_CLIPPING)


@dataclass
class Round:
    """A task and the updates received for it. The task's `attempt` is unique, even if a restart repeats a round."""

    task: Message
    clients: list[int]
    shapes: dict[str, tuple[int, ...]]
    buffers: Collection[str] = ()  # The names in `shapes` that a client sends only if they have changed.
    classes: int = 0
    updates: dict[int, Tensors] = field(default_factory=dict)
    figures: dict[tuple[str, int], float] = field(default_factory=dict)  # by name and client
    labels: dict[int, list[float]] = field(default_factory=dict)  # each class's weight at each client
    answered: set[int] = field(default_factory=set)
    rejected: list[tuple[int, str]] = field(default_factory=list)
    update_bytes: int = 0

    def add_update(self, client: int, update: Message) -> None:
        if update.fields.get("attempt") != self.task.fields["attempt"] or client not in self.clients:
            self.rejected.append((client, "late"))
        elif client in self.answered:
            self.rejected.append((client, "repeated"))
        elif fault := self._try_to_accept(client, update):
            self.rejected.append((client, fault))

    def mean_of(self, name: str, rows: list[int]) -> float | None:
        """Return the mean of a figure that the clients reported, weighted by their rows."""
        reported = [(self.figures[name, each], rows[each]) for each in self.clients if (name, each) in self.figures]
        return (
            sum(figure * weight for figure, weight in reported) / sum(weight for _, weight in reported)
            if reported
            else None
        )

    def _try_to_accept(self, client: int, update: Message) -> str | None:
        """Store the update if it is valid. Otherwise return why it is rejected."""
        self.answered.add(client)
        self.update_bytes += sum(each.nbytes for each in update.arrays.values())
        if update.kind != "update":
            return f"withheld ({update.fields.get('reason')!s:.200})"
        try:
            sent = [name for name in self.shapes if name in update.arrays or name not in self.buffers]
            tensors = {name: self._tensor(update, name) for name in sent}
        except BadMessage:
            return "wrongly shaped"
        if len(update.arrays) != len(tensors):
            return "wrongly shaped"
        if not_finite := [
            name for name, each in tensors.items() if not updates.stays_finite(each, self.task.arrays[name])
        ]:
            return f"not finite in the buffer {not_finite[0]}" if not_finite[0] in self.buffers else "not finite"
        self.updates[client] = tensors
        self.figures |= {
            (name, client): update.fields[name] for name in _FIGURES if _is_figure(update.fields.get(name))
        }
        labels = update.fields.get("labels")
        if type(labels) is list and 0 < len(labels) == self.classes and all(_is_figure(n) and n >= 0 for n in labels):
            self.labels[client] = labels
        return None

    def _tensor(self, update: Message, name: str) -> Array:
        shape, codec = self.shapes[name], codec_named(self.task.get("compress", str))
        if codec and name not in self.buffers:
            return decoded(update, name, codec, math.prod(shape)).reshape(shape)
        is_double = name in update.arrays and update.arrays[name].dtype == np.float64
        is_double &= self.task.arrays[name].dtype not in (np.float16, np.float32)
        return update.array(name, np.float64 if is_double else np.float32, *shape)


class GlobalModel:
    """The global weights, the strategy's state and the clipping bound. `rows` has each client's row count.

    Under client-level privacy the sample must stay secret. So if the network `is_observable`, every client gets the
    task, and the sample is drawn from the updates that come back.
    """

    def __init__(
        self, settings: FederatedSettings, values: Tensors, buffers: list[str], rows: list[int],
        plan: PrivacyPlan | None,
        is_observable: bool = False, classes: int = 0,
    ) -> None:  # fmt: skip
        self.values, self._settings, self._rows = values, settings, rows
        self._plan = plan if plan and plan.unit == "client" else None
        self._samples_late, self._classes = is_observable and self._plan is not None, classes
        self._learned = [name for name in values if name not in buffers]
        self._averaged = buffers if settings.buffers == "average" else []
        self._strategy = STRATEGIES[settings.strategy](settings, {})
        count_noise, clips_inside_sites = self._plan.count_noise if self._plan else 0.0, plan and not self._plan
        self.bound = None if clips_inside_sites else ClipBound.parse(settings.clip, settings.first_bound, count_noise)

    def begin(self, number: int, attempt: int) -> Round:
        fields = {"round": number, "attempt": attempt, "compress": self._settings.compress}
        shapes = {name: self.values[name].shape for name in self._learned + self._averaged}
        asked = range(len(self._rows)) if self._samples_late else self._sample(number)
        clients = [each for each in asked if self._rows[each]]
        return Round(Message("task", fields, self.values), clients, shapes, set(self._averaged), self._classes)

    def finish(self, round: Round) -> dict[str, Any]:
        """Apply the updates in order of client, not of arrival. Return the figures that may be published."""
        clients = sorted(round.updates)
        outcome: dict[str, Any] = {"applied": self._plan is not None or len(clients) >= self._settings.quorum}
        if not outcome["applied"]:
            return outcome
        learned = [{name: round.updates[each][name] for name in self._learned} for each in clients]
        weights = [self._rows[each] for each in clients]
        if self.bound is None:  # Sites may clip with their own bounds.
            outcome |= {name: mean for name in _OF_CLIPPING if (mean := round.mean_of(name, self._rows)) is not None}
        else:
            outcome["bound"], pairs = self.bound.value, [clipped(each, self.bound.value) for each in learned]
            if self._samples_late:  # Sample after clipping, so that timing reveals little about the sample.
                drawn = set(self._sample(round.task.get("round", int)))
                pairs = [pair for client, pair in zip(clients, pairs, strict=True) if client in drawn]
            learned = [update for update, _ in pairs]
            expected = self._settings.per_round if self._plan else len(clients)
            if (share := self.bound.adapt(sum(within for _, within in pairs), len(pairs), expected)) is not None:
                outcome["clipped_share"] = 1 - share
        combined = (
            self._noisy_mean(learned, outcome["bound"]) if self._plan else self._strategy.combine(learned, weights)
        )
        changed = {
            name: updates.add_change(self.values[name], each) for name, each in self._strategy.change(combined).items()
        }
        for name in self._averaged:
            sent = [round.updates[each].get(name) for each in clients]
            if any(each is not None for each in sent):
                changed[name] = updates.averaged(self.values[name], sent, weights)
        self.values = self.values | changed
        return outcome

    def part(self) -> Part:
        """Return the state for a checkpoint. A mask is saved as a constant, since only those may hold infinities."""
        learned = set(self._learned)
        whole = {
            (name, VALUE if name in learned or np.isfinite(value).all() else CONSTANT): value
            for name, value in self.values.items()
        }
        whole |= {(name, "state.strategy"): value for name, value in self._strategy.state.items()}
        return Part({}, {}, whole | ({("bound", "number.clip"): np.array(self.bound.value)} if self.bound else {}))

    def load(self, part: Part) -> None:
        self.values = self.values | {
            name: value for (name, slot), value in part.whole.items() if slot in (VALUE, CONSTANT)
        }
        self._strategy.state |= {name: value for (name, slot), value in part.whole.items() if slot == "state.strategy"}
        if self.bound is not None and ("bound", "number.clip") in part.whole:
            self.bound.value = part.whole["bound", "number.clip"].item()

    def _sample(self, number: int) -> list[int]:
        settings, key = self._settings, key_for(self._settings.seed, "clients", number)
        rate = settings.per_round / settings.clients
        if self._plan is not None:
            return list(noise.poisson_sample(settings.clients, rate).tolist())
        if settings.sampling == "poisson":
            return [client for client in range(settings.clients) if unit(key, client) < rate]
        return sorted(permutation(key, settings.clients)[: settings.per_round].tolist())

    def _noisy_mean(self, sample: list[Tensors], bound: float) -> Tensors:
        """Return the noisy mean. It divides by the expected sample size, so that it hides the real size, even 0."""
        assert self._plan is not None
        deviation = self._plan.update_multiplier * bound
        sums = {
            name: sum(each[name] for each in sample) + noise.gaussian(self.values[name].shape, deviation)
            for name in self._learned
        }
        return {name: total / self._settings.per_round for name, total in sums.items()}


def _is_figure(reported: object) -> bool:
    return type(reported) is float and abs(reported) < 1e99
