"""Placing a job's workers and servers on Ray. The coordinator stays here, beside the run's folder."""

import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from paceline.cluster.admission import Member, name_of
from paceline.cluster.handshake import within_exact_limit
from paceline.cluster.launch_config import PROGRAM, LaunchConfig
from paceline.config.schema import Settings
from paceline.errors import InputError, PacelineError
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import failure
from paceline.launch.ray_member import Failure, RayMember
from paceline.launch.ray_resources import RayNode, cpu_share, gpu_share
from paceline.machine import cache_folder
from paceline.trainer.setup import Setup
from paceline.transport import keys
from paceline.transport.addresses import LOOPBACK, Address, facing, is_loopback

_PRIVATE_STORE_BYTES = 200 << 20
_SOCKET_BYTES = len("/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store")


@dataclass(eq=False)
class _Placed:
    member: Member
    launch_config: LaunchConfig
    needs: dict[str, Any]
    node: str | None  # The node that was asked for, if one was.
    actor: Any
    ready: Any  # Ray's future of its PID@HOST, once it has joined the job
    ending: Any  # and that of how it has failed


class RayLauncher:
    def __init__(self, ray: Any) -> None:
        self._ray, self._actor, self._placed = ray, ray.remote(RayMember), list[_Placed]()
        self._retries_left = 0
        self._needs: dict[str, Any] = {}  # of a worker
        self._here, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        others = [node.address for node in self.nodes() if node.address != address]
        self.host = facing(others[0]) if others else LOOPBACK  # This machine, as other nodes see it.

    def nodes(self) -> list[RayNode]:
        return [
            RayNode(node["NodeID"], node["NodeManagerAddress"], has.get("CPU", 0), int(has.get("GPU", 0)))
            for node in self._ray.nodes()
            if node["Alive"] and (has := node["Resources"])
        ]

    def default_threads(self, settings: Settings, typed: dict[str, Any]) -> int:
        """Share out the CPUs that are free on the nodes. This machine's own say nothing about those."""
        if self.host == LOOPBACK or self._gpu_share(settings, typed):
            return settings.threads
        free = self._ray._private.state.available_resources_per_node()  # No public function tells them by node.
        nodes = [node._replace(cpus=free.get(node.id, {}).get("CPU", 0)) for node in self.nodes()]
        cpus = cpu_share(nodes, settings.workers, 0, int(max(node.cpus for node in nodes)))
        return within_exact_limit(settings, max(1, int(cpus)))

    def start_members(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None:
        settings = setup.settings
        if not self._needs:  # Once, so that a replacement asks for the same after a node has been lost.
            gpus = self._gpu_share(settings, next(iter(launch_configs.values())).typed)
            cpus = cpu_share(self.nodes(), settings.workers, gpus, settings.threads)
            self._needs, self._retries_left = {"num_cpus": cpus, "num_gpus": gpus}, settings.max_restarts
        for member, launch_config in launch_configs.items():
            self._end_lost(launch_config.replaces)
            typed = {"threads": settings.threads} | launch_config.typed
            local_rank = 0 if self._needs["num_gpus"] else member[1]
            launch_config = replace(launch_config, local_rank=local_rank, typed=typed)
            self.start(member, launch_config, PROGRAM, self._needs_of(member, launch_config))

    def start(self, member: Member, launch_config: LaunchConfig, program: str, needs: dict[str, Any]) -> None:
        """Run the module `program` in a process on some node. `needs` are the Ray resources to reserve for it."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        node = self._node_for(member, launch_config, needs)
        strategy = NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD"
        actor = self._actor.options(scheduling_strategy=strategy, **needs).remote()
        # The secret stays off Ray's own connections: each node reads its copy of the key file.
        sent = replace(launch_config, secret=launch_config.secret and "", spread=True)
        ready, ending = actor.start.remote(member, sent, program, list(sys.path)), actor.watch.remote()
        self._placed.append(_Placed(member, launch_config, needs, node, actor, ready, ending))

    def failures(self) -> Iterator[tuple[Member, str, dict[str, Any], str]]:
        """Yield each process that has ended badly since the last call: "error" or "loss", details and a remedy."""
        for placed, failed in self._failures():
            yield placed.member, *failed

    def check(self, gathered: bool) -> None:
        for placed, (kind, details, remedy) in self._failures():
            if kind == "error" or not gathered:
                raise failure(name_of(placed.member), kind, details, remedy)
            # The coordinator asks for the replacement of a member that has joined, and knows of no other.
            # One may have been sent to a node that was dead before Ray had noticed.
            if self._process_of(placed) is None and self._retries_left:
                self._retries_left -= 1
                self.start(placed.member, placed.launch_config, PROGRAM, placed.needs)

    def close(self) -> None:
        for placed in list(self._placed):
            self._end(placed)

    def _gpu_share(self, settings: Settings, typed: dict[str, Any]) -> float:
        nodes, workers = self.nodes(), settings.workers + settings.standby
        # This machine may lack a GPU though the others have them. Then they are used if there is one for each.
        is_automatic = settings.device == "cpu" and typed.get("device", "auto") == "auto"
        if settings.device == "cuda" or (is_automatic and sum(node.gpus for node in nodes) >= workers):
            return gpu_share(nodes, workers)
        return 0

    def _needs_of(self, member: Member, launch_config: LaunchConfig) -> dict[str, Any]:
        if member[0] == "server":  # It reserves nothing, so a job fits wherever its workers do.
            return {"num_cpus": 0}
        # A replacement may wait for free CPUs, and so for a new node, only while another worker carries on.
        others_go_on = launch_config.replaces and any(
            each.member[0] != "server" and self._process_of(each) for each in self._placed
        )
        reserves_cpus = member[0] == "worker" and (not launch_config.life or others_go_on)
        return self._needs if reserves_cpus else self._needs | {"num_cpus": 0}

    def _node_for(self, member: Member, launch_config: LaunchConfig, needs: dict[str, Any]) -> str | None:
        """Return the node for a member, or None to let Ray find one with room."""
        if is_loopback(Address.parse(launch_config.coordinator).host):  # No other node could reach it.
            return str(self._here)
        if any(needs.values()):
            return None
        # Ray puts an actor that reserves nothing on any node, which can leave every copy of a shard on one.
        same_role = Counter(each.node for each in self._placed if each.member[0] == member[0])
        # A node with no CPUs, such as many a head, is not meant for work.
        return min(self.nodes(), key=lambda node: (not node.cpus, same_role[node.id])).id

    def _end_lost(self, process: str) -> None:
        """Free what a lost member has reserved. One that is frozen would hold its GPU and its CPUs for good."""
        matches = [each for each in self._placed if process and self._process_of(each) == process]
        if len(matches) == 1:  # Containers may share a host name, and repeat process ids.
            self._end(matches[0])

    def _process_of(self, placed: _Placed) -> str | None:
        with suppress(self._ray.exceptions.RayError):
            if self._ray.wait([placed.ready], timeout=0)[0]:
                return cast(str | None, self._ray.get(placed.ready))
        return None

    def _failures(self) -> Iterator[tuple[_Placed, Failure]]:
        by_ending = {each.ending: each for each in self._placed}
        for ending in self._ray.wait(list(by_ending), timeout=0)[0]:
            self._end(placed := by_ending[ending])
            try:
                self._ray.get(placed.ready)  # It raises what went wrong at the start.
                failed = self._ray.get(ending)
            except self._ray.exceptions.RayError as error:
                failed = "loss", {"message": f"Ray lost {name_of(placed.member)}: {error}"}, ""
            if failed is not None:
                yield placed, failed

    def _end(self, placed: _Placed) -> None:
        self._placed.remove(placed)
        self._ray.kill(placed.actor)


@contextmanager
def ray_launcher(scratch: Path) -> Iterator[RayLauncher]:
    """Use the Ray that this process is connected to, or the one at RAY_ADDRESS, or else start a private one."""
    with ExitStack() as held:
        private = not os.environ.get("RAY_ADDRESS") and not (
            "ray" in sys.modules and sys.modules["ray"].is_initialized()
        )
        if private:
            if not PrivateFolder(scratch).has_room(_SOCKET_BYTES):
                scratch = held.enter_context(PrivateFolder.create(_SOCKET_BYTES)).path
            # Without this file in its home, Ray asks cloud metadata addresses where it runs.
            (scratch / "ray_bootstrap_config.yaml").write_text("{}")
            held.enter_context(_environment(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
        try:
            import ray
        except ImportError:
            raise InputError("--on ray needs Ray. In paceline's source folder, run: pip install -e '.[ray]'") from None
        if not ray.is_initialized():
            options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if private:
                options |= {"address": "local", "include_dashboard": False, "object_store_memory": _PRIVATE_STORE_BYTES}
                options |= {"_node_ip_address": LOOPBACK, "_temp_dir": str(scratch)}
            try:
                with _environment(**(_scratch_home_variables(scratch) if private else {})), _stop_signals_blocked():
                    ray.init(**options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise PacelineError(f"Cannot start or reach Ray: {error} Check RAY_ADDRESS.") from None
            held.callback(ray.shutdown)
        yield held.enter_context(closing(RayLauncher(ray)))


def _scratch_home_variables(home: Path) -> dict[str, str]:
    """Return the variables that give Ray a scratch home, while workers still find the user's key file and cache."""
    config, cache = keys.default_path().parents[1], cache_folder().parent
    return {"HOME": str(home), "XDG_CONFIG_HOME": str(config), "XDG_CACHE_HOME": str(cache)}


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Ray's processes inherit the mask. A signal to the whole group then cannot end them before the checkpoint."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGUSR1])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
