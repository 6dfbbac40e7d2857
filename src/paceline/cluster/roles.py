"""The main function of each role. Workers and servers run until the job or their launcher ends them."""

import gc
import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy

from paceline.cluster import running_job
from paceline.cluster.connections import MemberConnections
from paceline.cluster.console import forward_output
from paceline.cluster.dispatcher import Dispatcher
from paceline.cluster.executor import ClusterExecutor
from paceline.cluster.handshake import introduce, on_this_machine
from paceline.cluster.heartbeat import Heartbeat
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import ProcessInfo, described
from paceline.cluster.worker_process import WorkerProcess
from paceline.config.schema import Settings
from paceline.machine import wake_without_preempting
from paceline.ps.files import CheckpointFiles
from paceline.ps.host import ShardHost
from paceline.ps.server import Server
from paceline.ps.transfers import ServerLinks
from paceline.signals import StopRequest, asked_to_stop
from paceline.storage import replacing
from paceline.trainer.check import Checker
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.job_type import step_job
from paceline.trainer.learning import PartitionedTraining, Training
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer, trainer_type
from paceline.transport.addresses import Address, advertised
from paceline.transport.mailbox import Mailboxes
from paceline.transport.message import Message
from paceline.transport.shared_memory import SharedArena
from paceline.transport.sockets import IDLE_SECONDS, Link, Listener, Network

# Members wait longer than the coordinator, which can better tell who is at fault.
_GRACE_SECONDS = 30.0
_GENERATIONS_IN_A_LIFE = 1 << 32  # A new coordinator's generations must exceed its predecessor's.

log = logging.getLogger(__name__)


def play(place: ProcessInfo, told: Message, tell: Observer, resources: ExitStack) -> None:
    # Otherwise, on a busy machine, each message sent would cost the worker its core.
    if place.role in ("server", "coordinator"):
        wake_without_preempting()
    launch_config = LaunchConfig.from_message(told)
    resources.enter_context(
        running_job.running(running_job.unwrap(launch_config.serialised_job) if launch_config.serialised_job else None)
    )
    timeout_s = launch_config.typed.get("timeout", Settings.timeout)
    patience = timeout_s if place.role == "coordinator" else patience_of_member(timeout_s)
    arena = None if place.arena is None else SharedArena(place.arena, place.member, place.private)
    network = resources.enter_context(Network(launch_config.token, patience, arena, launch_config.secret))
    if launch_config.setup is not None:
        resources.enter_context(RunFolder(launch_config.folder).logging_as(place.role, place.number))
        stopping = resources.enter_context(asked_to_stop(launch_config.setup.settings.stop_timeout))
        _coordinate(launch_config.setup, launch_config, network, tell, Path(place.private), stopping)
        return
    coordinator = Link(network, launch_config.coordinator, "the coordinator")
    setup, place = introduce(coordinator, place, launch_config, tell)
    network.timeout_s = patience_of_member(setup.settings.timeout) if launch_config.guest else patience
    heartbeat_link = Heartbeat(coordinator, (place.role, place.number), setup.settings, launch_config, tell)
    is_ready = threading.Event()

    def announce(address: str | None, details: dict[str, Any]) -> None:
        gc.freeze()  # The compiler's objects would make each full collection stall a step.
        heartbeat_link.update(details=this_process(place.role, place.number, address) | details)
        is_ready.set()
        tell("ready", {"role": place.role, "index": place.number})

    try:
        resources.enter_context(RunFolder(launch_config.folder).logging_as(place.role, place.number))
        # Shared storage may be mounted at the path that this command names, or at the coordinator's.
        files = CheckpointFiles([launch_config.folder, setup.folder], setup.origin)
        setup, device = on_this_machine(setup, place, launch_config)
        training = step_job(setup.settings).training(setup, device)
        worker: WorkerProcess | None = None
        if step_job(setup.settings).runs_user_code and not setup.checking:  # A server runs the callbacks.
            forward_output(
                Link(network, launch_config.coordinator, "the coordinator"),
                lambda: (
                    worker.rank == 0 if worker else is_ready.is_set() and (place.role, place.number) == ("server", 0)
                ),
            )
        if place.role == "server":
            _serve(
                setup, training, Listener(network, launch_config.listen), launch_config, files, announce, place.private
            )
        else:
            worker = WorkerProcess(
                setup, training, (place.number, device), coordinator, launch_config, heartbeat_link, place.private
            )
            announce(worker.address, worker.details)
            worker.serve()
    except Exception as error:
        if launch_config.spread:
            heartbeat_link.report(described(error))
        raise


def patience_of_member(timeout_s: float) -> float:
    return 2 * timeout_s + _GRACE_SECONDS


def _coordinate(
    setup: Setup, launch_config: LaunchConfig, network: Network, tell: Observer, private: Path, stopping: StopRequest
) -> None:
    listener = Listener(network, launch_config.listen, "--set coordinator=HOST:PORT")
    members = MemberConnections(listener, setup, launch_config, tell, stopping)
    try:
        (members.regather if launch_config.life else members.gather)()
        tell("gathered", {})
        stored = RunFolder(setup.folder).read_summary() if setup.finished else None
        result = stored or _lead(members, setup, launch_config, tell, private, stopping)
    except Exception as error:
        members.dismiss(Message("error", described(error)))
        raise
    members.dismiss(Message("done", result))
    tell("done", result)


def _lead(
    members: MemberConnections,
    setup: Setup,
    launch_config: LaunchConfig,
    tell: Observer,
    private: Path,
    stopping: StopRequest,
) -> dict[str, Any]:
    workers = [each.details for each in members.membership.present("worker")]
    # A check's reference runs here, on the first worker's kind of device if this machine has it.
    device = workers[0]["device"] if setup.checking and not launch_config.spread else "cpu"
    training = step_job(setup.settings).training(setup, device)
    partitioner = (
        partial(_partition_once, training, private / "partition") if isinstance(training, PartitionedTraining) else None
    )
    dispatcher = Dispatcher(members, setup.settings.timeout, launch_config.life * _GENERATIONS_IN_A_LIFE)
    executor = ClusterExecutor(members, dispatcher, setup, training.spec, partitioner)
    if setup.checking:
        return Checker(setup, training, executor, workers, tell).run()
    return trainer_type(setup)(setup, training, executor, tell, stopping, launch_config.life > 0).run()


def _partition_once(
    training: PartitionedTraining, kept: Path, measure: Callable[[], list[float]]
) -> tuple[Message, dict[str, Any]]:
    """Partition the data once and store the result, since a new coordinator must use the workers' same parts."""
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
    launch_config: LaunchConfig,
    files: CheckpointFiles,
    announce: Callable[[str | None, dict[str, Any]], None],
    private: str,
) -> None:
    def make(number: int, shards: int) -> Server:
        layout = setup.served_layout(training.spec, shards)
        optimiser = partial(training.optimiser, layout, number, in_worker=False)
        return Server(layout, number, optimiser, mailboxes, training.take_step_block)

    mailboxes = Mailboxes.in_arena(listener.network.arena)
    make(0, setup.settings.servers).warm_up()
    host = ShardHost(make, partial(setup.served_layout, training.spec), files, ServerLinks(listener.network))
    details: dict[str, Any] = {"mailbox": None if mailboxes is None else mailboxes.own}
    if launch_config.secret:  # The worker beside it is spared the cost of encryption.
        listener.also_listen_privately(details.setdefault("shortcut", f"ipc://{private}/server-{os.getpid()}"))
    announce(advertised(listener.address, Address.parse(launch_config.advertise)), details)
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
