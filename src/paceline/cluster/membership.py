"""Who is in a job, and what is done about each loss. Pure bookkeeping, with no sockets and no clock."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from paceline.config.schema import Settings
from paceline.errors import PacelineError


@dataclass(eq=False)
class Peer:
    """One process. Its replacement has the same role and index, and is another peer."""

    identity: bytes
    role: str
    index: int
    pid: int = 0
    details: dict[str, Any] = field(default_factory=dict)  # Empty until it is ready.
    remote_host: str | None = None  # Set if its `pid` is of another machine or container than the coordinator's.
    leaving: bool = False
    retired: bool = False  # It has handed everything over.
    gone: bool = False

    @property
    def name(self) -> str:
        return f"{self.role} {self.index}"

    @property
    def process(self) -> str:
        return f"process {self.pid}" + (f" on {self.remote_host}" if self.remote_host else "")


class Membership:
    """`announce` is called for each "join", "leave", "loss" and "restart". The last asks the launcher for a process."""

    def __init__(self, settings: Settings, announce: Callable[[str, dict[str, Any]], None], restarts: int = 0) -> None:
        self._settings, self._announce, self._restarts = settings, announce, restarts
        self.peers: dict[bytes, Peer] = {}
        self.awaited: set[tuple[str, int]] = set()
        self.started = False
        self.broken = False  # A member that the executor relies on is gone.
        self.changed = False  # One has come, or wants to leave.
        self._step: int | None = None
        self._lost_at_step = 0

    def present(self, role: str) -> list[Peer]:
        ready = [each for each in self.peers.values() if each.role == role and each.details and not each.retired]
        return sorted(ready, key=lambda each: each.index)

    def staying(self, role: str) -> list[Peer]:
        """Return the members of a role that are not leaving, or all of them if every one wants to leave."""
        return [each for each in self.present(role) if not each.leaving] or self.present(role)

    def free_index(self, role: str) -> int:
        taken = {(each.role, each.index) for each in self.peers.values()} | self.awaited
        return next(index for index in count() if (role, index) not in taken)

    def note_step(self, step: int | None) -> None:
        if step is None or step != self._step:
            self._step, self._lost_at_step = step, 0

    def join(self, peer: Peer, details: dict[str, Any]) -> None:
        self.peers[peer.identity], peer.details = peer, details
        self.awaited.discard((peer.role, peer.index))
        self.changed |= peer.role != "standby"
        self._announce("join", named(peer))
        if self.started and all(each.role != "worker" for each in self.peers.values()):
            self._promote(min((index for role, index in self.awaited if role == "worker"), default=0))

    def leave(self, peer: Peer) -> None:
        peer.leaving, peer.retired, self.changed = True, peer.role == "standby", self.changed or peer.role != "standby"
        if peer.role == "worker" and self._promote(self.free_index("worker")):
            return
        if peer.role != "standby" and all(each.leaving for each in self.present(peer.role)):
            self._start(peer.role, self.free_index(peer.role), None, counted=False)

    def release(self, peer: Peer) -> None:
        self._remove(peer)
        self._announce("leave", named(peer))

    def lose(self, peer: Peer, why: str, lost_at: float) -> None:
        """Record a member's loss, and arrange its replacement. Raise if the job cannot continue."""
        if peer.retired:
            self.release(peer)
            return
        self._remove(peer)
        message, slot, needed = f"{peer.name} ({peer.process}) {why}", (peer.role, peer.index), False
        by = None
        if peer.details and peer.role == "worker":
            self._lost_at_step += 1
            if spare := self._promote(peer.index):
                by, slot = f"standby {spare[1]}", spare
            else:
                by, needed = "the other workers" if self.present("worker") else "a new worker", True
        elif peer.details and peer.role == "server":
            needed = self._settings.replicas == 1 or not self.present("server")
            by = "the last checkpoint" if needed else "its replicas"
        self.broken |= by is not None
        details = {"message": message, "by": by, "lost_at": lost_at}
        if by and peer.role == "worker" and self._settings.compress != "none":
            details["residual_lost"] = True
        self._announce("loss", named(peer) | details)
        spent = self._restarts >= self._settings.max_restarts
        if self._lost_at_step > max(2, self._settings.workers) or (spent and needed):
            raise PacelineError(f"{message} {self._why_it_ends()}")
        if not spent:
            self._start(*slot, peer, counted=True)

    def _why_it_ends(self) -> str:
        if self._lost_at_step > 1 and self._step is not None:
            return (
                f"{self._lost_at_step + 1} workers in a row were lost at step {self._step + 1:,}, so a row of that "
                "batch probably crashes whoever computes it, or takes all the memory. Mend it, then add --resume."
            )
        return no_restart_left(self._settings)

    def _promote(self, index: int) -> tuple[str, int] | None:
        """Promote a standby to the worker with this index. Return the slot that it had, or None if there is none."""
        for spare in self.present("standby")[:1]:
            slot, spare.role, spare.index, self.changed = (spare.role, spare.index), "worker", index, True
            self.awaited.discard(("worker", index))
            self._announce("join", named(spare) | {"standby": slot[1]})
            return slot
        return None

    def _remove(self, peer: Peer) -> None:
        peer.gone = True
        self.peers.pop(peer.identity, None)

    def _start(self, role: str, index: int, replaces: Peer | None, counted: bool) -> None:
        self._restarts += counted
        self.awaited.add((role, index))
        lost = {"replaces": replaces and replaces.pid, "remote_host": replaces and replaces.remote_host}
        self._announce("restart", {"role": role, "index": index, "restarts": self._restarts} | lost)


def no_restart_left(settings: Settings) -> str:
    return (
        f"No restart is left, with max_restarts={settings.max_restarts}. Each process has a log in the run's folder. "
        "Add --resume to go on from the last checkpoint."
    )


def named(peer: Peer) -> dict[str, Any]:
    return {"role": peer.role, "index": peer.index, "pid": peer.pid, "remote_host": peer.remote_host}
