"""A client's channels and the sockets beneath them. Whichever thread waits reads the replies for all."""

import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import zmq

from paceline.errors import PacelineError
from paceline.library.channel import Channel
from paceline.transport.sockets import Link, Network

_TURN_SECONDS = 0.005  # The longest that a waiting thread keeps the others out.
_ONE_PROCESS = "A client and its tables stay in the process that connected. Pass the address, and connect again."


class ClientSockets:
    def __init__(self, network: Network) -> None:
        self._network, self._client = network, secrets.token_hex(8)
        self._poller = zmq.Poller()
        self._ends: dict[object, tuple[Link, Channel]] = {}
        self._gate, self._lock = threading.Lock(), threading.Lock()
        self.closed, self._owner = False, os.getpid()

    def __reduce__(self) -> NoReturn:
        raise PacelineError(_ONE_PROCESS)

    def open(self, address: str, name: str, **fields: object) -> Channel:
        link = Link(self._network, address, name)
        self._ends[link.socket] = link, Channel(name, {"client": self._client, **fields}, link.offer)
        self._poller.register(link.socket, zmq.POLLIN)
        return self._ends[link.socket][1]

    def drop(self, channels: list[Channel]) -> None:
        for link in [link for link, channel in self._ends.values() if channel in channels]:
            self._poller.unregister(link.socket)
            del self._ends[link.socket]
            link.close()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Lock the sockets. The gate keeps it fair: a thread that releases them cannot take them straight back."""
        if os.getpid() != self._owner:  # ZeroMQ's threads do not survive a fork, so it would wait for ever.
            raise PacelineError(_ONE_PROCESS)
        with self._gate:
            self._lock.acquire()
        try:
            if self.closed:
                raise PacelineError("The client is closed. Connect again.")
            yield
        finally:
            self._lock.release()

    def wait(self, attempt: Callable[[], bool], timeout_s: float) -> bool:
        """Read replies until `attempt`, which is called within a turn, succeeds. Return False at the deadline."""
        deadline = time.monotonic() + timeout_s
        while True:
            with self.turn():
                if attempt():
                    return True
                self._read(min(deadline - time.monotonic(), _TURN_SECONDS))
                if attempt():
                    return True
            if time.monotonic() >= deadline:
                return False

    def close(self) -> None:
        with self.turn():
            self.closed = True
            self._network.close()

    def _read(self, timeout_s: float) -> None:
        for socket, _ in self._poller.poll(max(0, math.ceil(1000 * timeout_s))):
            link, channel = self._ends[socket]
            while (reply := link.arrived()) is not None:
                channel.receive(reply, time.monotonic())
        for _, channel in list(self._ends.values()):
            channel.probe_if_due(time.monotonic())
