"""Watching the processes of a cluster for library clients, on a thread, and giving each server a replica."""

import signal
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

from paceline.cluster.admission import Member
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
from paceline.errors import PacelineError
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import Child, ChildSpec, ProcessPool, failure
from paceline.launch.rendezvous import Rendezvous
from paceline.machine import is_frozen

_LOOK_SECONDS = 0.05
_MOST_FAILED_COPIES = 5


class Keeper:
    def __init__(self, site: Rendezvous, private: PrivateFolder, replicas: int) -> None:
        self._site, self._private, self._replicas = site, private, replicas
        self._children, self._changed, self._closing = ProcessPool(), threading.Condition(), False
        self._joined: set[int] = set()
        self._addresses: dict[int, str] = {}
        self._whole: set[Child] = set()  # replicas that have all of their server's state
        self._frozen_s: dict[Child, float] = {}
        self._failure: PacelineError | None = None
        self._lives, self._failed_copies = count(), 0
        self._thread = threading.Thread(target=self._watch, name="keeper", daemon=True)
        self._thread.start()

    def processes(self) -> list[dict[str, Any]]:
        with self._changed:
            return [
                {"role": each.role, "index": each.index, "pid": each.pid} for each in self._children.started if each.pid
            ]

    def start(self, members: list[Member]) -> None:
        with self._changed:
            self._children.start([self._child_spec(each) for each in members])

    def missing(self, servers: range) -> list[int]:
        """Return those that do not serve yet, or lack their replica."""
        copied = {each.index for each in self._whole} if self._replicas > 1 else servers
        return [index for index in servers if index not in self._joined or index not in copied]

    def wait(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        """Raise if a process fails that nothing can replace."""
        with self._changed:
            met = self._changed.wait_for(lambda: self._failure is not None or condition(), timeout_s)
            if self._failure is not None:
                raise self._failure
            return met

    def close(self) -> None:
        self._closing = True
        self._thread.join()
        self._children.close()

    def _child_spec(self, member: Member, original: Child | None = None) -> ChildSpec:
        (role, index), folder = member, self._private.path
        launch_config = self._site.launch_config(member, 1 + index, self._private, "")
        if original is not None:
            typed = launch_config.typed | {"original": (self._addresses[index], original.pid)}
            launch_config = replace(
                launch_config, typed=typed, listen=f"{self._private.address(*member)}-{next(self._lives)}"
            )
        return ChildSpec(
            ProcessInfo(*member, "paceline.library.roles", str(folder)),
            folder / f"{role}{index}.log",
            launch_config.to_message(),
        )

    def _watch(self) -> None:
        while not self._closing:
            time.sleep(_LOOK_SECONDS)
            with self._changed:
                while heard := self._children.news(0):
                    for news in heard:
                        self._hear(*news)
                    self._changed.notify_all()
                if self._replicas > 1:
                    self._end_the_frozen()
                    self._start_replicas()

    def _hear(self, child: Child, kind: str, details: dict[str, Any]) -> None:
        if kind == "joined":
            self._joined.add(details["index"])
        elif kind == "serving":
            child.role, self._addresses[child.index] = "server", details["address"]
            self._whole.discard(child)
        elif kind == "copied":
            self._whole.add(child)
            self._failed_copies = 0
        elif kind == "loss" and child.role == "replica" and self._failed_copies < _MOST_FAILED_COPIES:
            self._whole.discard(child)
            self._failed_copies += 1
        elif not (kind == "loss" and child.role == "server" and self._has_heir(child)):
            self._failure = self._failure or failure(
                child.name, kind, details, "Start a new cluster, and load the last save."
            )

    def _has_heir(self, server: Child) -> bool:
        others = [each for each in self._children.started if each.index == server.index and each is not server]
        return any(each.role == "server" or each in self._whole for each in others)

    def _end_the_frozen(self) -> None:
        """A server and its replica wait for each other's end, and not for each other's silence."""
        frozen = [each for each in self._children.started if each.role != "coordinator" and is_frozen(each.pid)]
        self._frozen_s = {each: self._frozen_s.get(each, 0) + _LOOK_SECONDS for each in frozen}
        for child, seconds in self._frozen_s.items():
            if seconds >= Settings.heartbeat_timeout and (child.role == "replica" or self._has_heir(child)):
                self._children.signal(child, signal.SIGKILL)

    def _start_replicas(self) -> None:
        started = self._children.started
        counts = Counter(each.index for each in started if each.role != "coordinator")
        alone = [each for each in started if each.role == "server" and each.index in self._addresses]
        alone = [each for each in alone if counts[each.index] == 1]
        if alone and self._failure is None and all(each.pid for each in alone):
            self._children.start([self._child_spec(("replica", each.index), each) for each in alone])
