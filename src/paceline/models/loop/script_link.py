"""The link between a user's script and its host: the process that runs the coordinator's launcher.

The script says that it will `enter` a loop. The host asks one script to `describe` that loop, and gets a `description`.
It then sends each script its `config`, and hears when it has `joined`, or `failed` to. Every script that has entered
is told in the end that the run has `finished`, or of its `error`.
"""

import json
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

HOST_VARIABLE = "PACELINE_HOST"  # The descriptor of the link, under `paceline run`.


class ScriptLink:
    def __init__(self, descriptor: int) -> None:
        self._connection, self.is_open = Connection(descriptor), True

    @classmethod
    def pair(cls) -> tuple["ScriptLink", socket.socket]:
        """Return one end, and the socket for a child to inherit."""
        ours, theirs = socket.socketpair()
        return cls(ours.detach()), theirs

    def fileno(self) -> int:
        return self._connection.fileno()

    def close(self) -> None:
        self.is_open = False
        self._connection.close()

    def send(self, kind: str, **details: Any) -> None:
        with suppress(OSError):  # An end that has gone is noticed by reading.
            self._connection.send_bytes(json.dumps([kind, details]).encode())

    def receive(self, timeout_s: float) -> tuple[str, dict[str, Any]] | None:
        """Return None after the timeout. Once the other end has gone, `is_open` is False."""
        try:
            if self.is_open and self._connection.poll(timeout_s):
                kind, details = json.loads(self._connection.recv_bytes())
                return kind, details
        except (EOFError, OSError):
            self.is_open = False
        return None
