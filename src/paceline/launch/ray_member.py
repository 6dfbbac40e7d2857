"""The Ray actor that launches one member on its node. When the actor is killed, the member is too."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from paceline.cluster.admission import Member
from paceline.cluster.launch_config import LaunchConfig, secret_for
from paceline.cluster.process import ProcessInfo, described
from paceline.errors import InputError
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import ChildSpec, ProcessPool, after_a_loss
from paceline.trainer.folder import RunFolder
from paceline.transport import keys
from paceline.transport.addresses import Address, facing, is_loopback
from paceline.transport.sockets import IDLE_SECONDS

Failure = tuple[str, dict[str, Any], str]  # "error" or "loss", its details, and a remedy


class RayMember:
    def __init__(self) -> None:
        self._life: Iterator[str] = iter(())
        self._failure: Failure | None = None

    def start(self, member: Member, launch_config: LaunchConfig, program: str, paths: list[str]) -> str | None:
        """Return the process's PID@HOST once it has joined the job, or None if it has ended without that."""
        sys.path.extend(path for path in paths if path not in sys.path and os.path.exists(path))
        self._life = self._run(member, launch_config, program)
        return next(self._life, None)

    def watch(self) -> Failure | None:
        """Wait until the process has ended, and return how it failed, if it did."""
        for _ in self._life:
            pass
        return self._failure

    def _run(self, member: Member, launch_config: LaunchConfig, program: str) -> Iterator[str]:
        try:
            launch_config = _on_this_node(launch_config)
        except InputError as error:
            self._failure = "error", described(error), ""
            return
        log = RunFolder(launch_config.folder).log_file(*member)
        log.parent.mkdir(parents=True, exist_ok=True)
        with PrivateFolder.create() as private, closing(ProcessPool()) as children:
            place = ProcessInfo(*member, program, str(private.path))
            children.start([ChildSpec(place, log, launch_config.to_message())])
            while True:  # The member enforces the deadlines.
                for child, kind, details in children.news(IDLE_SECONDS) or ():
                    if kind == "ready":
                        yield f"{child.pid}@{socket.gethostname()}"
                    if kind in ("error", "loss") and not details.get("relayed"):
                        self._failure = kind, details, after_a_loss(log)
                    if kind in ("done", "error", "loss", "released", "replaced"):
                        return


def _on_this_node(launch_config: LaunchConfig) -> LaunchConfig:
    coordinator = Address.parse(launch_config.coordinator)
    if not is_loopback(coordinator.host):
        own = Address(facing(coordinator.host), Address.parse(launch_config.listen).port)
        launch_config = replace(launch_config, listen=own.endpoint, advertise="")
    if launch_config.secret is None:
        return launch_config
    if (secret := secret_for([coordinator.host], launch_config.typed.get("keys"))) is None:
        raise InputError(f"This Ray node lacks the coordinator's key file. Copy it to {keys.default_path()}.")
    return replace(launch_config, secret=secret)
