"""Training on the server: workers parse the rows of many steps at once, a step block, and send them to it.

A linear step takes microseconds, far less than a round trip. Workers claim step blocks as they become free, so a faster
one takes more. The server applies them in order, with the same code as a one-process job.
"""

import time
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from paceline.arrays import Array, Floats, Ids
from paceline.ps.client import RemoteStore
from paceline.ps.layout import Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.ps.store import Store
from paceline.transport.message import BadMessage, Message

# Checks a step block's rows, takes its steps on the shard, and returns the logits that the rows had before them.
TakeStepBlock = Callable[[Shard, Message], Floats]

IN_FLIGHT = 4  # The step blocks that a worker may send before it waits for the first one's logits.
_MOST_WAITING = 1 << 13


class StepBlockStore(Store):
    """A worker's side. Scoring pulls values as usual."""

    everyone_steps, takes_step_blocks = False, True

    def __init__(self, remote: RemoteStore) -> None:
        self._remote, self.costs = remote, remote.costs
        self._step, self._rows = 0, dict[str, Array]()
        self._replies: dict[tuple[str, int], Message] = {}
        self._claims = 0

    def claim_step_blocks(self, first: int, count: int) -> Iterator[int]:
        self._claim(first)
        while (number := self._reply("step block claimed", self._claims).get("number", int)) < count:
            self._claim(first)  # The server may be busy, so it is asked a step block early.
            yield number

    def request(self, piece: Slice, ids: Mapping[str, Ids]) -> None:
        self._step = piece.step
        if not len(piece):
            self._remote.request(piece, ids)

    def receive(self) -> Values:
        return self._remote.receive()

    def look_up(self, name: str, ids: Ids) -> Floats:
        raise AssertionError("the server computes a step block")

    def sight(self, name: str, sightings: Array) -> None:
        raise AssertionError("the server computes a step block")

    def push(self, name: str, sums: Array, ids: Ids | None = None) -> None:
        raise AssertionError("the server computes a step block")

    def submit(self, rows: Mapping[str, Array]) -> Callable[[], Floats]:
        self._rows, step = dict(rows), self._step
        return lambda: self._reply("logits", step).array("logits", np.float32, None)

    def commit(self, rows: int) -> None:
        began, arrays, self._rows = time.perf_counter(), self._rows, {}
        self._remote.notify("step_block", arrays, step=self._step)
        self.costs["gradient_bytes"] += sum(array.nbytes for array in arrays.values())
        self.costs["communication_seconds"] += time.perf_counter() - began

    def _claim(self, first: int) -> None:
        self._claims += 1
        self._remote.notify("claim step block", step=first, claim=self._claims)

    def _reply(self, kind: str, key: int) -> Message:
        """Claims are answered at once and step blocks in their turn, so a reply may come before it is wanted."""
        while (kind, key) not in self._replies:
            for message in self._remote.notices():
                if "key" in message.fields:
                    self._replies[message.kind, message.get("key", int)] = message
        return self._replies.pop((kind, key))


class StepBlockQueue:
    """The server's side, for one generation."""

    def __init__(self, shard: Shard, take: TakeStepBlock) -> None:
        self._shard, self._take = shard, take
        self._first, self._claimed = -1, 0
        self._waiting: dict[int, tuple[bytes, Message]] = {}

    def handle(self, peer: bytes, message: Message) -> Iterator[tuple[bytes, Message]]:
        step, ledger = message.get("step", int), self._shard.ledger
        if message.kind == "step_block" and step >= ledger.step:
            if len(self._waiting) >= _MOST_WAITING:
                raise BadMessage(f"Too many step blocks have come before step {ledger.step} was taken.")
            self._waiting[step] = peer, message
        elif message.kind == "claim step block" and step >= self._first:
            # Step blocks are numbered from the step at which the workers were told to start.
            self._first, self._claimed = step, self._claimed + 1 if step == self._first else 0
            yield peer, Message("step block claimed", {"key": message.get("claim", int), "number": self._claimed})
        while (step := ledger.step) in self._waiting:
            sender, step_block = self._waiting.pop(step)
            yield sender, Message("logits", {"key": step}, {"logits": self._take(self._shard, step_block).reshape(-1)})
