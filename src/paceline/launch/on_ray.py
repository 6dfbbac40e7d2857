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
        self._tasks: dict[Any, str] = {}
        here = ray.util.get_node_ip_address()
        self._others = [
            node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"] and node["NodeManagerAddress"] != here
        ]
        self.host = facing(self._others[0]) if self._others else LOOPBACK  # as the other nodes see this machine

    def place(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None:
        settings, resources = setup.settings, self._ray.cluster_resources()
        share = resources.get("CPU", 0) / settings.workers
        cores = min(settings.threads, int(share)) if share >= 1 else int(share * 100) / 100
        wants_gpu = settings.device == "cuda" or (
            settings.device == "cpu" and "device" not in next(iter(launch_configs.values())).typed
        )
        gpus = int(wants_gpu and resources.get("GPU", 0) >= settings.workers + settings.standby)
        task = self._ray.remote(max_retries=0, scheduling_strategy="SPREAD")(_run_member)
        for member, launch_config in launch_configs.items():
            # A server reserves nothing, so a job fits wherever its workers do.
            needs = {"num_cpus": cores, "num_gpus": gpus} if member[0] != "server" else {"num_cpus": 0}
            if member[0] == "standby" or launch_config.life:  # A frozen member keeps what it reserved.
                needs["num_cpus"] = 0
            # The secret stays off Ray's own connections: each node reads its copy of the key file.
            sent = replace(
                launch_config, secret=launch_config.secret and "", spread=True, local_rank=0 if gpus else member[1]
            )
            sent = replace(sent, typed={"threads": settings.threads} | sent.typed)
            self._tasks[task.options(**needs).remote(member, sent, list(sys.path))] = " ".join(map(str, member))

    def close(self) -> None:
        for task in self._tasks:
            self._ray.cancel(task, force=True)

    def look(self, gathered: bool) -> None:
        for task in self._ray.wait(list(self._tasks), timeout=0)[0]:
            name = self._tasks.pop(task)
            try:
                failed = self._ray.get(task)
            except self._ray.exceptions.RayError as error:
                failed = "loss", {"message": f"Ray lost {name}: {error}"}, ""
            # Once the job has begun, the coordinator notices a loss, and asks for a replacement.
            if failed is not None and (failed[0] == "error" or not gathered):
                raise failure(name, *failed)


@contextmanager
def ray_placer(scratch: Path) -> Iterator[RayLauncher]:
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
            held.enter_context(_variables(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"))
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
                with _variables(**(_moved_home(scratch) if private else {})), _deaf_children():
                    ray.init(**options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise PacelineError(f"Cannot start or reach Ray: {error} Check RAY_ADDRESS.") from None
            held.callback(ray.shutdown)
        yield held.enter_context(closing(RayLauncher(ray)))


def _run_member(
    member: Member, launch_config: LaunchConfig, paths: list[str]
) -> tuple[str, dict[str, Any], str] | None:
    """Runs on a Ray node, as the launcher of one process. Returns how that failed, if it did."""
    sys.path.extend(path for path in paths if path not in sys.path and os.path.exists(path))
    meeting, log = Address.parse(launch_config.coordinator), RunFolder(launch_config.folder).log_file(*member)
    try:
        if not is_loopback(meeting.host):
            own = Address(facing(meeting.host), Address.parse(launch_config.listen).port)
            launch_config = replace(launch_config, listen=own.endpoint, advertise="")
        if launch_config.secret is not None:
            launch_config = replace(launch_config, secret=secret_for([meeting.host], launch_config.typed.get("keys")))
            if launch_config.secret is None:
                raise InputError(f"This Ray node lacks the coordinator's key file. Copy it to {keys.default_path()}.")
    except InputError as error:
        return "error", {"message": str(error), "exit_status": error.exit_status}, ""
    log.parent.mkdir(parents=True, exist_ok=True)
    with PrivateFolder.create() as private, closing(ProcessPool()) as children:
        children.start([ChildSpec(ProcessInfo(*member, PROGRAM, str(private.path)), log, launch_config.to_message())])
        while True:  # The member keeps the deadlines.
            for _, kind, details in children.news(IDLE_SECONDS) or ():
                if kind in ("error", "loss") and not details.get("relayed"):
                    return kind, details, after_a_loss(log)
                if kind in ("done", "error", "released", "replaced"):
                    return None


def _moved_home(home: Path) -> dict[str, str]:
    """The members must still find the user's key file and cache."""
    config, cache = keys.default_path().parents[1], cache_folder().parent
    return {"HOME": str(home), "XDG_CONFIG_HOME": str(config), "XDG_CACHE_HOME": str(cache)}


@contextmanager
def _deaf_children() -> Iterator[None]:
    """Ray's processes inherit the mask, and so outlive a signal to the whole group until the checkpoint is saved."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP, signal.SIGUSR1])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextmanager
def _variables(**values: str) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})
