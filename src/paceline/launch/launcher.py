"""Starting this machine's share of a job's roles as local processes, and watching them."""

import math
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol

from paceline.cluster.admission import DUPLICATE, Member
from paceline.cluster.launch_config import PROGRAM, LaunchConfig
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
from paceline.errors import InputError, Left, PacelineError, Stopped
from paceline.launch.colocation import leader_offsets, server_offset
from paceline.launch.follower import follow
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import Child, ChildSpec, ProcessPool
from paceline.launch.rendezvous import COORDINATOR, Rendezvous
from paceline.launch.supervisor import Supervisor
from paceline.signals import asked_to_stop
from paceline.trainer.folder import RunFolder
from paceline.trainer.job_type import step_job
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer
from paceline.transport import shared_memory

_SPARE_REGIONS = 128  # Shared memory regions for replacements. Later replacements use sockets.


class RemoteLauncher(Protocol):
    """Starts members on other machines."""

    def start_members(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None: ...

    def check(self, gathered: bool) -> None:
        """Raise if a member has failed, or has died before all members have joined (`gathered`)."""


@dataclass(frozen=True)
class Launcher:
    rendezvous: Rendezvous
    private: PrivateFolder
    folder: RunFolder
    observe: Observer
    serialised_job: bytes = b""

    def lead(self, setup: Setup, claim: int, elsewhere: RemoteLauncher | None = None) -> dict[str, Any]:
        """Run the coordinator and this launcher's members. `claim` is the descriptor of the run folder's lock."""
        settings = setup.settings
        offsets, spare_offset = leader_offsets(settings, self.rendezvous)
        launch_configs = {member: self.launch_config(member, offset) for member, offset in offsets.items()}
        own = replace(self.launch_config(COORDINATOR, 0), setup=setup)
        if elsewhere is not None:
            elsewhere.start_members(launch_configs, setup)
            launch_configs, own = {}, replace(own, spread=True)
        with ExitStack() as held:
            shared = (
                shared_memory.create(len(launch_configs) + 1 + _SPARE_REGIONS)
                if settings.shared_memory and self.rendezvous.address is None
                else None
            )
            if shared is not None:
                held.callback(os.close, shared)
            held.enter_context(_ticket(self.folder, own))
            stopping = held.enter_context(asked_to_stop(math.inf))  # The coordinator enforces the timeout.
            children = held.enter_context(closing(ProcessPool()))
            spawner = _Spawner(self, setup, children, (claim, shared), elsewhere, spare_offset)
            # A check's reference gets its own fork server, so that it differs from the workers as another machine
            # would.
            for fork_server in (
                [launch_configs, {COORDINATOR: own}] if setup.checking else [launch_configs | {COORDINATOR: own}]
            ):
                spawner.start(fork_server)
            return Supervisor(spawner, settings, self.folder, self.observe, stopping).watch()

    def follow(self) -> dict[str, Any]:
        """Run the members of a launcher that does not host the coordinator."""
        slot = self.rendezvous.slot
        assert slot is not None
        member = slot.role, slot.index
        server = None if slot.servers else self.launch_config(("server", slot.index), server_offset(slot))
        try:
            return follow(member, self.launch_config(member, slot.local_rank), self.private, self.observe, server)
        except Left as left:
            if slot.success_is_final:  # The rank must come back, or the job could never start again.
                raise Stopped(str(left)) from None
            raise
        except InputError as refusal:
            # Kubernetes now and then runs two pods for one index, and the status of bad input would fail the Job.
            if slot.success_is_final and DUPLICATE in str(refusal):
                raise PacelineError(str(refusal)) from None
            raise

    def launch_config(self, member: Member, offset: int) -> LaunchConfig:
        launch_config = replace(
            self.rendezvous.launch_config(member, offset, self.private, str(self.folder.path)),
            serialised_job=self.serialised_job,
        )
        return launch_config if launch_config.spread else replace(launch_config, local_rank=member[1])


class _Spawner:
    def __init__(
        self,
        launch: Launcher,
        setup: Setup,
        children: ProcessPool,
        descriptors: tuple[int, int | None],
        elsewhere: RemoteLauncher | None,
        offset: int,
    ) -> None:
        self._launch, self._setup, self.children, self._elsewhere = launch, setup, children, elsewhere
        self._claim, self._arena = descriptors
        self._regions, self._offsets, self._lives = count(), count(offset), count(1)
        self._launch_configs: dict[Child, LaunchConfig] = {}

    def start(self, launch_configs: dict[Member, LaunchConfig]) -> None:
        private, folder = str(self._launch.private.path), self._launch.folder
        child_specs = [
            ChildSpec(
                ProcessInfo(*member, PROGRAM, private, next(self._regions), self._arena),
                folder.log_file(*member),
                config.to_message(),
            )
            for member, config in launch_configs.items()
        ]
        if child_specs:
            inherited = [self._claim] if self._arena is None else [self._claim, self._arena]
            self.children.start(child_specs, _imports(self._setup.settings), inherited)
            self._launch_configs |= dict(
                zip(self.children.started[-len(child_specs) :], launch_configs.values(), strict=True)
            )

    def start_again(self, member: Member, lost: Child | None, restarts: int) -> None:
        life = next(self._lives)
        if lost is None and self._elsewhere is not None:
            self.start_elsewhere(member)
            return
        launch_config = self._launch_configs[lost] if lost else self._launch.launch_config(member, next(self._offsets))
        if member != COORDINATOR and launch_config.listen.startswith("ipc:"):
            launch_config = replace(launch_config, listen=f"{self._launch.private.address(*member)}-{life}")
        elif lost is not None and not launch_config.listen.endswith("*"):  # A frozen process still holds its port.
            self.children.signal(lost, signal.SIGKILL)
        self.start({member: replace(launch_config, life=life, restarts=restarts)})

    def start_elsewhere(self, member: Member, replaces: str = "") -> None:
        if self._elsewhere is not None:
            launch_config = self._launch.launch_config(member, next(self._offsets))
            launch_config = replace(launch_config, life=next(self._lives), replaces=replaces)
            self._elsewhere.start_members({member: launch_config}, self._setup)

    def check(self, gathered: bool) -> None:
        if self._launch.rendezvous.address is None or self._launch.rendezvous.secret:
            self._launch.private.check()
        if self._elsewhere is not None:
            self._elsewhere.check(gathered)


@contextmanager
def _ticket(folder: RunFolder, coordinator: LaunchConfig) -> Iterator[None]:
    """Write the job's address and token to a file that only this user can read, for `paceline cluster join`."""
    folder.ticket.unlink(missing_ok=True)
    with open(os.open(folder.ticket, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(f"{coordinator.coordinator}#{coordinator.token}\n")
    try:
        yield
    finally:
        folder.ticket.unlink(missing_ok=True)


def _imports(settings: Settings) -> list[str]:
    """Return the slow imports that the fork server should do once for all its children."""
    needs_torch = settings.kernel in ("torch", "autograd") or (settings.allreduce and settings.collective == "torch")
    return [*step_job(settings).imports(), *["torch"] * needs_torch]
