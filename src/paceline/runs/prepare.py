"""From what the user gave to a `Setup`, refusing what cannot work before any process starts."""

from dataclasses import replace
from math import lcm
from pathlib import Path

from paceline.config.catalogue import as_typed
from paceline.config.schema import Settings
from paceline.config.sources import Given, build
from paceline.errors import InputError
from paceline.machine import usable_cores
from paceline.runs.resuming import check_same_rows
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.gradient_sums import MAX_EXACT_THREADS
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Notify, step_job
from paceline.trainer.plan import kept_rows
from paceline.trainer.setup import Setup
from paceline.trainer.slicing import default_grain
from paceline.trainer.streams import StreamDataset

_GPU_THREADS = 4  # They read ahead.


def prepare(given: Given, folder: Path, spool: Path, origin: Checkpoint | None, resumed: bool, notify: Notify) -> Setup:
    settings = _place_on_machine(build(given), given, notify)
    job = step_job(settings)
    datasets = job.open_datasets_for(origin.features if origin else None, settings, spool, notify)
    if origin and resumed:  # First, since a file that was cut would otherwise be refused for its last row.
        check_same_rows(datasets, origin, folder)
    train = datasets["train"]
    if origin and resumed and isinstance(train, IndexedDataset) and train.bookmark:
        train.bookmark.update(origin.progress.bookmark or {})
    settings, described = job.describe(settings, train, origin.features if origin else None, notify)
    rows = train.expected_rows if isinstance(train, StreamDataset) else kept_rows(len(train), settings.fraction)
    defaults = job.defaults(settings, train, rows, described)
    settings = replace(settings, **{name: value for name, value in defaults.items() if name not in given})
    if isinstance(train, StreamDataset):
        settings, given = replace(settings, epochs=1, shuffle=False), given | {"epochs": 1}
    tuned = job.tuned(settings, given, train, rows, described)
    settings = replace(settings, **{name: value for name, value in tuned.items() if name not in given})
    if settings.exact and "grain" not in given:
        settings = replace(settings, grain=default_grain(settings.batch))
    features = job.validate(settings, datasets, described, notify)
    if origin and not resumed:
        features = job.with_new_data(features, train)
    settings = _place_parameters(settings, given, job.has_tables(features))
    settings = _plan_traffic(settings, given)
    start = None
    if origin:
        start = str((origin.path if resumed else job.starting_point(settings, features, origin, spool)).absolute())
    attachments = job.attachments(settings, features, train, origin, resumed)
    setup = Setup(settings, features, datasets, str(folder), start, resumed, attachments=attachments)
    _check_validation(setup, notify)
    return setup


def with_collective(setup: Setup, off_loopback: bool) -> Setup:
    """gloo and NCCL neither encrypt nor authenticate, so between machines they must be asked for."""
    settings = setup.settings
    exposed = off_loopback and not settings.trusted_network
    if settings.allreduce and settings.collective == "torch" and exposed:
        raise InputError("collective=torch is not encrypted. Between machines, it needs --set trusted_network=true.")
    compressed = settings.compress != "none"
    if settings.allreduce and settings.collective in ("torch", "shared") and compressed:
        raise InputError(
            f"collective={settings.collective} cannot add compressed gradients. Leave it out, and the ring is used."
        )
    if not settings.allreduce or settings.collective != "auto":
        return setup
    collective = "ring" if exposed or compressed else "torch"
    if "cuda" not in settings.device and not off_loopback:
        collective = "shared" if settings.shared_memory and not compressed else "ring"
    return replace(setup, settings=replace(settings, collective=collective))


def _place_on_machine(settings: Settings, given: Given, notify: Notify) -> Settings:
    spread = settings.servers or settings.sync != "sync" or settings.on != "local" or settings.allreduce
    spread = spread or settings.standby or settings.replicas > 1
    if settings.servers and given.get("workers") == 0:
        raise InputError("--workers 0 leaves nobody to train. Give 1 or more, or leave it out.")
    workers = max(settings.workers, bool(spread))
    if not workers and (unused := [name for name in ("listen", "advertise", "coordinator") if name in given]):
        raise InputError(f"One process opens no socket, so {unused[0]} does not apply. Add --workers, or leave it out.")
    computing, cores, devices = max(1, workers), usable_cores(), settings.device.split(",")
    for name in ("shares", "speeds", "slowdown"):
        if (count := len(getattr(settings, name))) not in (0, computing):
            raise InputError(f"{as_typed(name)} has {count} values for {computing} workers. Give one for each.")
    if len(devices) not in (1, computing):
        raise InputError(f"--device lists {len(devices)} devices for {computing} workers. Give one, or one for each.")
    settings = step_job(settings).on_machine(settings, notify)
    devices_used = {each.partition(":")[0] for each in settings.device.split(",")}
    if settings.exact and len(devices_used) > 1:
        raise InputError("--exact cannot hold on GPUs and CPUs together, which round differently. Use one kind.")
    # Servers get no cores of their own: most of their work falls while the workers wait for it.
    threads = given.get("threads", max(1, min(cores // computing, cores if "cpu" in devices_used else _GPU_THREADS)))
    awake = sum(1 / factor for factor in settings.slowdown) or computing  # A slowed worker mostly sleeps.
    if threads * awake > cores and settings.on == "local":
        notify(f"Warning: {threads * computing} computing threads share {cores} cores, which slows them all.")
    if settings.exact and threads * computing > MAX_EXACT_THREADS:
        raise InputError(f"--exact adds up at most {MAX_EXACT_THREADS} threads' sums. Lower --threads or --workers.")
    return replace(settings, workers=int(workers), threads=threads)


def _place_parameters(settings: Settings, given: Given, has_tables: bool) -> Settings:
    """Workers alone sum their dense gradients among themselves, and shard any tables over one server for each."""
    if not settings.workers:
        return settings
    job = step_job(settings)
    workers_alone = not settings.servers and settings.sync == "sync" and job.default_layout != "one server"
    # Under all-reduce every worker steps the whole dense model. Where they share cores, servers step it once for all.
    shards_dense = (job.default_layout, settings.on) == ("shards", "local") and "cuda" not in settings.device
    allreduce = given.get("allreduce", workers_alone and (not shards_dense or "collective" in given))
    if allreduce and settings.slack != 0:
        raise InputError(f"--sync {settings.sync} needs every parameter on servers. Leave allreduce out.")
    if allreduce and settings.servers and not has_tables:
        raise InputError("With all-reduce and no tables, the servers would hold nothing. Leave one of the two out.")
    needs_server = has_tables or not allreduce
    if needs_server and given.get("servers") == 0 and (has_tables or settings.sync == "sync"):
        raise InputError("--servers 0 leaves the parameters no home. Give 1 or more, or leave it out.")
    if not allreduce and given.get("collective", "auto") != "auto":
        raise InputError("collective applies only to all-reduce, which is --workers with no --servers. Leave it out.")
    if settings.replicas > 1 and not needs_server:
        raise InputError("replicas applies only to servers. With all-reduce, every worker has a copy. Leave it out.")
    if 0 < settings.servers < settings.replicas:
        raise InputError(f"replicas={settings.replicas} needs as many servers. Raise --servers.")
    servers, replicas = settings.servers, settings.replicas
    # Without all-reduce, several servers would each run a user's optimiser on a part of its tensors.
    if workers_alone and has_tables and (allreduce or not job.runs_user_code):
        servers = settings.workers
        if servers > 1 and settings.on != "local":  # A lost machine takes a server with its worker.
            replicas = given.get("replicas", 2)
    return replace(settings, allreduce=allreduce, servers=max(servers, needs_server * replicas), replicas=replicas)


def _plan_traffic(settings: Settings, given: Given) -> Settings:
    compressed = settings.compress != "none"
    for name, used in (("compress", compressed), ("slowdown", settings.slowdown)):
        if used and not settings.workers:
            raise InputError(f"{as_typed(name)} applies only to a cluster. Add --workers, or leave it out.")
    if settings.compress_pulls and not settings.servers:
        raise InputError("compress_pulls applies only where there are servers to pull from. Leave it out.")
    if settings.shares and (settings.speeds or given.get("balance")):
        raise InputError("shares fixes the slices, so --balance and --speeds do not apply. Give --speeds instead.")
    if settings.slack is None and given.get("balance"):
        raise InputError("--balance does not apply to --sync async, where faster workers take more batches.")
    fixed = settings.shares or settings.slack is None or not step_job(settings).may_balance(settings)
    return replace(
        settings,
        balance=given.get("balance", not fixed),
        compress_pulls=given.get("compress_pulls", compressed and settings.servers > 0),
    )


def _check_validation(setup: Setup, notify: Notify) -> None:
    given, last_step, per_epoch = setup.settings, setup.last_step(), setup.plan().steps_per_epoch
    for name in ("patience", "validate_every"):
        if getattr(given, name) and "valid" not in setup.datasets:
            source = step_job(given).validation_source
            raise InputError(f"{as_typed(name)} needs validation rows. Give {source}, or add --holdout 0.1.")
    every = given.validate_every or per_epoch
    ends, within, both = ((last_step - 1) // period for period in (per_epoch, every, lcm(per_epoch, every)))
    before_the_end = ends + within - both
    if given.patience and before_the_end <= given.patience:
        notify(
            f"Warning: the run validates too seldom for --patience {given.patience} to stop it early. "
            f"Raise --epochs, or validate within its epochs of {per_epoch:,} steps with --validate-every STEPS."
        )
