"""Hosts and ports: where a process listens, and what it tells the others."""

import ipaddress
import socket
from typing import NamedTuple

from paceline.errors import InputError

LOOPBACK, EVERYWHERE = "127.0.0.1", "0.0.0.0"

_LAST_PORT = 65535


class Address(NamedTuple):
    host: str
    port: int = 0  # 0: any that is free

    @classmethod
    def parse(cls, text: str | None) -> "Address":
        """Read HOST, HOST:PORT or :PORT, with or without tcp://. What is left out is empty."""
        host, _, port = (text or "").strip().removeprefix("tcp://").removesuffix(":*").partition(":")
        if port and not (port.isdecimal() and int(port) <= _LAST_PORT):
            raise InputError(f"{text!r} is not an IPv4 host or a name, with a port from 0 to 65535 after a colon.")
        return cls(host, int(port or 0))

    def over(self, default: "Address") -> "Address":
        return Address(self.host or default.host, self.port or default.port)

    def shifted(self, offset: int) -> "Address":
        """Processes that share a machine and a command take consecutive ports."""
        if self.port and self.port + offset > _LAST_PORT:  # ZeroMQ would wrap round to another port, without a word.
            raise InputError(f"The job also needs the port {offset} after {self.port}, and there is none. Lower it.")
        return Address(self.host, self.port and self.port + offset)

    @property
    def endpoint(self) -> str:
        return f"tcp://{resolved(self.host)}:{self.port or '*'}"


def resolved(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError):
        raise InputError(f"The host {host!r} has no IPv4 address. Check it, or give a number.") from None


def is_number(host: str) -> bool:
    return host.replace(".", "").isdecimal()


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(resolved(host)).is_loopback


def facing(host: str) -> str:
    """Return this machine's address on its route to a host. Its name may well resolve to loopback instead."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((resolved(host), 9))  # Only chooses the route: nothing is sent.
        except OSError as error:
            raise InputError(f"There is no route to {host} ({error.strerror}). Check the address.") from None
        return str(probe.getsockname()[0])


def advertised(bound: str, advertise: Address) -> str:
    """Return the endpoint at which others reach a listener."""
    return bound if bound.startswith("ipc:") else advertise.over(Address.parse(bound)).endpoint
