"""Watching the processes that the coordinator's launcher has started, and restarting those that die."""

import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from paceline.cluster.admission import Member
from paceline.cluster.connections import CLOSED
from paceline.cluster.membership import no_restart_left
from paceline.config.schema import Settings
from paceline.errors import PacelineError, Stopped
from paceline.launch.process_pool import EXIT_SECONDS, Child, ProcessPool, failure
from paceline.launch.rendezvous import COORDINATOR
from paceline.machine import is_frozen
from paceline.trainer.folder import RunFolder, is_local
from paceline.trainer.trainer import Observer

LOOK_SECONDS = 0.2


class Spawner(Protocol):
    children: ProcessPool

    def start_again(self, member: Member, lost: Child | None, restarts: int) -> None:
        """Start a process in this slot, at the address of the one that was lost."""

    def start_elsewhere(self, member: Member, replaces: str = "") -> None:
        """Replace a member that was not a child, if that falls to this launcher. `replaces` is its PID@HOST."""

    def check(self, gathered: bool) -> None:
        """Raise if a member that is not a child has failed."""


class Supervisor:
    """Restarts members when the coordinator asks. It handles a dead coordinator and a failed start by itself."""

    def __init__(
        self, spawner: Spawner, settings: Settings, folder: RunFolder, observe: Observer, stopping: Callable[[], bool]
    ) -> None:
        self._spawner, self._children, self._settings = spawner, spawner.children, settings
        self._folder, self._observe, self._stopping = folder, observe, stopping
        self._gathered = self._asked = False
        self._restarts, self._frozen_s = 0, 0.0
        self._ready: set[Child] = set()
        self._ignored: set[Child] = set()  # Events from these are ignored.
        self._replaced: set[Child] = set()
        self._dead: dict[int | None, tuple[Child, str]] = {}

    def watch(self) -> dict[str, Any]:
        # The coordinator speaks at least once within each of its own deadlines.
        patience = 2 * max(self._settings.start_timeout, self._settings.timeout) + EXIT_SECONDS
        silent_s = 0.0  # Counted in polls, so that suspending the whole job causes no timeout.
        while silent_s < patience:
            began, events = time.monotonic(), self._children.news(LOOK_SECONDS)
            passed_s = min(time.monotonic() - began, LOOK_SECONDS)
            silent_s = silent_s + passed_s if events is None else 0.0
            self._spawner.check(self._gathered)
            self._watch_coordinator(passed_s, self._stopping())
            self._dead |= {
                child.pid: (child, details["message"]) for child, kind, details in events or () if kind == "loss"
            }
            for child, kind, details in events or ():
                if kind == "done" and child.role == "coordinator":
                    return details
                if child not in self._ignored and not details.get("relayed"):
                    self._handle_event(child, kind, details)
        raise PacelineError(
            f"No word from coordinator 0 for {patience:g} seconds. See {self._folder.log_file(*COORDINATOR)}. "
            "If it is slow and not stuck, allow more with --set timeout=SECONDS."
        )

    def _watch_coordinator(self, passed_s: float, stopping: bool) -> None:
        for child in [each for each in self._children.started if each.role == "coordinator"]:
            if self._frozen_s < self._settings.heartbeat_timeout:  # Then the count stays, to explain the death.
                self._frozen_s = self._frozen_s + passed_s if is_frozen(child.pid) else 0.0
            if self._frozen_s >= self._settings.heartbeat_timeout:
                self._children.signal(child, signal.SIGKILL)  # It holds the address, and could still write files.
            if stopping and not self._gathered:
                raise Stopped("Interrupted before the first step.")
            if stopping and not self._asked and child in self._ready:
                self._asked = True
                self._observe("notice", {"text": "Saving a checkpoint, and stopping. Ctrl-C now stops at once."})
                self._children.signal(child, signal.SIGTERM)

    def _handle_event(self, child: Child, kind: str, details: dict[str, Any]) -> None:
        if kind == "error":
            raise self._failure(child, details)
        if kind == "loss":
            self._handle_death(child, details)
        elif kind in ("ready", "gathered"):
            self._ready.add(child)
            self._gathered |= kind == "gathered"
        elif kind in ("released", "replaced", "done"):
            self._ignored.add(child)
            self._replaced.add(child)  # It needs no replacement, or has one.
        elif kind == "member loss":
            self._observe("notice", {"text": f"Warning: {self._add_cause_of_death(details['message'])}"})
            if not details["remote_host"]:
                self._ignored |= {each for each in self._children.started if each.pid == details["pid"]}
        elif kind == "member leave":
            self._observe("notice", {"text": f"{details['role']} {details['index']} has handed over, and left."})
        elif kind == "member restart":
            self._restarts = max(self._restarts, details["restarts"])
            self._replace((details["role"], details["index"]), details["replaces"], details["remote_host"])
        elif kind not in ("alive", "admitted"):
            self._observe(kind, details)

    def _replace(self, member: Member, pid: int | None, remote_host: str | None = None) -> None:
        known = [] if remote_host else [*self._children.started, *(child for child, _ in self._dead.values())]
        lost = next((each for each in known if pid is not None and each.pid == pid), None)
        if (self._asked and pid is None) or lost in self._replaced:  # No new member is needed during a stop.
            return
        self._replaced |= {lost} if lost else set()
        if lost is None and pid is not None:
            self._spawner.start_elsewhere(member, f"{pid}@{remote_host or socket.gethostname()}")
        elif lost is None or lost in self._ready:  # One that never got ready is replaced in `_handle_death`.
            self._spawner.start_again(member, lost, self._restarts)

    def _handle_death(self, child: Child, details: dict[str, Any]) -> None:
        if child.role != "coordinator" and self._gathered and (child in self._ready or self._stopping()):
            return
        with suppress(OSError, ValueError):  # The coordinator writes cluster.json just before it reports "gathered".
            listed = self._folder.processes()[0]
            self._gathered |= child.role == "coordinator" and child.pid == listed["pid"] and is_local(listed)
        if child.role == "coordinator" and self._frozen_s >= self._settings.heartbeat_timeout:
            details = {"message": f"{child.name} (process {child.pid}) was frozen, and has been ended."}
        survivable = self._gathered and self._restarts < self._settings.max_restarts
        by = "a new coordinator" if survivable and child.role == "coordinator" else None
        with suppress(OSError):  # A full disk may be the very cause.
            named = {"role": child.role, "index": child.index, "pid": child.pid}
            self._folder.record_event(
                "loss", **named, message=details["message"], by=by, lost_at=time.time() - self._frozen_s
            )
        if not survivable:
            log = f"Its log is {self._folder.log_file(child.role, child.index)}."
            raise failure(child.name, "loss", details, no_restart_left(self._settings) if self._gathered else log)
        self._observe("notice", {"text": f"Warning: {details['message']}"})
        self._restarts += 1
        if child.role == "coordinator":
            self._asked, self._frozen_s = False, 0.0
        self._spawner.start_again((child.role, child.index), child, self._restarts)
        for dead, _ in self._dead.values() if child.role == "coordinator" else ():  # It may have missed these.
            if dead.role != "coordinator":
                self._replace((dead.role, dead.index), dead.pid)

    def _failure(self, child: Child, details: dict[str, Any]) -> PacelineError:
        if CLOSED in details["message"]:  # The event for the death may arrive a moment later.
            events = self._children.news(LOOK_SECONDS) or ()
            self._dead |= {each.pid: (each, event["message"]) for each, kind, event in events if kind == "loss"}
        details = details | {"message": self._add_cause_of_death(details["message"])}
        if details["exit_status"] != Stopped.exit_status:
            with suppress(OSError):
                self._folder.record_event("error", role=child.role, index=child.index, message=details["message"])
        return failure(child.name, "error", details, "")

    def _add_cause_of_death(self, message: str) -> str:
        """Add how a child died to a message. The coordinator sees only that a connection has closed."""
        for pid, (_, death) in self._dead.items():
            message = message.replace(f"(process {pid}) {CLOSED}", f"(process {pid}){death.partition(')')[2]}")
        return message
