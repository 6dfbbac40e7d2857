"""Passing on what a user's code prints in a member, whose own output goes to a log."""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from paceline.transport.message import Message
from paceline.transport.sockets import Link

_LONGEST_LINE = 1 << 14


def forward_output(coordinator: Link, is_heard: Callable[[], bool]) -> None:
    """From now on, also send each line to the coordinator while `is_heard`. The link serves nothing else."""
    sending, process = threading.RLock(), os.getpid()

    def send(text: str, is_error: bool) -> None:
        if os.getpid() == process and is_heard():  # A fork must leave its parent's sockets alone.
            with sending:
                coordinator.offer(Message("output", {"text": text, "is_error": is_error}))

    sys.stdout = _Tee(sys.stdout, lambda text: send(text, False))
    sys.stderr = _Tee(sys.stderr, lambda text: send(text, True))


class _Tee:
    def __init__(self, stream: TextIO, send: Callable[[str], None]) -> None:
        self._stream, self._send, self._line = stream, send, ""

    def write(self, text: str) -> int:
        lines, newline, self._line = (self._line + text).rpartition("\n")
        self._line = self._line[-_LONGEST_LINE:]
        if newline:
            self._send(lines[-64 * _LONGEST_LINE :] + newline)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
