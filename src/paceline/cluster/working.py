"""A worker's process: it finds the servers and its peers, then carries out the coordinator's orders."""

import logging
import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from paceline.cluster import orders
from paceline.cluster.briefing import Briefing
from paceline.errors import PacelineError
from paceline.ps.allreduce import AllReduceStore
from paceline.ps.client import RemoteStore
from paceline.ps.server import Server
from paceline.ps.store import LocalStore, Store
from paceline.settings.schema import Settings
from paceline.training.learning import Training
from paceline.training.setup import Setup
from paceline.training.worker import Report, Worker
from paceline.wire.addresses import LOOPBACK, Address, advertised
from paceline.wire.message import Message
from paceline.wire.ring import Collective, Ring
from paceline.wire.sockets import Link, Listener, Network, Silent

_IDLE_SECONDS = 60.0
_REPORT_SECONDS = 0.25

log = logging.getLogger(__name__)


def work(
    setup: Setup,
    training: Training,
    place: tuple[int, str],
    coordinator: Link,
    briefing: Briefing,
    announce: Callable[[str | None, dict[str, Any]], None],
) -> None:
    (index, device), network = place, coordinator.network
    own, served = setup.layouts(training.spec)
    digests = training.digests() if setup.checking else {}
    home = Server(own, 0, partial(training.optimiser, own, 0, in_worker=True))
    links: list[Link] = []
    local, remote, learner = LocalStore(home.shard), RemoteStore(served, links, index), training.learner(alone=False)
    learner.warm_up()
    remote.warm_up()
    address, join_peers = _open_to_peers(setup.settings, place, network, briefing)
    gpu = None if device == "cpu" else f"{os.environ.get('CUDA_VISIBLE_DEVICES')}/{device}"
    announce(address, {"device": device, "gpu": gpu, "digests": digests})
    welcome = _next_order(coordinator)
    links += [Link(network, each, f"server {n}") for n, each in enumerate(welcome.get("servers", list))]
    store: Store = AllReduceStore(training.spec, local, join_peers(welcome), remote) if join_peers else remote
    worker = Worker(setup, learner, store, index)
    while True:
        order = _next_order(coordinator)
        remote.generation = order.get("generation", int)
        answers: Iterable[Message]
        if order.kind == "train":
            answers = map(orders.reports_message, _bunched(worker.train(*orders.read_train_order(order))))
        elif order.kind == "evaluate":
            answers = map(orders.scores_message, worker.evaluate(order.get("split", str), order.get("step", int)))
        else:
            answers = [reply for _, reply in home.handle(b"", order)]
            local.shard = home.shard
        for answer in answers:
            coordinator.send(answer)
        coordinator.send(Message("finished"))


def _open_to_peers(
    settings: Settings, place: tuple[int, str], network: Network, briefing: Briefing
) -> tuple[str | None, Callable[[Message], Collective] | None]:
    """For all-reduce, return where this worker listens, and how it joins the others once it is welcomed."""
    (index, device), advertise = place, Address.parse(briefing.advertise)
    if not settings.allreduce:
        return None, None
    if settings.collective == "ring" or settings.workers == 1:
        listener = Listener(network, briefing.listen)
        return advertised(listener.address, advertise), lambda welcome: Ring(
            listener, welcome.get("workers", list), index
        )
    from paceline.wire.torch_group import TorchGroup

    bound = Address(LOOPBACK) if briefing.listen.startswith("ipc:") else Address.parse(briefing.listen.rstrip("*"))
    try:
        listening = socket.create_server(bound) if index == 0 else None
    except OSError as error:
        raise PacelineError(f"Cannot listen on {briefing.listen}: {error.strerror}. Change --listen.") from None
    own = advertise.over(Address(*listening.getsockname()) if listening else bound)

    def join(welcome: Message) -> Collective:
        gpu, meeting = device if welcome.get("nccl", bool) else None, Address.parse(welcome.get("workers", list)[0])
        log.info("All-reduce through %s, on %s", "NCCL" if gpu else "gloo", device)
        return TorchGroup(meeting, listening, own.host, (index, settings.workers), gpu, network.timeout_s)

    return own.endpoint if listening else None, join


def _next_order(coordinator: Link) -> Message:
    while True:  # The coordinator holds the deadlines, and the launcher or the lifeline this process's life.
        try:
            return coordinator.receive(_IDLE_SECONDS)
        except Silent:
            continue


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
