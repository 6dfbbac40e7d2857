"""The settings of running: steps, the cluster and checkpoints. Each job adds its own in a subclass."""

from dataclasses import dataclass
from typing import TypeVar

from paceline import jobs
from paceline.config import kinds
from paceline.config.kinds import list_of, number, one_of, switch, whole
from paceline.config.options import FREE, LAUNCH, MODEL, RUN, Options, setting
from paceline.errors import InputError
from paceline.signals import STOP_TIMEOUT

JobSettings = TypeVar("JobSettings", bound="Settings")

_sync = kinds.matching(r"sync|async|ssp:(0|[1-9][0-9]{0,2})", "sync, async, or ssp:N with N from 0 to 999")
_factor = number("a number from 1 to 1000", lambda value: 1 <= value <= 1000)
_speed = number("a number from 1e-9 to 1e9", lambda value: 1e-9 <= value <= 1e9)
_address = kinds.matching(r"(?=.)[a-z0-9_.-]*(:[0-9]{1,5})?", "an IPv4 host or a name, with or without :PORT")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings(Options):
    job: str = setting(jobs.DEFAULT, jobs.known_name, MODEL, "What to train. A JOB.py is a module.")

    epochs: int = setting(1, whole(1), FREE, "Passes over the training rows.", flag="N", automatic=True)
    steps: int | None = setting(
        None, whole(0), LAUNCH, "Stop after step N, over as many epochs as that takes.", flag="N")
    batch: int = setting(
        0, whole(1, 2**24), RUN, "Rows in a step: over all workers, or of each federated client.", flag="N",
        automatic=True)
    seed: int = setting(0, whole(0), RUN, "Keys everything random but privacy's draws.", flag="N")
    shuffle: bool = setting(True, switch, RUN, "Visit the rows in a seeded order, new in each epoch.", flag="")
    holdout: float = setting(
        0.0, kinds.below_one, RUN, "Validate on this last share of the training rows.", flag="FRACTION",
        derived_from=("valid",))
    fraction: float = setting(1.0, kinds.share, RUN, "Train on this seeded share of the rows.", flag="X")
    patience: int | None = setting(
        None, whole(1), FREE, "Stop once so many validations in a row bring no better model.", flag="N")
    validate_every: int = setting(
        0, whole(0), RUN, "Also validate, and save, every so many steps. 0: only after each epoch.", flag="STEPS")

    workers: int = setting(0, whole(0, 1024), LAUNCH, "Worker processes. With none, the job is one process.", flag="N")
    servers: int = setting(
        0, whole(0, 1024), LAUNCH,
        "Parameter server processes. By default a job with tables has one for each worker, and linear has one.",
        flag="N", derived_from=("allreduce",))
    threads: int = setting(
        1, whole(1, 1024), LAUNCH, "Computing threads in each worker.", flag="N", automatic=True,
        derived_from=("workers", "servers"))
    device: str = setting(
        "auto", kinds.devices, LAUNCH, "auto, cpu, cuda or cuda:N; or a list with one for each worker.", flag="NAME",
        derived_from=("kernel",))
    allreduce: bool = setting(
        False, switch, LAUNCH,
        "Sum dense gradients among the workers. On with --workers alone, except for linear and for ctr on local CPUs.",
        automatic=True, derived_from=("workers", "servers", "sync"))
    collective: str = setting(
        "auto", one_of("auto", "shared", "torch", "ring"), LAUNCH,
        "All-reduce through shared memory, torch (gloo or NCCL), or paceline's ring.",
        derived_from=(
            "workers", "servers", "sync", "allreduce", "on", "listen", "trusted_network", "compress", "device",
            "shared_memory"))
    on: str = setting("local", one_of("local", "ray", "env"), LAUNCH, "Who starts the processes.", flag="local|ray|env")
    listen: str | None = setting(None, _address, LAUNCH, "The address and first port to bind.", flag="HOST[:PORT]")
    advertise: str | None = setting(
        None, _address, LAUNCH, "Where others reach those, if that differs.", flag="HOST[:PORT]")
    coordinator: str | None = setting(None, _address, LAUNCH, "The coordinator's HOST:PORT, or either part of it.")
    keys: str | None = setting(None, kinds.path, LAUNCH, "The key file, from `paceline keys new`.", flag="FILE")
    trusted_network: bool = setting(
        False, switch, LAUNCH, "Let gloo and NCCL, which do not encrypt, run between machines.")
    shares: tuple[float, ...] = setting(
        (), list_of(_speed), LAUNCH, "Each worker's fixed share of a batch.",
        derived_from=("workers", "sync", "balance", "speeds"))
    balance: bool = setting(
        True, switch, LAUNCH, "Resize the workers' slices by their measured speeds.", flag="on|off", automatic=True,
        derived_from=("workers", "servers", "sync", "shares", "partition"))
    speeds: tuple[float, ...] = setting(
        (), list_of(_speed), LAUNCH, "The workers' relative speeds to start from, instead of measured ones.",
        flag="A,B,...", derived_from=("workers", "sync", "partition", "shares"))
    slowdown: tuple[float, ...] = setting(
        (), list_of(_factor), LAUNCH, "Emulate slower workers: each computes this many times as long.", flag="A,B,...",
        derived_from=("workers",))
    compress: str = setting(
        "none", kinds.compression, LAUNCH, "Send smaller gradients, and carry what is left out to the next step.",
        flag="none|fp16|int8|topk:FRACTION")
    compress_pulls: bool = setting(
        False, switch, LAUNCH, "Pull values from servers in half precision. On with --compress.", automatic=True,
        derived_from=("compress", "workers", "servers", "allreduce"))
    prefetch: bool = setting(True, switch, LAUNCH, "Read, sample and fetch features ahead of the step.")
    shared_memory: bool = setting(
        True, switch, LAUNCH, "Let local processes hand over arrays in shared memory, beside their sockets.")
    timeout: float = setting(
        300.0, kinds.seconds, LAUNCH, "Seconds without progress after which a step is tried again, and then given up.")
    start_timeout: float = setting(300.0, kinds.seconds, LAUNCH, "Seconds to wait for the next process to join.")
    stop_timeout: float = setting(
        STOP_TIMEOUT, kinds.seconds, LAUNCH,
        "Seconds that a job which is told to stop waits for the step under way. Then it ends without a new checkpoint.")
    max_restarts: int = setting(
        10, whole(0, 100_000), LAUNCH,
        "Lost processes that are started again. One more loss, if no standby or replica covers it, ends the job.")
    heartbeat_timeout: float = setting(
        10.0, number("a number of seconds from 0.5 to 60", lambda value: 0.5 <= value <= 60), LAUNCH,
        "Seconds after which a frozen or unreachable process counts as lost.")
    standby: int = setting(
        0, whole(0, 1024), LAUNCH, "Spare workers, started and loaded, that take a lost one's place.", flag="N",
        derived_from=("workers",))
    replicas: int = setting(
        1, whole(1, 2), LAUNCH,
        "Servers that hold each shard. With 2, a lost server costs no replay. That is the default where each machine "
        "has a server beside its worker.", flag="N", derived_from=("workers", "servers"))

    sync: str = setting(
        "sync", _sync, FREE, "Wait for every step, run up to N steps ahead, or never wait.", flag="sync|ssp:N|async")
    exact: bool = setting(False, switch, RUN, "The same bits on any number of workers, servers and threads.", flag="")
    grain: int = setting(
        1, whole(1), RUN, "Under --exact, the rows that are always computed together.", automatic=True,
        derived_from=("batch", "exact"))
    exact_bits: int = setting(
        30, whole(1, 48), RUN, "Under --exact, binary places kept in sums of gradients.", derived_from=("exact",))
    kernel: str = setting(
        "auto", one_of("auto", "autograd"), LAUNCH,
        "What computes the model: auto, or autograd for its PyTorch module.",
        derived_from=("device", "precision", "aggregator"))

    checkpoint_every: int = setting(
        0, whole(0), FREE, "Also save every so many steps. 0: only after each epoch.", flag="STEPS")
    keep_checkpoints: int = setting(5, whole(1), FREE, "How many of the latest checkpoints within epochs stay.")
    keep_epochs: int = setting(
        0, whole(0), FREE, "How many of the latest epochs' checkpoints stay, beside the best. 0: all.")
    tensorboard: bool = setting(
        False, switch, FREE, "Also write the metrics for TensorBoard, in the run's folder.", flag="")
    from_: str | None = setting(
        None, kinds.location, RUN, "Start from this run's whole state, on new data.", flag="RUN")
# fmt: on

    @property
    def slack(self) -> int | None:
        """How many steps early a slice may be computed. None under async."""
        return None if self.sync == "async" else int(self.sync.partition(":")[2] or 0)

    def negative_rate_of(self, split: str) -> float:
        """Return the share of a split's negative rows that its files kept."""
        return 1.0

    def best_metric(self) -> str | None:
        """Return the validation figure that chooses the final model. None means AUC, or else the loss."""
        return None

    def has_average(self) -> bool:
        """Return whether the last row of each dense range in a checkpoint is its average, with which it is scored."""
        return False

    def as_type(self, kind: type[JobSettings]) -> JobSettings:
        """Return these settings, typed as those of the job that is asking."""
        assert isinstance(self, kind)
        return self

    def check(self) -> None:
        """Refuse settings that contradict each other."""
        if self.exact and self.slack != 0:
            raise InputError(f"--exact cannot hold under --sync {self.sync}, where timing matters. Leave one out.")
        if self.exact and (self.compress != "none" or self.compress_pulls):
            raise InputError("--exact cannot hold under compression, which rounds each worker's sums. Leave one out.")

    def why_inapplicable(self, name: str) -> str | None:
        if name in ("grain", "exact_bits") and not self.exact:
            return "applies only with --exact"
        if name in ("shares", "speeds") and self.sync == "async":
            return "does not apply to --sync async, where workers take whole batches"
        return super().why_inapplicable(name)
