"""The coordinator's view of the workers and servers, as one `Team`. No step waits on it."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

from paceline.cluster import orders
from paceline.ps.layout import Layout, Part
from paceline.training.metrics import Scores
from paceline.training.shares import Schedule
from paceline.training.worker import Report
from paceline.wire.message import Message
from paceline.wire.sockets import Link, Listener, Network, Silent, refusal, silence

_BEAT_SECONDS = 0.4
_ROLL_CALL_SECONDS = 5.0

log = logging.getLogger(__name__)


class RemoteTeam:
    """`alive` is called whenever anything is heard, so that the launcher knows slow from stuck."""

    def __init__(self, network: Network, listener: Listener, layout: Layout, alive: Callable[[], None]) -> None:
        self._network, self._listener, self._layout, self._alive = network, listener, layout, alive
        self._workers: dict[bytes, int] = {}
        self._servers: list[Link] = []
        self._generation = 0

    def gather(self, workers: int, timeout_s: float) -> list[dict[str, Any]]:
        """Wait for every member, tell the workers where the servers are, and return who came."""
        missing = [("server", n) for n in range(self._layout.servers)] + [("worker", n) for n in range(workers)]
        members = {}
        while missing:
            if (arrival := self._listener.receive(timeout_s)) is None:
                raise silence([f"{role} {index}" for role, index in missing], timeout_s, "start_timeout")
            peer, hello = arrival
            member = hello.fields.get("role"), hello.fields.get("index")
            if hello.kind != "hello" or member not in missing:
                self._listener.send(peer, refusal(f"No {member[0]} {member[1]} is expected."))
                continue
            role, index = hello.get("role", str), hello.get("index", int)
            missing.remove((role, index))
            members[role, index] = dict(hello.fields)
            if role == "worker":
                self._workers[peer] = index
            log.info("%s %d joined", role, index)
            self._alive()
        addresses = [members["server", index]["address"] for index in range(self._layout.servers)]
        self._servers = [Link(self._network, address, f"server {n}") for n, address in enumerate(addresses)]
        for peer in self._workers:
            self._listener.send(peer, Message("welcome", {"servers": addresses}))
        return [members[member] for member in sorted(members)]

    def reset(self, step: int, age: int) -> None:
        self._generation += 1
        self._ask_all([self._message("reset", step, age=age)] * len(self._servers))

    def load(self, part: Part) -> None:
        fields = self._message("load", 0).fields
        self._ask_all([Message("load", fields, share.arrays()) for share in self._layout.split(part)])

    def dump(self, step: int) -> Iterator[Part]:
        for server in self._servers:
            for number in count():
                server.send(self._message("dump", step, number=number))
                if (reply := server.receive()).kind == "done":
                    break
                self._alive()
                yield Part.from_arrays(dict(reply.arrays))

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report | None]:
        for heard in self._order(orders.train_order(self._generation, first, stop, schedule)):
            yield from orders.read_reports(*heard) if heard else [None]
        self.usage(stop)  # Answered only once the last step is applied.

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        for heard in self._order(self._message("evaluate", step, split=split)):
            if heard:
                yield orders.read_scores(heard[1])

    def usage(self, step: int) -> list[dict[str, Any]]:
        return [dict(reply.fields) for reply in self._ask_all([self._message("usage", step)] * len(self._servers))]

    def _message(self, kind: str, step: int, **fields: Any) -> Message:
        return Message(kind, {"generation": self._generation, "step": step} | fields)

    def _ask_all(self, questions: Sequence[Message]) -> list[Message]:
        for server, question in zip(self._servers, questions, strict=True):
            server.send(question)
        replies = [server.receive() for server in self._servers]
        self._alive()
        return replies

    def _order(self, order: Message) -> Iterator[tuple[int, Message] | None]:
        """Give every worker an order, and yield their messages until all have finished."""
        for peer in self._workers:
            self._listener.send(peer, order)
        busy, silent_s = dict(self._workers), 0.0
        while busy:
            if (arrival := self._listener.receive(_BEAT_SECONDS)) is None:
                # Counted in beats, not by the clock, so that a suspended job wakes without blaming anyone.
                if (silent_s := silent_s + _BEAT_SECONDS) >= self._network.timeout_s:
                    raise self._blame(sorted(busy.values()))
                yield None
                continue
            peer, message = arrival
            if peer not in busy:
                self._listener.send(peer, refusal("The job has all of its members."))
                continue
            silent_s = 0.0
            self._alive()
            if message.kind == "finished":
                del busy[peer]
            else:
                yield busy[peer], message

    def _blame(self, busy: list[int]) -> Silent:
        """Name the servers that do not answer or, if all do, the workers that are not waiting for one."""
        for server in self._servers:
            server.send(self._message("waiting", 0))
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        names, waiting = [], set()
        for server in self._servers:
            try:
                waiting |= set(server.receive(deadline - time.monotonic()).get("workers", list))
            except Silent:
                names.append(server.name)
        late = [worker for worker in busy if worker not in waiting] or busy
        return silence(names or [f"worker {worker}" for worker in late], self._network.timeout_s)
