"""The model's state among the members: loading it, reading it, and copying it between workers."""

import threading
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from paceline.cluster.checkpoint_loading import CheckpointLoader
from paceline.cluster.checkpoint_writing import ClusterSnapshot
from paceline.cluster.dispatcher import Dispatcher, MemberChannel
from paceline.cluster.membership import Peer
from paceline.cluster.shard_copies import Copy, ShardCopies, for_copies
from paceline.ps.compression import RESIDUAL
from paceline.ps.drift import check_alike
from paceline.ps.layout import ModelSpec, Part
from paceline.ps.saved import WrittenPart
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.executor import Position, StateLost, WriteParts
from paceline.trainer.setup import Setup
from paceline.transport.message import Message


class ModelState(ShardCopies):
    """The servers' shards, and the tensors and residuals that the workers hold."""

    def __init__(self, channel: MemberChannel, dispatcher: Dispatcher, setup: Setup, spec: ModelSpec) -> None:
        super().__init__(channel.membership, dispatcher, setup.settings.replicas)
        self._channel, self._setup, self._spec = channel, setup, spec
        self._own, self._compressing = setup.own_layout(spec), setup.settings.compress != "none"
        self.workers_hold = bool(self._own.spec.dense or self._own.spec.constants or setup.settings.allreduce)
        self.workers: list[Peer] = []
        self.saved = threading.Event()  # Clear while a snapshot is being read.
        self.saved.set()

    def reset(self, servers: list[Peer], position: Position, age: int) -> None:
        dispatcher = self._dispatcher
        dispatcher.ask_all(self._channel.membership.present("server"), dispatcher.order("keep", shards=[]))
        self.placement, reset = self._spread_over(servers), self.reset_order(position, age)
        afresh = Message("reset", {**reset.fields, "residuals": True})
        dispatcher.ask([*for_copies(self.placement.copies(), reset), *((each, afresh) for each in self.workers)])

    def load(self, part: Part) -> None:
        self._stream(part, self.placement.copies())

    def restore(self, checkpoint: Checkpoint) -> Iterator[float]:
        layout = self._setup.served_layout(self._spec, len(self.placement.holders))
        loading = CheckpointLoader(self._dispatcher, Path(self._setup.folder), checkpoint, self.placement)
        return loading.load(layout, lambda part: _has_residuals(part) or bool(self._own.split(part)[0]), self._stream)

    def verify(self, checkpoint: Checkpoint) -> Iterator[float]:
        return CheckpointLoader(self._dispatcher, Path(self._setup.folder), checkpoint, self.placement).verify()

    def seal(self) -> None:
        seal = self._dispatcher.order("seal")
        self._dispatcher.ask([*for_copies(self.placement.copies(), seal), *((each, seal) for each in self.workers)])

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        yield from self._workers_parts(gradient)
        for server, name in self.placement.primaries():
            yield from self._parts(server, "dump", step, shard=name, gradient=gradient)

    def freeze(self, step: int) -> WriteParts:
        """Take a snapshot, and return a function that writes it. Replicas take one too, in case a primary is lost."""
        if self._spec.rule is None and self.workers_hold and len(self.workers) > 1:
            check_alike(
                [each.arrays for each in self._dispatcher.ask_all(self.workers, self._dispatcher.order("sketch"))], step
            )
        held, copies = [part.copy() for part in self._workers_parts(False)], self.placement.copies()
        self.ask_copies(copies, self._dispatcher.order("reach", step))
        frozen = zip(copies, self.ask_copies(copies, self._dispatcher.order("freeze", step)), strict=True)
        sizes = {copy: reply.get("parts", int) for copy, reply in frozen}
        moment = {"generation": self._dispatcher.generation, "step": step}
        snapshot = ClusterSnapshot(self._channel, self._setup.settings.timeout, moment, held, sizes)

        def write(draft: Path) -> Iterator[WrittenPart | None]:
            try:
                yield from snapshot.write(draft)
            except StateLost:
                self.saved.set()
                raise
            self.saved.set()

        self.saved.clear()
        return write

    def catch_up(self, leader: Peer, behind: list[Peer], position: Position, age: int) -> None:
        """Copy a worker's own tensors to those that have none, or that missed the last step."""
        dispatcher = self._dispatcher
        dispatcher.ask_all(behind, self.reset_order(position, age))
        for part in self._parts(leader, "dump", 0) if behind else ():
            dispatcher.ask_all(behind, dispatcher.order("load", 0, self._own.split(part)[0].arrays()))
        dispatcher.ask_all(behind, dispatcher.order("seal"))

    def inherit_residuals(self, leaver: Peer) -> None:
        for part in self._parts(leaver, "dump residuals", 0) if self._compressing else ():
            self.load(part)

    def reset_order(self, position: Position, age: int) -> Message:
        return self._dispatcher.order(
            "reset", position.step, rows=position.rows, age=age, checking=self._setup.checking
        )

    def _stream(self, part: Part, copies: list[Copy]) -> None:
        """Send the workers, and these copies, their shares of a part."""
        if _has_residuals(part):
            self._dispatcher.ask_all(
                self.workers * self._compressing, self._dispatcher.order("load residuals", 0, part.arrays())
            )
            return
        if own := self._own.split(part)[0]:
            self._dispatcher.ask_all(self.workers, self._dispatcher.order("load", 0, own.arrays()))
        layout = self._setup.served_layout(self._spec, len(self.placement.holders))
        shares = dict(zip(self.placement.names(), layout.split(part), strict=True))
        loads = [
            (each, self._dispatcher.order("load", 0, shares[name].arrays(), shard=name))
            for each, name in copies
            if shares[name]
        ]
        self._dispatcher.ask(loads)

    def _workers_parts(self, gradient: bool) -> Iterator[Part]:
        for worker in self.workers[: self.workers_hold]:  # It is idle, and so needs no step to wait for.
            yield from self._parts(worker, "dump", 0, gradient=gradient)
        for worker in self.workers if self._compressing and not gradient else ():
            yield from self._parts(worker, "dump residuals", 0)

    def _parts(self, peer: Peer, kind: str, step: int, **fields: object) -> Iterator[Part]:
        for number in count():
            (reply,) = self._dispatcher.ask_all(
                [peer], self._dispatcher.order(kind, step, None, number=number, **fields)
            )
            if reply.kind == "done":
                return
            yield Part.from_arrays(dict(reply.arrays))


def _has_residuals(part: Part) -> bool:
    return any(slot == RESIDUAL for _, slot in part.whole)
