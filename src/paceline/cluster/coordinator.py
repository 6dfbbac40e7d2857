"""The coordinator's view of the workers and servers, as one `Team`."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from typing import Any

from paceline.cluster import orders
from paceline.cluster.members import Members
from paceline.cluster.sites import Member
from paceline.errors import InputError, PacelineError
from paceline.ps.compression import RESIDUAL
from paceline.ps.layout import ModelSpec, Part
from paceline.training.learning import Partitioned
from paceline.training.metrics import Scores
from paceline.training.setup import Setup
from paceline.training.shares import Schedule
from paceline.training.worker import Report
from paceline.wire.message import Message
from paceline.wire.sockets import Link, Silent, silence

_BEAT_SECONDS = 0.4
_ROLL_CALL_SECONDS = 5.0


class RemoteTeam:
    def __init__(self, members: Members, told: dict[Member, dict[str, Any]], setup: Setup, spec: ModelSpec) -> None:
        """Introduce the members to each other. `told` is what each said when it was ready."""
        self._members, self._network, self._checking = members, members.listener.network, setup.checking
        self._own, self._served = setup.layouts(spec)
        # The workers that hold tensors themselves. They all hold the same.
        self._holders = members.workers if self._own.spec.dense or self._own.spec.constants else []
        self._generation, self._compressing = 0, setup.settings.compress != "none"
        addresses = [told["server", index]["address"] for index in range(setup.settings.servers)]
        self._servers = [Link(self._network, address, f"server {n}") for n, address in enumerate(addresses)]
        workers = [told["worker", index] for index in range(setup.settings.workers)]
        if setup.settings.exact and len(kinds := {each["device"].partition(":")[0] for each in workers}) > 1:
            raise InputError(f"--exact needs one kind of device, but the workers have {' and '.join(sorted(kinds))}.")
        gpus = {(each["host"], each["gpu"]) for each in workers if each["gpu"]}
        welcome = {
            "servers": addresses,
            "workers": [each["address"] for each in workers],
            "features": [each.get("features") for each in workers],
            "nccl": len(gpus) == len(workers),
        }
        for peer in members.workers:
            members.listener.send(peer, Message("welcome", welcome))

    def reset(self, step: int, age: int) -> None:
        self._generation += 1
        message = self._message("reset", step, age=age, checking=self._checking)
        self._ask_workers(self._members.workers, message)
        self._ask_servers([message] * len(self._servers))

    def load(self, part: Part) -> None:
        fields = self._message("load", 0).fields
        if own := self._own.split(part)[0]:
            self._ask_workers(self._holders, Message("load", fields, own.arrays()))
        if self._compressing and any(slot == RESIDUAL for _, slot in part.whole):
            self._ask_workers(self._members.workers, Message("load residuals", fields, part.arrays()))
            return
        self._ask_servers([Message("load", fields, share.arrays()) for share in self._served.split(part)])

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        for peer in self._holders[:1]:  # It is idle, and so needs no step to wait for.
            yield from self._parts(partial(self._ask_worker, peer), "dump", 0, gradient)
        for server in self._servers:
            yield from self._parts(partial(self._ask_server, server), "dump", step, gradient)
        for peer in self._members.workers if self._compressing and not gradient else ():
            yield from self._parts(partial(self._ask_worker, peer), "dump residuals", step, False)

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report | None]:
        for heard in self._order(self._members.workers, self._message("train", first, stop=stop, **vars(schedule))):
            yield from orders.read_reports(*heard) if heard else [None]
        self.usage(stop)  # Answered only once the last step is applied.

    def reschedule(self, schedule: Schedule) -> None:
        for peer in self._members.workers:
            self._members.listener.send(peer, Message("schedule", vars(schedule)))

    def settle_in(self, training: Partitioned) -> dict[str, Any]:
        """Give each worker its part of the data, and return the report on the parts."""
        order, report = training.partition(
            lambda: [
                each.get("speed", float)
                for each in self._ask_workers(self._members.workers, self._message("measure", 0))
            ]
        )
        order = Message("occupy", {**order.fields, **self._message("occupy", 0).fields}, order.arrays)
        for part, held in zip(report["parts"], self._ask_workers(self._members.workers, order), strict=True):
            part |= held.fields
        return report

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        for heard in self._order(self._members.workers, self._message("evaluate", step, split=split)):
            if heard:
                yield orders.read_scores(heard[1])

    def usage(self, step: int) -> list[dict[str, Any]]:
        return [dict(reply.fields) for reply in self._ask_servers([self._message("usage", step)] * len(self._servers))]

    def _message(self, kind: str, step: int, **fields: Any) -> Message:
        return Message(kind, {"generation": self._generation, "step": step} | fields)

    def _parts(self, ask: Callable[[Message], Message], kind: str, step: int, gradient: bool) -> Iterator[Part]:
        for number in count():
            if (reply := ask(self._message(kind, step, number=number, gradient=gradient))).kind == "done":
                return
            yield Part.from_arrays(dict(reply.arrays))

    def _ask_server(self, server: Link, question: Message) -> Message:
        server.send(question)
        return self._answer(server)

    def _ask_servers(self, questions: Sequence[Message]) -> list[Message]:
        for server, question in zip(self._servers, questions, strict=True):
            server.send(question)
        return list(map(self._answer, self._servers))

    def _answer(self, server: Link) -> Message:
        for _ in range(max(1, round(self._network.timeout_s / _BEAT_SECONDS))):
            try:
                reply = server.receive(_BEAT_SECONDS)
            except Silent:
                self._members.hear(0)
                self._members.check_lifelines()
            else:
                self._members.alive()
                return reply
        raise silence([server.name], self._network.timeout_s)

    def _ask_worker(self, peer: bytes, question: Message) -> Message:
        return self._ask_workers([peer], question)[0]

    def _ask_workers(self, peers: list[bytes], question: Message) -> list[Message]:
        replies = sorted(filter(None, self._order(peers, question)), key=lambda heard: heard[0])
        for worker, reply in replies:
            if reply.kind == "refused":
                raise PacelineError(f"worker {worker} refused: {reply.get('reason', str)}")
        return [reply for _, reply in replies]

    def _order(self, peers: list[bytes], order: Message) -> Iterator[tuple[int, Message] | None]:
        """Give these workers an order, and yield their messages until all have finished."""
        for peer in peers:
            self._members.listener.send(peer, order)
        busy, silent_s = {peer: self._members.workers.index(peer) for peer in peers}, 0.0
        while busy:
            began = time.monotonic()
            if (arrival := self._members.hear(_BEAT_SECONDS)) is None or arrival[0] not in busy:
                self._members.check_lifelines()
                # At most a beat is counted, so that a suspended job wakes without blaming anyone.
                if (silent_s := silent_s + min(time.monotonic() - began, _BEAT_SECONDS)) >= self._network.timeout_s:
                    raise self._blame(sorted(busy.values()))
                yield None
                continue
            silent_s = 0.0
            if arrival[1].kind == "finished":
                del busy[arrival[0]]
            else:
                yield busy[arrival[0]], arrival[1]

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
