"""Starting this machine's share of a job's roles as local processes, and watching them."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from paceline.cluster.briefing import Briefing
from paceline.cluster.child import Place
from paceline.cluster.children import EXIT_SECONDS, Birth, Children, failure
from paceline.cluster.private import PrivateFolder
from paceline.cluster.sites import COORDINATOR, Member, Site
from paceline.errors import PacelineError
from paceline.settings.schema import Settings
from paceline.training.driver import Observer
from paceline.training.folder import RunFolder
from paceline.training.setup import Setup
from paceline.wire import arena

PROGRAM = "paceline.cluster.roles"

_LOOK_SECONDS = 0.5

# Starts members elsewhere, and returns a function that raises if one has failed.
Placer = Callable[[dict[Member, Briefing], Setup], Callable[[], None]]


@dataclass(frozen=True)
class Launch:
    site: Site
    private: PrivateFolder
    folder: RunFolder
    observe: Observer
    parcel: bytes = b""

    def lead(self, setup: Setup, claim: int, elsewhere: Placer | None = None) -> dict[str, Any]:
        """Run the coordinator, and the members that are this launcher's. `claim` is the run folder's lock."""
        settings, seat = setup.settings, self.site.seat
        members = [("worker", n) for n in range(settings.workers)] + [("server", n) for n in range(settings.servers)]
        offsets = {member: 1 + number for number, member in enumerate(members)}
        if seat is not None:
            extra = {("server", n): seat.local_processes + n for n in range(seat.servers, settings.servers)}
            offsets = {(seat.role, seat.index): seat.local_rank} | extra
        briefings = {member: self._briefing(member, offset) for member, offset in offsets.items()}
        own = replace(self._briefing(COORDINATOR, 0), setup=setup)
        look: Callable[[], None] = lambda: None  # noqa: E731
        if elsewhere is not None:
            look, briefings, own = elsewhere(briefings, setup), {}, replace(own, spread=True)
        with ExitStack() as held:
            shared = arena.create(len(briefings) + 1) if settings.shared_memory and self.site.meeting is None else None
            if shared is not None:
                held.callback(os.close, shared)
            children = held.enter_context(closing(Children()))
            births = [
                Birth(
                    Place(*member, PROGRAM, str(self.private.path), number, shared),
                    self.folder.log_file(*member),
                    told.to_message(),
                )
                for number, (member, told) in enumerate((briefings | {COORDINATOR: own}).items())
            ]
            # A check's reference is born apart, so that it differs from the workers as another machine would.
            for brood in filter(None, [births[:-1], births[-1:]] if setup.checking else [births]):
                children.start(brood, _imports(settings), [claim] if shared is None else [claim, shared])
            # The coordinator watches the others, and speaks at least once within each of its own deadlines.
            return self._watch(children, (settings.start_timeout, settings.timeout), look)

    def follow(self) -> dict[str, Any]:
        """Run the one member of a launcher that does not host the coordinator. It keeps its own deadlines."""
        seat = self.site.seat
        assert seat is not None
        member = seat.role, seat.index
        with closing(Children()) as children:
            place = Place(*member, PROGRAM, str(self.private.path))
            # It may not touch the run's folder before it is let in, so until then it writes where this does.
            children.start([Birth(place, None, self._briefing(member, seat.local_rank).to_message())])
            return self._watch(children, None, lambda: None)

    def _briefing(self, member: Member, offset: int) -> Briefing:
        briefing = replace(self.site.briefing(member, offset, self.private, str(self.folder.path)), parcel=self.parcel)
        return briefing if briefing.spread else replace(briefing, local_rank=member[1])

    def _watch(
        self, children: Children, timeouts: tuple[float, float] | None, look: Callable[[], None]
    ) -> dict[str, Any]:
        patience = 2 * max(timeouts) + EXIT_SECONDS if timeouts else float("inf")
        silent_s = 0.0  # Counted in looks, so that a suspended job wakes without blaming anyone.
        while silent_s < patience:
            began, heard = time.monotonic(), children.news(_LOOK_SECONDS)
            silent_s = silent_s + min(time.monotonic() - began, _LOOK_SECONDS) if heard is None else 0.0
            look()
            for child, kind, details in heard or ():
                if timeouts and details.get("relayed"):
                    continue
                if kind in ("error", "loss"):
                    with suppress(OSError):  # A full disk may be the very error.
                        if timeouts:
                            self.folder.record_event(
                                kind, role=child.role, index=child.index, message=details["message"]
                            )
                    raise failure(
                        child.name, kind, details, after_a_loss(self.folder.log_file(child.role, child.index))
                    )
                if kind == "done" and (child.role == "coordinator" or not timeouts):
                    return details
                if kind == "start" and timeouts:
                    patience = 2 * timeouts[1] + EXIT_SECONDS
                if kind not in ("alive", "done"):
                    self.observe(kind, details)
        raise PacelineError(
            f"No word from coordinator 0 for {patience:g} seconds. See {self.folder.log_file(*COORDINATOR)}. "
            "If it is slow and not stuck, allow more with --set timeout=SECONDS."
        )


def _imports(settings: Settings) -> list[str]:
    """Return the slow imports that several of a job's processes need. The second is what a torch optimiser loads."""
    needs_torch = settings.kernel == "torch" or (settings.allreduce and settings.collective == "torch")
    return [f"paceline.jobs.{settings.job}", *["torch._dynamo"] * (settings.job == "module"), *["torch"] * needs_torch]


def after_a_loss(log: Path) -> str:
    return f"Its log is {log}. Add --resume to go on from the last checkpoint."
