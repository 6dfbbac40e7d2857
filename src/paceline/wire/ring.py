"""Summing arrays among workers, and a ring all-reduce on paceline's own sockets, which can be encrypted."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Array, on_host
from paceline.wire.message import Message
from paceline.wire.sockets import Link, Listener, silence


class Collective(Protocol):
    """Every worker starts the same sums in the same order, and all get the same bits."""

    def buffer(self, size: int, dtype: type) -> Any: ...

    def put(self, target: Any, values: Any) -> None:
        """Copy an array or a tensor of any shape into a stretch of a buffer."""

    def start_sum(self, buffer: Any) -> Callable[[], None]:
        """Sum in place, in the background. The result waits for that, up to a deadline."""


class Ring:
    """Each worker sends to the next, and hears from the one before."""

    def __init__(self, listener: Listener, addresses: list[str], rank: int) -> None:
        self._listener, self._rank, self._size = listener, rank, len(addresses)
        following = (rank + 1) % self._size
        self._next = Link(listener.network, addresses[following], f"worker {following}")
        self._thread = ThreadPoolExecutor(1, "ring")

    def buffer(self, size: int, dtype: type) -> Array:
        return np.zeros(size, dtype)

    def put(self, target: Array, values: Any) -> None:
        target[:] = on_host(values).reshape(-1)

    def start_sum(self, buffer: Array) -> Callable[[], None]:
        return self._thread.submit(self._sum, buffer).result  # Each of its own waits has a deadline.

    def _sum(self, buffer: Array) -> None:
        size, timeout_s = self._size, self._listener.network.timeout_s
        chunks = np.array_split(buffer, size)
        # For one lap each chunk gathers everyone's part. On the second, the finished sums are handed on.
        for turn in range(2 * (size - 1)):
            outgoing, incoming = chunks[(self._rank - turn) % size], chunks[(self._rank - turn - 1) % size]
            self._next.send(Message("chunk", arrays={"values": outgoing.copy()}))
            if (arrival := self._listener.receive(timeout_s)) is None:
                raise silence([f"worker {(self._rank - 1) % size}"], timeout_s)
            values = arrival[1].array("values", buffer.dtype, len(incoming))
            if turn < size - 1:
                incoming += values
            else:
                incoming[:] = values
