"""The launcher of a machine that does not host the coordinator. It runs its members, and restarts those that die."""

import math
import signal
import time
from contextlib import closing
from dataclasses import replace
from typing import Any

from paceline.cluster.admission import Member
from paceline.cluster.launch_config import PROGRAM, LaunchConfig
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
from paceline.errors import Left, Stopped
from paceline.launch.coordinator_watch import CoordinatorWatch
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import Child, ChildSpec, ProcessPool, after_a_loss, failure
from paceline.launch.supervisor import LOOK_SECONDS
from paceline.signals import StopRequest, asked_to_stop
from paceline.trainer.folder import RunFolder
from paceline.trainer.trainer import Observer
from paceline.transport.addresses import Address, is_loopback

_EXIT_SECONDS = 2.0


def follow(
    member: Member,
    launch_config: LaunchConfig,
    private: PrivateFolder,
    observe: Observer,
    server: LaunchConfig | None = None,
    program: str = PROGRAM,
) -> dict[str, Any]:
    """Run a member until the job ends, and return the job's summary.

    `server` is the config of the server with the same index. That is started only if the coordinator says that the job
    has a server beside each worker.
    """
    with (
        asked_to_stop(math.inf) as stopping,  # A handover has no time limit.
        closing(ProcessPool()) as children,
        closing(_Follower(children, private, observe, stopping, server, program)) as follower,
    ):
        follower.start(member, launch_config)
        return follower.watch()


class _Follower:
    def __init__(
        self,
        children: ProcessPool,
        private: PrivateFolder,
        observe: Observer,
        stopping: StopRequest,
        server: LaunchConfig | None,
        program: str,
    ) -> None:
        self._children, self._private, self._observe, self._stopping = children, private, observe, stopping
        self._unstarted_server, self._colocated, self._program = server, False, program
        self._running: dict[Child, tuple[Member, LaunchConfig]] = {}
        self._ready: set[Child] = set()
        self._coordinator: CoordinatorWatch | None = None

    def close(self) -> None:
        if self._coordinator is not None:
            self._coordinator.close()

    def start(self, member: Member, launch_config: LaunchConfig) -> None:
        # It must not write to the run's folder before it is admitted, so it logs to this process's stderr.
        self._children.start(
            [ChildSpec(ProcessInfo(*member, self._program, str(self._private.path)), None, launch_config.to_message())]
        )
        self._running[self._children.started[-1]] = member, launch_config

    def watch(self) -> dict[str, Any]:
        ending: tuple[Child, str, dict[str, Any]] | None = None
        while self._running and ending is None:  # The members enforce the deadlines.
            for child, kind, details in self._children.news(LOOK_SECONDS) or ():
                if child not in self._running:
                    continue
                if kind == "done" or details.get("relayed"):  # The coordinator has ended the job.
                    ending = ending or (child, kind, details)
                    self._forget(child)
                elif ending is None:
                    self._handle_event(child, kind, details)
            if self._colocated and any(launch_config.secret for _, launch_config in self._running.values()):
                self._private.check()  # It holds the socket by which the worker reaches the server beside it.
            if self._coordinator is not None and self._running and ending is None:
                self._coordinator.check(self._stopping())
            for child in self._running if self._stopping() else ():
                self._children.signal(child, signal.SIGTERM)
        if ending is None:
            stop = Stopped if self._stopping.signal == signal.SIGINT else Left
            raise stop("This member has left, and the job goes on without it.")
        self._wait_for_exits()
        child, kind, details = ending
        if kind == "error":
            raise failure(child.name, kind, details, "")
        return details

    def _handle_event(self, child: Child, kind: str, details: dict[str, Any]) -> None:
        if kind == "admitted":
            self._colocated = details["colocated"]
            self._watch_coordinator(self._running[child][1], details["heartbeat_timeout"])
        elif kind == "ready":
            self._joined(child, details)
        elif kind == "released" or (kind == "loss" and self._stopping()):
            self._forget(child)
        elif kind in ("error", "loss"):
            self._restart_or_raise(child, kind, details)
        elif kind != "replaced":  # A replaced member exits next.
            self._observe(kind, details)

    def _watch_coordinator(self, launch_config: LaunchConfig, heartbeat_timeout_s: float) -> None:
        endpoint = launch_config.coordinator
        if self._coordinator is None and endpoint.startswith("tcp:") and not is_loopback(Address.parse(endpoint).host):
            self._coordinator = CoordinatorWatch(launch_config, heartbeat_timeout_s)

    def _joined(self, child: Child, details: dict[str, Any]) -> None:
        child.role, child.index = details["role"], details["index"]
        self._ready.add(child)
        self._observe("notice", {"text": f"Joined as {child.name}."})
        # Start the server only now, so that a machine whose data is refused never holds a shard.
        if self._colocated and self._unstarted_server is not None and not self._stopping():
            (_, rank), _ = self._running[child]
            self.start(("server", rank), self._unstarted_server)
            self._unstarted_server = None

    def _restart_or_raise(self, child: Child, kind: str, details: dict[str, Any]) -> None:
        (member, launch_config), had_joined = self._running[child], child in self._ready
        self._forget(child)
        if kind == "loss" and launch_config.life < launch_config.typed.get("max_restarts", Settings.max_restarts):
            self._observe("notice", {"text": f"Warning: {details['message']} It is started again."})
            self.start(member, replace(launch_config, life=launch_config.life + 1))
        elif kind == "loss" and had_joined and self._ready:  # A replica may cover it, so the coordinator decides.
            self._observe("notice", {"text": f"Warning: {details['message']} No restart is left."})
        else:
            log = RunFolder(launch_config.folder).log_file(*member)
            raise failure(" ".join(map(str, member)), kind, details, after_a_loss(log))

    def _wait_for_exits(self) -> None:
        """Give each member time to acknowledge the job's end, since the coordinator waits for that."""
        deadline = time.monotonic() + _EXIT_SECONDS
        while self._ready and (left_s := deadline - time.monotonic()) > 0:
            for child, kind, _ in self._children.news(left_s) or ():
                if kind in ("done", "error", "loss"):
                    self._ready.discard(child)

    def _forget(self, child: Child) -> None:
        del self._running[child]
        self._ready.discard(child)
