"""Waiting for the coordinator's name. A pod's name resolves only once it runs, and for a while to the pod before it."""

import socket
import time
from collections.abc import Callable

from paceline.errors import InputError, PacelineError
from paceline.transport.addresses import Address, resolved

_AGAIN_SECONDS, _CONNECT_SECONDS, _NOTICE_SECONDS = 0.5, 2.0, 10.0


def await_any_address(host: str, timeout_s: float, notify: Callable[[str], None]) -> str:
    return _await(host, lambda _: None, timeout_s, notify)


def await_own_address(host: str, timeout_s: float, notify: Callable[[str], None]) -> str:
    """Return the host's address, once that is one of this machine's."""

    def objection(address: str) -> str | None:
        with socket.socket() as probe:
            try:
                probe.bind((address, 0))
            except OSError:
                return f"its address {address} is not this machine's"
        return None

    return _await(host, objection, timeout_s, notify)


def await_listener(at: Address, timeout_s: float, notify: Callable[[str], None]) -> str:
    """Return the host's address, once something listens there."""

    def objection(address: str) -> str | None:
        try:
            socket.create_connection((address, at.port), _CONNECT_SECONDS).close()
        except OSError:
            return f"no coordinator listens at {address}:{at.port}"
        return None

    return _await(at.host, objection, timeout_s, notify)


def _await(host: str, objection: Callable[[str], str | None], timeout_s: float, notify: Callable[[str], None]) -> str:
    deadline, notice_at = time.monotonic() + timeout_s, 0.0
    while True:
        try:
            why = objection(address := resolved(host))
        except InputError:
            why = "the name has no IPv4 address"
        if why is None:
            return address
        if time.monotonic() >= deadline:
            # Not an InputError: the same command may pass later, so a scheduler should try it again.
            raise PacelineError(
                f"Gave up on {host} after {timeout_s:g} seconds: {why}. Check the name, and that rank 0 or the first "
                "server is running there; or allow more with --set start_timeout=SECONDS."
            )
        if time.monotonic() >= notice_at:
            notice_at = time.monotonic() + _NOTICE_SECONDS
            notify(f"Waiting for {host}: {why}.")
        time.sleep(_AGAIN_SECONDS)
