"""A round under secure aggregation: each update as one vector of integers, and the mean from their sum."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from paceline.arrays import Array, Indices
from paceline.federated import updates
from paceline.federated.clipping import clipped
from paceline.federated.requests import ClientPool
from paceline.federated.rounds import FIGURES, Round, RoundMean
from paceline.federated.secure import fixed_point
from paceline.federated.secure.server import SecureSum
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import StopCheck
from paceline.transport.message import Message


class UnfitUpdate(Exception):
    """An update that would spoil the sum. Nobody can take it out afterwards, so its client withholds it."""


class UpdateLayout:
    """The vector holds each tensor, the shares of buffers that are not all finite, and then the figures."""

    def __init__(self, setup: FederatedSetup, task: Message, buffers: Collection[str], classes: int) -> None:
        self._task, self._classes, self._rows = task, classes, setup.features["rows"]
        self._is_private = setup.settings.privacy_unit == "client"
        averaged = [name for name in buffers if task.arrays[name].dtype.kind != "c"]
        self._buffers = set(averaged if setup.settings.buffers == "average" else ())
        self._starts = {
            name: each for name, each in task.arrays.items() if name in self._buffers or name not in buffers
        }
        self._unbounded = [
            name for name in self._starts if name in self._buffers and not np.isfinite(task.arrays[name]).all()
        ]
        self._tensor_words = sum(self._starts[name].size for name in [*self._starts, *self._unbounded])
        self.length = self._tensor_words + fixed_point.WIDE_WORDS * (2 * len(FIGURES) + 1 + classes)

    def encode(self, client: int, update: Message) -> Indices:
        """Clip the update, if the task has a bound, and weigh it by the client's share of all rows."""
        tensors, is_within, weight = dict(update.arrays), True, self._weight(client)
        for name in [name for name, each in tensors.items() if not updates.stays_finite(each, self._starts[name])][:1]:
            raise UnfitUpdate(f"not finite in the buffer {name}" if name in self._buffers else "not finite")
        if "bound" in self._task.fields:
            learned = {name: each for name, each in tensors.items() if name not in self._buffers}
            learned, is_within = clipped(learned, self._task.get("bound", float))
            tensors |= learned
        terms = {name: updates.buffer_terms(self._starts[name], tensors.get(name)) for name in self._buffers}
        tensors |= {name: change for name, (change, _) in terms.items()}
        vector = np.empty(self.length, np.int64)
        values = [*(tensors[name] for name in self._starts), *(terms[name][1] for name in self._unbounded)]
        for each, (_, place) in zip(values, self._places(), strict=True):
            if each.size and max(float(each.max()), -float(each.min())) >= fixed_point.LARGEST:
                raise UnfitUpdate("too large for secure aggregation")
            fixed_point.encode(each, weight, vector[place], towards_zero=self._is_private)
        vector[self._tensor_words :] = fixed_point.encode_wide(self._figures(client, update.fields, is_within))
        return vector

    def decode(self, total: Indices, clients: list[int]) -> RoundMean:
        weight = sum(map(self._weight, clients))
        means = [
            (name, fixed_point.decode(total[place], weight).reshape(self._starts[name].shape))
            for name, place in self._places()
        ]
        within, *rest = fixed_point.decode_wide(total[self._tensor_words :]).tolist()
        pairs = zip(FIGURES, rest[: len(FIGURES)], rest[len(FIGURES) :], strict=False)
        figures, labels = {name: each / rows for name, each, rows in pairs if rows}, rest[2 * len(FIGURES) :]
        tensors, shares = dict(means[: len(self._starts)]), dict(means[len(self._starts) :])
        return RoundMean(clients, tensors, shares, figures, labels if any(labels) else [], round(within))

    def _weight(self, client: int) -> float:
        return float(1 / len(self._rows) if self._is_private else self._rows[client] / sum(self._rows))

    def _places(self) -> Iterator[tuple[str, slice]]:
        at = 0
        for name in [*self._starts, *self._unbounded]:
            yield name, slice(at, at := at + self._starts[name].size)

    def _figures(self, client: int, told: Mapping[str, Array], is_within: bool) -> Array:
        rows = np.array([self._rows[client] * (name in told) for name in FIGURES])
        figures = np.clip([told.get(name, 0.0) for name in FIGURES], -1e50, 1e50)
        return np.concatenate([[is_within], figures * rows, rows, told.get("labels", [0.0] * self._classes)])


def run_sum(
    setup: FederatedSetup, pool: ClientPool, task: Message, clients: list[int], length: int, check: StopCheck
) -> SecureSum:
    secure = SecureSum(setup.digest, task, clients, length, setup.settings.threshold)
    for poll in secure.polls():
        pool.collect(poll, check)
    return secure


def collect_securely(
    setup: FederatedSetup, pool: ClientPool, round: Round, buffers: Collection[str], check: StopCheck
) -> None:
    """Fill the round's `mean`, or its `failure`."""
    layout = UpdateLayout(setup, round.task, buffers, round.classes)
    secure = run_sum(setup, pool, round.task, round.clients, layout.length, check)
    round.rejected = [(client, _as_plain(why)) for client, why in secure.faults if why != "missing"]
    round.answered = {*round.clients} - {client for client, why in secure.faults if why == "missing"}
    round.update_bytes, round.failure = secure.received_bytes, secure.failure
    round.mean = None if secure.total is None else layout.decode(secure.total, secure.survivors)


def _as_plain(why: str) -> str:
    return "not finite" if why == "withheld (not finite)" else why
