"""Where each of a job's processes listens, and how it finds and trusts the coordinator."""

import socket
from dataclasses import dataclass, replace
from typing import Any

from paceline.cluster.admission import Member
from paceline.cluster.launch_config import LaunchConfig, secret_for
from paceline.errors import InputError
from paceline.launch.environment import SlotInfo
from paceline.launch.private_folder import PrivateFolder
from paceline.transport import keys
from paceline.transport.addresses import EVERYWHERE, LOOPBACK, Address, facing, is_loopback

COORDINATOR = "coordinator", 0


@dataclass(frozen=True)
class Rendezvous:
    """`address` is the coordinator's, or None if the job uses Unix sockets. `typed` holds the user's settings."""

    typed: dict[str, Any]
    address: Address | None = None
    own: Address = Address("")  # noqa: RUF009
    slot: SlotInfo | None = None
    secret: str | None = None

    @classmethod
    def of(cls, typed: dict[str, Any], slot: SlotInfo | None = None, host: str = "") -> "Rendezvous":
        """`host` is this machine's address, for a launcher that must use TCP."""
        listen, advertise = Address.parse(typed.get("listen")), Address.parse(typed.get("advertise"))
        if slot is not None:
            coordinator = slot.coordinator
            own = Address(slot.own.host or facing(coordinator.host), slot.own.port)
        elif host or typed.keys() & {"listen", "advertise", "coordinator"}:
            if listen.host == EVERYWHERE and not advertise.host and not host:
                raise InputError(f"--listen {EVERYWHERE} does not say where to be reached. Add --advertise HOST.")
            bound = Address("" if listen.host == EVERYWHERE else listen.host, listen.port)
            given = Address.parse(typed.get("coordinator"))
            coordinator = given.over(advertise).over(bound).over(Address(host or LOOPBACK))
            own = Address(coordinator.host)
        else:
            return cls(typed)
        hosts = [each for each in (coordinator.host, listen.host or own.host, advertise.host) if each]
        secret = secret_for(hosts, typed.get("keys"))
        port = coordinator.port or _free_port(listen.host or coordinator.host)
        return cls(typed, Address(coordinator.host, port), own, slot, secret)

    @property
    def is_open(self) -> bool:
        """Whether traffic leaves this machine's loopback."""
        return self.address is not None and not is_loopback(self.address.host)

    def launch_config(self, member: Member, offset: int, private: PrivateFolder, folder: str) -> LaunchConfig:
        """`offset` is added to the ports that were given, so that each process has its own."""
        if self.address is None:
            return LaunchConfig(
                private.token, None, private.address(*COORDINATOR), private.address(*member), "", folder, self.typed
            )
        token = private.token if self.slot is None else keys.token_at(self.address.port, self.secret)
        listen, advertise = (Address.parse(self.typed.get(name)) for name in ("listen", "advertise"))
        assigned = self.slot is not None and member == (self.slot.role, self.slot.index)
        if member == COORDINATOR:
            port = self.address.port if self.slot or "coordinator" in self.typed else listen.port or self.address.port
            listen, advertise = Address(listen.host or self.address.host, port), self.address
        else:
            own = self.own if assigned else Address(self.own.host)
            listen, advertise = listen.shifted(offset).over(own), advertise.shifted(offset)
            advertise = advertise.over(Address(own.host if listen.host == EVERYWHERE else listen.host))
        advertised = f"{advertise.host}:{advertise.port}"
        launch_config = LaunchConfig(
            token, self.secret, self.address.endpoint, listen.endpoint, advertised, folder, self.typed
        )
        if self.slot is None:
            return launch_config
        return replace(
            launch_config,
            spread=True,
            local_rank=self.slot.local_rank,
            local_workers=self.slot.local_processes,
            cores=self.slot.cores,
            fixed_ranks=self.slot.fixed_ranks,
        )


def _free_port(host: str) -> int:
    with socket.socket() as probe:
        try:
            probe.bind((host, 0))
        except OSError as error:
            raise InputError(
                f"Cannot listen on {host}: {error.strerror}. Give this machine's address as --listen."
            ) from None
        return int(probe.getsockname()[1])
