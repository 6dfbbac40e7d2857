"""The model's state among the members: loading it, reading it, and moving it from one to another."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

from paceline.cluster.asking import Asker, Crew, Question
from paceline.cluster.roster import Peer
from paceline.ps.compression import RESIDUAL
from paceline.ps.layout import ModelSpec, Part
from paceline.ps.placement import Placement
from paceline.training.setup import Setup
from paceline.training.team import Disturbed, Position, StateLost
from paceline.wire.message import Message


class Holdings:
    """A copy counts only once it is sealed, so that one whose loading was cut short is never trusted."""

    def __init__(self, crew: Crew, asker: Asker, setup: Setup, spec: ModelSpec) -> None:
        self._crew, self._asker, self._setup, self._spec = crew, asker, setup, spec
        self._own, self._compressing = setup.own_layout(spec), setup.settings.compress != "none"
        self.workers_hold = bool(self._own.spec.dense or self._own.spec.constants or setup.settings.allreduce)
        self.placement, self.workers = Placement[Peer](), list[Peer]()
        self.saved = threading.Event()  # Clear while a snapshot is being read.
        self.saved.set()

    def ask_copies(self, copies: Sequence[tuple[Peer, str]], message: Message) -> list[Message]:
        return self._asker.ask(_for_copies(copies, message))

    def reset(self, servers: list[Peer], position: Position, age: int) -> None:
        asker = self._asker
        asker.ask_all(self._crew.roster.present("server"), asker.order("keep", portions=[]))
        self.placement, reset = Placement.over(servers, self._setup.settings.replicas), self._reset(position, age)
        afresh = Message("reset", {**reset.fields, "residuals": True})
        asker.ask([*_for_copies(self.placement.copies(), reset), *((each, afresh) for each in self.workers)])

    def load(self, part: Part) -> None:
        if any(slot == RESIDUAL for _, slot in part.whole):
            self._asker.ask_all(self.workers * self._compressing, self._asker.order("load residuals", 0, part.arrays()))
            return
        if own := self._own.split(part)[0]:
            self._asker.ask_all(self.workers, self._asker.order("load", 0, own.arrays()))
        self._load_copies(self.placement, self.placement.copies(), part)

    def seal(self) -> None:
        seal = self._asker.order("seal")
        self._asker.ask([*_for_copies(self.placement.copies(), seal), *((each, seal) for each in self.workers)])

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        yield from self._workers_parts(gradient)
        for server, name in self.placement.primaries():
            yield from self._parts(server, "dump", step, portion=name, gradient=gradient)

    def freeze(self, step: int) -> Callable[[], Iterator[Part]]:
        """Replicas are frozen too, so that a save outlives the loss of the server that it reads from."""
        held, copies = [part.copy() for part in self._workers_parts(False)], self.placement.copies()
        self.ask_copies(copies, self._asker.order("reach", step))
        sizes = [each.get("parts", int) for each in self.ask_copies(copies, self._asker.order("freeze", step))]
        self.saved.clear()
        return partial(self._frozen_parts, held, step, dict(zip(copies, sizes, strict=True)))

    def catch_up(self, leader: Peer, behind: list[Peer], position: Position, age: int) -> None:
        """Copy a worker's own tensors to those that have none, or that missed the last step."""
        asker = self._asker
        asker.ask_all(behind, self._reset(position, age))
        for part in self._parts(leader, "dump", 0) if behind else ():
            asker.ask_all(behind, asker.order("load", 0, self._own.split(part)[0].arrays()))
        asker.ask_all(behind, asker.order("seal"))

    def inherit_residuals(self, leaver: Peer) -> None:
        for part in self._parts(leaver, "dump residuals", 0) if self._compressing else ():
            self.load(part)

    def move(self, servers: list[Peer], position: Position, age: int) -> None:
        """Spread the state over these servers. Old copies go only once the new ones are sealed."""
        asker, old = self._asker, self.placement
        new = Placement.over(servers, self._setup.settings.replicas)
        fresh = [copy for copy in new.copies() if copy not in old.copies()]
        self.ask_copies(fresh, self._reset(position, age))
        for server, name in old.primaries():
            if len(old.holders) != len(new.holders) or any(name == wanted for _, wanted in fresh):
                for part in self._parts(server, "dump", position.step, portion=name):
                    self._load_copies(new, fresh, part)
        self.ask_copies(fresh, asker.order("seal"))
        self.placement = new

    def drop_other_copies(self) -> None:
        copies, servers = self.placement.copies(), self._crew.roster.present("server")
        kept = [[name for holder, name in copies if holder is server] for server in servers]
        self._asker.ask(
            [(server, self._asker.order("keep", portions=own)) for server, own in zip(servers, kept, strict=True)]
        )

    def _reset(self, position: Position, age: int) -> Message:
        return self._asker.order("reset", position.step, rows=position.rows, age=age, checking=self._setup.checking)

    def _load_copies(self, placement: Placement[Peer], copies: list[tuple[Peer, str]], part: Part) -> None:
        layout = self._setup.served_layout(self._spec, len(placement.holders))
        shares = dict(zip(placement.names(), layout.split(part), strict=True))
        loads = [
            (each, self._asker.order("load", 0, shares[name].arrays(), portion=name))
            for each, name in copies
            if shares[name]
        ]
        self._asker.ask(loads)

    def _workers_parts(self, gradient: bool) -> Iterator[Part]:
        for worker in self.workers[: self.workers_hold]:  # It is idle, and so needs no step to wait for.
            yield from self._parts(worker, "dump", 0, gradient=gradient)
        for worker in self.workers if self._compressing and not gradient else ():
            yield from self._parts(worker, "dump residuals", 0)

    def _parts(self, peer: Peer, kind: str, step: int, **fields: object) -> Iterator[Part]:
        for number in count():
            (reply,) = self._asker.ask_all([peer], self._asker.order(kind, step, None, number=number, **fields))
            if reply.kind == "done":
                return
            yield Part.from_arrays(dict(reply.arrays))

    def _frozen_parts(self, held: list[Part], step: int, sizes: dict[tuple[Peer, str], int]) -> Iterator[Part]:
        """Runs on the saving thread, and again if the server that it reads from is lost."""
        sources = {name: server for server, name in reversed(sizes) if not server.gone}
        if len(sources) < len({name for _, name in sizes}):
            self.saved.set()
            raise StateLost(f"The state after step {step} was lost before it was saved.")
        yield from held
        for name, server in sorted(sources.items()):
            with self._crew.line(server) as ask:
                for number in range(sizes[server, name]):
                    question = Message("read snapshot", {"step": step, "portion": name, "number": number})
                    yield Part.from_arrays(dict(ask(question).arrays))
        for server in dict.fromkeys(server for server, _ in sizes if not server.gone):
            with suppress(Disturbed), self._crew.line(server) as ask:
                ask(Message("thaw", {"step": step}))
        self.saved.set()


def _for_copies(copies: Sequence[tuple[Peer, str]], message: Message) -> list[Question]:
    return [(each, Message(message.kind, {**message.fields, "portion": name}, message.arrays)) for each, name in copies]
