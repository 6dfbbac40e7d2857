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
from paceline.federated.requests import Request, withheld_text
from paceline.federated.settings import FederatedSettings
from paceline.federated.strategies import CONTROL, STRATEGIES, Scaffold, Tensors
from paceline.kernels.keyed import key_for, permutation, unit
from paceline.ps.layout import AVERAGE, CONSTANT, VALUE, Part
from paceline.transport.codecs import codec_named, decoded
from paceline.transport.message import BadMessage, Message

_AVERAGED_PART = 11
_OF_CLIPPING = ("bound", "clipped_share")
FIGURES = ("loss", "first_loss", "skipped_steps", *_OF_CLIPPING)


@dataclass(frozen=True)
class RoundMean:
    """All that a secure round reveals: means over its `clients`, weighted by rows."""

    clients: list[int]
    tensors: Tensors
    shares: Tensors  # See `updates.moved`.
    figures: dict[str, float]
    labels: list[float]  # This one is a total,
    within_bound: int  # and so is this.


@dataclass
class Round(Request):
    """A task and the updates received for it. Under secure aggregation there are none, but only their `mean`."""

    task: Message
    clients: list[int]
    shapes: dict[str, tuple[int, ...]]
    buffers: Collection[str] = ()  # The names in `shapes` that a client sends only if they have changed.
    classes: int = 0
    quorum: int = 1
    updates: dict[int, Tensors] = field(default_factory=dict)
    figures: dict[tuple[str, int], float] = field(default_factory=dict)  # by name and client
    labels: dict[int, list[float]] = field(default_factory=dict)  # each class's weight at each client
    answered: set[int] = field(default_factory=set)
    rejected: list[tuple[int, str]] = field(default_factory=list)
    update_bytes: int = 0
    mean: RoundMean | None = None
    failure: str = ""  # Why a secure round has no mean.

    @property
    def contributors(self) -> list[int]:
        return self.mean.clients if self.mean else sorted(self.updates)

    def add_reply(self, client: int, reply: Message) -> None:
        if reply.kind == "update" or reply.fields.get("answers") == "task":  # Any other is a late answer to a question.
            self.add_update(client, reply)

    def add_update(self, client: int, update: Message) -> None:
        if update.fields.get("attempt") != self.task.fields["attempt"] or client not in self.clients:
            self.rejected.append((client, "late"))
        elif client in self.answered:
            self.rejected.append((client, "repeated"))
        elif fault := self._try_to_accept(client, update):
            self.rejected.append((client, fault))

    def has_enough(self) -> bool:
        return len(self.updates) >= self.quorum

    def mean_of(self, name: str, rows: list[int]) -> float | None:
        """Return the mean of a figure that the clients reported, weighted by their rows."""
        if self.mean:
            return self.mean.figures.get(name)
        reported = [(self.figures[name, each], rows[each]) for each in self.clients if (name, each) in self.figures]
        return (
            sum(figure * weight for figure, weight in reported) / sum(weight for _, weight in reported)
            if reported
            else None
        )

    def label_weights(self) -> list[float]:
        if self.mean:
            return self.mean.labels
        return list(np.sum([self.labels[each] for each in sorted(self.labels)], axis=0).tolist()) if self.labels else []

    def _try_to_accept(self, client: int, update: Message) -> str | None:
        """Store the update if it is valid. Otherwise return why it is rejected."""
        self.answered.add(client)
        self.update_bytes += sum(each.nbytes for each in update.arrays.values())
        if update.kind != "update":
            return withheld_text(update)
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
        self.figures |= {(name, client): update.fields[name] for name in FIGURES if _is_figure(update.fields.get(name))}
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
    task, and the sample is drawn from the updates that come back. A secure sum cannot be sampled afterwards, so under
    secure aggregation the sample is open, and the privacy plan takes no credit for it.
    """

    def __init__(
        self, settings: FederatedSettings, values: Tensors, buffers: list[str], rows: list[int],
        plan: PrivacyPlan | None,
        is_observable: bool = False, classes: int = 0,
    ) -> None:  # fmt: skip
        self.values, self._settings, self._rows = values, settings, rows
        self._plan = plan if plan and plan.unit == "client" else None
        self._has_secret_sample = self._plan is not None and not settings.secure_aggregation
        self._samples_late, self._classes = is_observable and self._has_secret_sample, classes
        self._learned = [name for name in values if name not in buffers]
        self._averaged = buffers if settings.buffers == "average" else []
        self._strategy = STRATEGIES[settings.strategy](settings, {})
        count_noise, clips_inside_sites = self._plan.count_noise if self._plan else 0.0, plan and not self._plan
        self.bound = None if clips_inside_sites else ClipBound.parse(settings.clip, settings.first_bound, count_noise)
        self._averages: Tensors = {}

    @property
    def model(self) -> Tensors:
        """The weights to score and to hand out."""
        return self.values | self._averages

    def begin(self, number: int, attempt: int) -> Round:
        settings, arrays = self._settings, self.values
        fields: dict[str, Any] = {"round": number, "attempt": attempt, "compress": settings.compress}
        sent = self._learned + self._averaged
        if isinstance(self._strategy, Scaffold):
            controls = self._strategy.controls({name: arrays[name] for name in self._learned})
            arrays, sent, fields["last_applied"] = arrays | controls, [*sent, *controls], self._strategy.last_applied()
        if settings.secure_aggregation and self.bound is not None:
            fields["bound"] = self.bound.value
        asked = range(len(self._rows)) if self._samples_late else self._sample(number)
        clients, shapes = [each for each in asked if self._rows[each]], {name: arrays[name].shape for name in sent}
        task = Message("task", fields, arrays)
        return Round(task, clients, shapes, set(self._averaged), self._classes, settings.quorum)

    def finish(self, round: Round) -> dict[str, Any]:
        """Apply the updates in order of client, not of arrival. Return the figures that may be published."""
        clients = round.contributors
        outcome: dict[str, Any] = {"applied": self._has_secret_sample or len(clients) >= self._settings.quorum}
        if not outcome["applied"]:
            return outcome
        if self.bound is None:  # Sites may clip with their own bounds.
            outcome |= {name: mean for name in _OF_CLIPPING if (mean := round.mean_of(name, self._rows)) is not None}
        else:
            outcome["bound"] = self.bound.value
        combined, within, count = self._combine_secure(round.mean) if round.mean else self._combine(round)
        if self.bound is not None:
            expected = self._settings.per_round if self._plan else len(clients)
            if (share := self.bound.adapt(within, count, expected)) is not None:
                outcome["clipped_share"] = 1 - share
        if self._plan is not None:
            combined = self._noisy_mean(combined, outcome["bound"])
        if isinstance(self._strategy, Scaffold):
            controls = {CONTROL + name: combined.pop(CONTROL + name) for name in self._learned}
            share = sum(self._rows[each] for each in clients) / sum(self._rows)
            self._strategy.absorb(controls, share, clients, round.task.get("round", int))
        changed = {
            name: updates.add_change(self.values[name], each) for name, each in self._strategy.change(combined).items()
        }
        self.values = self.values | changed | self._moved_buffers(round)
        # Polynomial-decay averaging (Shamir and Zhang, 2013): mostly of the last tenth of the rounds so far.
        pull = _AVERAGED_PART / (round.task.get("round", int) - 1 + _AVERAGED_PART)
        for name in self._learned if self._settings.average_weights else ():
            average = self._averages.get(name, self.values[name])
            self._averages[name] = updates.add_change(average, pull * (self.values[name] - average))
        return outcome

    def _combine(self, round: Round) -> tuple[Tensors, int, int]:
        """Return the combined update, or under privacy the sum; and how many were within the bound, and of how many."""
        clients, names = round.contributors, [name for name in round.shapes if name not in round.buffers]
        pairs = [({name: round.updates[each][name] for name in names}, True) for each in clients]
        if self.bound is not None:
            pairs = [clipped(update, self.bound.value) for update, _ in pairs]
        if self._samples_late:  # Sample after clipping, so that timing reveals little about the sample.
            drawn = set(self._sample(round.task.get("round", int)))
            pairs = [pair for client, pair in zip(clients, pairs, strict=True) if client in drawn]
        learned, weights = [update for update, _ in pairs], [self._rows[each] for each in clients]
        if self._plan is None:
            combined = self._strategy.combine(learned, weights)
        else:
            combined = {name: np.asarray(sum(each[name] for each in learned)) for name in names}
        return combined, sum(within for _, within in pairs), len(pairs)

    def _combine_secure(self, mean: RoundMean) -> tuple[Tensors, int, int]:
        combined = {name: each for name, each in mean.tensors.items() if name not in self._averaged}
        if self._plan is not None:  # Every client has weighed the same.
            combined = {name: each * len(mean.clients) for name, each in combined.items()}
        return combined, mean.within_bound, len(mean.clients)

    def _moved_buffers(self, round: Round) -> Tensors:
        if mean := round.mean:
            sent = [name for name in self._averaged if name in mean.tensors]
            return {name: updates.moved(self.values[name], mean.tensors[name], mean.shares.get(name)) for name in sent}
        weights = [self._rows[each] for each in round.contributors]
        by_name = {name: [round.updates[each].get(name) for each in round.contributors] for name in self._averaged}
        return {
            name: updates.averaged(self.values[name], own, weights)
            for name, own in by_name.items()
            if any(each is not None for each in own)
        }

    def part(self) -> Part:
        """Return the state for a checkpoint. A mask is saved as a constant, since only those may hold infinities."""
        learned = set(self._learned)
        whole = {
            (name, VALUE if name in learned or np.isfinite(value).all() else CONSTANT): value
            for name, value in self.values.items()
        }
        whole |= {(name, AVERAGE): value for name, value in self._averages.items()}
        whole |= {(name, "state.strategy"): value for name, value in self._strategy.state.items()}
        return Part({}, {}, whole | ({("bound", "number.clip"): np.array(self.bound.value)} if self.bound else {}))

    def load(self, part: Part) -> None:
        self.values = self.values | {
            name: value for (name, slot), value in part.whole.items() if slot in (VALUE, CONSTANT)
        }
        self._averages |= {name: value for (name, slot), value in part.whole.items() if slot == AVERAGE}
        self._strategy.state |= {name: value for (name, slot), value in part.whole.items() if slot == "state.strategy"}
        if self.bound is not None and ("bound", "number.clip") in part.whole:
            self.bound.value = part.whole["bound", "number.clip"].item()

    def _sample(self, number: int) -> list[int]:
        settings, key = self._settings, key_for(self._settings.seed, "clients", number)
        rate = settings.per_round / settings.clients
        if self._has_secret_sample:
            return list(noise.poisson_sample(settings.clients, rate).tolist())
        if settings.sampling == "poisson":
            return [client for client in range(settings.clients) if unit(key, client) < rate]
        return sorted(permutation(key, settings.clients)[: settings.per_round].tolist())

    def _noisy_mean(self, sums: Tensors, bound: float) -> Tensors:
        """Return the noisy mean. It divides by the expected sample size, so that it hides the real size, even 0."""
        assert self._plan is not None
        deviation = self._plan.update_multiplier * bound
        return {
            name: (total + noise.gaussian(self.values[name].shape, deviation)) / self._settings.per_round
            for name, total in sums.items()
        }


def _is_figure(reported: object) -> bool:
    return type(reported) is float and abs(reported) < 1e99
