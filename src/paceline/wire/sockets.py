"""ZeroMQ sockets that carry messages between holders of one token. Every wait has a deadline."""

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import zmq

from paceline.errors import PacelineError
from paceline.wire.message import MAX_FRAME_BYTES, BadMessage, Message, decode, encode

QUEUE_MESSAGES = 64
_SOCKET_BUFFER_BYTES = 4 << 20
_LINGER_MS = 1000

log = logging.getLogger(__name__)


class Silent(PacelineError, TimeoutError):
    """A peer did not answer in time."""


class Network:
    """One process's sockets. Closing it closes them all."""

    def __init__(self, token: str, timeout_s: float) -> None:
        self.token, self.timeout_s = token.encode(), timeout_s
        self._context = zmq.Context()

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._context.destroy(_LINGER_MS)

    def socket(self, kind: int) -> "zmq.Socket[bytes]":
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.sndhwm = socket.rcvhwm = QUEUE_MESSAGES
        socket.sndbuf = socket.rcvbuf = _SOCKET_BUFFER_BYTES
        socket.sndtimeo = _milliseconds(self.timeout_s)
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.linger = 0
        return socket


class Link:
    """A connection to one listener, whose `name` appears in errors."""

    def __init__(self, network: Network, address: str, name: str) -> None:
        self._network, self.name = network, name
        self.socket = network.socket(zmq.DEALER)
        self.socket.connect(address)

    def send(self, message: Message) -> None:
        _send(self.socket, encode(message, self._network.token), self.name)

    def receive(self, timeout_s: float | None = None) -> Message:
        """Return the next message. A refusal is raised as an error."""
        first_ready([self], self._network.timeout_s if timeout_s is None else timeout_s)
        message = decode(self.socket.recv_multipart(copy=False), self._network.token)
        if message.kind == "refused":
            raise PacelineError(f"{self.name} refused: {message.get('reason', str)}")
        return message

    def has_message(self, timeout_s: float) -> bool:
        return bool(self.socket.poll(_milliseconds(timeout_s)))


class Listener:
    """An address that many links reach."""

    def __init__(self, network: Network, address: str) -> None:
        self._network = network
        self.socket = network.socket(zmq.ROUTER)
        self.socket.router_mandatory = True  # A full queue makes the sender wait, and loses nothing.
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise PacelineError(f"Cannot listen on {address}: {error}.") from None
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def receive(self, timeout_s: float) -> tuple[bytes, Message] | None:
        """Return a sender and its message, or None at the deadline. Strangers and garbage are dropped."""
        deadline = time.monotonic() + timeout_s
        while self.socket.poll(_milliseconds(deadline - time.monotonic())):
            sender, *frames = self.socket.recv_multipart(copy=False)
            try:
                return sender.bytes, decode(frames, self._network.token)
            except BadMessage as error:
                log.warning("Dropped a message. %s", error)
            if time.monotonic() >= deadline:
                break
        return None

    def send(self, peer: bytes, message: Message) -> None:
        """Answer a peer, unless it has gone."""
        try:
            _send(self.socket, [peer, *encode(message, self._network.token)], "A peer")
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise


def first_ready(links: Sequence[Link], timeout_s: float) -> Link:
    """Wait until one of the links has a message."""
    ready = zmq.zmq_poll([(link.socket, zmq.POLLIN) for link in links], _milliseconds(timeout_s))
    if not ready:
        raise silence([link.name for link in links], timeout_s)
    return next(link for link in links if link.socket is ready[0][0])


def silence(names: Sequence[str], timeout_s: float) -> Silent:
    return Silent(
        f"No answer from {', '.join(names)} for {timeout_s:g} seconds. "
        "If that is slow and not stuck, allow more with --set timeout=SECONDS."
    )


def refusal(reason: object) -> Message:
    return Message("refused", {"reason": str(reason)})


def _send(socket: "zmq.Socket[bytes]", frames: list[Any], name: str) -> None:
    try:
        for frame in frames[:-1]:
            socket.send(frame, zmq.SNDMORE, copy=False)
        socket.send(frames[-1], copy=False)
    except zmq.Again:
        raise silence([name], int(socket.sndtimeo) / 1000) from None


def _milliseconds(seconds: float) -> int:
    return max(0, math.ceil(seconds * 1000))
