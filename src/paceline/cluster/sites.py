"""Where each of a job's processes listens, and how it finds and trusts the coordinator."""

import socket
from dataclasses import dataclass, replace
from typing import Any

from paceline.cluster.briefing import Briefing, secret_for
from paceline.cluster.environment import Seat
from paceline.cluster.private import PrivateFolder
from paceline.errors import InputError
from paceline.wire import keys
from paceline.wire.addresses import EVERYWHERE, LOOPBACK, Address, facing, is_loopback

Member = tuple[str, int]
COORDINATOR = "coordinator", 0


@dataclass(frozen=True)
class Site:
    """What one launcher knows about the network. With no `meeting`, the job uses its private folder's sockets."""

    typed: dict[str, Any]
    meeting: Address | None = None
    own: Address = Address("")  # noqa: RUF009
    seat: Seat | None = None
    secret: str | None = None

    @classmethod
    def of(cls, typed: dict[str, Any], seat: Seat | None = None, host: str = "") -> "Site":
        """`host` is this machine's address for a launcher that must use the network."""
        listen, advertise = Address.parse(typed.get("listen")), Address.parse(typed.get("advertise"))
        if seat is not None:
            meeting = seat.coordinator
            own = Address(seat.own.host or facing(meeting.host), seat.own.port)
        elif host or typed.keys() & {"listen", "advertise", "coordinator"}:
            if listen.host == EVERYWHERE and not advertise.host and not host:
                raise InputError(f"--listen {EVERYWHERE} does not say where to be reached. Add --advertise HOST.")
            bound = Address("" if listen.host == EVERYWHERE else listen.host, listen.port)
            meeting = (
                Address.parse(typed.get("coordinator")).over(advertise).over(bound).over(Address(host or LOOPBACK))
            )
            own = Address(meeting.host)
        else:
            return cls(typed)
        hosts = [each for each in (meeting.host, listen.host or own.host, advertise.host) if each]
        secret = secret_for(hosts, typed.get("keys"))
        port = meeting.port or _free_port(listen.host or meeting.host)
        return cls(typed, Address(meeting.host, port), own, seat, secret)

    @property
    def is_open(self) -> bool:
        """Whether traffic leaves this machine's loopback."""
        return self.meeting is not None and not is_loopback(self.meeting.host)

    def briefing(self, member: Member, offset: int, private: PrivateFolder, folder: str) -> Briefing:
        """`offset` is added to the ports that were given, so that each process has its own."""
        if self.meeting is None:
            return Briefing(
                private.token, None, private.address(*COORDINATOR), private.address(*member), "", folder, self.typed
            )
        token = private.token if self.seat is None else keys.token_at(self.meeting.port, self.secret)
        listen, advertise = (Address.parse(self.typed.get(name)) for name in ("listen", "advertise"))
        seated = self.seat is not None and member == (self.seat.role, self.seat.index)
        if member == COORDINATOR:
            port = self.meeting.port if self.seat or "coordinator" in self.typed else listen.port or self.meeting.port
            listen, advertise = Address(listen.host or self.meeting.host, port), self.meeting
        else:
            own = self.own if seated else Address(self.own.host)
            listen, advertise = listen.shifted(offset).over(own), advertise.shifted(offset)
            advertise = advertise.over(Address(own.host if listen.host == EVERYWHERE else listen.host))
        told = f"{advertise.host}:{advertise.port}"
        briefing = Briefing(token, self.secret, self.meeting.endpoint, listen.endpoint, told, folder, self.typed)
        if self.seat is None:
            return briefing
        return replace(briefing, spread=True, local_rank=self.seat.local_rank, local_workers=self.seat.local_processes)


def _free_port(host: str) -> int:
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        except OSError as error:
            raise InputError(
                f"Cannot listen on {host}: {error.strerror}. Give this machine's address as --listen."
            ) from None
        return int(probe.getsockname()[1])
