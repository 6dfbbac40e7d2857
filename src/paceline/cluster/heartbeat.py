"""A member's heartbeat link to the coordinator, watched on a thread of its own.

ZeroMQ's own thread sends the heartbeats, so neither a long step nor code that holds the GIL stops them. Each one tells
the coordinator's socket how long to wait for the next before it closes the connection. Any other message would cancel
that wait, so the member sends its status on a second link, and only after the first heartbeat.
"""

import math
import os
import signal
import threading
import time
from typing import Any

import zmq
from zmq.utils.monitor import recv_monitor_message

from paceline.cluster.launch_config import LaunchConfig
from paceline.config.schema import Settings
from paceline.signals import STOP_SIGNALS
from paceline.trainer.folder import this_process
from paceline.trainer.trainer import Observer
from paceline.transport.message import Message
from paceline.transport.sockets import JobEnded, Link

_GRACE_SECONDS = 2.0
_SUCCESSOR_SECONDS = 20.0  # beyond the heartbeat timeout
_LEAVING_SECONDS = 5.0
_BEAT_SECONDS = 0.1
_USUAL_HANDLERS = (signal.SIG_DFL, signal.default_int_handler)


class Heartbeat:
    def __init__(
        self,
        orders: Link,
        slot: tuple[str, int],
        settings: Settings,
        launch_config: LaunchConfig,
        tell: Observer,
        owns_process: bool = True,
    ) -> None:
        """When the job ends, so does the process. One that it does not own, a user's script, gets `JobEnded`."""
        self._owns_process, self._is_closed = owns_process, False
        self._network, self._address, self._tell = orders.network, launch_config.coordinator, tell
        self._state: dict[str, Any] = {"identity": orders.identity.decode(), "role": slot[0], "index": slot[1]}
        self._state |= {"process": this_process(*slot, None), "foreign": launch_config.spread}
        self._state |= {"details": {}, "leaving": False}
        self._patience_s = settings.heartbeat_timeout + _SUCCESSOR_SECONDS if settings.max_restarts else _GRACE_SECONDS
        beats: dict[int, Any] = {
            zmq.HEARTBEAT_IVL: int(1000 * _BEAT_SECONDS),
            zmq.HEARTBEAT_TTL: int(1000 * settings.heartbeat_timeout),
            zmq.HEARTBEAT_TIMEOUT: 0,  # The coordinator's life is its launcher's to judge.
        }
        self._link = Link(self._network, self._address, "the coordinator", options=beats, watched=True)
        self._voice = Link(self._network, self._address, "the coordinator")
        self._state["heartbeat_link"] = self._link.identity.decode()
        self._woken, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        leave_signals = [
            each for each in STOP_SIGNALS if not owns_process and signal.getsignal(each) in _USUAL_HANDLERS
        ]
        self._handlers = {number: signal.signal(number, lambda *_: None) for number in {signal.SIGTERM, *leave_signals}}
        self._earlier_wake = signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self._thread = threading.Thread(target=self._watch, name="heartbeat_link", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Give the signals back to the user's script."""
        self._is_closed = True
        os.write(self._wake, b"\0")
        self._thread.join(2 * _GRACE_SECONDS)
        self._link.socket.close(linger=int(1000 * _BEAT_SECONDS))  # The coordinator waits for the goodbye.
        signal.set_wakeup_fd(self._earlier_wake)
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        os.close(self._woken)
        os.close(self._wake)

    def update(self, **changes: Any) -> None:
        if any(self._state[name] != value for name, value in changes.items()):
            self._state = self._state | changes
            os.write(self._wake, b"\0")

    def report(self, failure: dict[str, Any]) -> None:
        """Tell the coordinator why this process is about to end."""
        link = Link(self._network, self._address, "the coordinator")
        link.offer(Message("failed", {"identity": self._state["identity"]} | failure))
        link.socket.poll(int(1000 * _GRACE_SECONDS))

    def _watch(self) -> None:
        link, lost_at, leaving = self._link, None, False
        calls, beating_at = False, math.inf
        while lost_at is None or not self._state["foreign"] or time.monotonic() < lost_at + self._patience_s:
            patience_s = min(_GRACE_SECONDS, max(0.0, beating_at - time.monotonic())) if calls else _GRACE_SECONDS
            ready = zmq.select([link.socket, link.events, self._woken], [], [], patience_s)[0]
            if self._is_closed:
                return
            if self._woken in ready:
                calls, leaving = True, not self._handlers.keys().isdisjoint(os.read(self._woken, 4096)) or leaving
                if leaving and not self._state["details"]:  # It holds nothing yet.
                    self._end("released", {})
                if leaving:  # A launcher that has lost rank 0 stops the others, and waits for them.
                    self._patience_s = min(self._patience_s, _LEAVING_SECONDS)
            if link.events in ready and recv_monitor_message(link.events)["event"] == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                lost_at, calls, beating_at = None, True, time.monotonic() + 1.3 * _BEAT_SECONDS
            elif link.events in ready:
                lost_at, beating_at = lost_at or time.monotonic(), math.inf
            while (message := link.arrived()) is not None:
                calls |= self._obey(message)
            if calls and time.monotonic() >= beating_at:
                state, calls = self._state | {"leaving": leaving, "generation": self._network.generation}, False
                self._voice.offer(Message("here", state))
        lost = f"The coordinator at {self._address} has gone. Its own output says why."
        self._end("error", {"message": lost, "exit_status": 1, "relayed": True})

    def _obey(self, message: Message) -> bool:
        """Act on a message from the coordinator. Return whether to send this member's status again."""
        if message.kind == "halt":
            self._network.generation = max(self._network.generation, message.get("generation", int))
        elif message.kind in ("released", "replaced"):
            self._end(message.kind, {})
        elif message.kind in ("done", "error"):
            self._link.offer(Message("goodbye"))
            if not self._owns_process:
                self._end(message.kind, dict(message.fields))
                return False
            # The coordinator's own launcher hears of the ending from it, and must not hear it from here first.
            self._tell(message.kind, {**message.fields, **({"relayed": True} if message.kind == "error" else {})})
            time.sleep(5 * _GRACE_SECONDS)
            os._exit(message.kind == "error")
        elif message.kind == "call again":
            time.sleep(_BEAT_SECONDS / 10)
            return True
        return False

    def _end(self, kind: str, details: dict[str, Any]) -> None:
        if not self._owns_process:
            self._network.ending = self._network.ending or JobEnded(kind, details)
            return
        self._tell(kind, details)
        os._exit(kind == "error")
