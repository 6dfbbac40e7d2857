"""A guest is a server that `paceline cluster join` adds to a library's cluster, usually from another machine.

The coordinator cannot kill a guest that it has given up on. So a guest answers clients only while it holds a lease,
and the coordinator replaces a silent guest only once that lease has run out. Otherwise a guest that was cut off from
the coordinator could go on answering pulls with old values.
"""

import os
import signal
import threading
import time

import zmq

from paceline import __version__
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import described
from paceline.errors import InputError, PacelineError
from paceline.trainer.folder import this_process
from paceline.trainer.trainer import Observer
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Network, PeerTimeout

GUEST_PID = 0  # Stands for a guest's process id, which means nothing on the coordinator's machine.

_RENEW_SECONDS = 0.25
_GRACE_SECONDS = 20.0  # How long a guest waits for the coordinator after its lease has run out.


class Lease:
    """A guest's link to the coordinator, renewed on a thread. That thread ends the process when the guest is out."""

    def __init__(self, network: Network, config: LaunchConfig, address: str, tell: Observer) -> None:
        self._config, self._address, self._tell = config, address, tell
        self._link = Link(network, config.coordinator, "the coordinator", watched=True)
        self._ends_at, self._leaving = 0.0, False
        admitted = self._apply()
        signal.signal(signal.SIGTERM, self._ask_to_leave)
        threading.Thread(target=self._hold, args=(admitted,), name="lease", daemon=True).start()

    def is_valid(self) -> bool:
        return time.monotonic() < self._ends_at

    def _ask_to_leave(self, *_: object) -> None:
        self._leaving = True

    def _apply(self) -> Message:
        timeout_s = self._config.typed["start_timeout"]
        self._link.send(Message("apply", this_process("server", 0, self._address) | {"version": __version__}))
        try:
            admitted = self._link.receive(timeout_s)
        except PeerTimeout:
            raise PeerTimeout(
                f"No answer from the coordinator at {self._config.coordinator} for {timeout_s:g} seconds. Check that "
                "its cluster is running, that the port is open, and that both machines have the same key file."
            ) from None
        except PacelineError as refusal:
            raise InputError(str(refusal)) from None
        while self._link.events.poll(0):  # From here on, any event means that the connection has closed.
            self._link.events.recv_multipart()
        return admitted

    def _hold(self, admitted: Message) -> None:
        try:
            self._renew_until_released(admitted.get("index", int), admitted.get("lease_s", float))
            self._tell("released", {})
            os._exit(0)
        except Exception as error:
            self._tell("error", described(error))
            os._exit(1)

    def _renew_until_released(self, index: int, lease_s: float) -> None:
        has_served = False
        while True:
            asked_at = time.monotonic()
            self._link.send(Message("renew", {"leaving": self._leaving}))
            if (
                self._link.socket
                not in zmq.select([self._link.socket, self._link.events], [], [], lease_s + _GRACE_SECONDS)[0]
            ):
                raise PacelineError(f"The cluster at {self._config.coordinator} has stopped, or cannot be reached.")
            reply = self._link.receive(0)
            if reply.kind == "dropped":
                if self._leaving:
                    return
                raise self._why_dropped(has_served)
            self._ends_at = asked_at + lease_s
            if reply.get("serving", bool) and not has_served:
                has_served = True
                self._tell("ready", {"role": "server", "index": index})
            time.sleep(_RENEW_SECONDS)

    def _why_dropped(self, has_served: bool) -> PacelineError:
        if has_served:
            return PacelineError("The coordinator lost touch with this server, and has gone on without it. Join again.")
        return PacelineError(
            f"The coordinator cannot reach this server at {self._address}. Open that port, or give --listen or "
            "--advertise."
        )
