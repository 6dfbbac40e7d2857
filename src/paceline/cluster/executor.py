"""The `Executor` of a cluster, through which the coordinator's trainer drives the workers and servers.

Every change of members is handled by one procedure, `regroup`. It halts everyone under a new generation, so that older
messages are rejected. It asks each copy for its last step, and repeats any step that only some have applied. Then it
moves shards to their new servers. It uses no socket and no clock.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from paceline.cluster import messages
from paceline.cluster.dispatcher import Dispatcher, Hearer, MemberChannel
from paceline.cluster.membership import Peer
from paceline.cluster.model_state import ModelState
from paceline.errors import InputError
from paceline.metrics.scores import Scores
from paceline.ps.layout import ModelSpec, Part
from paceline.ps.placement import RecoveryPlan, ReplicaStatus, agree
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.executor import MembershipChanged, Position, WriteParts
from paceline.trainer.setup import Setup
from paceline.trainer.slicing import Schedule
from paceline.trainer.streams import Segment
from paceline.trainer.worker import SliceReport
from paceline.transport.message import Message
from paceline.transport.sockets import PeerTimeout

# Takes a function that measures the workers' speeds. Returns their parts of the data, and a report on those.
Partitioner = Callable[[Callable[[], list[float]]], tuple[Message, dict[str, Any]]]

_REPLACEMENT_SECONDS = 30.0  # Then the state goes to the servers that are left, which may have to hold more.


class ClusterExecutor:
    def __init__(
        self,
        channel: MemberChannel,
        dispatcher: Dispatcher,
        setup: Setup,
        spec: ModelSpec,
        partitioner: Partitioner | None = None,
    ) -> None:
        self._channel, self._membership, self._dispatcher = channel, channel.membership, dispatcher
        self._setup, self._settings = setup, setup.settings
        self._model_state, self._partitioner = ModelState(channel, dispatcher, setup, spec), partitioner
        self._parts: Message | None = None
        self._sent_segment: Segment | None = None
        self._loading, self._level = False, -1
        self.partition: dict[str, Any] | None = None
        self.workers: list[int] = []
        self._servers: list[Peer] = []
        self._reports: deque[SliceReport] = deque()  # heard, and not yet passed on

    def regroup(self) -> Position | None:
        membership, model_state = self._membership, self._model_state
        self._await_members(["worker", *["server"] * bool(self._settings.servers)])
        self._loading = False
        workers, servers = membership.present("worker"), membership.present("server")
        self._servers = staying = membership.staying("server")
        model_state.workers = membership.staying("worker")
        self.workers = [each.index for each in model_state.workers]
        statuses = model_state.halt(workers + servers)
        own = {peer: statuses[peer][""] for peer in workers if statuses[peer]}
        agreed = agree(
            {peer: statuses[peer] for peer in servers} if self._settings.servers else None,
            own if model_state.workers_hold else None,
            self._settings.allreduce,
            self._settings.slack == 0,
        )
        self._sent_segment = None
        if self._setup.stream and self._setup.stream.current.segment is None:
            agreed = None  # Only a lost coordinator knew which rows the steps since the last checkpoint had.
        membership.note_step(agreed.level if agreed else None)
        if agreed is None:
            self._await_replacements(servers)
        self._introduce()
        position = self._catch_up(agreed, own) if agreed else None
        if agreed and position:
            if model_state.move(staying, model_state.reset_order(position, agreed.age)):
                self._send_placement()
            model_state.drop_other_copies()
        for leaver in (peer for peer in workers + servers if peer not in model_state.workers + staying):
            if leaver.role == "worker":
                model_state.inherit_residuals(leaver)
            leaver.retired = True
        return position

    def reset(self, position: Position, age: int) -> None:
        self._model_state.reset(self._servers, position, age)
        self._send_placement()
        self._loading = True

    def load(self, part: Part) -> None:
        self._model_state.load(part)

    def restore(self, checkpoint: Checkpoint) -> Iterator[float]:
        return self._model_state.restore(checkpoint)

    def verify(self, checkpoint: Checkpoint) -> Iterator[float]:
        return self._model_state.verify(checkpoint)

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        self._seal()
        return self._model_state.dump(step, gradient)

    def freeze(self, step: int) -> WriteParts:
        self._seal()
        return self._model_state.freeze(step)

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[SliceReport | Position | None]:
        self._seal()
        self._reports.clear()
        # Workers send their last reports before they answer a halt.
        for heard in self._steps(first, stop, schedule, late=self._keep_reports):
            if heard:
                self._keep_reports(*heard)
            yield from self.late_reports() if heard else [None]
            self._release_leavers()
            if self._membership.changed and not self._setup.checking:
                raise MembershipChanged("A member has come, or wants to leave.")
        yield self._position(stop)

    def late_reports(self) -> Iterator[SliceReport]:
        while self._reports:
            yield self._reports.popleft()

    def reschedule(self, schedule: Schedule) -> None:
        for peer in self._model_state.workers:
            self._channel.send(peer, Message("schedule", vars(schedule)))

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        self._seal()
        for heard in self._dispatcher.stream(
            self._model_state.workers, self._dispatcher.order("evaluate", step, split=split)
        ):
            if heard:
                yield messages.read_scores(heard[1])

    def validated(self, step: int, figure: float) -> None:
        order = self._dispatcher.order("validated", step, figure=figure)
        self._model_state.ask_copies(self._model_state.placement.copies(), order)
        self._dispatcher.ask_all(self._model_state.workers, order)

    def usage(self, step: int) -> list[dict[str, Any]]:
        replies = self._model_state.ask_copies(
            self._model_state.placement.primaries(), self._dispatcher.order("usage", step)
        )
        names = ("ids", "bytes", "staleness", "staleness_counts", "busy_seconds", "traffic_bytes")
        return [{name: each.fields.get(name) for name in names} for each in replies]

    def look(self) -> None:
        self._dispatcher.hear()

    def rest(self, seconds: float) -> None:
        self._dispatcher.hear()
        self._release_leavers()
        if self._membership.changed:
            raise MembershipChanged("A member has come, or wants to leave.")

    def _await_members(self, roles: list[str]) -> None:
        waited_s = 0.0
        while missing := [role for role in roles if not self._membership.present(role)]:
            if waited_s >= self._settings.start_timeout:
                raise PeerTimeout(
                    f"No {missing[0]} is left, and none has come for {self._settings.start_timeout:g} seconds. "
                    "Add --resume to go on from the last checkpoint."
                )
            if int(waited_s + self._channel.beat_s) // 10 > int(waited_s) // 10:
                self._channel.notice(f"No {missing[0]} is left. Waiting for a restart, or for `paceline cluster join`.")
            waited_s += self._channel.beat_s * (self._channel.hear() is None)

    def _await_replacements(self, servers: list[Peer]) -> None:
        """Before the state is loaded again, give lost servers' replacements a chance to take their part of it."""
        for _ in range(round(_REPLACEMENT_SECONDS / self._channel.beat_s)):
            if not any(role == "server" for role, _ in self._membership.awaited):
                break
            self._dispatcher.hear()
        self._membership.awaited = {slot for slot in self._membership.awaited if slot[0] != "server"}
        if self._membership.present("server") != servers:
            raise MembershipChanged("A server has come.")

    def _introduce(self) -> None:
        """Tell each worker its rank and its peers, and its part of the data if the job has parts."""
        dispatcher, workers = self._dispatcher, self._model_state.workers
        if self._partitioner is not None and self._parts is None:
            self._parts, self.partition = self._partitioner(
                lambda: [each.get("speed", float) for each in dispatcher.ask_all(workers, dispatcher.order("measure"))]
            )
        meeting = memory = None
        if self._settings.allreduce and self._settings.collective == "torch" and len(workers) > 1:
            meeting = dispatcher.ask_all(workers[:1], dispatcher.order("host"))[0].get("address", str)
        gpus = {each.details["gpu"] for each in workers} - {None}
        if self._settings.exact and len(kinds := sorted({each.details["processor"] for each in workers})) > 1:
            raise InputError(
                f"--exact cannot hold on {' and '.join(kinds)}, which round differently. Give every worker the same "
                "kind, or --device cpu."
            )
        if self._settings.collective == "shared" and len(workers) > 1 and not gpus:
            memory = self._shared_memory(workers)
        group: dict[str, Any] = {"meeting": meeting, "memory": memory, "nccl": len(gpus) == len(workers)}
        group["workers"] = self.workers
        group |= {name: [each.details.get(name) for each in workers] for name in ("address", "features", "mailbox")}
        arrays = self._parts.arrays if self._parts else None
        held = dispatcher.ask(
            [(each, dispatcher.order("group", 0, arrays, rank=rank, **group)) for rank, each in enumerate(workers)]
        )
        if self.partition is not None:
            unreported = not any("cache_bytes" in part for part in self.partition["parts"])
            for index, part in enumerate(self.partition["parts"]):
                part |= held[self.workers.index(index)].get("held", dict) if index in self.workers else {}
            if unreported:
                self._channel.report_partition(self.partition)

    def _shared_memory(self, workers: list[Peer]) -> list[str] | None:
        """Return the address of memory that all workers have mapped. With None, they use the ring."""
        dispatcher, size = self._dispatcher, len(workers)
        (sharing,) = dispatcher.ask_all(workers[:1], dispatcher.order("share", size=size))
        address: list[str] | None = sharing.fields["at"]
        orders = [
            (each, dispatcher.order("map", at=address, rank=rank, size=size)) for rank, each in enumerate(workers)
        ]
        return address if address and all(each.get("mapped", bool) for each in dispatcher.ask(orders)) else None

    def _catch_up(self, agreed: RecoveryPlan[Peer], own: dict[Peer, ReplicaStatus]) -> Position:
        model_state, dispatcher = self._model_state, self._dispatcher
        model_state.placement = agreed.placement
        if agreed.leader is not None:
            ahead = own[agreed.leader]
            behind = [each for each in model_state.workers if each not in own or own[each].beyond < ahead.beyond]
            model_state.catch_up(agreed.leader, behind, Position(ahead.beyond, ahead.rows), agreed.age)
        self._send_placement()
        if self._settings.slack is None:
            owed = [*agreed.gaps, *range(agreed.first, agreed.level)]
            model_state.ask_copies(
                agreed.placement.primaries()[:1], dispatcher.order("owe", steps=owed, beyond=agreed.level)
            )
        if agreed.gaps or agreed.first < agreed.level:
            deque(self._steps(agreed.first, agreed.level, self._setup.schedule((1.0,) * len(self.workers))), 0)
        return self._position(agreed.level)

    def _keep_reports(self, rank: int, message: Message) -> None:
        self._reports.extend(messages.read_reports(rank, message))
        if self._setup.bookmark is not None:
            self._setup.bookmark["batch"] = message.get("bookmark", dict).get("batch")

    def _steps(
        self, first: int, stop: int, schedule: Schedule, late: Hearer | None = None
    ) -> Iterator[tuple[int, Message] | None]:
        segment = self._setup.stream.current.segment if self._setup.stream else None
        if segment is not None and segment is not self._sent_segment:
            rows = segment.to_message()
            self._dispatcher.ask_all(
                self._model_state.workers, self._dispatcher.order("segment", 0, rows.arrays, **rows.fields)
            )
            self._sent_segment = segment
        order = self._dispatcher.order("train", first, stop=stop, bookmark=self._setup.bookmark, **vars(schedule))
        return self._dispatcher.stream(self._model_state.workers, order, late)

    def _position(self, step: int) -> Position:
        """Wait until every copy has applied all steps before this one, and return the position."""
        model_state, question = self._model_state, self._dispatcher.order("usage", step)
        if self._settings.allreduce:  # Its workers step last.
            replies = self._dispatcher.ask_all(model_state.workers[:1], question)
        else:
            replies = model_state.ask_copies(model_state.placement.copies(), question)
        if step > self._level:
            self._level = step
            self._dispatcher.progressed()
        return Position(step, replies[0].get("rows", int))

    def _send_placement(self) -> None:
        shards = [
            [[each.details["address"], each.name, each.details.get("shortcut")] for each in holders]
            for holders in self._model_state.placement.holders
        ]
        mailboxes = [server.details.get("mailbox") for server, _ in self._model_state.placement.copies()]
        order = self._dispatcher.order("servers", shards=shards, mailboxes=mailboxes)
        self._dispatcher.ask_all(self._model_state.workers, order)

    def _seal(self) -> None:
        if self._loading:
            self._model_state.seal()
            self._loading = False

    def _release_leavers(self) -> None:
        """Let the members that have handed over exit, unless a checkpoint may still be reading from them."""
        for peer in [
            each for each in self._membership.peers.values() if each.retired and self._model_state.saved.is_set()
        ]:
            self._channel.release(peer)
