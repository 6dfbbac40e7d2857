"""Running the application under uvicorn, on a socket that is open to others only with a token."""

import ipaddress
import socket
from collections.abc import Callable, Sequence
from functools import partial

import uvicorn

from paceline.errors import InputError
from paceline.mirrors import mirrored
from paceline.serving.app import MAX_WAITING_REQUESTS, App
from paceline.serving.prometheus import ServerMetrics
from paceline.serving.watching import ServedModel, Watcher
from paceline.storage import Location

_MAX_CONNECTIONS = 4 * MAX_WAITING_REQUESTS
# Longer than load balancers keep an idle connection, or they would send requests into one that is closing.
_IDLE_SECONDS = 75
_LAST_REQUESTS_SECONDS = 10


def bound(host: str, port: int, has_token: bool) -> socket.socket:
    try:
        family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))  # IPv4 first
    except (OSError, UnicodeError):
        raise InputError(f"--host {host!r} has no address. Check it, or give a number.") from None
    if not has_token and not ipaddress.ip_address(address[0]).is_loopback:
        raise InputError(
            f"--host {host} can be reached from other machines, so it needs a token. Put one in PACELINE_TOKEN, or in "
            "a file that --token-file names. `openssl rand -hex 32` makes one."
        )
    listener = socket.socket(family, kind, protocol)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(MAX_WAITING_REQUESTS)
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port.") from None
    return listener


def serve(
    listener: socket.socket,
    token: str | None,
    source: tuple[Location, str | None, Sequence[Location]],
    announce: Callable[[str, ServedModel], None],
) -> None:
    """Answer until a signal comes. Requests that are under way are then finished, and the signal is raised again."""
    (path, checkpoint, bases), gauges = source, ServerMetrics()
    with mirrored() as mirrors:
        refresh = partial(mirrors.of_model, path)
        watcher = Watcher(refresh(), checkpoint, [*map(mirrors.of_model, bases)], gauges, refresh)
        _answer(listener, token, watcher, gauges, announce)


def _answer(
    listener: socket.socket,
    token: str | None,
    watcher: Watcher,
    gauges: ServerMetrics,
    announce: Callable[[str, ServedModel], None],
) -> None:
    config = uvicorn.Config(
        App(watcher, gauges, token),
        interface="asgi3",
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=MAX_WAITING_REQUESTS,
        limit_concurrency=_MAX_CONNECTIONS,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_LAST_REQUESTS_SECONDS,
    )
    host, port = listener.getsockname()[:2]
    announce(f"http://{f'[{host}]' if ':' in host else host}:{port}", watcher.served)
    with watcher.watching():
        uvicorn.Server(config).run([listener])
