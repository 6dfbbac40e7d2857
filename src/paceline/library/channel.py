"""Numbered requests to one peer, sent again if they are lost. It takes the time as an argument.

After a silence only a small probe is sent. A link keeps its order, so whatever was sent before the
probe and is unanswered when it returns was lost. A peer that is merely slow gets nothing twice.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from paceline.transport.message import Message

MAX_REQUESTS = 32
MAX_BYTES = 64 << 20

_FIRST_PROBE_SECONDS, _LAST_PROBE_SECONDS, _SILENT_SECONDS = 0.01, 1.0, 0.05


@dataclass
class PendingRequest:
    message: Message
    answered: Callable[[Message], None]
    nbytes: int = 0  # on the way there and back
    sent: int = 0  # the latest sending, counted over the channel
    reason: str = ""  # why the peer has not answered yet, if it said so


class Channel:
    """`fields` go with every message. They name the client, and for a server the shard and the generation."""

    def __init__(self, name: str, fields: dict[str, Any], offer: Callable[[Message], object]) -> None:
        self.name, self._fields, self._offer = name, fields, offer
        self.is_silent = False  # Its server may have been lost, or have moved on to a new generation.
        self.unanswered: dict[int, PendingRequest] = {}
        self.probe_at = 0.0
        self._numbers, self._sendings = count(), count(1)
        self._quiet_s = _FIRST_PROBE_SECONDS

    def is_full(self) -> bool:
        requests = self.unanswered.values()
        return len(requests) >= MAX_REQUESTS or sum(request.nbytes for request in requests) >= MAX_BYTES

    def submit(self, request: PendingRequest, now: float) -> int:
        if not self.unanswered:
            self._heard(now)
        number = next(self._numbers)
        self.unanswered[number] = request
        self._send(number)
        return number

    def receive(self, reply: Message, now: float) -> None:
        if reply.kind == "fenced":
            self.is_silent = True
        elif reply.kind == "probe":
            for number, request in self.unanswered.items():
                if request.sent < reply.get("sent", int):
                    self._send(number)
        elif (number := reply.get("number", int)) not in self.unanswered:
            return
        elif reply.kind == "pending":
            self.unanswered[number].reason = reply.get("reason", str)
        else:
            self._heard(now)
            self.unanswered.pop(number).answered(reply)

    def probe_if_due(self, now: float) -> None:
        if self.unanswered and now >= self.probe_at:
            self._offer(Message("probe", {"sent": next(self._sendings), **self._fields}))
            self._quiet_s = min(2 * self._quiet_s, _LAST_PROBE_SECONDS)
            self.is_silent |= self._quiet_s > _SILENT_SECONDS
            self.probe_at = now + self._quiet_s

    def _heard(self, now: float) -> None:
        self._quiet_s, self.is_silent = _FIRST_PROBE_SECONDS, False
        self.probe_at = now + self._quiet_s

    def _send(self, number: int) -> None:
        request = self.unanswered[number]
        request.sent, message = next(self._sendings), request.message
        numbering = {**self._fields, "number": number, "floor": next(iter(self.unanswered))}
        self._offer(Message(message.kind, {**message.fields, **numbering}, message.arrays))
