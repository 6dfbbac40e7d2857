"""A script's process as one worker of a cluster, which `paceline run`, torchrun or srun has started."""

import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from paceline import mirrors
from paceline.cluster.handshake import introduce, on_this_machine
from paceline.cluster.heartbeat import Heartbeat
from paceline.cluster.launch_config import PROGRAM, LaunchConfig
from paceline.cluster.process import ProcessInfo, described
from paceline.cluster.roles import patience_of_member
from paceline.cluster.running_job import running
from paceline.cluster.worker_process import WorkerProcess
from paceline.config.schema import Settings
from paceline.config.sources import Given
from paceline.errors import Left, PacelineError
from paceline.launch.environment import read_slot, with_current_address
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import EXIT_SECONDS, failure
from paceline.launch.rendezvous import Rendezvous
from paceline.machine import child_environment, cores_of_worker
from paceline.models.loop.job import Description
from paceline.models.loop.live import LiveLoop
from paceline.models.loop.script_link import HOST_VARIABLE, ScriptLink
from paceline.ps.layout import Layout
from paceline.runs.prepare import prepare
from paceline.storage import Location
from paceline.trainer import checkpoints
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer
from paceline.transport.sockets import IDLE_SECONDS, LOOK_SECONDS, JobEnded, Link, Network

_ANY_GENERATION = 2**62
_HOST_PROGRAM = "paceline.cli.run"
_HOST_GONE = {"message": "The process that launched the coordinator has gone.", "exit_status": 1}


class LoopResult(NamedTuple):
    summary: dict[str, Any]
    rank: int


@cache
def link_to_command() -> ScriptLink | None:
    """Return the link to `paceline run`, if that has started this script. The script's children do not get it."""
    if (descriptor := os.environ.pop(HOST_VARIABLE, None)) is None:
        return None
    os.set_inheritable(int(descriptor), False)
    return ScriptLink(int(descriptor))


def launched_processes(environment: Mapping[str, str]) -> int:
    """Return how many copies of this script a launcher has started."""
    has_rank = "RANK" in environment or "JOB_COMPLETION_INDEX" in environment
    sizes = [environment.get("WORLD_SIZE") if has_rank else None, environment.get("SLURM_STEP_NUM_TASKS")]
    if "SLURM_PROCID" in environment and environment.get("ENVIRONMENT") != "BATCH":  # A batch script itself runs once.
        sizes.append(environment.get("SLURM_NTASKS"))
    return next((int(size) for size in sizes if size and size.isdecimal()), 1)


class ScriptMember:
    def __init__(self, live: LiveLoop, given: Given, out: Location, observe: Observer) -> None:
        self._live, self._given, self._out, self._observe = live, given, out, observe
        self._host = link_to_command()
        self._worker: WorkerProcess | None = None
        self._last_word: JobEnded | None = None  # from the host
        self._has_joined = False

    def train(self) -> LoopResult:
        with running(self._live), PrivateFolder.create() as private, ExitStack() as held:
            try:
                ending = self._take_part(private, held)
            except PacelineError as error:
                if self._host is None or self._host is not link_to_command():
                    raise
                if not self._has_joined:  # Otherwise the coordinator has heard it.
                    self._host.send("failed", **described(error))
                raise SystemExit(error.exit_status) from None
            return self._result(ending)

    def _take_part(self, private: PrivateFolder, held: ExitStack) -> JobEnded:
        if self._host is None:
            slot = with_current_address(read_slot(os.environ, self._given, self._notify), self._given, self._notify)
            self._given = {"threads": cores_of_worker(slot.local_processes, slot.cores)} | self._given
            self._given |= {"on": "env", "workers": slot.workers}
            if not slot.hosts_coordinator:
                folder = private.path if isinstance(self._out, str) else self._out.absolute()
                site, member = Rendezvous.of(self._given, slot), (slot.role, slot.index)
                return self._work(
                    site.launch_config(member, slot.local_rank, private, str(folder)), slot.index, private
                )
            self._host = held.enter_context(closing(_start_host(held)))
        self._host.send("enter")
        while True:  # The host holds the deadlines.
            kind, details = self._hear(IDLE_SECONDS) or ("", {})
            if kind == "describe":
                self._describe(private, details["settings"], Path(details["first_state"]))
            elif kind == "config":
                config = LaunchConfig(**details["config"])
                own = {name: self._given[name] for name in ("device", "threads") if name in self._given}
                return self._work(replace(config, typed=config.typed | own), details["index"], private)
            elif self._last_word is not None:
                return self._last_word

    def _notify(self, text: str) -> None:
        self._observe("notice", {"text": text})

    def _hear(self, timeout_s: float) -> tuple[str, dict[str, Any]] | None:
        assert self._host is not None
        heard = self._host.receive(timeout_s) if self._host.is_open else ("error", _HOST_GONE)
        if heard and heard[0] in ("finished", "error"):
            self._last_word = JobEnded("done" if heard[0] == "finished" else "error", heard[1])
        return heard

    def _describe(self, private: PrivateFolder, of_command: dict[str, Any], first_state: Path) -> None:
        """The command's settings win over the script's."""
        assert self._host is not None
        given = self._given | of_command
        setup = prepare(given, private.path, private.path, None, False, lambda _: None)  # The host prepares too.
        description = Description.of(setup, self._live.training(setup), self._live.notices, first_state)
        out = self._out if isinstance(self._out, str) else str(self._out.absolute())
        self._host.send("description", settings=given, out=out, description=asdict(description))

    def _work(self, config: LaunchConfig, index: int, private: PrivateFolder) -> JobEnded:
        patience_s = patience_of_member(config.typed.get("timeout", Settings.timeout))
        with ExitStack() as held:
            network = held.enter_context(Network(config.token, patience_s, None, config.secret))
            has_left = threading.Event()
            if self._host is not None:
                (listening := threading.Thread(target=self._listen, args=(network, has_left), daemon=True)).start()
                held.callback(listening.join)
                held.callback(has_left.set)
            try:
                self._serve(network, config, ProcessInfo("worker", index, PROGRAM, str(private.path)), held)
            except JobEnded as ending:
                if ending.kind in ("done", "error") and self._host is not None:
                    listening.join(patience_s)  # Until the report is written, and the run's folder is free again.
                    return self._last_word or ending
                return ending
        raise AssertionError("a worker serves until the job ends")

    def _serve(self, network: Network, config: LaunchConfig, place: ProcessInfo, held: ExitStack) -> None:
        coordinator = Link(network, config.coordinator, "the coordinator", _ANY_GENERATION)
        setup, place = introduce(coordinator, place, config, self._observe)
        heartbeat = Heartbeat(coordinator, (place.role, place.number), setup.settings, config, self._observe, False)
        held.callback(heartbeat.close)
        try:
            held.enter_context(RunFolder(config.folder).logging_as(place.role, place.number))
            setup, device = on_this_machine(setup, place, config)
            training = self._live.training(setup)
            worker = WorkerProcess(
                setup, training, (place.number, device), coordinator, config, heartbeat, place.private
            )
            self._worker = held.enter_context(closing(worker))
            heartbeat.update(details=this_process(place.role, place.number, worker.address) | worker.details)
            self._has_joined = True
            if self._host is not None:
                self._host.send("joined")
            worker.serve()
        except Exception as error:
            heartbeat.report(described(error))
            raise

    def _listen(self, network: Network, has_left: threading.Event) -> None:
        """The job may end before this worker has reached the coordinator, which then cannot tell it."""
        while self._last_word is None and not has_left.is_set():
            self._hear(LOOK_SECONDS)
        network.ending = network.ending or self._last_word

    def _result(self, ending: JobEnded) -> LoopResult:
        if ending.kind in ("released", "replaced"):
            raise Left("This worker has left, and the job goes on without it.")
        if ending.kind == "error" and self._host is not None and self._host is link_to_command():
            raise SystemExit(ending.details["exit_status"])  # The command shows the error, once.
        if ending.kind == "error":
            raise failure("", "error", ending.details | {"relayed": True}, "")
        summary, worker = ending.details, self._worker
        if worker is not None and worker.rank is not None and worker.step == summary["steps"]:
            return LoopResult(summary, worker.rank)
        self._load_last()  # It came too late for the last step.
        return LoopResult(summary, max(1, len(summary["workers"])))

    def _load_last(self) -> None:
        with mirrors.mirrored() as known:
            last = checkpoints.pick(known.of_model(self._out), "last")
            training = self._live.training(Setup(last.settings, last.features, {}, ""))
            optimiser = training.optimiser(layout := Layout(training.spec, 1), 0, last.progress.step, in_worker=True)
            for part in last.parts():
                optimiser.load(layout.split(part)[0])


def _start_host(held: ExitStack) -> ScriptLink:
    """It is a process of its own, so that the job survives the loss of this one."""
    link, theirs = ScriptLink.pair()
    with theirs:
        command = [sys.executable, "-P", "-m", _HOST_PROGRAM, str(theirs.fileno())]
        host = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=child_environment())
    held.callback(_reap, host)
    return link


def _reap(host: "subprocess.Popen[bytes]") -> None:
    if not isinstance(sys.exception(), Left):  # The job goes on without this worker.
        with suppress(subprocess.TimeoutExpired):
            host.wait(EXIT_SECONDS)
