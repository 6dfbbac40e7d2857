"""Accepting connections, with a limit on their number and a deadline for whatever each is waiting for.

uvicorn has neither. It waits for headers for ever, its `limit_concurrency` closes nothing, and it does not see a
connection until the TLS handshake is over.
"""

import asyncio
import logging
import os
import resource
import socket
import ssl
import time
from collections import Counter, OrderedDict, deque
from contextlib import suppress
from enum import Enum
from functools import partial

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from paceline.serving.app import ANSWER_SECONDS, BODY_SECONDS
from paceline.serving.prometheus import ServerMetrics


class Awaited(Enum):
    """What a connection is waiting for. The value labels its metric."""

    HEADERS, BODY, ANSWER, REQUEST = "headers", "body", "answer", "idle"


DEADLINES = {
    Awaited.HEADERS: 10.0,
    Awaited.BODY: BODY_SECONDS + 2,  # The application answers 408 first, unless it has refused the request already.
    Awaited.ANSWER: ANSWER_SECONDS + 30,
    # Longer than load balancers keep an idle connection, or they would send requests into one that is closing.
    Awaited.REQUEST: 75.0,
}
MAX_CONNECTIONS, MAX_HEADER_BYTES, MAX_PIPELINED = 8192, 64 << 10, 1024
PATIENCE_SECONDS = 0.5  # A connection that has waited less than this is not closed to make room.

_SWEEP_SECONDS, _LOG_SECONDS, _LAST_IDLE_SECONDS = 0.5, 10.0, 1.0
_FULL_PAUSE_SECONDS, _BALANCING_PAUSE_SECONDS = 0.02, 0.001
_ACCEPTS_AT_ONCE, _SPARE_FILES = 16, 64
_REASONS = {
    "headers": f"their headers did not arrive within {DEADLINES[Awaited.HEADERS]:g} seconds",
    "body": f"their body did not arrive within {BODY_SECONDS:g} seconds",
    "answer": "they did not read their answers",
    "size": f"they sent over {MAX_HEADER_BYTES >> 10} KiB of headers, or {MAX_PIPELINED:,} requests without waiting",
    "tls": "their TLS handshake failed. Clients must use https://, and trust the certificate",
    "limit": "the server was at its limit of {limit:,} connections, and they had kept it waiting longest",
}
_TOO_LONG = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"

log = logging.getLogger(__name__)


def connection_limit() -> int:
    """Raise the limit on open files if need be, and keep enough of them free to load a second model."""
    kept = 2 * len(os.listdir("/proc/self/fd")) + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, MAX_CONNECTIONS + kept))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return max(1, min(MAX_CONNECTIONS, max(soft - kept, soft // 8)))


class ConnectionCounts:
    """How many connections each process of one server holds. `counts` is in memory that they share."""

    def __init__(self, counts: "memoryview | list[int]", own: int) -> None:
        self._counts, self._own = counts, own

    def note(self, count: int) -> None:
        self._counts[self._own] = count

    def is_ahead(self) -> bool:
        return self._counts[self._own] > min(self._counts)


class Acceptor:
    def __init__(
        self, listener: socket.socket, tls: ssl.SSLContext | None, gauges: ServerMetrics, counts: ConnectionCounts
    ) -> None:
        self._listener, self._tls, self._gauges, self._counts = listener, tls, gauges, counts
        self._limit, self._deadlines = connection_limit(), dict(DEADLINES)
        self._open = set["_HttpConnection"]()
        self._awaiting_client = OrderedDict["_HttpConnection", None]()  # The one that has waited longest is first.
        self._unlogged, self._logged_at = Counter[str](), dict[str, float]()

    def start(self, config: uvicorn.Config, state: ServerState) -> None:
        self._loop, self._connection = asyncio.get_running_loop(), partial(_HttpConnection, self, config, state)
        self._listener.setblocking(False)
        self._count()
        self._listen()
        self._keep_sweeping()

    def stop(self) -> None:
        """Accept no more."""
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()
        self._deadlines[Awaited.REQUEST] = _LAST_IDLE_SECONDS  # An idle TLS client never acknowledges a close.

    def moved_on(self, connection: "_HttpConnection") -> None:
        self._awaiting_client.pop(connection, None)
        if connection.awaited is not Awaited.ANSWER and connection in self._open:
            self._awaiting_client[connection] = None

    def forget(self, connection: "_HttpConnection") -> None:
        self._open.discard(connection)
        self._awaiting_client.pop(connection, None)
        self._count()

    def close(self, connection: "_HttpConnection", reason: str) -> None:
        self.forget(connection)
        connection.abort()
        self._gauges.dropped.labels(reason).inc()
        if reason in _REASONS:
            self._unlogged[reason] += 1
            self._log(time.monotonic())

    def sweep(self, now_s: float) -> None:
        for connection in [each for each in self._open if now_s - each.since > self._deadlines[each.awaited]]:
            self.close(connection, connection.awaited.value)
        self._log(now_s)

    def _keep_sweeping(self) -> None:
        self._loop.call_later(_SWEEP_SECONDS, self._keep_sweeping)
        self.sweep(time.monotonic())

    def _log(self, now_s: float) -> None:
        for reason in [each for each in self._unlogged if self._may_log(each, now_s)]:
            count, because = self._unlogged.pop(reason), _REASONS[reason].format(limit=self._limit)
            log.warning("Warning: connections were closed because %s. Count: %s.", because, f"{count:,}")

    def _may_log(self, topic: str, now_s: float) -> bool:
        if is_due := topic not in self._logged_at or now_s >= self._logged_at[topic] + _LOG_SECONDS:
            self._logged_at[topic] = now_s
        return is_due

    def _count(self) -> None:
        self._counts.note(len(self._open))
        self._gauges.connections.set(len(self._open))

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._on_readable)

    def _on_readable(self) -> None:
        # Clients keep their connections, so a process that won every race for one would do all the work.
        if self._counts.is_ahead():
            self._loop.remove_reader(self._listener.fileno())
            self._loop.call_later(_BALANCING_PAUSE_SECONDS, self._accept_late)
        else:
            self._accept()

    def _accept_late(self) -> None:
        if self._listener.fileno() >= 0:
            self._listen()
            self._accept()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            if len(self._open) >= self._limit and self._slowest() is None:
                return self._pause(f"the server is at its limit of {self._limit:,}. Add --workers, or raise ulimit -n")
            try:
                accepted, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return None
            except OSError as error:
                return self._pause(f"accepting one failed: {error.strerror}")
            if len(self._open) >= self._limit and (slowest := self._slowest()):
                self.close(slowest, "limit")
            self._open.add(connection := self._connection())
            self.moved_on(connection)
            self._count()
            connection.opening = self._loop.create_task(self._opened(connection, accepted))
            if self._counts.is_ahead():
                break
        return None

    def _slowest(self) -> "_HttpConnection | None":
        first = next(iter(self._awaiting_client), None)
        return first if first and time.monotonic() - first.since >= PATIENCE_SECONDS else None

    def _pause(self, reason: str) -> None:
        """New connections wait in the kernel's backlog meanwhile."""
        if self._may_log("pause", time.monotonic()):
            log.warning("Warning: new connections must wait, because %s.", reason)
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_FULL_PAUSE_SECONDS, self._listen)

    async def _opened(self, connection: "_HttpConnection", accepted: socket.socket) -> None:
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(lambda: connection, accepted, ssl=self._tls)
        except ssl.SSLError:
            connection.opening = None
            self.close(connection, "tls")
        except OSError:  # The client has left, as a load balancer's probe does.
            self.forget(connection)


class _HttpConnection(HttpToolsProtocol):
    """uvicorn's protocol, which also notes what it is waiting for, and since when."""

    def __init__(self, acceptor: Acceptor, config: uvicorn.Config, state: ServerState) -> None:
        super().__init__(config, state, {})
        self._acceptor, self._unanswered, self._header_bytes = acceptor, deque[RequestResponseCycle](), 0
        self._parsing, self.since = Awaited.HEADERS, time.monotonic()
        self.opening: asyncio.Task[None] | None = None

    @property
    def awaited(self) -> Awaited:
        is_reading_body = self._parsing is Awaited.BODY and len(self._unanswered) <= 1
        return Awaited.ANSWER if self._unanswered and not is_reading_body else self._parsing

    def abort(self) -> None:
        """Closing would wait for the client to read what is buffered."""
        if self.transport is not None:
            self.transport.abort()
        elif self.opening is not None:
            self.opening.cancel()

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES or len(self._unanswered) > MAX_PIPELINED:
            if not self._unanswered:
                with suppress(RuntimeError):  # uvicorn has closed it for bad syntax.
                    self.transport.write(_TOO_LONG)
            self._acceptor.close(self, "size")

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests.
            cycle.disconnected = True
            cycle.message_event.set()
        self._acceptor.forget(self)
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        if self._parsing is Awaited.REQUEST:
            self._await(Awaited.HEADERS)

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._unanswered.append(self.cycle)
        self._header_bytes = 0
        self._await(Awaited.BODY)

    def on_body(self, body: bytes) -> None:
        super().on_body(body)
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._await(Awaited.REQUEST)

    def on_response_complete(self) -> None:
        self._unanswered.popleft()
        self._await(self._parsing)
        super().on_response_complete()

    def _await(self, parsing: Awaited) -> None:
        self._parsing, self.since = parsing, time.monotonic()
        self._acceptor.moved_on(self)
