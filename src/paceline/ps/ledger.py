"""Which slices of the current step have arrived. Pure bookkeeping, with no sockets and no clock."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from paceline.wire.message import BadMessage, Message

Payload = TypeVar("Payload")


@dataclass(frozen=True, order=True)
class Slice:
    """Positions `start` to `stop` of a step's batch of `size`. This is its identity: it counts once."""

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
    def __init__(self, step: int) -> None:
        self.step = step  # Steps applied so far, and so the number of the step that is being collected.
        self._arrived: dict[Slice, Payload] = {}

    def wants(self, piece: Slice) -> bool:
        """Return False for a repeat. Raise for a slice that cannot be part of the step."""
        if piece.step < self.step or piece in self._arrived:
            return False
        if piece.step > self.step:
            raise BadMessage(f"{piece} came before step {self.step} was complete.")
        if not 0 <= piece.start < piece.stop <= piece.size:
            raise BadMessage(f"{piece} does not lie within its batch.")
        for other in self._arrived:
            if other.size != piece.size or (other.start < piece.stop and piece.start < other.stop):
                raise BadMessage(f"{piece} conflicts with {other}.")
        return True

    def add(self, piece: Slice, payload: Payload) -> list[Payload] | None:
        """Record a slice. If that completes the step, return its payloads in batch order, and move on.

        Batch order, not arrival order, so that float sums repeat from run to run.
        """
        if not self.wants(piece):
            return None
        self._arrived[piece] = payload
        if sum(map(len, self._arrived)) < piece.size:
            return None
        arrived, self._arrived = self._arrived, {}
        self.step += 1
        return [arrived[key] for key in sorted(arrived)]
