"""What each role does once its process is up. Members serve until the job or their launcher ends them."""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from paceline.cluster.briefing import Briefing
from paceline.cluster.child import Place, described
from paceline.cluster.coordinator import RemoteTeam
from paceline.cluster.joining import Lifeline, introduce, on_this_machine
from paceline.cluster.members import Members
from paceline.cluster.working import work
from paceline.jobs import kind_of
from paceline.machine import wake_without_preempting
from paceline.modules import given
from paceline.ps.server import Server
from paceline.settings.schema import Settings
from paceline.training.check import Checker
from paceline.training.driver import Driver, Observer
from paceline.training.folder import RunFolder, this_process
from paceline.training.learning import Partitioned, Training
from paceline.training.setup import Setup
from paceline.wire.addresses import Address, advertised
from paceline.wire.arena import Arena
from paceline.wire.message import Message
from paceline.wire.sockets import Link, Listener, Network

# An idle member only wakes to wait again: the coordinator holds the deadlines, the launcher its life.
_IDLE_SECONDS = 60.0
# Members outwait the coordinator, which can tell better who is at fault.
_GRACE_SECONDS = 30.0

log = logging.getLogger(__name__)


def play(place: Place, told: Message, tell: Observer, resources: ExitStack) -> None:
    if place.role != "worker":  # On a busy machine, each of a worker's wakings would wait for a turn.
        wake_without_preempting()
    briefing = Briefing.from_message(told)
    resources.enter_context(given.running(given.unwrap(briefing.parcel) if briefing.parcel else None))
    timeout_s = briefing.typed.get("timeout", Settings.timeout)
    patience = timeout_s if place.role == "coordinator" else 2 * timeout_s + _GRACE_SECONDS
    arena = None if place.arena is None else Arena(place.arena, place.member)
    network = resources.enter_context(Network(briefing.token, patience, arena, briefing.secret))
    if briefing.setup is not None:
        resources.enter_context(RunFolder(briefing.folder).logging_as(place.role, place.number))
        _coordinate(briefing.setup, briefing, network, tell)
        return
    coordinator = Link(network, briefing.coordinator, "the coordinator")
    setup = introduce(coordinator, place, briefing, tell)
    lifeline = Lifeline(network, place, briefing, tell) if briefing.spread else None

    def announce(address: str | None, details: dict[str, Any]) -> None:
        gc.freeze()  # The compiler's objects would make each full collection stall a step.
        coordinator.send(Message("ready", this_process(place.role, place.number, address) | details))

    try:
        resources.enter_context(RunFolder(briefing.folder).logging_as(place.role, place.number))
        setup, device = on_this_machine(setup, place, briefing)
        training = kind_of(setup.settings).training(setup, device)
        if place.role == "server":
            _serve(setup, training, place.number, Listener(network, briefing.listen), briefing, announce)
        else:
            work(setup, training, (place.number, device), coordinator, briefing, announce)
    except Exception as error:
        if lifeline is not None:
            lifeline.report(described(error))
        raise


def _coordinate(setup: Setup, briefing: Briefing, network: Network, tell: Observer) -> None:
    listener = Listener(network, briefing.listen, "--set coordinator=HOST:PORT")
    members, folder = Members(listener, setup, briefing.typed, tell), RunFolder(setup.folder)
    try:
        told = members.gather()
        processes = [{name: each[name] for name in this_process("", 0, None)} for each in told.values()]
        folder.record_processes([this_process("coordinator", 0, briefing.coordinator), *processes])
        for process in processes:
            folder.record_event("join", **process)
        # A check's reference runs here, on the first worker's kind of device if this machine has it.
        device = told["worker", 0]["device"] if setup.checking and not briefing.spread else "cpu"
        training = kind_of(setup.settings).training(setup, device)
        team = RemoteTeam(members, told, setup, training.spec)
        partition = None
        if isinstance(training, Partitioned):
            partition = team.settle_in(training)
            folder.record_event("partition", **partition)
            tell("partition", partition)
            setup = replace(setup, settings=replace(setup.settings, speeds=tuple(partition["speeds"])))
        if setup.checking:
            workers = [each for (role, _), each in told.items() if role == "worker"]
            result = Checker(setup, training, team, workers, tell).run()
        else:
            result = Driver(setup, training, team, tell, partition).run()
    except Exception as error:
        members.dismiss(Message("error", described(error)))
        raise
    members.dismiss(Message("done", result))
    tell("done", result)


def _serve(
    setup: Setup,
    training: Training,
    index: int,
    listener: Listener,
    briefing: Briefing,
    announce: Callable[[str | None, dict[str, Any]], None],
) -> None:
    layout = setup.layouts(training.spec)[1]
    server = Server(layout, index, partial(training.optimiser, layout, index, in_worker=False))
    server.warm_up()
    announce(advertised(listener.address, Address.parse(briefing.advertise)), {})
    log.info("Listening on %s", listener.address)
    while True:
        if arrival := listener.receive(_IDLE_SECONDS):
            for peer, reply in server.handle(*arrival):
                listener.send(peer, reply)
                if reply.kind in ("usage", "refused"):
                    log.info("%s %s", reply.kind, reply.fields)
