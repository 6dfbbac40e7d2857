"""Placing a job's workers and servers on Ray. The coordinator stays here, beside the run's folder."""

import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline.cluster.admission import Member
from paceline.cluster.launch_config import PROGRAM, LaunchConfig, secret_for
from paceline.cluster.process import ProcessInfo
from paceline.errors import InputError, PacelineError
from paceline.launch.private_folder import PrivateFolder
from paceline.launch.process_pool import ChildSpec, ProcessPool, after_a_loss, failure
from paceline.machine import cache_folder
from paceline.trainer.folder import RunFolder
from paceline.trainer.setup import Setup
from paceline.transport import keys
from paceline.transport.addresses import LOOPBACK, Address, facing, is_loopback
from paceline.transport.sockets import IDLE_SECONDS

_PRIVATE_STORE_BYTES = 200 << 20
_SOCKET_BYTES = len("/session_2000-01-01_00-00-00_000000_4194304/sockets/plasma_store")


class RayLauncher:
    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._task = ray.remote(max_retries=0, scheduling_strategy="SPREAD")(_run_member)
        self._tasks: dict[Any, Member] = {}
        here = ray.util.get_node_ip_address()
        self._others = [
            node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] != here
        ]
        self.host = facing(self._others[0]) if self._others else LOOPBACK  # This machine, as other nodes see it.

    def start_members(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None:
        settings, resources = setup.settings, self._ray.cluster_resources()
        share = resources.get("CPU", 0) / settings.workers
        cores = min(settings.threads, int(share)) if share >= 1 else int(share * 100) / 100
        wants_gpu = settings.device == "cuda" or (
            settings.device == "cpu" and "device" not in next(iter(launch_configs.values())).typed
        )
        gpus = int(wants_gpu and resources.get("GPU", 0) >= settings.workers + settings.standby)
        for member, launch_config in launch_configs.items():
            # A server reserves nothing, so a job fits wherever its workers do.
            needs = {"num_cpus": cores, "num_gpus": gpus} if member[0] != "server" else {"num_cpus": 0}
            if member[0] == "standby" or launch_config.life:  # A frozen member still holds its CPUs.
                needs["num_cpus"] = 0
            typed = {"threads": settings.threads} | launch_config.typed
            self.start(member, replace(launch_config, local_rank=0 if gpus else member[1], typed=typed), PROGRAM, needs)

    def start(self, member: Member, launch_config: LaunchConfig, program: str, needs: dict[str, Any]) -> None:
        """Run the module `program` in a process on some node. `needs` are the Ray resources to reserve for it."""
        # The secret stays off Ray's own connections: each node reads its copy of the key file.
        sent = replace(launch_config, secret=launch_config.secret and "", spread=True)
        self._tasks[self._task.options(**needs).remote(member, sent, program, list(sys.path))] = member

    def failures(self) -> Iterator[tuple[Member, str, dict[str, Any], str]]:
        """Yield each process that has ended badly since the last call: "error" or "loss", details and a remedy."""
        for task in self._ray.wait(list(self._tasks), timeout=0)[0]:
            role, index = member = self._tasks.pop(task)
            try:
                failed = self._ray.get(task)
            except self._ray.exceptions.RayError as error:
                failed = "loss", {"message": f"Ray lost {role} {index}: {error}"}, ""
            if failed is not None:
                yield member, failed[0], failed[1], failed[2]

    def check(self, gathered: bool) -> None:
        for (role, index), kind, details, remedy in self.failures():
            # Once the job has begun, the coordinator notices a loss, and asks for a replacement.
            if kind == "error" or not gathered:
                raise failure(f"{role} {index}", kind, details, remedy)

    def close(self) -> None:
        for task in self._tasks:
            self._ray.cancel(task, force=True)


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


def _run_member(
    member: Member, launch_config: LaunchConfig, program: str, paths: list[str]
) -> tuple[str, dict[str, Any], str] | None:
    """The Ray task. It launches one process on its node, and returns how that process failed, if it did."""
    sys.path.extend(path for path in paths if path not in sys.path and os.path.exists(path))
    coordinator, log = Address.parse(launch_config.coordinator), RunFolder(launch_config.folder).log_file(*member)
    try:
        if not is_loopback(coordinator.host):
            own = Address(facing(coordinator.host), Address.parse(launch_config.listen).port)
            launch_config = replace(launch_config, listen=own.endpoint, advertise="")
        if launch_config.secret is not None:
            secret = secret_for([coordinator.host], launch_config.typed.get("keys"))
            launch_config = replace(launch_config, secret=secret)
            if secret is None:
                raise InputError(f"This Ray node lacks the coordinator's key file. Copy it to {keys.default_path()}.")
    except InputError as error:
        return "error", {"message": str(error), "exit_status": error.exit_status}, ""
    log.parent.mkdir(parents=True, exist_ok=True)
    with PrivateFolder.create() as private, closing(ProcessPool()) as children:
        children.start([ChildSpec(ProcessInfo(*member, program, str(private.path)), log, launch_config.to_message())])
        while True:  # The member enforces the deadlines.
            for _, kind, details in children.news(IDLE_SECONDS) or ():
                if kind in ("error", "loss") and not details.get("relayed"):
                    return kind, details, after_a_loss(log)
                if kind in ("done", "error", "released", "replaced"):
                    return None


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
