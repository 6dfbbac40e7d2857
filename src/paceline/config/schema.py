"""The settings of running: steps, the cluster and checkpoints. Each job adds its own in a subclass."""

from typing import TypeVar

from paceline import jobs
from paceline.config import kinds
from paceline.config.kinds import list_of, number, one_of, switch, whole
from paceline.config.options import FREE, LAUNCH, MODEL, RUN, Options, options_class, setting
from paceline.errors import InputError
from paceline.signals import STOP_TIMEOUT

JobSettings = TypeVar("JobSettings", bound="Settings")

_sync = kinds.matching(r"sync|async|ssp:(0|[1-9][0-9]{0,2})", "sync, async, or ssp:N with N from 0 to 999")
_factor = number("a number from 1 to 1000", lambda value: 1 <= value <= 1000)
_speed = number("a number from 1e-9 to 1e9", lambda value: 1e-9 <= value <= 1e9)
_address = kinds.matching(r"(?=.)[a-z0-9_.-]*(:[0-9]{1,5})?", "an IPv4 host or a name, with or without :PORT")


# fmt: off
@options_class
class Settings(Options):
    job: str = setting(
        jobs.DEFAULT, jobs.known_name, MODEL,
        "What to train. The job of a JOB.py is called module, and that of a script with a paceline.Loop is called "
        "loop.")

    epochs: int = setting(1, whole(1), FREE, "The number of passes over the training rows.", flag="N", automatic=True)
    steps: int | None = setting(None, whole(0), LAUNCH, "Stop after step N, however many epochs that takes.", flag="N")
    batch: int = setting(
        0, whole(1, 2**24), RUN,
        "The rows in one step, counted over all workers. In federated learning, each client takes this many.", flag="N",
        automatic=True)
    seed: int = setting(
        0, whole(0), RUN, "The seed of every random choice, except those that differential privacy keeps secret.",
        flag="N")
    shuffle: bool = setting(True, switch, RUN, "Shuffle the rows in each epoch. The seed decides the order.", flag="")
    holdout: float = setting(
        0.0, kinds.below_one, RUN,
        "Keep this share of the training rows for validation. They are the last rows, or in federated learning a "
        "random share of each client's.", flag="FRACTION", derived_from=("valid",))
    fraction: float = setting(
        1.0, kinds.share, RUN, "Train on only this share of the rows. The seed decides which.", flag="X")
    patience: int | None = setting(
        None, whole(1), FREE, "Stop early after N validations in a row with no improvement.", flag="N")
    validate_every: int = setting(
        0, whole(0), RUN,
        "Also validate and save a checkpoint at this interval. With 0, that happens only after each epoch.",
        flag="STEPS")

    workers: int = setting(
        0, whole(0, 1024), LAUNCH, "The number of worker processes. With 0, the job runs in one process.", flag="N")
    servers: int = setting(
        0, whole(0, 1024), LAUNCH,
        "The number of parameter servers. If you give only --workers, a job with embedding tables gets one server for "
        "each worker, and linear gets one in all.", flag="N", derived_from=("allreduce",))
    threads: int = setting(
        1, whole(1, 1024), LAUNCH, "The number of threads that each worker computes with.", flag="N", automatic=True,
        derived_from=("workers", "servers"))
    device: str = setting(
        "auto", kinds.devices, LAUNCH,
        "Where to compute: auto, cpu, cuda or cuda:N. A list gives each worker its own device.", flag="NAME",
        derived_from=("kernel",))
    allreduce: bool = setting(
        False, switch, LAUNCH,
        "Sum the dense gradients among the workers instead of on servers. It is on if you give only --workers, except "
        "for linear, and for ctr on local CPUs.", automatic=True, derived_from=("workers", "servers", "sync"))
    collective: str = setting(
        "auto", one_of("auto", "shared", "torch", "ring"), LAUNCH,
        "How all-reduce is done: auto, shared (shared memory), torch (gloo or NCCL) or ring (paceline's own).",
        derived_from=(
            "workers", "servers", "sync", "allreduce", "on", "listen", "trusted_network", "compress", "device",
            "shared_memory"))
    on: str = setting(
        "local", one_of("local", "ray", "env"), LAUNCH,
        "What starts the processes: paceline on this machine (local), Ray (ray), or a launcher such as torchrun or "
        "Slurm (env).", flag="local|ray|env")
    listen: str | None = setting(
        None, _address, LAUNCH, "The address to listen on, and the first port to use.", flag="HOST[:PORT]")
    advertise: str | None = setting(
        None, _address, LAUNCH, "The address at which other machines reach this one, if it differs from --listen.",
        flag="HOST[:PORT]")
    coordinator: str | None = setting(None, _address, LAUNCH, "The coordinator's HOST:PORT, or either part of it.")
    keys: str | None = setting(
        None, kinds.path, LAUNCH, "The key file that encrypts traffic between machines. `paceline keys new` makes one.",
        flag="FILE")
    trusted_network: bool = setting(
        False, switch, LAUNCH, "Allow gloo and NCCL between machines, although they do not encrypt.")
    shares: tuple[float, ...] = setting(
        (), list_of(_speed), LAUNCH, "Give each worker a fixed share of every batch.",
        derived_from=("workers", "sync", "balance", "speeds"))
    balance: bool = setting(
        True, switch, LAUNCH, "Give faster workers more of each batch, according to their measured speeds.",
        flag="on|off", automatic=True, derived_from=("workers", "servers", "sync", "shares", "partition"))
    speeds: tuple[float, ...] = setting(
        (), list_of(_speed), LAUNCH, "The workers' relative speeds at the start. By default they are measured.",
        flag="A,B,...", derived_from=("workers", "sync", "partition", "shares"))
    slowdown: tuple[float, ...] = setting(
        (), list_of(_factor), LAUNCH, "Emulate slow workers. Each worker takes this many times as long to compute.",
        flag="A,B,...", derived_from=("workers",))
    compress: str = setting(
        "none", kinds.compression, LAUNCH,
        "Compress the gradients that are sent. What compression loses is added to the next step.",
        flag="none|fp16|int8|topk:FRACTION")
    compress_pulls: bool = setting(
        False, switch, LAUNCH, "Pull values from the servers in half precision. --compress turns it on.",
        automatic=True, derived_from=("compress", "workers", "servers", "allreduce"))
    prefetch: bool = setting(True, switch, LAUNCH, "Read, sample and fetch features ahead of the step.")
    shared_memory: bool = setting(
        True, switch, LAUNCH, "Let processes on one machine pass arrays through shared memory.")
    timeout: float = setting(
        300.0, kinds.seconds, LAUNCH,
        "After this many seconds without progress, a step is tried again, and then given up.")
    start_timeout: float = setting(
        300.0, kinds.seconds, LAUNCH, "How many seconds to wait for the next process to join.")
    stop_timeout: float = setting(
        STOP_TIMEOUT, kinds.seconds, LAUNCH,
        "How many seconds a job that is told to stop waits for the current step. After that, it ends without a new "
        "checkpoint.")
    max_restarts: int = setting(
        10, whole(0, 100_000), LAUNCH,
        "How many times a lost process is restarted. A further loss ends the job, unless a standby or a replica "
        "covers it.")
    heartbeat_timeout: float = setting(
        10.0, number("a number of seconds from 0.5 to 60", lambda value: 0.5 <= value <= 60), LAUNCH,
        "A frozen or unreachable process counts as lost after this many seconds.")
    standby: int = setting(
        0, whole(0, 1024), LAUNCH, "Keep N spare workers ready to replace a lost one.", flag="N",
        derived_from=("workers",))
    replicas: int = setting(
        1, whole(1, 2), LAUNCH,
        "How many servers hold each shard. With 2, no steps are repeated when a server is lost. The default is 2 "
        "where each machine has both a server and a worker.", flag="N", derived_from=("workers", "servers"))

    sync: str = setting(
        "sync", _sync, FREE,
        "Whether workers wait for each other at every step (sync), run up to N steps ahead (ssp:N), or never wait "
        "(async).", flag="sync|ssp:N|async")
    exact: bool = setting(
        False, switch, RUN, "Make the model identical, bit for bit, on any number of workers, servers and threads.",
        flag="")
    grain: int = setting(
        1, whole(1), RUN, "With --exact, the number of rows that are always computed together.", automatic=True,
        derived_from=("batch", "exact"))
    exact_bits: int = setting(
        30, whole(1, 48), RUN, "With --exact, the binary places that are kept in sums of gradients.",
        derived_from=("exact",))
    kernel: str = setting(
        "auto", one_of("auto", "autograd"), LAUNCH,
        "What computes the model: auto, or autograd for its PyTorch module.",
        derived_from=("device", "precision", "aggregator"))

    checkpoint_every: int = setting(
        0, whole(0), FREE, "Also save a checkpoint at this interval. With 0, one is saved only after each epoch.",
        flag="STEPS")
    keep_checkpoints: int = setting(5, whole(1), FREE, "How many of the latest mid-epoch checkpoints to keep.")
    keep_epochs: int = setting(
        0, whole(0), FREE,
        "How many of the latest end-of-epoch checkpoints to keep, besides the best one. With 0, all are kept.")
    tensorboard: bool = setting(
        False, switch, FREE, "Also write the metrics for TensorBoard, in the run's folder.", flag="")
    from_: str | None = setting(
        None, kinds.location, RUN,
        "Start from an earlier run's model and optimiser state, and train on new data. Federated learning takes only "
        "the weights.", flag="RUN")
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
