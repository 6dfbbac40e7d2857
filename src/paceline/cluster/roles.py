"""What each role does once its process is up. Members serve until the launcher ends them."""

import gc
import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from paceline.cluster import orders
from paceline.cluster.child import Place
from paceline.cluster.coordinator import RemoteTeam
from paceline.cluster.private import PrivateFolder
from paceline.jobs import kind_of
from paceline.ps.client import RemoteStore
from paceline.ps.layout import Layout
from paceline.ps.server import Server
from paceline.training.driver import Driver, Observer
from paceline.training.folder import RunFolder, this_process
from paceline.training.job import Job
from paceline.training.setup import Setup
from paceline.training.worker import Report, Worker
from paceline.wire.arena import Arena
from paceline.wire.message import Message
from paceline.wire.sockets import Link, Listener, Network, Silent

# An idle member only wakes to wait again: the coordinator holds the deadlines, the launcher its life.
_IDLE_SECONDS = 60.0
# Members outwait the coordinator, which can tell better who is at fault.
_GRACE_SECONDS = 30.0
_REPORT_SECONDS = 0.25

log = logging.getLogger(__name__)


def play(place: Place, tell: Observer, resources: ExitStack) -> None:
    role, index, private = place.role, place.number, PrivateFolder(Path(place.private))
    setup = Setup.from_message(private.read_setup())
    resources.enter_context(RunFolder(setup.folder).logging_as(role, index))
    job = kind_of(setup.settings).create(setup.settings, setup.features, index)
    layout = Layout(job.spec, setup.settings.servers, setup.settings.slack)
    timeout_s = setup.settings.timeout
    patience = timeout_s if role == "coordinator" else 2 * timeout_s + _GRACE_SECONDS
    arena = None if place.arena is None else Arena(place.arena, place.member)
    network = resources.enter_context(Network(private.token, patience, arena))
    if role == "coordinator":
        _coordinate(setup, job, layout, network, private, tell)
        return
    coordinator = Link(network, private.address("coordinator", 0), "coordinator 0")
    if role == "server":
        _serve(Server(layout, index), Listener(network, private.address(role, index)), coordinator, index)
    else:
        _work(setup, job, layout, network, coordinator, index)


def _coordinate(
    setup: Setup, job: Job, layout: Layout, network: Network, private: PrivateFolder, tell: Observer
) -> None:
    told_at = 0.0

    def alive() -> None:
        nonlocal told_at
        if time.monotonic() - told_at > 1:
            told_at = time.monotonic()
            tell("alive", {})

    listener = Listener(network, private.address("coordinator", 0))
    team = RemoteTeam(network, listener, layout, alive)
    members = team.gather(setup.settings.workers, setup.settings.start_timeout)
    folder = RunFolder(setup.folder)
    folder.record_processes([this_process("coordinator", 0, listener.address), *members])
    for member in members:
        folder.record_event("join", **member)
    tell("done", Driver(setup, job, team, tell).run())


def _serve(server: Server, listener: Listener, coordinator: Link, index: int) -> None:
    server.warm_up()
    gc.freeze()
    coordinator.send(Message("hello", this_process("server", index, listener.address)))
    log.info("Listening on %s", listener.address)
    while True:
        if arrival := listener.receive(_IDLE_SECONDS):
            for peer, reply in server.handle(*arrival):
                listener.send(peer, reply)
                if reply.kind in ("usage", "refused"):
                    log.info("%s %s", reply.kind, reply.fields)


def _work(setup: Setup, job: Job, layout: Layout, network: Network, coordinator: Link, index: int) -> None:
    servers: list[Link] = []
    store = RemoteStore(layout, servers, index)
    worker = Worker(setup, job, store, index)
    worker.warm_up()
    store.warm_up()
    gc.freeze()  # The compiler's objects would make each full collection stall the step.
    coordinator.send(Message("hello", this_process("worker", index, None)))
    while True:
        try:
            order = coordinator.receive(_IDLE_SECONDS)
        except Silent:
            continue
        if order.kind == "welcome":
            servers[:] = [Link(network, address, f"server {n}") for n, address in enumerate(order.get("servers", list))]
            continue
        store.generation = order.get("generation", int)
        if order.kind == "train":
            answers = map(orders.reports_message, _bunched(worker.train(*orders.read_train_order(order))))
        else:
            answers = map(orders.scores_message, worker.evaluate(order.get("split", str), order.get("step", int)))
        for answer in answers:
            coordinator.send(answer)
        coordinator.send(Message("finished"))


def _bunched(reports: Iterable[Report]) -> Iterator[list[Report]]:
    """Group reports, since waking the coordinator at every step takes a core from a worker."""
    bunch, sent_at = [], -_REPORT_SECONDS
    for report in reports:
        bunch.append(report)
        if time.monotonic() - sent_at >= _REPORT_SECONDS:
            yield bunch
            bunch, sent_at = [], time.monotonic()
    if bunch:
        yield bunch
