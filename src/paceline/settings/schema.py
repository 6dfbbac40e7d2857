"""The one list of settings. Flags, `--set`, config files and the resume rules all derive from it."""

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from paceline.settings import kinds
from paceline.settings.kinds import Kind, list_of, number, one_of, positive, switch, whole

JOBS = ("ctr", "linear")  # built in
KINDS = (*JOBS, "module")  # and a user's own
FORMATS = ("libsvm", "libffm", "vw", "criteo")

# Where jobs differ in what a setting may be. The first is the job's default.
CHOICES: dict[str, dict[str, tuple[str, ...]]] = {
    "ctr": {"optimizer": ("adam", "adagrad", "sgd"), "format": ("auto", "criteo")},
    "linear": {"optimizer": ("ftrl", "sgd"), "device": ("auto", "cpu")},
    "module": {},
}


class Scope(Enum):
    MODEL = "kept by --resume and --from"
    COURSE = "kept by --resume"
    FREE = "carried over by --resume unless given again"
    LAUNCH = "given anew by each command"


@dataclass(frozen=True)
class About:
    kind: Kind
    scope: Scope
    help: str
    flag: str | None  # The flag's placeholder in --help. None: only --set and config files reach it.
    jobs: tuple[str, ...]
    automatic: bool  # The default depends on the data or the machine.


def _setting(
    default: Any,
    kind: Kind,
    scope: Scope,
    help: str,
    *,
    flag: str | None = None,
    jobs: tuple[str, ...] = KINDS,
    automatic: bool = False,
) -> Any:
    return field(default=default, metadata={"about": About(kind, scope, help, flag, jobs, automatic)})


MODEL, COURSE, FREE, LAUNCH = Scope
_CTR, _LINEAR = ("ctr",), ("linear",)
_share = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
_part = number("a number of at least 0 and below 1", lambda value: 0 <= value < 1)
_seconds = number("a number of seconds above 0 and at most 1000000", lambda value: 0 < value <= 1e6)
_sync = kinds.matching(r"sync|async|ssp:(0|[1-9][0-9]{0,2})", "sync, async, or ssp:N with N from 0 to 999")
_strength = number("a number from 0 to 1e12", lambda value: 0 <= value <= 1e12)
_rate = number("a number above 0 and below 1e38", lambda value: 0 < value < 1e38)
_address = kinds.matching(r"(?=.)[a-z0-9_.-]*(:[0-9]{1,5})?", "an IPv4 host or a name, with or without :PORT")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    job: str = _setting("ctr", one_of(*KINDS), MODEL, "What to train. A JOB.py is a module.")
    source: str | None = _setting(None, kinds.path, FREE, "The file that defines the job.", jobs=("module",))
    data: tuple[str, ...] = _setting((), kinds.paths, FREE, "Training files, folders or globs.", jobs=JOBS)

    epochs: int = _setting(
        1, whole(1), FREE, "Passes over the training rows.", flag="N", automatic=True)
    steps: int | None = _setting(
        None, whole(0), LAUNCH, "Stop after step N, over as many epochs as that takes.", flag="N")
    batch: int = _setting(
        0, whole(1, 2**24), COURSE, "Rows in a step, over all workers.", flag="N", automatic=True)
    optimizer: str = _setting(
        "adam", one_of("adam", "adagrad", "sgd", "ftrl"), MODEL,
        "For ctr: adam, adagrad or sgd. For linear: ftrl or sgd.", flag="NAME", automatic=True, jobs=JOBS)
    lr: float = _setting(
        1.0, _rate, COURSE, "Learning rate. FTRL has --alpha instead.", flag="X", automatic=True, jobs=JOBS)
    seed: int = _setting(
        0, whole(0), COURSE, "Keys the first values, the shuffling and --fraction.", flag="N")
    shuffle: bool = _setting(
        True, switch, COURSE, "Visit the rows in a seeded order, new in each epoch.", flag="")

    valid: tuple[str, ...] = _setting(
        (), kinds.paths, FREE, "Rows that choose the best epoch. Can be repeated.", flag="DATA", jobs=JOBS)
    holdout: float = _setting(
        0.0, _part, COURSE, "Validate on this last share of the training rows.", flag="FRACTION")
    test: tuple[str, ...] = _setting(
        (), kinds.paths, FREE, "Rows that score the final model. Can be repeated.", flag="DATA", jobs=JOBS)
    fraction: float = _setting(
        1.0, _share, COURSE, "Train on this seeded share of the rows.", flag="X")
    format: str = _setting(
        "auto", one_of("auto", *FORMATS), MODEL, "How rows are written: libsvm, libffm, vw or criteo.", flag="NAME",
        jobs=JOBS)
    bad_rows: str = _setting(
        "error", one_of("error", "skip"), FREE, "Stop at a bad row, or skip and count it.", flag="error|skip",
        jobs=JOBS)

    model: str = _setting(
        "dnn", one_of("dnn"), MODEL, "The network.", flag="NAME", jobs=_CTR)
    hidden: tuple[int, ...] = _setting(
        (400, 400, 400), list_of(whole(1, 16384)), MODEL, "Widths of the ReLU layers.", flag="N,N,...",
        jobs=_CTR)
    embedding_dim: int = _setting(
        10, whole(1, 1024), MODEL, "Values for each id.", flag="N", jobs=_CTR)
    embedding_init: float = _setting(
        0.01, kinds.not_negative, MODEL, "Standard deviation of an id's first values.", jobs=_CTR, automatic=True)

    alpha: float = _setting(
        0.1, number("a number from 1e-12 to 1e12", lambda value: 1e-12 <= value <= 1e12), MODEL,
        "FTRL's learning rate.", flag="X", jobs=_LINEAR)
    beta: float = _setting(
        1.0, _strength, MODEL, "Damps FTRL's first steps on each weight.", flag="X", jobs=_LINEAR)
    l1: float = _setting(
        0.0, _strength, MODEL, "FTRL's L1 penalty, which keeps weights at zero.", flag="X", jobs=_LINEAR)
    l2: float = _setting(
        0.0, _strength, MODEL, "FTRL's L2 penalty.", flag="X", jobs=_LINEAR)

    workers: int = _setting(
        0, whole(0, 1024), LAUNCH, "Worker processes. Alone, it means all-reduce. With none, the job is one process.",
        flag="N")
    servers: int = _setting(
        0, whole(0, 1024), LAUNCH, "Parameter server processes.", flag="N")
    threads: int = _setting(
        1, whole(1, 1024), LAUNCH, "Computing threads in each worker.", flag="N", automatic=True)
    device: str = _setting(
        "auto", kinds.devices, LAUNCH, "auto, cpu, cuda or cuda:N; or a list with one for each worker.", flag="NAME")
    allreduce: bool = _setting(
        False, switch, LAUNCH, "Sum dense gradients among the workers. On with --workers alone.", automatic=True)
    collective: str = _setting(
        "auto", one_of("auto", "torch", "ring"), LAUNCH, "All-reduce through torch (gloo or NCCL), or paceline's ring.")
    on: str = _setting(
        "local", one_of("local", "ray", "env"), LAUNCH, "Who starts the processes.", flag="local|ray|env")
    listen: str | None = _setting(
        None, _address, LAUNCH, "The address and first port to bind.", flag="HOST[:PORT]")
    advertise: str | None = _setting(
        None, _address, LAUNCH, "Where others reach those, if that differs.", flag="HOST[:PORT]")
    coordinator: str | None = _setting(
        None, _address, LAUNCH, "The coordinator's HOST:PORT, or either part of it.")
    keys: str | None = _setting(
        None, kinds.path, LAUNCH, "The key file, from `paceline keys new`.", flag="FILE")
    trusted_network: bool = _setting(
        False, switch, LAUNCH, "Let gloo and NCCL, which do not encrypt, run between machines.")
    shares: tuple[float, ...] = _setting(
        (), list_of(positive), LAUNCH, "Each worker's share of a batch. Equal if not given.")
    shared_memory: bool = _setting(
        True, switch, LAUNCH, "Let local processes hand over arrays in shared memory, beside their sockets.")
    timeout: float = _setting(
        300.0, _seconds, LAUNCH, "Seconds to wait for a silent process before the job fails.")
    start_timeout: float = _setting(
        300.0, _seconds, LAUNCH, "Seconds to wait for the next process to join.")
    max_restarts: int = _setting(
        0, whole(0, 0), LAUNCH, "Restarts of a crashed process. Only 0: a crash ends the job.")

    sync: str = _setting(
        "sync", _sync, FREE, "Wait for every step, run up to N steps ahead, or never wait.",
        flag="sync|ssp:N|async")
    exact: bool = _setting(
        False, switch, COURSE, "The same bits on any number of workers, servers and threads.", flag="")
    grain: int = _setting(
        1, whole(1), COURSE, "Under --exact, the rows that are always computed together.", automatic=True)
    exact_bits: int = _setting(
        30, whole(1, 48), COURSE, "Under --exact, binary places kept in sums of gradients.")
    precision: str = _setting(
        "fp32", one_of("fp32", "bf16"), COURSE, "Of the hidden layers' products.", flag="fp32|bf16", jobs=_CTR)
    kernel: str = _setting(
        "auto", one_of("auto", "native", "blas", "torch"), LAUNCH,
        "Matrix kernel: auto, native, blas or torch.", jobs=_CTR)

    checkpoint_every: int = _setting(
        0, whole(0), FREE, "Also save every so many steps. 0: only after each epoch.", flag="STEPS")
    from_: str | None = _setting(
        None, kinds.path, COURSE, "Start from this run's whole state, on new data.", flag="RUN")
# fmt: on

    @property
    def slack(self) -> int | None:
        """How many steps early a slice may be computed. None under async."""
        return None if self.sync == "async" else int(self.sync.partition(":")[2] or 0)

    def stored(self) -> dict[str, Any]:
        """Return every setting that applies, by its public name, as TOML and JSON can hold it."""
        values = {name: getattr(self, attribute(name)) for name in SETTINGS}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value not in (None, ()) and not why_inapplicable(name, self)
        }


SETTINGS: dict[str, About] = {item.name.rstrip("_"): item.metadata["about"] for item in fields(Settings)}


def attribute(name: str) -> str:
    return "from_" if name == "from" else name


def why_inapplicable(name: str, settings: Settings) -> str | None:
    if settings.job not in SETTINGS[name].jobs:
        return f"does not apply to {settings.job}" if settings.job in JOBS else "is the job's own to define"
    if name in ("grain", "exact_bits") and not settings.exact:
        return "applies only with --exact"
    if name in ("alpha", "beta", "l1", "l2") and settings.optimizer != "ftrl":
        return "applies only with --optimizer ftrl"
    if name == "lr" and settings.optimizer == "ftrl":
        return "does not apply to FTRL, whose rate is --alpha"
    if name == "shares" and settings.sync == "async":
        return "does not apply to --sync async, where workers take whole batches"
    return None


def spelling(name: str) -> str:
    """Return a setting's name as the user would type it."""
    return name if SETTINGS[name].flag is None else "--" + name.replace("_", "-")
