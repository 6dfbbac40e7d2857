"""One round's updates, and what the global model makes of them. No sockets and no clock."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.federated import updates
from paceline.federated.clipping import Bound, clipped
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
    """`attempt` differs from that of any round before it, even one of the same number from before a restart."""

    task: Message
    clients: list[int]
    shapes: dict[str, tuple[int, ...]]
    buffers: Collection[str] = ()  # Of those shapes, the ones that a client sends only if they have changed.
    classes: int = 0
    updates: dict[int, Tensors] = field(default_factory=dict)
    figures: dict[tuple[str, int], float] = field(default_factory=dict)  # by name and client
    labels: dict[int, list[float]] = field(default_factory=dict)  # each class's weight at each client
    answered: set[int] = field(default_factory=set)
    set_aside: list[tuple[int, str]] = field(default_factory=list)
    update_bytes: int = 0

    def take(self, client: int, update: Message) -> None:
        if update.fields.get("attempt") != self.task.fields["attempt"] or client not in self.clients:
            self.set_aside.append((client, "late"))
        elif client in self.answered:
            self.set_aside.append((client, "repeated"))
        elif fault := self._fault_in(client, update):
            self.set_aside.append((client, fault))

    def mean_of(self, name: str, rows: list[int]) -> float | None:
        """Of a figure that clients have told, weighted by their rows."""
        told = [(self.figures[name, each], rows[each]) for each in self.clients if (name, each) in self.figures]
        return sum(figure * weight for figure, weight in told) / sum(weight for _, weight in told) if told else None

    def _fault_in(self, client: int, update: Message) -> str | None:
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
        if unsound := [name for name, each in tensors.items() if not updates.is_sound(each, self.task.arrays[name])]:
            return f"not finite in the buffer {unsound[0]}" if unsound[0] in self.buffers else "not finite"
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
    """The model, the strategy's state and the bound. `rows` are each client's, and `plan` is there under privacy.

    Where the unit is a client, the sample must stay secret. So if others can watch who gets a task, every client
    gets one, and the sample is drawn from the updates that have come back.
    """

    def __init__(
        self, settings: FederatedSettings, values: Tensors, buffers: list[str], rows: list[int],
        plan: PrivacyPlan | None,
        is_watched: bool = False, classes: int = 0,
    ) -> None:  # fmt: skip
        self.values, self._settings, self._rows = values, settings, rows
        self._plan = plan if plan and plan.unit == "client" else None
        self._draws_late, self._classes = is_watched and self._plan is not None, classes
        self._learned = [name for name in values if name not in buffers]
        self._averaged = buffers if settings.buffers == "average" else []
        self._strategy = STRATEGIES[settings.strategy](settings, {})
        count_noise, clips_inside_sites = self._plan.count_noise if self._plan else 0.0, plan and not self._plan
        self.bound = None if clips_inside_sites else Bound.named(settings.clip, settings.first_bound, count_noise)

    def begin(self, number: int, attempt: int) -> Round:
        fields = {"round": number, "attempt": attempt, "compress": self._settings.compress}
        shapes = {name: self.values[name].shape for name in self._learned + self._averaged}
        asked = range(len(self._rows)) if self._draws_late else self._drawn(number)
        clients = [each for each in asked if self._rows[each]]
        return Round(Message("task", fields, self.values), clients, shapes, set(self._averaged), self._classes)

    def finish(self, round: Round) -> dict[str, Any]:
        """Apply the round, in order of client and not of arrival. Return what may be said of it."""
        clients = sorted(round.updates)
        said: dict[str, Any] = {"applied": self._plan is not None or len(clients) >= self._settings.quorum}
        if not said["applied"]:
            return said
        learned = [{name: round.updates[each][name] for name in self._learned} for each in clients]
        weights = [self._rows[each] for each in clients]
        if self.bound is None:  # Sites may have bounds of their own.
            said |= {name: mean for name in _OF_CLIPPING if (mean := round.mean_of(name, self._rows)) is not None}
        else:
            said["bound"], pairs = self.bound.value, [clipped(each, self.bound.value) for each in learned]
            if self._draws_late:  # After the clipping, so that the time that it takes shows little of the sample.
                drawn = set(self._drawn(round.task.get("round", int)))
                pairs = [pair for client, pair in zip(clients, pairs, strict=True) if client in drawn]
            learned = [update for update, _ in pairs]
            expected = self._settings.per_round if self._plan else len(clients)
            if (share := self.bound.adapt(sum(within for _, within in pairs), len(pairs), expected)) is not None:
                said["clipped_share"] = 1 - share
        combined = self._noised(learned, said["bound"]) if self._plan else self._strategy.combine(learned, weights)
        changed = {
            name: updates.moved(self.values[name], each) for name, each in self._strategy.change(combined).items()
        }
        for name in self._averaged:
            sent = [round.updates[each].get(name) for each in clients]
            if any(each is not None for each in sent):
                changed[name] = updates.averaged(self.values[name], sent, weights)
        self.values = self.values | changed
        return said

    def part(self) -> Part:
        """Only a constant may be saved with infinities, so a mask is saved as one."""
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

    def _drawn(self, number: int) -> list[int]:
        settings, key = self._settings, key_for(self._settings.seed, "clients", number)
        rate = settings.per_round / settings.clients
        if self._plan is not None:
            return list(noise.poisson_sample(settings.clients, rate).tolist())
        if settings.sampling == "poisson":
            return [client for client in range(settings.clients) if unit(key, client) < rate]
        return sorted(permutation(key, settings.clients)[: settings.per_round].tolist())

    def _noised(self, sample: list[Tensors], bound: float) -> Tensors:
        """The divisor is the expected count, and an empty round is noised too, so that neither tells who was there."""
        assert self._plan is not None
        deviation = self._plan.update_multiplier * bound
        sums = {
            name: sum(each[name] for each in sample) + noise.gaussian(self.values[name].shape, deviation)
            for name in self._learned
        }
        return {name: total / self._settings.per_round for name, total in sums.items()}


def _is_figure(told: object) -> bool:
    return type(told) is float and abs(told) < 1e99
