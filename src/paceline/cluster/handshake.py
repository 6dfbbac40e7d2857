"""How a member joins a job: it greets the coordinator, and adapts the job's setup to its own machine."""

import logging
import time
from dataclasses import replace
from pathlib import Path

from paceline import __version__
from paceline.cluster.admission import is_colocated
from paceline.cluster.connections import NOTICE_SECONDS
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import ProcessInfo
from paceline.config.schema import Settings
from paceline.config.sources import read_values
from paceline.errors import InputError, PacelineError
from paceline.machine import cores_of_worker
from paceline.trainer.devices import named_for, taken
from paceline.trainer.gradient_sums import MAX_EXACT_THREADS
from paceline.trainer.items import UNCHECKED_DATA
from paceline.trainer.job_type import step_job
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer
from paceline.transport.message import Message
from paceline.transport.sockets import Link, PeerTimeout

_AGAIN_SECONDS = 0.5

log = logging.getLogger(__name__)


def introduce(
    coordinator: Link, place: ProcessInfo, launch_config: LaunchConfig, tell: Observer
) -> tuple[Setup, ProcessInfo]:
    """Return the job's setup and this process's slot, once the coordinator is there and has let it in."""
    hello = {"role": place.role, "index": place.number, "version": __version__, "typed": launch_config.typed}
    hello |= {"again": launch_config.life > 0, "guest": launch_config.guest}
    timeout_s = launch_config.typed.get("start_timeout", Settings.start_timeout)
    deadline, answered_at = time.monotonic() + timeout_s, None
    while True:  # Its own launcher holds the deadline of a member that it started beside the coordinator.
        hello["waited"] = time.monotonic() - (answered_at or time.monotonic())
        coordinator.offer(Message("hello", hello))  # Again after a silence, since the coordinator may be a new one.
        try:
            reply = coordinator.receive(min(NOTICE_SECONDS, timeout_s / 2))
        except PeerTimeout:
            if launch_config.spread:
                tell(
                    "notice",
                    {"text": f"{place.role} {place.number} waits for the coordinator at {launch_config.coordinator}."},
                )
        except PacelineError as refusal:
            raise InputError(str(refusal)) from None
        else:
            if reply.kind == "admitted":
                setup = Setup.from_message(Message("setup", reply.get("setup", dict), reply.arrays))
                colocated = is_colocated(setup.settings, launch_config.typed)
                tell("admitted", {"colocated": colocated, "heartbeat_timeout": setup.settings.heartbeat_timeout})
                return setup, place._replace(role=reply.get("role", str), number=reply.get("index", int))
            if reply.kind == "not started":
                error = InputError if reply.get("exit_status", int) == InputError.exit_status else PacelineError
                raise error(f"The coordinator has not started. {reply.get('message', str)}")
            answered_at = answered_at or time.monotonic()
            time.sleep(_AGAIN_SECONDS)
        if launch_config.spread and time.monotonic() >= deadline:
            raise PeerTimeout(
                f"No answer from the coordinator at {launch_config.coordinator} for {timeout_s:g} seconds. Check that "
                "the first server or rank 0 is running, that the port is open, and that all have the same key "
                "file; or allow more with --set start_timeout=SECONDS."
            )


def default_threads(settings: Settings, local_workers: int, allotted: int) -> int:
    """Return the threads of a worker that has a launcher of its own."""
    return within_exact_limit(settings, cores_of_worker(local_workers, allotted))


def within_exact_limit(settings: Settings, threads: int) -> int:
    return min(threads, MAX_EXACT_THREADS // settings.workers) if settings.exact else threads


def on_this_machine(setup: Setup, place: ProcessInfo, launch_config: LaunchConfig) -> tuple[Setup, str]:
    """Return the setup with this process's own files, threads and kernel, and its device. Other data is refused."""
    typed, settings = read_values(launch_config.typed), setup.settings
    if launch_config.spread:
        settings = replace(
            settings, **{name: typed[name] for name in ("data", "valid", "test", "source") if name in typed}
        )
    setup = replace(setup, settings=settings, folder=launch_config.folder)
    if place.role == "server":
        return setup, "cpu"
    kind, device = step_job(settings), named_for(settings.device, place.number)
    if launch_config.spread:
        kernel = settings.kernel if settings.exact else typed.get("kernel", "auto")
        device = named_for(typed.get("device", "auto"), place.number)
        resolved = kind.on_machine(replace(settings, on="local", device=device, kernel=kernel), lambda _: None)
        threads = typed.get("threads", default_threads(settings, launch_config.local_workers, launch_config.cores))
        own = {"kernel": resolved.kernel, "threads": threads, "prefetch": typed.get("prefetch", settings.prefetch)}
        settings, device = replace(settings, **own), resolved.device
        log.info("Local rank %d computes on %s, with %d threads", launch_config.local_rank, device, threads)
    if launch_config.spread or kind.runs_user_code:
        datasets = kind.reopen_datasets(replace(setup, settings=settings), Path(place.private))
        for split in sorted(datasets.keys() | setup.datasets.keys()) if not setup.checking else ():
            ours, theirs = datasets.get(split), setup.datasets.get(split)
            if ours is None or theirs is None or ours.fingerprint != theirs.fingerprint:
                if getattr(ours, "bookmark", None) is not None:
                    raise InputError(
                        "Its iterable data set starts with other items than the coordinator's. Every worker must "
                        "yield all of the items, in one order, and paceline shares them out. Do not shard by rank."
                    )
                raise InputError(
                    f"Its {split} data differs from the coordinator's: {len(ours or ()):,} rows here and "
                    f"{len(theirs or ()):,} there, compared by content. Every worker needs all of the same rows; "
                    "if the job's code makes them, seed it." + f" {UNCHECKED_DATA}" * kind.runs_user_code
                )
        setup = replace(setup, datasets=datasets if not setup.checking or not kind.runs_user_code else setup.datasets)
    return replace(setup, settings=settings), taken(device, launch_config.local_rank, settings.exact)
