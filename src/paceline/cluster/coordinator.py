"""The coordinator's view of the workers and servers, as one `Team`. It holds no socket and no clock.

Whatever changes, the answer is one regroup: halt everyone under a new generation, which shuts the old one out;
agree on where the state stands; take again any step that only some have applied; then move what must move.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from paceline.cluster import orders
from paceline.cluster.asking import Asker, Crew, Hearer
from paceline.cluster.holdings import Holdings
from paceline.cluster.roster import Peer
from paceline.ps.layout import ModelSpec, Part
from paceline.ps.placement import Agreement, Stand, agree
from paceline.training.checkpoints import Checkpoint
from paceline.training.metrics import Scores
from paceline.training.setup import Setup
from paceline.training.shares import Schedule
from paceline.training.team import Disturbed, Position, WriteParts
from paceline.training.worker import Report
from paceline.wire.message import Message
from paceline.wire.sockets import Silent

# Given a way to measure the workers, returns the arrays that tell them their parts, and the report on those.
Partitioner = Callable[[Callable[[], list[float]]], tuple[Message, dict[str, Any]]]

_REPLACEMENT_SECONDS = 30.0  # Then the state goes to the servers that are left, which may have to hold more.


class RemoteTeam:
    def __init__(
        self, crew: Crew, asker: Asker, setup: Setup, spec: ModelSpec, partitioner: Partitioner | None = None
    ) -> None:
        self._crew, self._roster, self._asker = crew, crew.roster, asker
        self._setup, self._settings = setup, setup.settings
        self._holdings, self._partitioner = Holdings(crew, asker, setup, spec), partitioner
        self._parts: Message | None = None
        self._loading, self._level = False, -1
        self.partition: dict[str, Any] | None = None
        self.workers: list[int] = []
        self._servers: list[Peer] = []
        self._reports: deque[Report] = deque()  # heard, and not yet passed on

    def regroup(self) -> Position | None:
        roster, asker, holdings = self._roster, self._asker, self._holdings
        self._await_members(["worker", *["server"] * bool(self._settings.servers)])
        roster.broken = roster.changed = self._loading = False
        asker.generation += 1
        workers, servers = roster.present("worker"), roster.present("server")
        self._servers = staying = roster.staying("server")
        holdings.workers = roster.staying("worker")
        self.workers = [each.index for each in holdings.workers]
        halted = dict(zip(workers + servers, asker.ask_all(workers + servers, asker.order("halt")), strict=True))
        stands = {
            peer: {name: Stand(*each) for name, each in said.get("stands", dict).items()}
            for peer, said in halted.items()
        }
        own = {peer: stands[peer][""] for peer in workers if stands[peer]}
        agreed = agree(
            {peer: stands[peer] for peer in servers} if self._settings.servers else None,
            own if holdings.workers_hold else None,
            self._settings.allreduce,
        )
        roster.stands_at(agreed.level if agreed else None)
        if agreed is None:
            self._await_replacements(servers)
        self._introduce()
        position = self._bring_level(agreed, own) if agreed else None
        if agreed and position:
            if set(staying) != {server for server, _ in holdings.placement.copies()}:
                holdings.move(staying, position, agreed.age)
                self._show_servers()
            holdings.drop_other_copies()
        for leaver in (peer for peer in workers + servers if peer not in holdings.workers + staying):
            if leaver.role == "worker":
                holdings.inherit_residuals(leaver)
            leaver.retired = True
        return position

    def reset(self, position: Position, age: int) -> None:
        self._holdings.reset(self._servers, position, age)
        self._show_servers()
        self._loading = True

    def load(self, part: Part) -> None:
        self._holdings.load(part)

    def restore(self, checkpoint: Checkpoint) -> Iterator[float]:
        return self._holdings.restore(checkpoint)

    def verify(self, checkpoint: Checkpoint) -> Iterator[float]:
        return self._holdings.verify(checkpoint)

    def dump(self, step: int, gradient: bool = False) -> Iterator[Part]:
        self._seal()
        return self._holdings.dump(step, gradient)

    def freeze(self, step: int) -> WriteParts:
        self._seal()
        return self._holdings.freeze(step)

    def train(self, first: int, stop: int, schedule: Schedule) -> Iterator[Report | Position | None]:
        self._seal()
        self._reports.clear()
        # Workers send their last reports before they answer a halt.
        for heard in self._steps(first, stop, schedule, late=self._keep_reports):
            if heard:
                self._keep_reports(*heard)
            yield from self.late_reports() if heard else [None]
            self._release_leavers()
            if self._roster.changed and not self._setup.checking:
                raise Disturbed("A member has come, or wants to leave.")
        yield self._position(stop)

    def late_reports(self) -> Iterator[Report]:
        while self._reports:
            yield self._reports.popleft()

    def reschedule(self, schedule: Schedule) -> None:
        for peer in self._holdings.workers:
            self._crew.send(peer, Message("schedule", vars(schedule)))

    def evaluate(self, split: str, step: int) -> Iterator[Scores]:
        self._seal()
        for heard in self._asker.stream(self._holdings.workers, self._asker.order("evaluate", step, split=split)):
            if heard:
                yield orders.read_scores(heard[1])

    def usage(self, step: int) -> list[dict[str, Any]]:
        replies = self._holdings.ask_copies(self._holdings.placement.primaries(), self._asker.order("usage", step))
        names = ("ids", "bytes", "staleness", "staleness_counts", "busy_seconds", "traffic_bytes")
        return [{name: each.fields.get(name) for name in names} for each in replies]

    def look(self) -> None:
        self._asker.hear()

    def _await_members(self, roles: list[str]) -> None:
        waited_s = 0.0
        while missing := [role for role in roles if not self._roster.present(role)]:
            if waited_s >= self._settings.start_timeout:
                raise Silent(
                    f"No {missing[0]} is left, and none has come for {self._settings.start_timeout:g} seconds. "
                    "Add --resume to go on from the last checkpoint."
                )
            if int(waited_s + self._crew.beat_s) // 10 > int(waited_s) // 10:
                self._crew.notice(f"No {missing[0]} is left. Waiting for a restart, or for `paceline cluster join`.")
            waited_s += self._crew.beat_s * (self._crew.hear() is None)

    def _await_replacements(self, servers: list[Peer]) -> None:
        """Before the state is loaded again, give lost servers' replacements a chance to take their part of it."""
        for _ in range(round(_REPLACEMENT_SECONDS / self._crew.beat_s)):
            if not any(role == "server" for role, _ in self._roster.awaited):
                break
            self._asker.hear()
        self._roster.awaited = {seat for seat in self._roster.awaited if seat[0] != "server"}
        if self._roster.present("server") != servers:
            raise Disturbed("A server has come.")

    def _introduce(self) -> None:
        """Tell each worker its rank and its peers, and its part of the data if the job has parts."""
        asker, workers = self._asker, self._holdings.workers
        if self._partitioner is not None and self._parts is None:
            self._parts, self.partition = self._partitioner(
                lambda: [each.get("speed", float) for each in asker.ask_all(workers, asker.order("measure"))]
            )
        meeting = None
        if self._settings.allreduce and self._settings.collective == "torch" and len(workers) > 1:
            meeting = asker.ask_all(workers[:1], asker.order("host"))[0].get("address", str)
        gpus = {(each.details["host"], each.details["gpu"]) for each in workers if each.details["gpu"]}
        group: dict[str, Any] = {"meeting": meeting, "nccl": len(gpus) == len(workers), "workers": self.workers}
        group |= {name: [each.details.get(name) for each in workers] for name in ("address", "features", "mailbox")}
        arrays = self._parts.arrays if self._parts else None
        held = asker.ask(
            [(each, asker.order("group", 0, arrays, rank=rank, **group)) for rank, each in enumerate(workers)]
        )
        if self.partition is not None:
            unreported = not any("cache_bytes" in part for part in self.partition["parts"])
            for index, part in enumerate(self.partition["parts"]):
                part |= held[self.workers.index(index)].get("held", dict) if index in self.workers else {}
            if unreported:
                self._crew.report_partition(self.partition)

    def _bring_level(self, agreed: Agreement[Peer], own: dict[Peer, Stand]) -> Position:
        holdings, asker = self._holdings, self._asker
        holdings.placement = agreed.placement
        if agreed.leader is not None:
            ahead = own[agreed.leader]
            behind = [each for each in holdings.workers if each not in own or own[each].beyond < ahead.beyond]
            holdings.catch_up(agreed.leader, behind, Position(ahead.beyond, ahead.rows), agreed.age)
        self._show_servers()
        if self._settings.slack is None:
            owed = [*agreed.gaps, *range(agreed.first, agreed.level)]
            holdings.ask_copies(agreed.placement.primaries()[:1], asker.order("owe", steps=owed, beyond=agreed.level))
        if agreed.gaps or agreed.first < agreed.level:
            deque(self._steps(agreed.first, agreed.level, self._setup.schedule((1.0,) * len(self.workers))), 0)
        return self._position(agreed.level)

    def _keep_reports(self, rank: int, message: Message) -> None:
        self._reports.extend(orders.read_reports(rank, message))

    def _steps(
        self, first: int, stop: int, schedule: Schedule, late: Hearer | None = None
    ) -> Iterator[tuple[int, Message] | None]:
        return self._asker.stream(
            self._holdings.workers, self._asker.order("train", first, stop=stop, **vars(schedule)), late
        )

    def _position(self, step: int) -> Position:
        """Answered only once every copy has applied all steps before this one."""
        holdings, question = self._holdings, self._asker.order("usage", step)
        if self._settings.allreduce:  # Its workers step last.
            replies = self._asker.ask_all(holdings.workers[:1], question)
        else:
            replies = holdings.ask_copies(holdings.placement.copies(), question)
        if step > self._level:
            self._level = step
            self._asker.progressed()
        return Position(step, replies[0].get("rows", int))

    def _show_servers(self) -> None:
        portions = [
            [[each.details["address"], each.name, each.details.get("shortcut")] for each in holders]
            for holders in self._holdings.placement.holders
        ]
        mailboxes = [server.details.get("mailbox") for server, _ in self._holdings.placement.copies()]
        order = self._asker.order("servers", portions=portions, mailboxes=mailboxes)
        self._asker.ask_all(self._holdings.workers, order)

    def _seal(self) -> None:
        if self._loading:
            self._holdings.seal()
            self._loading = False

    def _release_leavers(self) -> None:
        """Not while a save may still be reading from one."""
        for peer in [each for each in self._roster.peers.values() if each.retired and self._holdings.saved.is_set()]:
            self._crew.release(peer)
