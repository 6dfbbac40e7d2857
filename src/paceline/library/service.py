"""Starting servers for library clients, as local processes."""

import os
import signal
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain
from typing import Any, NoReturn

from paceline.cluster.admission import Member
from paceline.cluster.launch_config import LIBRARY_PROGRAM, LIBRARY_TOKEN_PREFIX
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
from paceline.config.sources import read_values
from paceline.embedding.shards import LOGICAL_SHARDS
from paceline.errors import PacelineError
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import Child, ChildSpec, ProcessPool, failure
from paceline.launch.rendezvous import COORDINATOR, Rendezvous
from paceline.library.definition import whole
from paceline.library.guests import GUEST_PID
from paceline.library.inputs import checked_timeout
from paceline.machine import is_frozen
from paceline.transport.sockets import LOOK_SECONDS, PeerTimeout

_MOST_RESTARTS = 5  # of servers that die before they hold a shard, in a row
_REMEDY = "Start a new cluster, and load the last save."


def start(
    servers: int = 1,
    *,
    replicas: int = 1,
    timeout: float = 300.0,
    listen: str | None = None,
    advertise: str | None = None,
    keys: str | os.PathLike[str] | None = None,
) -> "Cluster":
    """Start a coordinator and servers on this machine, and return once they are ready, within `timeout`.

    With `listen`, as HOST or HOST:PORT, clients on other machines can reach them, given the key file, and servers
    on other machines can join them with `paceline cluster join`.
    With `replicas=2`, every row is in two processes, and a lost one is replaced.
    """
    network = {"listen": listen, "advertise": advertise, "keys": keys}
    site = Rendezvous.of(read_values({name: value for name, value in network.items() if value is not None}, "start: "))
    return Cluster(
        whole("servers", servers, 1, LOGICAL_SHARDS),
        whole("replicas", replicas, 1, 2),
        checked_timeout(timeout) or 0.0,
        site,
    )


class Cluster:
    """Running servers, from `paceline.start`. They end when you call `stop`, or when this process ends.

    Anyone who has `address` can connect, so keep it as you would a password.
    """

    def __init__(self, servers: int, replicas: int, timeout_s: float, site: Rendezvous) -> None:
        with ExitStack() as held:
            private, self._timeout_s = held.enter_context(PrivateFolder.create()), timeout_s
            self._servers, servers = servers, max(servers, replicas)  # A lone server needs another for its replica.
            self._started = servers
            site = replace(site, typed=site.typed | {"servers": servers, "replicas": replicas, "timeout": timeout_s})
            self._monitor = held.enter_context(closing(ProcessMonitor(site, private, replicas)))
            self.address = f"{site.launch_config(COORDINATOR, 0, private, '').coordinator}#{self._monitor.token}"
            self._monitor.start([COORDINATOR, *(("server", index) for index in range(servers))])
            self._await_servers()
            # Not tied to this object, so that `connect(start().address)` keeps its servers.
            self._stop = weakref.finalize(Cluster, _close_if_owner, held.pop_all(), os.getpid())

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def processes(self) -> list[dict[str, Any]]:
        """The `role`, `index` and `pid` of the processes on this machine.

        Replica N is the process that has the second copy of server N's rows. With several servers, it is one of them.
        """
        listed = self._monitor.processes()
        if self._started > self._servers:
            spare = {"role": "replica", "index": 0}
            return [each | spare if each["index"] == self._servers else each for each in listed]
        return listed + self._monitor.replicas()

    def add_server(self) -> None:
        """Start one more server, and spread the tables over all of them. Clients pause, then follow."""
        self._check_running()
        self._servers = whole("The count of servers", self._servers + 1, 1, LOGICAL_SHARDS)
        if self._servers > self._started:  # Otherwise it is a lone server's replica, which has its share already.
            self._started = self._servers
            self._monitor.start([("server", self._servers - 1)])
        self._await_servers()

    def stop(self) -> None:
        """End the processes. Tables that were not saved are gone."""
        self._stop()

    def wait(self) -> NoReturn:
        """Block until the coordinator fails, or a loss of servers leaves some rows with no copy. Raise that."""
        while True:
            self._check_running()
            self._monitor.wait(lambda: False, 1.0)

    def _check_running(self) -> None:
        if not self._stop.alive:
            raise PacelineError("The cluster has stopped. Start another.")

    def _await_servers(self) -> None:
        if not self._monitor.wait(lambda: not self._monitor.missing(), self._timeout_s):
            names = ", ".join(f"server {index}" for index in self._monitor.missing())
            raise PeerTimeout(f"No answer from {names} for {self._timeout_s:g} seconds. Allow a longer timeout.")


class ProcessMonitor:
    """Watches the processes, on a thread. With replicas, it restarts a server that dies, and kills one that freezes."""

    def __init__(self, site: Rendezvous, private: PrivateFolder, replicas: int) -> None:
        self._site, self._private, self._replicas = site, private, replicas
        self.token = LIBRARY_TOKEN_PREFIX + private.token
        self._pool, self._changed, self._closing = ProcessPool(), threading.Condition(), False
        self._holders: list[list[int]] = []  # the pids of each shard's servers, after the last regroup
        self._frozen_s: dict[Child, float] = {}
        self._failure: PacelineError | None = None
        self._restarts = 0
        self._thread = threading.Thread(target=self._watch, name="monitor", daemon=True)
        self._thread.start()

    def processes(self) -> list[dict[str, Any]]:
        with self._changed:
            return [
                {"role": each.role, "index": each.index, "pid": each.pid} for each in self._pool.started if each.pid
            ]

    def replicas(self) -> list[dict[str, Any]]:
        with self._changed:
            indices = {each.pid: each.index for each in self._pool.started}
            pairs = [pids for pids in self._holders if len(pids) == 2 and all(pid in indices for pid in pids)]
            partners = {indices[primary]: replica for primary, replica in pairs}
            return [{"role": "replica", "index": index, "pid": pid} for index, pid in sorted(partners.items())]

    def start(self, members: list[Member]) -> None:
        folder, specs = self._private.path, []
        for role, index in members:
            config = replace(self._site.launch_config((role, index), 1 + index, self._private, ""), token=self.token)
            place = ProcessInfo(role, index, LIBRARY_PROGRAM, str(folder))
            specs.append(ChildSpec(place, folder / f"{role}{index}.log", config.to_message()))
        with self._changed:
            self._pool.start(specs)

    def missing(self) -> list[int]:
        """Return the servers that have been started, and hold no shard yet."""
        with self._changed:
            serving = set(chain(*self._holders))
            return [each.index for each in self._pool.started if each.role == "server" and each.pid not in serving]

    def wait(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Return whether the condition was met in time. Raise a failure from which the cluster cannot recover."""
        with self._changed:
            met = self._changed.wait_for(lambda: self._failure is not None or condition(), timeout_s)
            if self._failure is not None:
                raise self._failure
            return met

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._pool.close()

    def _watch(self) -> None:
        while not self._closing:
            time.sleep(LOOK_SECONDS)
            with self._changed:
                while heard := self._pool.news(0):
                    for news in heard:
                        self._hear(*news)
                    self._changed.notify_all()
                if self._replicas > 1:
                    self._kill_frozen()

    def _hear(self, child: Child, kind: str, details: dict[str, Any]) -> None:
        may_restart = self._replicas > 1 and self._restarts < _MOST_RESTARTS and self._failure is None
        if kind == "serving":
            self._holders = details["holders"]
            self._restarts = self._restarts if self.missing() else 0
        elif kind == "tables lost":
            if self._replicas > 1:
                self._failure = self._failure or PacelineError(f"Both servers that held a shard are lost. {_REMEDY}")
            elif guests := ", ".join(details["guests"]):  # The death of a child is reported by itself, and says more.
                self._failure = self._failure or PacelineError(f"{guests} is lost, and had no replica. {_REMEDY}")
        elif kind == "loss" and child.role == "server" and may_restart:
            self._restarts += all(child.pid not in pids for pids in self._holders)
            self.start([(child.role, child.index)])
        else:
            self._failure = self._failure or failure(child.name, kind, details, _REMEDY)

    def _kill_frozen(self) -> None:
        """Kill one server that has been frozen too long, unless it may hold a shard's only copy."""
        frozen = [each for each in self._pool.started if each.role == "server" and is_frozen(each.pid)]
        self._frozen_s = {each: self._frozen_s.get(each, 0) + LOOK_SECONDS for each in frozen}
        for child in (each for each in frozen if self._frozen_s[each] >= Settings.heartbeat_timeout):
            others = {each.pid for each in self._pool.started if each is not child} | {GUEST_PID}
            if all(others.intersection(pids) for pids in self._holders):
                self._pool.signal(child, signal.SIGKILL)
                self._frozen_s = {}  # So that its death is known before another is judged.
                return


def _close_if_owner(held: ExitStack, owner: int) -> None:
    if os.getpid() == owner:  # A forked client must not end its parent's cluster.
        held.close()
