"""A worker's process: it finds the servers and its peers, then carries out the coordinator's orders."""

import logging
import math
import os
import socket
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from paceline.cluster import orders
from paceline.cluster.briefing import Briefing
from paceline.errors import PacelineError
from paceline.ps.allreduce import AllReduceStore
from paceline.ps.client import RemoteStore
from paceline.ps.compression import Compression
from paceline.ps.layout import Part
from paceline.ps.server import Server
from paceline.ps.store import Costs, LocalStore, Store
from paceline.settings.schema import Settings
from paceline.training.learning import Resident, Training
from paceline.training.setup import Setup
from paceline.training.shares import Schedule
from paceline.training.slowdown import SlowedStore
from paceline.training.worker import Report, Worker
from paceline.wire.addresses import LOOPBACK, Address, advertised
from paceline.wire.message import Message
from paceline.wire.ring import Collective, Ring
from paceline.wire.sockets import Link, Listener, Network, Silent

_IDLE_SECONDS = 60.0
_REPORT_SECONDS, _BALANCED_REPORT_SECONDS = 0.25, 0.08
_MEASURE_SECONDS = 0.4
_FEATURE_PORT_OFFSET = 2100  # Where ports are fixed: past those of the largest job.

log = logging.getLogger(__name__)


def work(
    setup: Setup,
    training: Training,
    place: tuple[int, str],
    coordinator: Link,
    briefing: Briefing,
    announce: Callable[[str | None, dict[str, Any]], None],
) -> None:
    (index, device), network, settings = place, coordinator.network, setup.settings
    own, served = setup.layouts(training.spec)
    digests = training.digests() if setup.checking else {}
    home = Server(own, 0, partial(training.optimiser, own, 0, in_worker=True))
    compression = Compression(training.spec, settings.compress, settings.compress_pulls)
    links: list[Link] = []
    local, remote = LocalStore(home.shard), RemoteStore(served, links, index, compression)
    learner = training.learner(alone=False)
    learner.warm_up()
    remote.warm_up()
    address, join_peers = _open_to_peers(settings, place, network, briefing)
    details: dict[str, Any] = {"device": device, "digests": digests}
    details |= {"gpu": None if device == "cpu" else f"{os.environ.get('CUDA_VISIBLE_DEVICES')}/{device}"}
    if isinstance(learner, Resident):
        counter, details["features"] = _open_for_features(network, briefing)
    announce(address, details)
    welcome = _next_order(coordinator)
    links += [Link(network, each, f"server {n}") for n, each in enumerate(welcome.get("servers", list))]
    store: Store = AllReduceStore(training.spec, local, join_peers(welcome), remote) if join_peers else remote

    def slowed(store: Store) -> Store:
        return SlowedStore(store, settings.slowdown[index]) if settings.slowdown else store

    worker, residuals = Worker(setup, learner, slowed(store), index), iter(list[Part]())
    while True:
        if (order := _next_order(coordinator)).kind == "schedule":  # It came too late to matter.
            continue
        remote.generation = order.get("generation", int)
        answers: Iterable[Message] = []
        if order.kind == "train":
            _train(worker, order, coordinator, store.costs)
        elif order.kind == "evaluate":
            answers = map(orders.scores_message, worker.evaluate(order.get("split", str), order.get("step", int)))
        elif order.kind == "measure" and isinstance(learner, Resident):
            answers = [Message("measured", {"speed": _steps_a_second(partial(learner.rehearse, slowed))})]
        elif order.kind == "occupy" and isinstance(learner, Resident):
            answers = [Message("held", learner.occupy(order, index, counter, welcome.get("features", list)))]
        elif order.kind == "dump residuals":
            residuals = residuals if order.get("number", int) else compression.parts(index)
            answers = [Message("part", arrays=part.arrays()) if (part := next(residuals, None)) else Message("done")]
        elif order.kind == "load residuals":
            compression.load(Part.from_arrays(dict(order.arrays)), index, settings.workers)
        else:
            if order.kind == "reset":
                compression.clear()
            answers = [reply for _, reply in home.handle(b"", order)]
            local.shard = home.shard
        for answer in answers:
            coordinator.send(answer)
        coordinator.send(Message("finished"))


def _train(worker: Worker, order: Message, coordinator: Link, costs: Costs) -> None:
    """Reports go in bunches, since waking the coordinator at every step takes a core from a worker."""
    bunch: list[Report] = []
    schedule, sent_at = orders.read_schedule(order), -math.inf
    period_s = _REPORT_SECONDS if schedule.until is None else _BALANCED_REPORT_SECONDS

    def send() -> None:
        nonlocal sent_at
        if bunch:
            coordinator.send(orders.reports_message(bunch))
            bunch.clear()
            sent_at = time.monotonic()

    def renew(wait: bool) -> Schedule | None:
        if not wait:
            return None if (message := coordinator.arrived()) is None else orders.read_schedule(message)
        send()
        began, message = time.perf_counter(), _next_order(coordinator)
        costs["wait_seconds"] += time.perf_counter() - began
        return orders.read_schedule(message)

    for report in worker.train(order.get("step", int), order.get("stop", int), schedule, renew):
        bunch.append(report)
        if time.monotonic() - sent_at >= period_s:
            send()
    send()


def _steps_a_second(step: Callable[[], None]) -> float:
    step()  # The first meets cold caches.
    began, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < _MEASURE_SECONDS or steps < 2:
        step()
        steps += 1
    return steps / seconds


def _open_for_features(network: Network, briefing: Briefing) -> tuple[Listener, str]:
    if briefing.listen.startswith("ipc:"):
        return (listener := Listener(network, f"{briefing.listen}f")), listener.address
    listener = Listener(network, Address.parse(briefing.listen).shifted(_FEATURE_PORT_OFFSET).endpoint)
    return listener, advertised(listener.address, Address.parse(briefing.advertise).shifted(_FEATURE_PORT_OFFSET))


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

    bound = Address(LOOPBACK) if briefing.listen.startswith("ipc:") else Address.parse(briefing.listen)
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
