"""Which slices have arrived, and which steps are due. Pure bookkeeping, with no sockets and no clock."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from paceline.transport.message import BadMessage, Message

Payload = TypeVar("Payload")

_MAX_BATCHES_IN_FLIGHT = 1 << 16


@dataclass(frozen=True, order=True)
class Slice:
    """Positions `start` to `stop` of a step's batch of `size` rows. A server counts each slice only once."""

    step: int
    start: int
    stop: int
    size: int

    def __len__(self) -> int:
        return self.stop - self.start

    @classmethod
    def named_in(cls, message: Message) -> "Slice":
        piece = cls(*(message.get(name, int) for name in ("step", "start", "stop", "size")))
        if not 0 <= piece.start <= piece.stop <= piece.size < 2**62:
            raise BadMessage(f"{piece} does not lie within its batch.")
        return piece


class Ledger(Generic[Payload]):
    """Steps complete in order. A slice may be computed, and so arrive, up to `slack` steps early."""

    def __init__(self, step: int, slack: int = 0) -> None:
        self.step = step  # Steps applied so far.
        self._slack = slack
        self._arrived: dict[int, dict[Slice, Payload]] = {}

    @property
    def beyond(self) -> int:
        """The first step past all that are applied."""
        return self.step

    def gaps(self) -> list[int]:
        """Return the steps before that one that are not applied."""
        return []

    def take_back(self, steps: list[int]) -> None:
        """Drop the slices of unfinished steps, so that the batches can be sliced again. `steps` become unfinished."""
        self._arrived, self.step = {}, min([self.step, *steps])

    def may_compute(self, step: int) -> bool:
        return step <= self.step + self._slack

    def is_applied(self, step: int) -> bool:
        return step < self.step

    def wants(self, piece: Slice) -> bool:
        """Return False for a repeat. Raise for a slice that cannot be part of its step."""
        others = self._arrived.get(piece.step, {})
        if self.is_applied(piece.step) or piece in others:
            return False
        if not self.may_compute(piece.step):
            raise BadMessage(f"{piece} came before step {self.step} was complete.")
        if not 0 <= piece.start < piece.stop <= piece.size:
            raise BadMessage(f"{piece} does not lie within its batch.")
        for other in others:
            if other.size != piece.size or (other.start < piece.stop and piece.start < other.stop):
                raise BadMessage(f"{piece} conflicts with {other}.")
        return True

    def add(self, piece: Slice, payload: Payload) -> list[tuple[int, list[Payload]]]:
        """Record a slice. Return each step that is now due, counted from 1, with its payloads in batch order.

        Batch order, not arrival order, so that float sums repeat from run to run.
        """
        if not self.wants(piece):
            return []
        self._arrived.setdefault(piece.step, {})[piece] = payload
        due = []
        while (arrived := self._arrived.get(self.step)) and sum(map(len, arrived)) == next(iter(arrived)).size:
            del self._arrived[self.step]
            self.step += 1
            due.append((self.step, [arrived[key] for key in sorted(arrived)]))
        return due


class ArrivalLedger(Ledger[Payload]):
    """The ledger of asynchronous training: each whole batch is applied once, as soon as it arrives."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        # Only the batches that were overtaken are remembered, so memory does not grow with the run.
        self._beyond = step
        self._overtaken: set[int] = set()

    @property
    def beyond(self) -> int:
        return self._beyond

    def gaps(self) -> list[int]:
        return sorted(self._overtaken)

    def take_back(self, steps: list[int]) -> None:
        self._overtaken.update(steps)
        self.step -= len(steps)

    def may_compute(self, step: int) -> bool:
        return len(self._overtaken) + step - self._beyond < _MAX_BATCHES_IN_FLIGHT

    def is_applied(self, step: int) -> bool:
        return step < self._beyond and step not in self._overtaken

    def add(self, piece: Slice, payload: Payload) -> list[tuple[int, list[Payload]]]:
        if not self.wants(piece):
            return []
        if len(piece) != piece.size:
            raise BadMessage(f"{piece} is not a whole batch.")
        self._overtaken.update(range(self._beyond, piece.step))
        self._overtaken.discard(piece.step)
        self._beyond = max(self._beyond, piece.step + 1)
        self.step += 1
        return [(self.step, [payload])]
