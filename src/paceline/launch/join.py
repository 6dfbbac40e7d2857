"""Adding a member to a job that is running, or a server to a library's cluster."""

import fcntl
import os
from pathlib import Path
from typing import Any

from paceline.cluster.launch_config import LIBRARY_PROGRAM, LIBRARY_TOKEN_PREFIX, PROGRAM, LaunchConfig, secret_for
from paceline.errors import InputError
from paceline.launch.follower import follow
from paceline.launch.private_folder import PrivateFolder
from paceline.trainer.folder import RunFolder
from paceline.trainer.trainer import Observer
from paceline.transport import keys
from paceline.transport.addresses import EVERYWHERE, Address, facing

_ANSWER_SECONDS = 60.0


def join(target: str, role: str, typed: dict[str, Any], observe: Observer) -> dict[str, Any]:
    """Work for the job of a run's folder, or at an address, until it ends. Return its summary."""
    run = Path(target) if "://" not in target and (os.path.exists(target) or ":" not in target) else None
    endpoint, _, token = (target if run is None else _ticket_in(RunFolder(run))).partition("#")
    program = LIBRARY_PROGRAM if token.startswith(LIBRARY_TOKEN_PREFIX) else PROGRAM
    if program == LIBRARY_PROGRAM and role != "server":
        raise InputError(f"That is the address of a library's cluster, which has no {role}s. Add --role server.")
    typed = {"start_timeout": _ANSWER_SECONDS} | typed
    with PrivateFolder.create() as private:
        if endpoint.startswith("ipc://"):
            secret, listen, advertise = None, private.address(role, 0), ""
            token, typed = token or _token_beside(endpoint), {"threads": 1} | typed
        else:
            coordinator, own = Address.parse(endpoint), Address.parse(typed.get("listen"))
            secret, host = secret_for([coordinator.host], typed.get("keys")), facing(coordinator.host)
            endpoint, token = coordinator.endpoint, token or keys.token_at(coordinator.port, secret)
            advertised = Address.parse(typed.get("advertise")).over(
                Address(host if own.host in ("", EVERYWHERE) else own.host)
            )
            listen, advertise = own.over(Address(host)).endpoint, f"{advertised.host}:{advertised.port}"
        folder = str((run or private.path).absolute())
        launch_config = LaunchConfig(token, secret, endpoint, listen, advertise, folder, typed, spread=True, guest=True)
        return follow((role, 0), launch_config, private, observe, program=program)


def _ticket_in(folder: RunFolder) -> str:
    try:
        ticket, descriptor = folder.ticket.read_text().strip(), os.open(folder.path, os.O_RDONLY)
    except OSError:
        pass
    else:
        try:  # A killed launcher leaves its ticket behind, but its lock is released.
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError:
            return ticket
        finally:
            os.close(descriptor)
    raise InputError(
        f"No cluster of yours is running in {folder.path}. Name the --out of a job that has --workers or --servers, "
        "or its coordinator's address."
    )


def _token_beside(endpoint: str) -> str:
    try:
        return PrivateFolder(Path(endpoint.removeprefix("ipc://")).parent).token
    except OSError:
        raise InputError(f"No job of yours is running at {endpoint}. Check the address.") from None
