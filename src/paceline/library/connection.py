"""Splits a client's calls among the shards, follows a change of servers, and puts questions to the coordinator."""

import math
import time
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count, repeat
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.errors import PacelineError
from paceline.library.channel import Channel, PendingRequest
from paceline.library.registry import predecessor
from paceline.library.server import WRITES, layout_for
from paceline.library.sockets import ClientSockets
from paceline.ps.client import put_rows
from paceline.ps.placement import shard_name
from paceline.transport.message import Message
from paceline.transport.sockets import PeerTimeout

_POLL_SECONDS = 0.05  # How often the coordinator is asked whether the servers have changed, while one is silent.


class ServersChanged(PacelineError):
    """The servers changed during a question to one shard. The caller starts again from the first shard."""


@dataclass(eq=False)
class Call:
    """A pull, push or fill. With `everywhere`, it also goes to the shards that own none of its ids."""

    kind: str
    fields: dict[str, Any]
    result: Floats | None = None
    everywhere: bool = False
    order: int = 0
    unanswered: list["_Share"] = field(default_factory=list)
    error: PacelineError | None = None


@dataclass(eq=False)
class _Share:
    """One shard's part of a call."""

    shard: int
    ids: Ids
    rows: Floats | None
    places: Indices  # of its ids among the call's
    counts: bool  # Whether the shard counts it as a push, for Adam's bias correction.


class Connection:
    def __init__(self, sockets: ClientSockets, address: str, timeout_s: float) -> None:
        self.sockets, self.timeout_s = sockets, timeout_s
        self._coordinator = sockets.open(address, f"the coordinator at {address}")
        self._generation, self.shards = 0, list[Channel]()  # one channel to each shard's primary
        self._orders = count()
        self._open_calls: dict[int, Call] = {}
        self._shard_maps: list[Message] = []  # the coordinator's answer, until it is read
        self._poll_at = 0.0
        self._unheard_error: PacelineError | None = None
        advice = "Check that its cluster is running, that the address has its part after #, and any key file."
        self._adopt(self.ask("register", advice=advice, generation=0))

    def ask(self, kind: str, timeout_s: float | None = None, advice: str = "", **fields: Any) -> Message:
        """Put a question to the coordinator, and wait for its answer."""
        return self._ask(self._coordinator, Message(kind, fields), timeout_s, advice)

    def ask_shard(self, shard: Channel, message: Message) -> Message:
        """Put a question to one of `shards`. Raises `ServersChanged`."""
        if (reply := self._ask(shard, message, None)).kind == "moved":
            raise ServersChanged
        return reply

    def ask_every_shard(self, message: Message) -> list[Message]:
        while True:
            with suppress(ServersChanged):
                return [self.ask_shard(shard, message) for shard in self.shards]

    def submit(self, call: Call, ids: Ids, rows: Floats | None, timeout_s: float | None = None) -> None:
        """Send copies of the arrays, once every shard's queue has room."""

        def attempt() -> bool:
            if any(channel.is_full() for channel in self.shards):
                return False
            call.order = next(self._orders)
            self._spread(call, ids, rows, None, range(len(self.shards)))
            if call.unanswered:
                self._open_calls[call.order] = call
            return True

        self._wait(attempt, timeout_s, "Its queue is full, so this call was not sent.")

    def finish(self, call: Call, timeout_s: float | None) -> None:
        if call.unanswered:
            self._wait(lambda: not call.unanswered, timeout_s, call=call)
        if call.error is not None:
            self._unheard_error = None if self._unheard_error is call.error else self._unheard_error
            raise call.error

    def flush(self, timeout_s: float | None = None) -> None:
        """Wait for every call made so far, and raise any refusal that nobody has seen."""
        last = next(self._orders)
        self._wait(lambda: next(iter(self._open_calls), last) >= last, timeout_s)
        error, self._unheard_error = self._unheard_error, None
        if error is not None:
            raise error

    def _ask(self, channel: Channel, message: Message, timeout_s: float | None, advice: str = "") -> Message:
        replies: list[Message] = []
        request, timeout_s = PendingRequest(message, replies.append), self.timeout_s if timeout_s is None else timeout_s
        with self.sockets.turn():
            if channel is not self._coordinator and channel not in self.shards:
                raise ServersChanged
            number = channel.submit(request, time.monotonic())
        if not self.sockets.wait(partial(self._follow_then, lambda: bool(replies)), timeout_s):
            if channel is self._coordinator:  # A server takes requests in order, so none of those may be withdrawn.
                with self.sockets.turn():
                    channel.unanswered.pop(number, None)
            if request.reason:
                raise PeerTimeout(f"Still waiting after {timeout_s:g} seconds: {request.reason}.", request.reason)
            raise _silence([channel], timeout_s, advice)
        if replies[0].kind == "refused":
            raise PacelineError(replies[0].get("reason", str))
        return replies[0]

    def _wait(
        self, attempt: Callable[[], bool], timeout_s: float | None, advice: str = "", call: Call | None = None
    ) -> None:
        timeout_s = self.timeout_s if timeout_s is None else timeout_s
        if not self.sockets.wait(partial(self._follow_then, attempt), timeout_s):
            owing = {share.shard for share in call.unanswered} if call else range(len(self.shards))
            silent = [channel for shard, channel in enumerate(self.shards) if shard in owing and channel.unanswered]
            raise _silence(silent or [self._coordinator], timeout_s, advice)

    def _follow_then(self, attempt: Callable[[], bool]) -> bool:
        """While a server is silent, ask the coordinator whether the servers have changed. Then call `attempt`."""
        if self._shard_maps:
            self._poll_at = time.monotonic() + _POLL_SECONDS
            if (reply := self._shard_maps.pop()).get("generation", int) > self._generation:
                self._adopt(reply)
        elif any(channel.is_silent for channel in self.shards) and time.monotonic() >= self._poll_at:
            self._poll_at, question = math.inf, Message("register", {"generation": self._generation})
            self._coordinator.submit(PendingRequest(question, self._shard_maps.append), time.monotonic())
        return attempt()

    def _adopt(self, shard_map: Message) -> None:
        """Connect to a new generation's servers, and send again, in order, whatever the last one did not apply."""
        former, primaries = self.shards, shard_map.get("primaries", list)
        self._generation, self._layout = shard_map.get("generation", int), layout_for(len(primaries))
        self.sockets.drop(former)
        self.shards = [
            self.sockets.open(address, name, generation=self._generation, shard=shard_name(len(primaries), number))
            for number, (address, name) in enumerate(primaries)
        ]
        for channel, applied in zip(former, shard_map.get("applied", list) or repeat(0), strict=False):
            for number, request in channel.unanswered.items():
                request.answered(Message("done" if request.message.kind in WRITES and number < applied else "moved"))
        for call in list(self._open_calls.values()):
            shares, counted = list(call.unanswered), {share.shard for share in call.unanswered if share.counts}
            ids, places = (
                np.concatenate([each.ids for each in shares]),
                np.concatenate([each.places for each in shares]),
            )
            rows = [each.rows for each in shares if each.rows is not None]
            counting = {shard for shard in range(len(primaries)) if predecessor(shard, len(former)) in counted}
            self._spread(call, ids, np.concatenate(rows) if rows else None, places, counting)
            del call.unanswered[: len(shares)]  # Only now, since other threads take an empty list for a finished call.
            if not call.unanswered:  # It waited only for a shard that owned none of its ids, and is no more.
                del self._open_calls[call.order]

    def _spread(
        self, call: Call, ids: Ids, rows: Floats | None, places: Indices | None, counting: Container[int]
    ) -> None:
        for shard, own in enumerate(self._layout.route(ids)):
            if len(own) or (call.everywhere and shard in counting):
                own_rows = None if rows is None else rows.take(own, axis=0)
                own_places = own if places is None else places[own]
                self._send(call, _Share(shard, ids.take(own), own_rows, own_places, shard in counting))

    def _send(self, call: Call, share: _Share) -> None:
        arrays: dict[str, Array] = {"ids": share.ids} if share.rows is None else {"ids": share.ids, "rows": share.rows}
        message = Message(call.kind, {"steps": int(share.counts)} | call.fields, arrays)
        nbytes = sum(array.nbytes for array in arrays.values())
        nbytes += 0 if call.result is None else len(share.ids) * call.result[:1].nbytes
        call.unanswered.append(share)
        request = PendingRequest(message, partial(self._answered, call, share), nbytes)
        self.shards[share.shard].submit(request, time.monotonic())

    def _answered(self, call: Call, share: _Share, reply: Message) -> None:
        if reply.kind == "moved":
            return
        if reply.kind == "refused":
            call.error = self._unheard_error = PacelineError(
                f"{self.shards[share.shard].name} refused: {reply.get('reason', str)}"
            )
        elif call.result is not None:
            put_rows(call.result, share.places, reply.array("rows", np.float32, len(share.ids), call.result.shape[1]))
        call.unanswered.remove(share)
        if not call.unanswered:
            del self._open_calls[call.order]


def _silence(channels: list[Channel], timeout_s: float, advice: str) -> PeerTimeout:
    names = ", ".join(sorted({channel.name for channel in channels}))
    advice = advice or "If that is slow and not lost, wait again, or allow a longer timeout."
    return PeerTimeout(f"No answer from {names} for {timeout_s:g} seconds. {advice}")
