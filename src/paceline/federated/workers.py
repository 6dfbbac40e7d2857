"""A simulation's clients on worker processes or on Ray. A client always goes to the same worker."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from paceline.cluster import running_job
from paceline.cluster.process import ProcessInfo
from paceline.errors import PacelineError
from paceline.federated.cohort import SimulatedClients, cut_up
from paceline.federated.rounds import Round
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import Check
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import ChildSpec, ProcessPool, failure
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.trainer import Observer
from paceline.transport.message import Message
from paceline.transport.sockets import Link, Listener, Network, silence

_LOOK_SECONDS, _IDLE_SECONDS = 0.2, 60.0
_MOST_RESTARTS = 10


class Workers:
    """A `ClientPool`. A worker that is lost is started again, and given the clients that it still owes."""

    def __init__(self, study: FederatedSetup, folder: RunFolder, private: PrivateFolder, held: ExitStack) -> None:
        self._study, self._folder, self._private, self.restarts = study, folder, private, 0
        network = held.enter_context(Network(private.token, study.settings.deadline))
        self._listener, self._children = (
            Listener(network, private.address("coordinator", 0)),
            held.enter_context(closing(ProcessPool())),
        )
        self._peers: dict[int, bytes] = {}
        self._start(range(study.settings.workers))

    def collect(self, round: Round, check: Check) -> None:
        settings, asked = self._study.settings, set[bytes]()
        deadline = time.monotonic() + settings.deadline
        while owed := [each for each in round.clients if each not in round.answered]:
            check()
            for worker, peer in self._peers.items():
                if peer not in asked:
                    own = [each for each in owed if each % settings.workers == worker]
                    self._listener.send(peer, Message("task", {**round.task.fields, "clients": own}, round.task.arrays))
                    asked.add(peer)
            if (arrival := self._listener.receive(_LOOK_SECONDS)) is None:
                self._look()
            elif arrival[1].kind == "ready":
                self._peers[arrival[1].get("index", int)] = arrival[0]
                self._record_processes()
            else:
                round.take(arrival[1].get("client", int), arrival[1])
            if time.monotonic() > deadline:
                raise silence(
                    sorted({f"worker {each % settings.workers}" for each in owed}), settings.deadline, "deadline"
                )

    def _look(self) -> None:
        for child, kind, details in self._children.news(0) or ():
            if kind == "error" or self.restarts >= _MOST_RESTARTS:
                raise failure(child.name, kind, details, "Add --resume to go on from the last round.")
            self._folder.record_event("loss", role=child.role, index=child.index, message=details["message"])
            self._peers.pop(child.index, None)
            self.restarts += 1
            self._start([child.index])

    def _start(self, workers: Any) -> None:
        told = {"study": self._study.described(), "folder": str(self._folder.path), "token": self._private.token}
        launch_config = Message("launch_config", told | {"coordinator": self._listener.address})
        places = [ProcessInfo("worker", index, __name__, str(self._private.path)) for index in workers]
        self._children.start(
            [ChildSpec(each, self._folder.log_file("worker", each.number), launch_config) for each in places]
        )

    def _record_processes(self) -> None:
        self._look()
        workers = [this_process("worker", each.index, None) | {"pid": each.pid} for each in self._children.started]
        self._folder.record_processes([this_process("coordinator", 0, self._listener.address), *workers])


def play(place: ProcessInfo, told: Message, tell: Observer, resources: ExitStack) -> None:
    cohort = _cohort(dict(told.fields), place.number, Path(place.private), resources)
    link = Link(
        resources.enter_context(Network(told.get("token", str), _IDLE_SECONDS)),
        told.get("coordinator", str),
        "the coordinator",
    )
    link.send(Message("ready", {"index": place.number}))
    while True:  # The coordinator holds the deadlines, and the launcher this process's life.
        if link.socket.poll(int(1000 * _IDLE_SECONDS)):
            task = link.receive()
            for update in cohort.answers(task, task.get("clients", list)):
                link.send(update)


def _cohort(told: dict[str, Any], index: int, spool: Path, resources: ExitStack) -> SimulatedClients:
    study, folder = FederatedSetup.from_description(told["study"]), RunFolder(told["folder"])
    resources.enter_context(running_job.running(None))
    resources.enter_context(folder.logging_as("worker", index))
    return SimulatedClients(study, list(cut_up(study.settings, spool).values()), folder.path)


class _Actor:
    """Ray makes it again if it is lost, and repeats the call."""

    def __init__(self, told: dict[str, Any], index: int) -> None:
        self._told, self._index, self._resources = told, index, ExitStack()
        self._cohort: SimulatedClients | None = None

    def answers(self, task: Message, clients: list[int]) -> list[Message] | PacelineError:
        try:
            if self._cohort is None:
                spool = self._resources.enter_context(PrivateFolder.create()).path
                self._cohort = _cohort(self._told, self._index, spool, self._resources)
            arrays = {name: each.copy() for name, each in task.arrays.items()}  # Ray's own are read-only.
            with running_job.running(None):
                return list(self._cohort.answers(Message(task.kind, task.fields, arrays), clients))
        except PacelineError as error:
            return error


class _OnRay:
    def __init__(self, ray: Any, study: FederatedSetup, folder: RunFolder) -> None:
        make = ray.remote(
            num_cpus=0, max_restarts=_MOST_RESTARTS, max_task_retries=_MOST_RESTARTS, scheduling_strategy="SPREAD"
        )(_Actor)
        told, self._ray, self._deadline_s = (
            {"study": study.described(), "folder": str(folder.path)},
            ray,
            study.settings.deadline,
        )
        self.actors = [make.remote(told, index) for index in range(study.settings.workers)]

    def collect(self, round: Round, check: Check) -> None:
        task, count = self._ray.put(round.task), len(self.actors)
        calls = [
            actor.answers.remote(task, [each for each in round.clients if each % count == n])
            for n, actor in enumerate(self.actors)
        ]
        deadline = time.monotonic() + self._deadline_s
        try:
            while self._ray.wait(calls, num_returns=count, timeout=_LOOK_SECONDS)[1] and time.monotonic() < deadline:
                check()
            answers = self._ray.get(calls, timeout=max(_LOOK_SECONDS, deadline - time.monotonic()))
        except self._ray.exceptions.RayError as error:
            raise PacelineError(
                f"Ray has lost a worker, or it is past the deadline: {error} Add --resume to go on."
            ) from None
        for updates in answers:
            if isinstance(updates, PacelineError):
                raise updates
            for update in updates:
                round.take(update.get("client", int), update)


@contextmanager
def on_ray(study: FederatedSetup, folder: RunFolder, scratch: Path) -> Iterator[_OnRay]:
    from paceline.launch.on_ray import ray_placer

    with ray_placer(scratch):
        import ray

        pool = _OnRay(ray, study, folder)
        try:
            yield pool
        finally:
            for actor in pool.actors:
                ray.kill(actor)
