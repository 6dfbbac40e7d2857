"""Noticing that the coordinator's machine has vanished. It then closes no connection, so its members would wait."""

import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline.cluster.launch_config import LaunchConfig
from paceline.errors import PacelineError
from paceline.transport.sockets import Link, Network

_BEAT_MILLISECONDS = 500
_RETURN_SECONDS = 20.0  # beyond the heartbeat timeout, for a link that comes back or a new coordinator


class CoordinatorWatch:
    def __init__(self, launch_config: LaunchConfig, heartbeat_timeout_s: float) -> None:
        self._address, self._timeout_s = launch_config.coordinator, heartbeat_timeout_s
        self._network = Network(launch_config.token, heartbeat_timeout_s, secret=launch_config.secret)
        # That machine's kernel acknowledges the beats, so a coordinator that is only busy or frozen passes.
        beats: dict[int, int] = {zmq.HEARTBEAT_IVL: _BEAT_MILLISECONDS, zmq.HEARTBEAT_TIMEOUT: 0}
        options = beats | {zmq.TCP_MAXRT: int(1000 * heartbeat_timeout_s)}
        self._link = Link(self._network, self._address, "the coordinator", options=options, watched=True)
        self._lost_at: float | None = time.monotonic()

    def check(self, stopping: bool) -> None:
        """Raise if the coordinator has been out of reach for too long. A command that is `stopping` waits less."""
        while self._link.events.poll(0):
            is_back = recv_monitor_message(self._link.events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED
            self._lost_at = None if is_back else self._lost_at or time.monotonic()
        patience_s = self._timeout_s + _RETURN_SECONDS * (not stopping)
        if self._lost_at is not None and time.monotonic() > self._lost_at + patience_s:
            raise PacelineError(
                f"The coordinator at {self._address} cannot be reached: it has ended, or its machine or the network "
                "is down. Start the job again with --resume, or have its scheduler do that."
            )

    def close(self) -> None:
        self._network.close()
