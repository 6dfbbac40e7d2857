"""The two ends of a transfer of state from one server to another.

Parts go one way only. The coordinator asks each receiver whether all have arrived before it has more sent, which
bounds what is in flight and notices what is lost.
"""

from collections.abc import Iterator
from typing import Protocol

from paceline.ps.server import Reply
from paceline.transport.message import DONE, Message, answering
from paceline.transport.sockets import Link, Network


class Outbox(Protocol):
    def send(self, address: str, message: Message) -> None:
        """Send without waiting. The message may be lost."""

    def close(self) -> None:
        """Drop whatever is unsent. A later `send` connects again."""


class ServerLinks:
    """An `Outbox` on sockets."""

    def __init__(self, network: Network) -> None:
        self._network, self._links = network, dict[str, Link]()

    def send(self, address: str, message: Message) -> None:
        if address not in self._links:
            self._links[address] = Link(self._network, address, f"the server at {address}")
        self._links[address].offer(message)

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()


class Arrivals:
    """Counts the parts that a server has received in this generation. A generation has at most one move."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], int] = {}
        self._count = 0
        self._waiting: tuple[bytes, Message, int] | None = None

    def is_new(self, transfer: Message) -> bool:
        """Return False for a repeated part, which could otherwise overwrite the results of later steps."""
        return transfer.get("number", int) > self._latest.get(_route(transfer), -1)

    def add(self, transfer: Message) -> None:
        self._latest[_route(transfer)] = transfer.get("number", int)
        self._count += 1

    def expect(self, peer: bytes, question: Message) -> None:
        self._waiting = peer, question, question.get("parts", int)

    def confirmation(self) -> Iterator[Reply]:
        """Answer the coordinator once as many parts have come as it expects."""
        if self._waiting is not None and self._count >= self._waiting[2]:
            (peer, question, _), self._waiting = self._waiting, None
            yield peer, answering(question, DONE)


def _route(transfer: Message) -> tuple[str, str]:
    return transfer.get("source", str), transfer.get("shard", str)
