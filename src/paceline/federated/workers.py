"""Running a simulation's clients on worker processes, on this machine or on Ray.

Client `c` always goes to worker `c % workers`, so the state that it keeps between rounds stays on one machine.
"""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from paceline.cluster import running_job
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import ProcessInfo
from paceline.federated.requests import Request, with_personal
from paceline.federated.setup import FederatedSetup
from paceline.federated.simulation import SimulatedClients, partition
from paceline.federated.stopping import StopCheck
from paceline.launch.on_ray import ray_launcher
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import ChildSpec, ProcessPool, failure
from paceline.launch.ray_resources import gpu_share
from paceline.launch.rendezvous import COORDINATOR, Rendezvous
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.trainer import Observer
from paceline.transport.message import Message
from paceline.transport.sockets import IDLE_SECONDS, Link, Listener, Network, silence

_POLL_SECONDS = 0.2
_MOST_RESTARTS = 10


class WorkerPool:
    """A `ClientPool`. A worker that dies is restarted, and trains those of its clients that have not answered yet."""

    def __init__(self, setup: FederatedSetup, folder: RunFolder, private: PrivateFolder, resources: ExitStack) -> None:
        self._setup, self._folder, self._private, self._restarts = setup, folder, private, 0
        self._ray = resources.enter_context(ray_launcher(private.path)) if setup.settings.on == "ray" else None
        rendezvous = Rendezvous.of({}, host=self._ray.host if self._ray else "")
        # Workers only connect, so they need nothing but the coordinator's address and credentials.
        self._config = config = rendezvous.launch_config(COORDINATOR, 0, private, str(folder.path))
        network = resources.enter_context(Network(config.token, setup.settings.deadline, secret=config.secret))
        self._listener = Listener(network, config.listen)
        self._local = resources.enter_context(closing(ProcessPool()))
        self._peers: dict[int, bytes] = {}
        self._processes: dict[int, dict[str, Any]] = {}
        self._needs: dict[str, Any] = {"num_cpus": 0}
        if self._ray is not None and setup.settings.device == "cuda":
            self._needs["num_gpus"] = gpu_share(self._ray.nodes(), setup.settings.workers)
        self._start(range(setup.settings.workers))

    def collect(self, request: Request, check: StopCheck) -> None:
        settings, task, asked = self._setup.settings, request.task, set[bytes]()
        deadline = time.monotonic() + settings.deadline
        while pending := [each for each in request.clients if each not in request.answered]:
            check()
            for worker, peer in self._peers.items():
                if peer not in asked:
                    own = [each for each in pending if each % settings.workers == worker]
                    personal = {str(each): request.personal[each] for each in own if each in request.personal}
                    fields = {"fields": task.fields, "clients": own, "are_personal": bool(request.personal)}
                    self._listener.send(peer, Message(task.kind, fields, personal or task.arrays))
                    asked.add(peer)
            if (arrival := self._listener.receive(_POLL_SECONDS)) is None:
                self._restart_lost_workers()
            elif arrival[1].kind == "ready":
                self._admit(*arrival)
            else:
                request.add_reply(arrival[1].get("client", int), arrival[1])
            if time.monotonic() > deadline:
                late = sorted({f"worker {each % settings.workers}" for each in pending})
                raise silence(late, settings.deadline, "deadline")

    def _start(self, workers: Iterable[int]) -> None:
        if self._ray is not None:
            for index in workers:
                self._ray.start(("worker", index), self._config, __name__, self._needs)
            return
        processes = [ProcessInfo("worker", index, __name__, str(self._private.path)) for index in workers]
        config = self._config.to_message()
        self._local.start([ChildSpec(each, self._folder.log_file("worker", each.number), config) for each in processes])

    def _admit(self, peer: bytes, ready: Message) -> None:
        index = ready.get("index", int)
        self._peers[index], self._processes[index] = peer, dict(ready.fields)
        self._listener.send(peer, Message("setup", self._setup.described()))
        workers = [self._processes[each] for each in sorted(self._processes)]
        self._folder.record_processes([this_process("coordinator", 0, self._listener.address), *workers])

    def _failures(self) -> Iterator[tuple[int, str, dict[str, Any]]]:
        for child, kind, details in self._local.news(0) or ():
            yield child.index, kind, details
        for (_, index), kind, details, _ in self._ray.failures() if self._ray else ():
            yield index, kind, details

    def _restart_lost_workers(self) -> None:
        for index, kind, details in self._failures():
            if kind == "error" or self._restarts >= _MOST_RESTARTS:
                raise failure(f"worker {index}", kind, details, "Add --resume to go on from the last round.")
            self._folder.record_event("loss", role="worker", index=index, message=details["message"])
            self._peers.pop(index, None)
            self._restarts += 1
            self._start([index])


def play(process: ProcessInfo, launch_config: Message, observe: Observer, resources: ExitStack) -> None:
    """The main function of a worker process."""
    config = LaunchConfig.from_message(launch_config)
    folder = RunFolder(config.folder)
    resources.enter_context(running_job.running(None))
    resources.enter_context(folder.logging_as("worker", process.number))
    network = resources.enter_context(Network(config.token, IDLE_SECONDS, secret=config.secret))
    link = Link(network, config.coordinator, "the coordinator")
    link.send(Message("ready", this_process("worker", process.number, None)))
    setup = FederatedSetup.from_description(dict(_next_message(link).fields))
    data = list(partition(setup.settings, Path(process.private)).values())
    clients = SimulatedClients(setup, data, folder.path, process.number)
    while True:
        for client, reply in clients.replies(_tasks_in(_next_message(link))):
            link.send(Message(reply.kind, {**reply.fields, "client": client}, reply.arrays))


def _tasks_in(message: Message) -> dict[int, Message]:
    """The message's arrays are either those of all its clients, or one for each."""
    clients, are_personal = message.get("clients", list), message.get("are_personal", bool)
    task = Message(message.kind, message.get("fields", dict), {} if are_personal else message.arrays)
    return {each: with_personal(task, message.arrays[str(each)] if are_personal else None) for each in clients}


def _next_message(link: Link) -> Message:
    """Wait with no deadline. The coordinator enforces those, and this process ends when its launcher does."""
    while not link.socket.poll(int(1000 * IDLE_SECONDS)):
        pass
    return link.receive()
