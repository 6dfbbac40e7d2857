"""Calls spread over the servers, which follow a change of servers, and questions to the coordinator."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.errors import PacelineError
from paceline.library.channel import Channel, PendingRequest
from paceline.library.exchange import ClientSockets
from paceline.library.registry import ShardMap
from paceline.ps.client import put_rows
from paceline.ps.layout import route
from paceline.transport.message import Message
from paceline.transport.sockets import PeerTimeout


class Moved(PacelineError):
    """The servers changed under a question that was meant for one of them. Start over."""


@dataclass(eq=False)
class Call:
    """A pull, push or fill. With `everywhere`, even a server that owns none of the ids hears of it."""

    kind: str
    fields: dict[str, Any]
    result: Floats | None = None
    everywhere: bool = False
    order: int = 0
    unanswered: list["_Share"] = field(default_factory=list)
    error: PacelineError | None = None


@dataclass(eq=False)
class _Share:
    """One server's part of a call."""

    call: Call
    server: int
    ids: Ids
    rows: Floats | None
    places: Indices | None  # among the call's ids; None for all of them
    heard_by: range  # the servers that are to count the call as a step


class Connection:
    def __init__(self, exchange: ClientSockets, address: str, timeout_s: float) -> None:
        self.exchange, self.timeout_s = exchange, timeout_s
        self._coordinator = exchange.open(address, f"the coordinator at {address}")
        self._servers: list[Channel] = []
        self._orders = count()
        self._open_calls: dict[int, Call] = {}
        self._moved: list[_Share] = []
        self._stale = self._registering = False
        self._unheard_error: PacelineError | None = None
        advice = "Check that its cluster is running, that the address has its part after #, and any key file."
        self._adopt(self.ask("register", advice=advice))

    @property
    def shard_map(self) -> ShardMap:
        """Return the servers, once any change that is under way has been followed."""
        self._wait(lambda: not self._stale, None)
        return self._shard_map

    def ask(self, kind: str, timeout_s: float | None = None, advice: str = "", **fields: Any) -> Message:
        """Put a question to the coordinator, and wait for its answer."""
        return self._ask(self._coordinator, Message(kind, fields), timeout_s, advice)

    def ask_server(self, shard_map: ShardMap, server: int, message: Message) -> Message:
        fields = {**message.fields, "generation": shard_map.generation}
        reply = self._ask(self._servers[server], replace(message, fields=fields), None)
        if reply.kind == "moved":
            self._stale |= shard_map is self._shard_map
            raise Moved("The servers have changed.")
        return reply

    def submit(self, call: Call, ids: Ids, rows: Floats | None, timeout_s: float | None = None) -> None:
        """Send copies of the arrays, once every server's queue has room."""

        def attempt() -> bool:
            if self._stale or any(channel.is_full() for channel in self._servers):
                return False
            call.order = next(self._orders)
            self._spread(_Share(call, 0, ids, rows, None, range(len(self._servers))))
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
        with self.exchange.turn():
            number = channel.submit(request, time.monotonic())
        if not self.exchange.wait(lambda: bool(replies), timeout_s):
            if channel is self._coordinator:  # A server takes requests in order, so none of those may be withdrawn.
                with self.exchange.turn():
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
        def follow_then_attempt() -> bool:
            self._follow_change()
            return attempt()

        timeout_s = self.timeout_s if timeout_s is None else timeout_s
        if not self.exchange.wait(follow_then_attempt, timeout_s):
            owing = (
                {share.server for share in call.unanswered} if call and not self._stale else range(len(self._servers))
            )
            silent = [self._servers[server] for server in sorted(owing) if self._servers[server].unanswered]
            raise _silence(silent or [self._coordinator], timeout_s, advice)

    def _follow_change(self) -> None:
        """If the servers have changed, ask for the new shard map.

        A share is sent elsewhere only after its server has said that it did not apply it, and only when
        all have answered. So it applies once, and in its turn.
        """
        if self._stale and not self._registering and not any(channel.unanswered for channel in self._servers):
            self._registering = True
            self._coordinator.submit(PendingRequest(Message("register"), self._adopt), time.monotonic())

    def _adopt(self, reply: Message) -> None:
        addresses, known = reply.get("servers", list), len(self._servers)
        owners = reply.array("owners", np.int64, LOGICAL_SHARDS).clip(0, len(addresses) - 1)
        self._shard_map = ShardMap(reply.get("generation", int), addresses, owners)
        self._servers += [self.exchange.open(addresses[n], f"server {n}") for n in range(known, len(addresses))]
        moved, self._moved, self._stale, self._registering = self._moved, [], False, False
        # Server 0's share goes first, whichever was answered first, since it carries the call's step to new servers.
        for share in sorted(moved, key=lambda share: (share.call.order, share.server)):
            share.call.unanswered.remove(share)
            # New servers took their count of steps from server 0, and so count what it had not yet.
            if share.server == 0 and share.heard_by and share.call.everywhere:
                self._spread(
                    replace(share, ids=share.ids[:0], rows=_first(share.rows), heard_by=range(known, len(addresses)))
                )
            self._spread(share)

    def _spread(self, whole: _Share) -> None:
        call, owners = whole.call, self._shard_map.owners
        for server, own in enumerate(route(whole.ids, owners, len(self._servers))):
            counts = server in whole.heard_by
            if len(own) or (counts and call.everywhere):
                rows = None if whole.rows is None else whole.rows.take(own, axis=0)
                places = own if whole.places is None else whole.places[own]
                self._send(_Share(call, server, whole.ids.take(own), rows, places, range(server, server + counts)))

    def _send(self, share: _Share) -> None:
        call = share.call
        arrays: dict[str, Array] = {"ids": share.ids} if share.rows is None else {"ids": share.ids, "rows": share.rows}
        fields = {"steps": len(share.heard_by)} | call.fields | {"generation": self._shard_map.generation}
        nbytes = sum(array.nbytes for array in arrays.values())
        nbytes += 0 if call.result is None else len(share.ids) * call.result[:1].nbytes
        call.unanswered.append(share)
        request = PendingRequest(Message(call.kind, fields, arrays), lambda reply: self._answered(share, reply), nbytes)
        self._servers[share.server].submit(request, time.monotonic())

    def _answered(self, share: _Share, reply: Message) -> None:
        call = share.call
        if reply.kind == "moved":
            self._stale = True
            self._moved.append(share)
            return
        if reply.kind == "refused":
            call.error = self._unheard_error = PacelineError(
                f"server {share.server} refused: {reply.get('reason', str)}"
            )
        elif call.result is not None and share.places is not None:
            put_rows(call.result, share.places, reply.array("rows", np.float32, len(share.ids), call.result.shape[1]))
        call.unanswered.remove(share)
        if not call.unanswered:
            del self._open_calls[call.order]


def _first(rows: Floats | None) -> Floats | None:
    return None if rows is None else rows[:0]


def _silence(channels: list[Channel], timeout_s: float, advice: str) -> PeerTimeout:
    names = ", ".join(channel.name for channel in channels)
    advice = advice or "If that is slow and not lost, wait again, or allow a longer timeout."
    return PeerTimeout(f"No answer from {names} for {timeout_s:g} seconds. {advice}")
