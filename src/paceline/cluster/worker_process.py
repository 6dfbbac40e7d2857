"""A worker's process, or a standby's: it carries out the coordinator's orders."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, cast

from paceline.cluster import messages
from paceline.cluster.heartbeat import Heartbeat
from paceline.cluster.launch_config import LaunchConfig
from paceline.errors import PacelineError
from paceline.ps.allreduce import AllReduceStore
from paceline.ps.client import RemoteStore
from paceline.ps.compression import Compression
from paceline.ps.layout import Part
from paceline.ps.peers import Peers
from paceline.ps.server import Server
from paceline.ps.shared_step import SharedStore, can_share
from paceline.ps.step_blocks import StepBlockStore
from paceline.ps.store import LocalStore, Store
from paceline.trainer.balance import sparseness
from paceline.trainer.executor import PlanChanged, StateLost
from paceline.trainer.learning import PartitionedLearner, Training
from paceline.trainer.setup import Setup
from paceline.trainer.slicing import Schedule
from paceline.trainer.slowdown import slowed
from paceline.trainer.streams import Segment
from paceline.trainer.worker import SliceReport, Worker
from paceline.transport import shared_sums
from paceline.transport.addresses import LOOPBACK, Address, advertised
from paceline.transport.mailbox import Mailboxes
from paceline.transport.message import Message, answering
from paceline.transport.ring import Collective, Ring
from paceline.transport.shared_sums import SharedSums
from paceline.transport.sockets import IDLE_SECONDS, ConnectionLost, GenerationChanged, Link, Listener, PeerTimeout

_REPORT_SECONDS, _BALANCED_REPORT_SECONDS = 0.25, 0.08
_MEASURE_SECONDS = 0.4
_FEATURE_PORT_OFFSET = 2100  # Where ports are fixed: past those of the largest job.
_DONE = Message("done")

log = logging.getLogger(__name__)


class WorkerProcess:
    """Its links to servers and peers are rebuilt in each generation. Its data and its model are kept."""

    def __init__(
        self,
        setup: Setup,
        training: Training,
        place: tuple[int, str],
        coordinator: Link,
        launch_config: LaunchConfig,
        heartbeat_link: Heartbeat,
        private: str = "",
    ) -> None:
        self._setup, self._settings, self._spec, self._launch_config = (
            setup,
            setup.settings,
            training.spec,
            launch_config,
        )
        (self._index, self._device), self._coordinator, self._heartbeat_link = place, coordinator, heartbeat_link
        self._private = private
        self._network, own = coordinator.network, setup.own_layout(training.spec)
        self.details: dict[str, Any] = {"device": self._device, "digests": training.digests() if setup.checking else {}}
        self.details["gpu"] = (
            None if self._device == "cpu" else f"{os.environ.get('CUDA_VISIBLE_DEVICES')}/{self._device}"
        )
        self._mailboxes, self._peers_mailboxes = Mailboxes.in_arena(self._network.arena), list[int | None]()
        self.details["mailbox"] = None if self._mailboxes is None else self._mailboxes.own
        self._delegates = training.take_step_block is not None
        self._own_shard = Server(own, 0, partial(training.optimiser, own, 0, in_worker=True))
        self._local, self._learner = LocalStore(self._own_shard.shard), training.learner(alone=False)
        self._compression = Compression(self._spec, self._settings.compress, self._settings.compress_pulls)
        self._remote = RemoteStore(setup.served_layout(self._spec, self._settings.servers), [])
        self._learner.warm_up()
        self._remote.warm_up()
        if self._mailboxes is not None and self._settings.servers and self._spec.rule is not None:
            self._mailboxes.warm_up(self._spec.gradient_dtype)
        self._worker, self._residuals = Worker(setup, self._learner, self._local), iter(list[Part]())
        self._rank, self._size, self._last_order = 0, 1, (0, 0)
        self._collective: Collective | None = None
        self._meeting: socket.socket | None = None
        self._memory: int | None = None  # The descriptor through which the others reach this generation's sums.
        self._mapped: Collective | None = None
        self._exchanges = self._settings.allreduce or self._spec.lockstep
        self._put_back: Message | None = None
        self.address: str | None = None
        self.rank: int | None = None  # Until it is in a group.
        if self._exchanges:
            self._ring = Listener(self._network, launch_config.listen)
            self.address = advertised(self._ring.address, Address.parse(launch_config.advertise))
            if self._settings.collective == "torch":  # Now, so that a standby need not do it when it takes over.
                import paceline.transport.torch_group  # noqa: F401
        if isinstance(self._learner, PartitionedLearner):
            self._counter, self.details["features"] = self._open_for_features()

    @property
    def step(self) -> int:
        """The step that this worker's own tensors have reached."""
        return self._own_shard.shard.ledger.step

    def close(self) -> None:
        """Only a process that outlives its job needs this."""
        self._leave_group()
        self._worker.close()

    def serve(self) -> None:
        while True:
            order = self._next_order()
            if not self._is_new_order(order):
                continue
            self._last_order = order.get("generation", int), order.get("ticket", int)
            try:
                self._carry_out(order)
            except GenerationChanged:
                log.info("The order %r was interrupted", order.kind)
            except StateLost as loss:
                self._own_shard.is_whole = False
                self._coordinator.send(answering(order, Message("broken", {"reason": str(loss)})))
            except PlanChanged as change:
                known = {} if change.rows is None else {"rows": change.rows}
                self._coordinator.send(answering(order, Message("plan changed", known)))
            except ConnectionLost as error:
                log.warning("%s", error)
                self._coordinator.send(answering(order, Message("broken", {"reason": str(error)})))

    def _is_new_order(self, message: Message) -> bool:
        """Return whether this is an order that is newer than the last one carried out."""
        return "order" in message.fields and (message.fields["generation"], message.fields["ticket"]) > self._last_order

    def _carry_out(self, order: Message) -> None:
        turns = count()

        def answer(message: Message) -> None:
            self._coordinator.send(
                answering(order, Message(message.kind, {**message.fields, "turn": next(turns)}, message.arrays))
            )

        if order.kind == "train":
            self._train(order, answer)
        elif order.kind == "evaluate":
            for scores in self._worker.evaluate(order.get("split", str), order.get("step", int)):
                answer(messages.scores_message(scores))
        handlers: dict[str, Callable[[Message], Message]] = {
            "train": lambda _: Message("finished"),
            "evaluate": lambda _: Message("finished"),
            "halt": self._halt,
            "segment": self._take_segment,
            "measure": self._measure,
            "host": self._host,
            "share": self._share,
            "map": self._map,
            "group": self._group,
            "servers": self._link_to_servers,
            "dump residuals": self._dump_residuals,
            "load residuals": self._load_residuals,
        }
        answer(handlers.get(order.kind, self._ask_own_shard)(order))

    def _halt(self, order: Message) -> Message:
        generation = order.get("generation", int)
        self._network.generation = max(self._network.generation, generation)
        self._leave_group()
        status = self._own_shard.halt(generation)
        return Message("halted", {"statuses": {"": status} if status else {}})

    def _leave_group(self) -> None:
        if self._collective is not None:
            self._collective.close()
        if self._memory is not None:
            os.close(self._memory)
        self._collective = self._mapped = self._memory = None

    def _take_segment(self, order: Message) -> Message:
        assert self._setup.stream is not None
        self._setup.stream.current.segment = Segment.from_message(order)
        return _DONE

    def _measure(self, order: Message) -> Message:
        """Time some trial steps, and reply with the steps per second."""
        assert isinstance(self._learner, PartitionedLearner)
        self._learner.rehearse(self._slowed)  # The first meets cold caches.
        began, steps = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < _MEASURE_SECONDS or steps < 2:
            self._learner.rehearse(self._slowed)
            steps += 1
        return Message("measured", {"speed": steps / seconds})

    def _host(self, order: Message) -> Message:
        try:
            self._meeting = socket.create_server((self._own_host(), 0))
        except OSError as error:
            raise PacelineError(f"Cannot listen on {self._own_host()}: {error.strerror}. Change --listen.") from None
        return Message(
            "hosting", {"address": Address(self._own_host(as_told=True), self._meeting.getsockname()[1]).endpoint}
        )

    def _share(self, order: Message) -> Message:
        values = sum(map(math.prod, self._spec.dense.values()))
        self._memory, address = shared_sums.create(order.get("size", int), 8 * values) or (None, None)
        return Message("sharing", {"at": address})

    def _map(self, order: Message) -> Message:
        place = order.get("rank", int), order.get("size", int)
        with suppress(OSError):
            self._mapped = SharedSums(order.get("at", list), place, self._network, order.get("generation", int))
        return Message("mapped", {"mapped": self._mapped is not None})

    def _group(self, order: Message) -> Message:
        generation, workers = order.get("generation", int), order.get("workers", list)
        self._rank, self._peers_mailboxes = order.get("rank", int), order.get("mailbox", list)
        self.rank = self._rank
        self._size, self._index, held = len(workers), workers[self._rank], {}
        self._heartbeat_link.update(role="worker", index=self._index)
        log.info("Generation %d: worker %d, rank %d of %d", generation, self._index, self._rank, self._size)
        if isinstance(self._learner, PartitionedLearner):
            self._learner.occupy(order, self._index, self._counter)
            peers = dict(zip(workers, order.get("features", list), strict=True))
            held = self._learner.meet({index: at for index, at in peers.items() if index != self._index}, generation)
        if order.fields["meeting"] is not None:
            from paceline.transport.torch_group import TorchGroup

            gpu, meeting = self._device if order.get("nccl", bool) else None, Address.parse(order.get("meeting", str))
            log.info("All-reduce through %s, on %s", "NCCL" if gpu else "gloo", self._device)
            listening, place = self._meeting if self._rank == 0 else None, (self._rank, self._size)
            host = self._own_host(as_told=True)
            self._collective = TorchGroup(meeting, listening, host, place, gpu, self._network, generation)
        elif order.fields["memory"] is not None:
            self._collective = self._mapped
        elif self._exchanges:
            self._ring.generation = generation
            self._collective = Ring(self._ring, order.get("address", list), self._rank)
        return Message("grouped", {"held": held})

    def _link_to_servers(self, order: Message) -> Message:
        generation, shards = order.get("generation", int), order.get("shards", list)
        if self._settings.slack == 0:  # All copies then give the same values, so the nearest is asked.
            shards = [sorted(holders, key=lambda holder: not self._is_beside(holder[2])) for holders in shards]
        links = [[self._link_to(generation, *holder) for holder in holders] for holders in shards]
        replicas = [(number, link) for number, own in enumerate(links) for link in own[1:]]
        self._remote.close()
        layout = self._setup.served_layout(self._spec, len(links))
        self._remote = RemoteStore(layout, [own[0] for own in links], self._compression, replicas, generation)
        store = self._store(order.get("mailboxes", list))
        store.peers = Peers(self._rank, self._size, self._collective, store.costs)
        store.lockstep = self._spec.lockstep
        self._worker.regroup(self._slowed(store), self._rank, self._size)
        return _DONE

    def _link_to(self, generation: int, address: str, name: str, shortcut: str | None) -> Link:
        if shortcut and self._is_beside(shortcut):
            return Link(self._network, shortcut, name, generation, encrypted=False)
        return Link(self._network, address, name, generation)

    def _is_beside(self, shortcut: str | None) -> bool:
        """Return whether a server's private socket lies in the private folder of this worker's own command."""
        return shortcut is not None and shortcut.startswith(f"ipc://{self._private}/")

    def _store(self, servers: list[Any]) -> Store:
        """Return the fastest kind that suits these servers, given each copy's mailbox. All workers choose alike."""
        remote, settings, workers = self._remote, self._settings, cast(list[Any], self._peers_mailboxes)
        if self._collective is not None and settings.allreduce:
            return AllReduceStore(self._spec, self._local, self._collective, remote)
        if self._delegates and len(servers) == 1:
            return StepBlockStore(remote)
        is_plain = settings.compress == "none" and not settings.compress_pulls and can_share(remote.layout)
        # A server has one mailbox. With replicas, or after one has taken over, it holds several shards.
        one_each = len(set(servers)) == len(servers) == remote.layout.servers
        if self._mailboxes is not None and is_plain and one_each and None not in workers + servers:
            return SharedStore(remote, self._mailboxes, workers, servers)
        return remote

    def _dump_residuals(self, order: Message) -> Message:
        if order.get("number", int) == 0:
            self._residuals = self._compression.parts(self._rank)
        return Message("part", arrays=part.arrays()) if (part := next(self._residuals, None)) else _DONE

    def _load_residuals(self, order: Message) -> Message:
        self._compression.load(Part.from_arrays(dict(order.arrays)), self._rank, self._size)
        return _DONE

    def _ask_own_shard(self, order: Message) -> Message:
        if order.fields.get("residuals"):
            self._compression.clear()
        ((_, reply),) = self._own_shard.handle(b"", order)
        self._local.shard = self._own_shard.shard
        return reply

    def _train(self, order: Message, answer: Callable[[Message], None]) -> None:
        """Train, and send the reports in batches: waking the coordinator at every step takes a core from a worker."""
        bunch: list[SliceReport] = []
        schedule, sent_at, generation = messages.read_schedule(order), -math.inf, order.get("generation", int)
        period_s = _REPORT_SECONDS if schedule.until is None else _BALANCED_REPORT_SECONDS * sparseness(self._size)
        if (bookmark := self._setup.bookmark) is not None:
            bookmark.update(order.get("bookmark", dict))

        def send() -> None:
            nonlocal sent_at
            if bunch:
                reports = messages.reports_message(bunch)
                answer(Message(reports.kind, {**reports.fields, "bookmark": bookmark}, reports.arrays))
                bunch.clear()
                sent_at = time.monotonic()

        def renew(wait: bool) -> Schedule | None:
            if wait:
                send()
            began, message = time.perf_counter(), self._next_order() if wait else self._coordinator.arrived()
            self._remote.costs["wait_seconds"] += time.perf_counter() - began
            if message is not None and self._is_new_order(message):
                self._put_back = message
                raise GenerationChanged
            return messages.read_schedule(message) if message and message.kind == "schedule" else None

        try:
            for report in self._worker.train(order.get("step", int), order.get("stop", int), schedule, renew):
                bunch.append(report)
                if time.monotonic() - sent_at >= period_s:
                    send()
                self._network.check(generation)
        except (GenerationChanged, ConnectionLost, PlanChanged, StateLost):
            send()  # These steps count in the epoch's loss.
            raise
        send()

    def _next_order(self) -> Message:
        order, self._put_back = self._put_back, None
        while order is None:  # The launcher or the heartbeat link ends this process.
            with suppress(PeerTimeout):
                order = self._coordinator.receive(IDLE_SECONDS)
        return order

    def _slowed(self, store: Store) -> Store:
        return slowed(store, self._settings, self._index)

    def _own_host(self, as_told: bool = False) -> str:
        listen = self._launch_config.listen
        bound = LOOPBACK if listen.startswith("ipc:") else Address.parse(listen).host
        return (as_told and Address.parse(self._launch_config.advertise).host) or bound

    def _open_for_features(self) -> tuple[Listener, str]:
        listen, advertise = self._launch_config.listen, Address.parse(self._launch_config.advertise)
        if listen.startswith("ipc:"):
            return (listener := Listener(self._network, f"{listen}f")), listener.address
        listener = Listener(self._network, Address.parse(listen).shifted(_FEATURE_PORT_OFFSET).endpoint)
        return listener, advertised(listener.address, advertise.shifted(_FEATURE_PORT_OFFSET))
