"""What each role does once its process is up. Members serve until the job or their launcher ends them."""

import gc
import json
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy

from paceline.cluster.asking import Asker
from paceline.cluster.briefing import Briefing
from paceline.cluster.child import Place, described
from paceline.cluster.coordinator import RemoteTeam
from paceline.cluster.joining import introduce, on_this_machine
from paceline.cluster.lifeline import Lifeline
from paceline.cluster.members import Members
from paceline.cluster.working import Working
from paceline.jobs import kind_of
from paceline.machine import wake_without_preempting
from paceline.modules import given
from paceline.ps.files import CheckpointFiles
from paceline.ps.host import Host
from paceline.ps.server import Server
from paceline.ps.transfers import ServerLinks
from paceline.settings.schema import Settings
from paceline.signals import StopRequest, asked_to_stop
from paceline.storage import replacing
from paceline.training.check import Checker
from paceline.training.driver import Driver, Observer
from paceline.training.folder import RunFolder, this_process
from paceline.training.learning import Partitioned, Training
from paceline.training.setup import Setup
from paceline.wire.addresses import Address, advertised
from paceline.wire.arena import Arena
from paceline.wire.mailbox import Mailboxes
from paceline.wire.message import Message
from paceline.wire.sockets import IDLE_SECONDS, Link, Listener, Network

# Members outwait the coordinator, which can tell better who is at fault.
_GRACE_SECONDS = 30.0
_GENERATIONS_IN_A_LIFE = 1 << 32  # So that a coordinator's are all above its predecessor's.

log = logging.getLogger(__name__)


def play(place: Place, told: Message, tell: Observer, resources: ExitStack) -> None:
    if place.role in ("server", "coordinator"):  # On a busy machine, each of a worker's wakings would wait for a turn.
        wake_without_preempting()
    briefing = Briefing.from_message(told)
    resources.enter_context(given.running(given.unwrap(briefing.parcel) if briefing.parcel else None))
    timeout_s = briefing.typed.get("timeout", Settings.timeout)
    patience = timeout_s if place.role == "coordinator" else 2 * timeout_s + _GRACE_SECONDS
    arena = None if place.arena is None else Arena(place.arena, place.member, place.private)
    network = resources.enter_context(Network(briefing.token, patience, arena, briefing.secret))
    if briefing.setup is not None:
        resources.enter_context(RunFolder(briefing.folder).logging_as(place.role, place.number))
        stopping = resources.enter_context(asked_to_stop(briefing.setup.settings.stop_timeout))
        _coordinate(briefing.setup, briefing, network, tell, Path(place.private), stopping)
        return
    coordinator = Link(network, briefing.coordinator, "the coordinator")
    setup, place = introduce(coordinator, place, briefing, tell)
    network.timeout_s = 2 * setup.settings.timeout + _GRACE_SECONDS if briefing.guest else patience
    lifeline = Lifeline(coordinator, (place.role, place.number), setup.settings, briefing, tell)

    def announce(address: str | None, details: dict[str, Any]) -> None:
        gc.freeze()  # The compiler's objects would make each full collection stall a step.
        lifeline.update(details=this_process(place.role, place.number, address) | details)
        tell("ready", {"role": place.role, "index": place.number})

    try:
        resources.enter_context(RunFolder(briefing.folder).logging_as(place.role, place.number))
        # Shared storage may be mounted at the path that this command names, or at the coordinator's.
        files = CheckpointFiles([briefing.folder, setup.folder], setup.origin)
        setup, device = on_this_machine(setup, place, briefing)
        training = kind_of(setup.settings).training(setup, device)
        if place.role == "server":
            _serve(setup, training, Listener(network, briefing.listen), briefing, files, announce, place.private)
        else:
            working = Working(setup, training, (place.number, device), coordinator, briefing, lifeline, place.private)
            announce(working.address, working.details)
            working.serve()
    except Exception as error:
        if briefing.spread:
            lifeline.report(described(error))
        raise


def _coordinate(
    setup: Setup, briefing: Briefing, network: Network, tell: Observer, private: Path, stopping: StopRequest
) -> None:
    listener = Listener(network, briefing.listen, "--set coordinator=HOST:PORT")
    members = Members(listener, setup, briefing, tell, stopping)
    try:
        (members.regather if briefing.life else members.gather)()
        tell("gathered", {})
        stored = RunFolder(setup.folder).read_summary() if setup.finished else None
        result = stored or _lead(members, setup, briefing, tell, private, stopping)
    except Exception as error:
        members.dismiss(Message("error", described(error)))
        raise
    members.dismiss(Message("done", result))
    tell("done", result)


def _lead(
    members: Members, setup: Setup, briefing: Briefing, tell: Observer, private: Path, stopping: StopRequest
) -> dict[str, Any]:
    workers = [each.details for each in members.roster.present("worker")]
    # A check's reference runs here, on the first worker's kind of device if this machine has it.
    device = workers[0]["device"] if setup.checking and not briefing.spread else "cpu"
    training = kind_of(setup.settings).training(setup, device)
    partitioner = (
        partial(_partition_once, training, private / "partition") if isinstance(training, Partitioned) else None
    )
    asker = Asker(members, setup.settings.timeout, briefing.life * _GENERATIONS_IN_A_LIFE)
    team = RemoteTeam(members, asker, setup, training.spec, partitioner)
    if setup.checking:
        return Checker(setup, training, team, workers, tell).run()
    return Driver(setup, training, team, tell, stopping, successor=briefing.life > 0).run()


def _partition_once(
    training: Partitioned, kept: Path, measure: Callable[[], list[float]]
) -> tuple[Message, dict[str, Any]]:
    """The workers keep their parts when the coordinator is lost, so its successor must know the same."""
    if not kept.exists():
        parts, report = training.partition(measure)
        with replacing(kept) as file:
            file.write(safetensors.numpy.save(dict(parts.arrays), {"report": json.dumps(report)}))
    with safetensors.safe_open(kept, "numpy") as stored:
        return Message("parts", arrays=safetensors.numpy.load_file(kept)), json.loads(stored.metadata()["report"])


def _serve(
    setup: Setup,
    training: Training,
    listener: Listener,
    briefing: Briefing,
    files: CheckpointFiles,
    announce: Callable[[str | None, dict[str, Any]], None],
    private: str,
) -> None:
    def make(number: int, portions: int) -> Server:
        layout = setup.served_layout(training.spec, portions)
        optimiser = partial(training.optimiser, layout, number, in_worker=False)
        return Server(layout, number, optimiser, mailboxes, training.take_stride)

    mailboxes = Mailboxes.in_arena(listener.network.arena)
    make(0, setup.settings.servers).warm_up()
    host = Host(make, partial(setup.served_layout, training.spec), files, ServerLinks(listener.network))
    details: dict[str, Any] = {"mailbox": None if mailboxes is None else mailboxes.own}
    if briefing.secret:  # The worker beside it is spared the cost of encryption.
        listener.also_listen_privately(details.setdefault("shortcut", f"ipc://{private}/server-{os.getpid()}"))
    announce(advertised(listener.address, Address.parse(briefing.advertise)), details)
    log.info("Listening on %s", listener.address)
    began = time.thread_time()
    while True:
        if arrival := listener.receive(IDLE_SECONDS):
            for peer, reply in host.handle(*arrival):
                if reply.kind == "usage":  # A server itself holds no clock.
                    load = {"busy_seconds": time.thread_time() - began, "traffic_bytes": host.traffic_bytes}
                    load["traffic_bytes"] += mailboxes.traffic_bytes if mailboxes else 0
                    reply = Message("usage", {**reply.fields, **load})
                listener.offer(peer, reply)  # A peer that has stopped reading must not stop the others.
                if reply.kind in ("usage", "refused", "halted"):
                    log.info("%s %s", reply.kind, reply.fields)
