"""What a launcher tells each process that it starts, through a pipe that only that process inherits."""

from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.trainer.setup import Setup
from paceline.transport import keys
from paceline.transport.addresses import is_loopback
from paceline.transport.message import Message

PROGRAM = "paceline.cluster.roles"  # which reads a launch config
LIBRARY_PROGRAM = "paceline.library.roles"  # the same, in a library's cluster
LIBRARY_TOKEN_PREFIX = "library-"  # Tells the address of a library's cluster from that of a training job.


@dataclass(frozen=True)
class LaunchConfig:
    token: str
    secret: str | None  # for encryption
    coordinator: str  # the endpoint at which to reach it
    listen: str
    advertise: str  # HOST[:PORT], or empty for the address that is bound
    folder: str
    typed: dict[str, Any]  # the settings as this process's command gave them
    spread: bool = False  # Whether the job's processes have launchers of their own, and perhaps other files.
    local_rank: int = 0
    local_workers: int = 1
    cores: int = 0  # Those that a scheduler has set aside for this process, if it has said.
    fixed_ranks: bool = False  # Each rank is started once, so one that fails to join will never come.
    guest: bool = False  # It joins a running job, and takes the slot and the settings that it is given.
    life: int = 0  # The number of earlier processes in its slot.
    replaces: str = ""  # The lost process of another launcher whose place it takes, as PID@HOST.
    restarts: int = 0  # for a coordinator: those that the job has used
    serialised_job: bytes = field(default=b"", repr=False)  # a job that is not in a file
    setup: Setup | None = None  # for the coordinator

    def to_message(self) -> Message:
        setup = self.setup.to_message() if self.setup else Message("setup")
        plain = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "serialised_job"}
        arrays = {**setup.arrays, "serialised_job": np.frombuffer(self.serialised_job, np.uint8)}
        return Message("launch_config", plain | {"setup": setup.fields}, arrays)

    @classmethod
    def from_message(cls, message: Message) -> "LaunchConfig":
        setup = Message("setup", message.get("setup", dict), message.arrays)
        given = {
            "setup": Setup.from_message(setup) if setup.fields else None,
            "serialised_job": message.arrays["serialised_job"].tobytes(),
        }
        plain: dict[str, Any] = {**message.fields, **given}
        return cls(**plain)


def secret_for(hosts: list[str], key_file: str | None) -> str | None:
    """Return the keys' secret, if there are keys. Off loopback there must be."""
    secret = keys.find(key_file)
    if secret is None and (open_hosts := [host for host in hosts if not is_loopback(host)]):
        raise InputError(
            f"{open_hosts[0]} is not loopback, so traffic must be encrypted. Run `paceline keys new`, and copy the "
            f"file to every machine: to {keys.default_path()}, or where --keys or PACELINE_KEYS names it."
        )
    return secret
