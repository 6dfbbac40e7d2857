"""Summing arrays among workers, and a ring all-reduce on paceline's own sockets, which can be encrypted."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Array, on_host
from paceline.transport.codecs import ErrorFeedback, decoded
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Listener, silence


class Collective(Protocol):
    """Every worker starts the same sums in the same order, and all get the same bits."""

    def buffer(self, size: int, dtype: type) -> Any: ...

    def put(self, target: Any, values: Any) -> None:
        """Copy an array or a tensor of any shape into a range of a buffer."""

    def start_sum(self, buffer: Any, lossy: ErrorFeedback | None = None) -> Callable[[], None]:
        """Start summing in place, in the background. Return a function that waits for it, up to a deadline.

        `lossy` compresses as many of the buffer's first values as its residual has.
        """

    def close(self) -> None:
        """Release the group's sockets and threads. Each regroup makes a new group."""


class Ring:
    """Each worker sends to the next, and hears from the one before."""

    def __init__(self, listener: Listener, addresses: list[str], rank: int) -> None:
        self._listener, self._rank, self._size = listener, rank, len(addresses)
        following = (rank + 1) % self._size
        self._next = Link(listener.network, addresses[following], "the next worker", listener.generation)
        self._thread, self._fields = ThreadPoolExecutor(1, "ring"), {"generation": listener.generation}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._next.close()

    def buffer(self, size: int, dtype: type) -> Array:
        return np.zeros(size, dtype)

    def put(self, target: Array, values: Any) -> None:
        target[:] = on_host(values).reshape(-1)

    def start_sum(self, buffer: Array, lossy: ErrorFeedback | None = None) -> Callable[[], None]:
        return self._thread.submit(self._sum, buffer, lossy).result  # Each of its own waits has a deadline.

    def _sum(self, buffer: Array, lossy: ErrorFeedback | None) -> None:
        """Reduce-scatter in one lap of the ring, and all-gather in a second.

        A worker encodes each chunk once, so one residual is enough for any number of workers.
        """
        size, front = self._size, len(lossy.residual) if lossy else 0
        coded = [slice(front * chunk // size, front * (chunk + 1) // size) for chunk in range(size)]
        plain = np.array_split(buffer[front:], size)
        message = Message("chunk")
        for turn in range(2 * (size - 1)):
            outgoing, incoming = (self._rank - turn) % size, (self._rank - turn - 1) % size
            if turn < size:
                codes = {"code": lossy.encode(buffer, coded[outgoing])} if lossy else {}
                message = Message("chunk", self._fields, {"values": plain[outgoing].copy(), **codes})
            self._next.send(message)
            if turn == size - 1 and lossy:  # Every worker must get the same bits, so use what the others will decode.
                buffer[coded[outgoing]] = decoded(message, "code", lossy.codec, len(buffer[coded[outgoing]]))
            message = self._receive()
            arrived = [(plain[incoming], message.array("values", buffer.dtype, len(plain[incoming])))]
            if lossy:
                own = buffer[coded[incoming]]
                arrived.append((own, decoded(message, "code", lossy.codec, len(own))))
            for own, values in arrived:
                if turn < size - 1:
                    own += values
                else:
                    own[:] = values

    def _receive(self) -> Message:
        timeout_s = self._listener.network.timeout_s
        while arrival := self._listener.receive(timeout_s):
            if arrival[1].fields == self._fields:  # Or else it is left over from an earlier group.
                return arrival[1]
        raise silence(["the worker before it in the ring"], timeout_s)
