"""A server's live copy, on the same machine. It hears of each write before the client does, and takes the
server's own address when that process ends. So to a client a takeover is only a few lost messages.
"""

import os
import select
from collections.abc import Callable
from contextlib import suppress

from paceline.errors import PacelineError
from paceline.library.server import TableServer
from paceline.transport.message import Message
from paceline.transport.sockets import LOOK_SECONDS, Link, Listener, Network, PeerTimeout


class Feed:
    """The server's side."""

    def __init__(self, server: TableServer, listener: Listener, request: Message) -> None:
        self._link: Link | None = Link(listener.network, request.get("address", str), "its replica")
        try:
            self._replica = os.pidfd_open(request.get("pid", int))
        except ProcessLookupError:
            self._link = None
        for message in (*server.export(), Message("whole", {"bound": listener.address})):
            self.pass_on(message)

    def pass_on(self, message: Message) -> None:
        """Return once the replica has it, or has ended. The launcher ends one that is frozen."""
        if self._link is not None:
            self._link.send(message)
        while self._link is not None:
            try:
                self._link.receive(LOOK_SECONDS)
            except PeerTimeout:
                if _has_ended(self._replica):
                    self.close()
            else:
                return

    def close(self) -> None:
        if self._link is not None:
            self._link.close()
            os.close(self._replica)
        self._link = None


def follow(
    server: TableServer, network: Network, own: str, original: tuple[str, int], when_whole: Callable[[], None]
) -> str:
    """Copy the `original`, an address and a process, until that ends. Return the address that it had bound."""
    listener, link, bound = Listener(network, own), Link(network, original[0], "its server"), None
    with suppress(ProcessLookupError):
        process = os.pidfd_open(original[1])
        link.send(Message("follow", {"address": listener.address, "pid": os.getpid()}))
        while (arrival := listener.receive(LOOK_SECONDS)) or not _has_ended(process):
            if arrival is not None:
                if arrival[1].kind == "whole":
                    bound = arrival[1].get("bound", str)
                    when_whole()
                else:
                    server.absorb(arrival[1])
                listener.offer(arrival[0], Message("done"))
    if bound is None:
        raise PacelineError("Its server was lost before it had a whole copy.")
    listener.close()
    link.close()
    return bound


def _has_ended(process: int) -> bool:
    return bool(select.select([process], [], [], 0)[0])
