"""ZeroMQ sockets that carry messages between holders of one token. Every wait has a deadline."""

import errno
import hashlib
import logging
import math
import secrets
import time
from collections.abc import Sequence
from typing import Any

import zmq
from zmq.utils import z85

from paceline.errors import PacelineError
from paceline.transport import keys
from paceline.transport.message import MAX_FRAME_BYTES, BadMessage, Message, decode, encode
from paceline.transport.shared_memory import SharedArena

QUEUE_MESSAGES = 64
_SOCKET_BUFFER_BYTES = 4 << 20
_ENCRYPTION_BYTES = 64  # which CURVE may add to a frame
_MOST_SOCKETS = 8192  # ZeroMQ's own 1,023 is short of a link to each server and worker of the largest job.
LOOK_SECONDS = 0.05  # How often a wait checks whether it has been interrupted.
IDLE_SECONDS = 60.0  # An idle member only wakes to wait again: the coordinator holds the deadlines.
_USER = "paceline"
_SHARES = b"+"  # Starts the identity of a link whose process has the arena.
_MORE, _NOW = int(zmq.SNDMORE), int(zmq.DONTWAIT)

log = logging.getLogger(__name__)


class PeerTimeout(PacelineError, TimeoutError):
    """A peer did not answer in time. `reason` is what the peer said it was waiting for, if it said."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason


class ConnectionLost(PacelineError):
    """A connection between members has failed. A regroup may repair it."""


class GenerationChanged(BaseException):
    """The job has moved on to a new generation. Not an Exception, so that it passes through a user's code."""


class JobEnded(GenerationChanged):
    """The job has ended for a member whose process goes on. `kind` is "done", "error", "released" or "replaced"."""

    def __init__(self, kind: str, details: dict[str, Any]) -> None:
        super().__init__(kind)
        self.kind, self.details = kind, details


class Network:
    """One process's sockets. Closing it closes them all. Its `arena` is used with the peers that share it."""

    def __init__(
        self,
        token: str,
        timeout_s: float,
        arena: SharedArena | None = None,
        secret: str | None = None,
        server_key: str | None = None,
    ) -> None:
        """With a `secret`, traffic is encrypted, and only others who have it can complete a handshake.

        Links trust the listener that has their own key or, for sites that must not have that, this public `server_key`.
        """
        self.server_key = server_key
        self.private_key = z85.encode(keys.derived(secret, "curve")) if secret else None
        self.token, self.timeout_s, self.arena = token.encode(), timeout_s, arena
        self.context = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, _MOST_SOCKETS)
        self._authenticator: Any = None
        self.generation = 0  # Any thread may raise it, which interrupts the waits of earlier generations.
        self.ending: JobEnded | None = None  # Any thread may set it, which interrupts the waits of all generations.

    def check(self, generation: int | None) -> None:
        if self.ending is not None:
            raise self.ending
        if generation is not None and generation < self.generation:
            raise GenerationChanged

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def needs_password(self, address: str) -> bool:
        """Any user can reach a port on loopback. With no keys, the token keeps strangers out of the handshake."""
        return address.startswith("tcp:") and not self.private_key

    def password(self) -> str:
        return hashlib.sha256(self.token).hexdigest()

    def check_passwords(self) -> None:
        from zmq.auth.thread import ThreadAuthenticator  # It imports asyncio, which most processes never need.

        if self._authenticator is None:
            self._authenticator = ThreadAuthenticator(self.context)
            self._authenticator.configure_plain(passwords={_USER: self.password()})
            self._authenticator.start()

    def close(self) -> None:
        if self._authenticator is not None:
            self._authenticator.stop()
        self.context.destroy(linger=0)


class _Endpoint:
    def __init__(self, network: Network, kind: int, generation: int | None = None, encrypted: bool = True) -> None:
        self.network, self.generation = network, generation
        try:
            self.socket: zmq.Socket[bytes] = network.context.socket(kind)
        except zmq.ZMQError as error:
            if error.errno != errno.EMFILE:
                raise
            raise PacelineError("This process has too many files and sockets open. Raise `ulimit -n`.") from None
        self.socket.sndhwm = self.socket.rcvhwm = QUEUE_MESSAGES
        self.socket.sndbuf = self.socket.rcvbuf = _SOCKET_BUFFER_BYTES
        self.socket.sndtimeo = _milliseconds(LOOK_SECONDS)
        self.socket.maxmsgsize = MAX_FRAME_BYTES + _ENCRYPTION_BYTES
        self.socket.linger = 0
        self._patience_ms = -1
        # The kernel notices a machine that has vanished, and never mistakes a busy process for one.
        self.socket.tcp_keepalive, self.socket.tcp_keepalive_idle, self.socket.tcp_keepalive_intvl = 1, 30, 10
        if network.private_key and encrypted:
            # Both ends have the one key pair. Its public half is never sent in the clear, so it is a secret too:
            # with no ZAP handler, a listener completes the handshake with whoever knows it.
            self.socket.curve_secretkey = network.private_key
            if kind == zmq.ROUTER:
                self.socket.curve_server = True
            else:
                self.socket.curve_publickey = own = zmq.curve_public(network.private_key)
                self.socket.curve_serverkey = network.server_key.encode() if network.server_key else own

    def close(self) -> None:
        self.socket.close()

    def _write(self, envelope: list[bytes], message: Message, arena: SharedArena | None, to: str) -> None:
        frames = envelope + encode(message, self.network.token, arena)
        for _ in range(math.ceil(self.network.timeout_s / LOOK_SECONDS)):
            if self._sent(frames, 0):
                return
            self.network.check(self.generation)
        raise silence([to], self.network.timeout_s)

    def _sent(self, frames: list[Any], flags: int) -> bool:
        try:
            for frame in frames[:-1]:
                self.socket.send(frame, flags | _MORE, copy=False)
            self.socket.send(frames[-1], flags, copy=False)
        except zmq.Again:
            return False
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:  # A peer that has gone needs no answer.
                raise
        return True

    def _read(self, timeout_s: float) -> list[zmq.Frame] | None:
        if self.generation is None:
            return self._read_once(timeout_s)
        for _ in range(max(1, math.ceil(timeout_s / LOOK_SECONDS))):
            self.network.check(self.generation)
            if frames := self._read_once(min(timeout_s, LOOK_SECONDS)):
                return frames
        return None

    def _read_once(self, timeout_s: float) -> list[zmq.Frame] | None:
        # A socket's own timeout costs far less than a poll before each read.
        if (patience_ms := _milliseconds(timeout_s)) != self._patience_ms:
            self.socket.rcvtimeo = self._patience_ms = patience_ms
        try:
            frames = [self.socket.recv(copy=False)]
        except zmq.Again:
            return None
        while frames[-1].more:
            frames.append(self.socket.recv(copy=False))
        return frames


class Link(_Endpoint):
    """A connection to one listener, whose `name` appears in errors. With a `generation`, it serves only that one."""

    def __init__(
        self,
        network: Network,
        address: str,
        name: str,
        generation: int | None = None,
        options: dict[int, Any] | None = None,
        watched: bool = False,
        encrypted: bool = True,
    ) -> None:
        super().__init__(network, zmq.DEALER, generation, encrypted)
        self.name, self.identity = name, (_SHARES if network.arena else b"-") + secrets.token_hex(8).encode()
        self.arena = network.arena if network.arena and network.arena.is_shared_at(address) else None
        # Local processes start together, and the first to call would otherwise wait a fifth of a second to try again.
        eager: dict[int, Any] = (
            {zmq.RECONNECT_IVL: 10, zmq.RECONNECT_IVL_MAX: 100} if address.startswith("ipc:") else {}
        )
        for option, value in {zmq.ROUTING_ID: self.identity, **eager, **(options or {})}.items():
            self.socket.set(option, value)
        if network.needs_password(address):
            self.socket.plain_username, self.socket.plain_password = _USER.encode(), network.password().encode()
        if watched:
            self.events = self.socket.get_monitor_socket(zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED)
        try:
            self.socket.connect(address)
        except zmq.ZMQError as error:
            raise PacelineError(f"Cannot connect to {name}: {error}.") from None

    def send(self, message: Message) -> None:
        self._write([], message, self.arena, self.name)

    def offer(self, message: Message) -> bool:
        """Send without waiting. Return False if the queue is full."""
        return self._sent(encode(message, self.network.token, self.arena), _NOW)

    def arrived(self) -> Message | None:
        """Return a message that is already here, refusals too."""
        frames = self._read(0)
        return None if frames is None else decode(frames, self.network.token, self.network.arena)

    def receive(self, timeout_s: float | None = None) -> Message:
        """Return the next message. Silence and a refusal are raised as errors."""
        timeout_s = self.network.timeout_s if timeout_s is None else timeout_s
        if (frames := self._read(timeout_s)) is None:
            raise silence([self.name], timeout_s)
        message = decode(frames, self.network.token, self.network.arena)
        if message.kind == "refused":
            raise PacelineError(f"{self.name} refused: {message.get('reason', str)}")
        return message


def next_messages(links: Sequence[Link]) -> list[Message]:
    """Wait for any of these links, which serve one generation, and return a message from each that has one."""
    network, sockets = links[0].network, [(link.socket, zmq.POLLIN) for link in links]
    for _ in range(math.ceil(network.timeout_s / LOOK_SECONDS)):
        network.check(links[0].generation)
        if ready := dict(zmq.zmq_poll(sockets, _milliseconds(LOOK_SECONDS))):
            return [link.receive() for link in links if link.socket in ready]
    raise silence([link.name for link in links], network.timeout_s)


class Listener(_Endpoint):
    """An address that many links reach."""

    def __init__(self, network: Network, address: str, setting: str = "--listen") -> None:
        super().__init__(network, zmq.ROUTER)
        self.socket.router_mandatory = True  # A full queue makes the sender wait, and loses nothing.
        self.socket.router_handover = True  # A link that comes back replaces its own broken connection.
        if network.needs_password(address):
            network.check_passwords()
            self.socket.plain_server = True
        try:
            self.socket.bind(address)
        except zmq.ZMQError as error:
            raise PacelineError(
                f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. Change {setting}."
            ) from None
        self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def also_listen_privately(self, address: str) -> None:
        """Admit links that are not encrypted at a socket in the job's private folder. They still need the token."""
        if self.network.private_key:
            self.socket.curve_server = False  # Each address keeps the options that it was bound with.
        self.socket.bind(address)

    def receive(self, timeout_s: float) -> tuple[bytes, Message] | None:
        """Return a sender and its message, or None at the deadline. Malformed or unauthorised ones are dropped."""
        deadline = time.monotonic() + timeout_s
        while frames := self._read(timeout_s):
            try:
                return frames[0].bytes, decode(frames[1:], self.network.token, self.network.arena)
            except BadMessage as error:
                log.warning("Dropped a message. %s", error)
            if (timeout_s := deadline - time.monotonic()) <= 0:
                break
        return None

    def send(self, peer: bytes, message: Message) -> None:
        self._write([peer], message, self._arena_for(peer), "a peer")

    def reaches(self, peer: bytes) -> bool:
        """Return whether a peer is still connected. It gets a message "ping", which it must pass over."""
        try:
            self.socket.send_multipart([peer, *encode(Message("ping"), self.network.token)], _NOW)
        except zmq.ZMQError as error:
            return error.errno != zmq.EHOSTUNREACH
        return True

    def offer(self, peer: bytes, message: Message) -> bool:
        """Send without waiting. Return False if the peer's queue is full."""
        return self._sent([peer, *encode(message, self.network.token, self._arena_for(peer))], _NOW)

    def _arena_for(self, peer: bytes) -> SharedArena | None:
        return self.network.arena if peer.startswith(_SHARES) else None


def silence(names: Sequence[str], timeout_s: float, setting: str = "timeout") -> PeerTimeout:
    return PeerTimeout(
        f"No answer from {', '.join(names)} for {timeout_s:g} seconds. "
        f"If that is slow and not stuck, allow more with --set {setting}=SECONDS."
    )


def refusal(reason: object) -> Message:
    return Message("refused", {"reason": str(reason)})


def _milliseconds(seconds: float) -> int:
    return max(0, math.ceil(seconds * 1000))
