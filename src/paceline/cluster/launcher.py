"""Starting this machine's share of a job's roles as local processes, and watching them."""

import math
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol

from paceline.cluster.briefing import PROGRAM, Briefing
from paceline.cluster.child import Place
from paceline.cluster.children import Birth, Child, Children
from paceline.cluster.colocation import leader_offsets, server_offset
from paceline.cluster.follower import follow
from paceline.cluster.private import PrivateFolder
from paceline.cluster.sites import COORDINATOR, Member, Site
from paceline.cluster.supervisor import Supervisor
from paceline.settings.schema import Settings
from paceline.signals import asked_to_stop
from paceline.training.driver import Observer
from paceline.training.folder import RunFolder
from paceline.training.setup import Setup
from paceline.wire import arena

_SPARE_REGIONS = 128  # of shared memory, for replacements. Later ones send over their sockets.


class Placer(Protocol):
    """Starts members elsewhere."""

    def place(self, briefings: dict[Member, Briefing], setup: Setup) -> None: ...

    def look(self, gathered: bool) -> None:
        """Raise if one has failed, or is lost before all have `gathered`."""


@dataclass(frozen=True)
class Launch:
    site: Site
    private: PrivateFolder
    folder: RunFolder
    observe: Observer
    parcel: bytes = b""

    def lead(self, setup: Setup, claim: int, elsewhere: Placer | None = None) -> dict[str, Any]:
        """Run the coordinator, and the members that are this launcher's. `claim` is the run folder's lock."""
        settings = setup.settings
        offsets, spare_offset = leader_offsets(settings, self.site)
        briefings = {member: self.briefing(member, offset) for member, offset in offsets.items()}
        own = replace(self.briefing(COORDINATOR, 0), setup=setup)
        if elsewhere is not None:
            elsewhere.place(briefings, setup)
            briefings, own = {}, replace(own, spread=True)
        with ExitStack() as held:
            shared = (
                arena.create(len(briefings) + 1 + _SPARE_REGIONS)
                if settings.shared_memory and self.site.meeting is None
                else None
            )
            if shared is not None:
                held.callback(os.close, shared)
            held.enter_context(_ticket(self.folder, own))
            stopping = held.enter_context(asked_to_stop(math.inf))  # The coordinator holds the deadline.
            children = held.enter_context(closing(Children()))
            nursery = _Nursery(self, setup, children, (claim, shared), elsewhere, spare_offset)
            # A check's reference is born apart, so that it differs from the workers as another machine would.
            for brood in [briefings, {COORDINATOR: own}] if setup.checking else [briefings | {COORDINATOR: own}]:
                nursery.start(brood)
            return Supervisor(nursery, settings, self.folder, self.observe, stopping).watch()

    def follow(self) -> dict[str, Any]:
        """Run the members of a launcher that does not host the coordinator."""
        seat = self.site.seat
        assert seat is not None
        member = seat.role, seat.index
        server = None if seat.servers else self.briefing(("server", seat.index), server_offset(seat))
        return follow(member, self.briefing(member, seat.local_rank), self.private, self.observe, server)

    def briefing(self, member: Member, offset: int) -> Briefing:
        briefing = replace(self.site.briefing(member, offset, self.private, str(self.folder.path)), parcel=self.parcel)
        return briefing if briefing.spread else replace(briefing, local_rank=member[1])


class _Nursery:
    def __init__(
        self,
        launch: Launch,
        setup: Setup,
        children: Children,
        descriptors: tuple[int, int | None],
        elsewhere: Placer | None,
        offset: int,
    ) -> None:
        self._launch, self._setup, self.children, self._elsewhere = launch, setup, children, elsewhere
        self._claim, self._arena = descriptors
        self._regions, self._offsets, self._lives = count(), count(offset), count(1)
        self._briefings: dict[Child, Briefing] = {}

    def start(self, briefings: dict[Member, Briefing]) -> None:
        private, folder = str(self._launch.private.path), self._launch.folder
        births = [
            Birth(
                Place(*member, PROGRAM, private, next(self._regions), self._arena),
                folder.log_file(*member),
                told.to_message(),
            )
            for member, told in briefings.items()
        ]
        if births:
            inherited = [self._claim] if self._arena is None else [self._claim, self._arena]
            self.children.start(births, _imports(self._setup.settings), inherited)
            self._briefings |= dict(zip(self.children.started[-len(births) :], briefings.values(), strict=True))

    def start_again(self, member: Member, lost: Child | None, restarts: int) -> None:
        life = next(self._lives)
        if lost is None and self._elsewhere is not None:
            self.start_elsewhere(member)
            return
        briefing = self._briefings[lost] if lost else self._launch.briefing(member, next(self._offsets))
        if member != COORDINATOR and briefing.listen.startswith("ipc:"):
            briefing = replace(briefing, listen=f"{self._launch.private.address(*member)}-{life}")
        elif lost is not None and not briefing.listen.endswith("*"):  # If it is only frozen, it still holds the port.
            self.children.signal(lost, signal.SIGKILL)
        self.start({member: replace(briefing, life=life, restarts=restarts)})

    def start_elsewhere(self, member: Member) -> None:
        if self._elsewhere is not None:
            briefing = replace(self._launch.briefing(member, next(self._offsets)), life=next(self._lives))
            self._elsewhere.place({member: briefing}, self._setup)

    def look(self, gathered: bool) -> None:
        if self._launch.site.meeting is None or self._launch.site.secret:
            self._launch.private.check()
        if self._elsewhere is not None:
            self._elsewhere.look(gathered)


@contextmanager
def _ticket(folder: RunFolder, coordinator: Briefing) -> Iterator[None]:
    """Leave the job's address and token where `paceline cluster join` finds them, for this user alone."""
    folder.ticket.unlink(missing_ok=True)
    with open(os.open(folder.ticket, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{coordinator.coordinator}#{coordinator.token}\n")
    try:
        yield
    finally:
        folder.ticket.unlink(missing_ok=True)


def _imports(settings: Settings) -> list[str]:
    """Return the slow imports that several of a job's processes need."""
    needs_torch = settings.kernel == "torch" or (settings.allreduce and settings.collective == "torch")
    return [f"paceline.jobs.{settings.job}", *["torch"] * needs_torch]
