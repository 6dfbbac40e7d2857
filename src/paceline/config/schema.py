"""The one list of settings. Flags, `--set`, config files and the resume rules all derive from it."""

from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any

from paceline.config import kinds
from paceline.config.kinds import Kind, list_of, number, one_of, switch, whole
from paceline.signals import STOP_TIMEOUT

ROW_JOBS = ("ctr", "linear")  # which read rows of text
STEP_JOBS = (*ROW_JOBS, "graph")
JOBS = (*STEP_JOBS, "federated")  # built in
KINDS = (*JOBS, "module")  # and a user's own
_STEPPED = (*STEP_JOBS, "module")  # which take steps on one global batch, and not rounds
_SPARSE_FORMATS = ("libsvm", "libffm", "vw")
FORMATS = (*_SPARSE_FORMATS, "criteo", "table")  # A table has named columns: CSV, TSV or Parquet.
PARTITIONERS = ("capacity", "equal", "random")

# Where jobs differ in what a setting may be. The first is the job's default.
CHOICES: dict[str, dict[str, tuple[str, ...]]] = {
    "ctr": {"model": ("dnn", "deepfm", "dcn"), "optimizer": ("adam", "adagrad", "sgd")},
    "linear": {"optimizer": ("ftrl", "sgd"), "device": ("auto", "cpu")},
    "graph": {"optimizer": ("adam", "adagrad", "sgd"), "kernel": ("auto", "native", "torch")},
    "federated": {"on": ("local", "ray"), "device": ("auto", "cpu", "cuda")},
    "module": {},
}
_OPTIMIZERS = dict.fromkeys(name for job in CHOICES.values() for name in job.get("optimizer", ()))
_FEDERATED_MODELS = ("linear", "mlp", "cnn")


def _either(*names: str) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}"


class Scope(Enum):
    MODEL = "kept by --resume and --from"
    RUN = "kept by --resume"
    FREE = "carried over by --resume unless given again"
    LAUNCH = "given anew by each command"


@dataclass(frozen=True)
class SettingInfo:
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
    jobs: tuple[str, ...] = _STEPPED,
    automatic: bool = False,
) -> Any:
    return field(default=default, metadata={"about": SettingInfo(kind, scope, help, flag, jobs, automatic)})


MODEL, RUN, FREE, LAUNCH = Scope
_CTR, _LINEAR, _GRAPH, _FEDERATED = ("ctr",), ("linear",), ("graph",), ("federated",)
_TABULAR = (*ROW_JOBS, *_FEDERATED)
_share = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
_part = number("a number of at least 0 and below 1", lambda value: 0 <= value < 1)
_seconds = number("a number of seconds above 0 and at most 1000000", lambda value: 0 < value <= 1e6)
_sync = kinds.matching(r"sync|async|ssp:(0|[1-9][0-9]{0,2})", "sync, async, or ssp:N with N from 0 to 999")
_strength = number("a number from 0 to 1e12", lambda value: 0 <= value <= 1e12)
_rate = number("a number above 0 and below 1e38", lambda value: 0 < value < 1e38)
_factor = number("a number from 1 to 1000", lambda value: 1 <= value <= 1000)
_speed = number("a number from 1e-9 to 1e9", lambda value: 1e-9 <= value <= 1e9)
_address = kinds.matching(r"(?=.)[a-z0-9_.-]*(:[0-9]{1,5})?", "an IPv4 host or a name, with or without :PORT")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    job: str = _setting("ctr", one_of(*KINDS), MODEL, "What to train. A JOB.py is a module.", jobs=KINDS)
    source: str | None = _setting(None, kinds.path, FREE, "The file that defines the job.", jobs=("module",))
    data: tuple[str, ...] = _setting((), kinds.paths, FREE, "Training files, folders or globs.", jobs=JOBS)

    epochs: int = _setting(
        1, whole(1), FREE, "Passes over the training rows.", flag="N", automatic=True)
    steps: int | None = _setting(
        None, whole(0), LAUNCH, "Stop after step N, over as many epochs as that takes.", flag="N")
    batch: int = _setting(
        0, whole(1, 2**24), RUN, "Rows in a step: over all workers, or of each federated client.", flag="N",
        automatic=True, jobs=KINDS)
    optimizer: str = _setting(
        "adam", one_of(*_OPTIMIZERS), MODEL,
        " ".join(f"For {job}: {_either(*CHOICES[job]['optimizer'])}." for job in STEP_JOBS),
        flag="NAME", automatic=True, jobs=STEP_JOBS)
    lr: float = _setting(
        1.0, _rate, RUN, "Learning rate. FTRL has --alpha instead.", flag="X", automatic=True, jobs=JOBS)
    seed: int = _setting(
        0, whole(0), RUN, "Keys everything random but privacy's draws.", flag="N", jobs=KINDS)
    shuffle: bool = _setting(
        True, switch, RUN, "Visit the rows in a seeded order, new in each epoch.", flag="")

    valid: tuple[str, ...] = _setting(
        (), kinds.paths, FREE, "Rows that choose the best epoch. Can be repeated.", flag="DATA",
        jobs=(*ROW_JOBS, *_FEDERATED))
    holdout: float = _setting(
        0.0, _part, RUN, "Validate on this last share of the training rows.", flag="FRACTION")
    test: tuple[str, ...] = _setting(
        (), kinds.paths, FREE, "Rows that score the final model. Can be repeated.", flag="DATA",
        jobs=(*ROW_JOBS, *_FEDERATED))
    fraction: float = _setting(
        1.0, _share, RUN, "Train on this seeded share of the rows.", flag="X")
    format: str = _setting(
        "auto", kinds.format_name(FORMATS), MODEL,
        f"How rows are written: table (CSV, TSV or Parquet), criteo, {_either(*_SPARSE_FORMATS)}.",
        flag="NAME", jobs=ROW_JOBS)
    check_data: bool = _setting(
        True, switch, LAUNCH, "Refuse a worker, or --resume, whose data differs. If off, only lengths are compared.",
        jobs=("module",))
    bad_rows: str = _setting(
        "error", one_of("error", "skip"), FREE, "Stop at a bad row, or skip and count it.", flag="error|skip",
        jobs=ROW_JOBS)
    patience: int | None = _setting(
        None, whole(1), FREE, "Stop once so many validations in a row bring no better model.", flag="N")
    validate_every: int = _setting(
        0, whole(0), RUN, "Also validate, and save, every so many steps. 0: only after each epoch.", flag="STEPS")
    negative_rate: float = _setting(
        1.0, _share, RUN, "The share of negative rows that the data kept. Scores are corrected for it.", flag="X",
        jobs=ROW_JOBS)
    held_out_negative_rate: float | None = _setting(
        None, _share, FREE, "The share that the --valid and --test files kept, if it is not --negative-rate.",
        jobs=ROW_JOBS)
    min_count: int = _setting(
        1, whole(1, 1_000_000), RUN, "An id gets a row of its own once so many rows have held it.", flag="N",
        jobs=ROW_JOBS)
    max_ids: int | None = _setting(
        None, whole(1), RUN, "The most ids to keep. Those longest unseen leave first.", flag="N", jobs=ROW_JOBS)
    max_age: int | None = _setting(
        None, whole(1), RUN, "Forget an id that so many steps have not seen.", flag="STEPS", jobs=ROW_JOBS)

    model: str = _setting(
        "dnn", kinds.model(*CHOICES["ctr"]["model"], *_FEDERATED_MODELS), MODEL,
        f"For ctr: {_either(*CHOICES['ctr']['model'])}. For federated: {_either(*_FEDERATED_MODELS, 'a JOB.py')}.",
        flag="NAME", jobs=(*_CTR, *_FEDERATED), automatic=True)
    hidden: tuple[int, ...] = _setting(
        (400, 400, 400), list_of(whole(1, 16384)), MODEL,
        "Widths of the ReLU layers: 400,400,400 for ctr. For graph, one width serves all.", flag="N,N,...",
        jobs=(*_CTR, *_GRAPH, *_FEDERATED), automatic=True)
    embedding_dim: int = _setting(
        10, whole(1, 1024), MODEL, "Values for each id.", flag="N", jobs=_CTR)
    embedding_init: float = _setting(
        0.01, kinds.not_negative, MODEL, "Standard deviation of an id's first values.", jobs=_CTR, automatic=True)
    embedding_l2: float = _setting(
        0.0, _strength, RUN, "Half this, times the squared norms of a row's embeddings, is added to its loss.",
        flag="X", jobs=_CTR)
    cross_layers: int = _setting(
        2, whole(1, 16), MODEL, "The cross layers of --model dcn.", flag="N", jobs=_CTR)
    embed_numbers: bool = _setting(
        False, switch, MODEL, "Also give each number's bucket an embedding.", jobs=_CTR, automatic=True)

    alpha: float = _setting(
        0.1, number("a number from 1e-12 to 1e12", lambda value: 1e-12 <= value <= 1e12), MODEL,
        "FTRL's learning rate.", flag="X", jobs=_LINEAR)
    beta: float = _setting(
        1.0, _strength, MODEL, "Damps FTRL's first steps on each weight.", flag="X", jobs=_LINEAR)
    l1: float = _setting(
        0.0, _strength, MODEL, "FTRL's L1 penalty, which keeps weights at zero.", flag="X", jobs=_LINEAR)
    l2: float = _setting(
        0.0, _strength, MODEL, "FTRL's L2 penalty.", flag="X", jobs=_LINEAR)

    aggregator: str = _setting(
        "mean", one_of("mean", "meanpool", "maxpool", "lstm"), MODEL, "How a node's neighbours are combined.",
        flag="mean|meanpool|maxpool|lstm", jobs=_GRAPH)
    pool_width: int = _setting(
        256, whole(1, 16384), MODEL, "The most values that a pooling or LSTM aggregator gives.", jobs=_GRAPH)
    fanouts: tuple[int, ...] = _setting(
        (25, 10), list_of(kinds.fanout), MODEL, "Neighbours drawn at each hop, nearest first: one for each layer. "
        "-1: all.", flag="N,N,...", jobs=_GRAPH)
    symmetric: bool = _setting(
        False, switch, MODEL, "Let every edge run both ways.", flag="", jobs=_GRAPH)
    normalize: bool = _setting(
        False, switch, MODEL, "Standardise dense features, or scale sparse rows to length 1.", flag="", jobs=_GRAPH)
    dropout: float = _setting(
        0.5, _part, RUN, "The share of hidden values dropped in training.", flag="X", jobs=(*_CTR, *_GRAPH),
        automatic=True)
    input_dropout: float = _setting(
        0.0, _part, RUN, "The share of features dropped in training.", jobs=_GRAPH, automatic=True)
    weight_decay: float = _setting(
        0.0, _strength, RUN, "This times each weight is added to its gradient.", flag="X", jobs=_GRAPH,
        automatic=True)
    self_decay: float = _setting(
        1.0, _strength, RUN, "How many times as much the weights of a node's own features decay.", jobs=_GRAPH,
        automatic=True)
    class_weights: str | tuple[float, ...] = _setting(
        "none", kinds.word_or(("none", "balanced"), list_of(kinds.positive)), RUN,
        "Weigh each class's nodes in the loss.", flag="none|balanced|X,X,...", jobs=_GRAPH)
    best_by: str = _setting(
        "accuracy", one_of("accuracy", "auc", "logloss"), RUN, "The validation figure that chooses the best epoch.",
        jobs=_GRAPH, automatic=True)
    validation: str = _setting(
        "exact", one_of("exact", "sampled"), RUN, "Validate on all neighbours, or on one fixed draw of them.",
        jobs=_GRAPH, automatic=True)
    half_features: bool = _setting(
        False, switch, RUN, "Hold and send features in half precision.", flag="", jobs=_GRAPH)
    partition: str = _setting(
        "capacity", kinds.word_or(PARTITIONERS, kinds.path), LAUNCH,
        "METIS parts by speed, equal METIS parts, random ones, or saved ones.", flag="capacity|equal|random|DIR",
        jobs=_GRAPH)
    cache: float | None = _setting(
        None, number("a number from 0 to 1", lambda value: 0 <= value <= 1), LAUNCH,
        "The share of all features that a worker copies from others. 0.5 / workers if not given.", jobs=_GRAPH)
    memory: tuple[int, ...] = _setting(
        (), list_of(kinds.size), LAUNCH, "The most that each worker may hold of features, cache included.",
        flag="4G,1G,...", jobs=_GRAPH)

    label: str | None = _setting(
        None, kinds.text, MODEL, "The label's column. By default one named like label, target or click.",
        flag="COLUMN", jobs=_TABULAR)
    positive: str | None = _setting(
        None, kinds.label_value, MODEL, "The label that counts as a click, where that is not clear.", flag="VALUE",
        jobs=ROW_JOBS)
    classes: tuple[str, ...] = _setting(
        (), list_of(kinds.label_value), MODEL,
        "All the label's classes, which this declares public. Privacy needs it, unless they are the usual ones.",
        flag="A,B,...", jobs=_FEDERATED)
    weight: str | None = _setting(
        None, kinds.text, MODEL, "The column that holds each row's weight.", flag="COLUMN", jobs=_TABULAR)
    group: str | None = _setting(
        None, kinds.text, RUN, "The column that names a row's group, such as its user or patient.", flag="COLUMN",
        jobs=_TABULAR)
    ignore: tuple[str, ...] = _setting(
        (), list_of(kinds.text), MODEL, "Columns that are no features.", flag="A,B,...", jobs=(*_TABULAR, *_GRAPH))
    numbers: tuple[str, ...] = _setting(
        (), list_of(kinds.text), MODEL, "Columns to read as numbers, whatever they look like.", flag="A,B,...",
        jobs=_TABULAR)
    categories: tuple[str, ...] = _setting(
        (), list_of(kinds.text), MODEL, "Columns to read as categories.", flag="A,B,...", jobs=_TABULAR)
    lists: tuple[str, ...] = _setting(
        (), list_of(kinds.text), MODEL, "Columns that hold several categories in a cell.", flag="A,B,...",
        jobs=_TABULAR)
    list_separator: str | None = _setting(
        None, kinds.character, MODEL, "What parts a cell's categories, if that is not detected.", jobs=_TABULAR)
    columns: tuple[str, ...] = _setting(
        (), list_of(kinds.text), MODEL, "The columns of files that have no header. By default the first file's.",
        flag="A,B,...", jobs=_TABULAR)
    separator: str | None = _setting(
        None, kinds.character, FREE, "What parts a table's cells, if that is not detected.", flag="CHARACTER",
        jobs=JOBS)
    header: bool | None = _setting(
        None, switch, FREE, "Whether a table starts with its columns' names, if that is not detected.", flag="on|off",
        jobs=_TABULAR)
    decimal: str = _setting(
        "auto", one_of("auto", "point", "comma"), FREE, "The decimal mark, where a table leaves it unclear.",
        flag="point|comma", jobs=JOBS)
    encoding: str | None = _setting(
        None, kinds.encoding, FREE, "Of text that is not Unicode. By default Windows-1252.", flag="NAME", jobs=JOBS)
    scaling: str | None = _setting(
        None, kinds.path, FREE, "A table of each column's mean and deviation, from public knowledge.", flag="FILE",
        jobs=_FEDERATED)
    clients: int = _setting(
        10, whole(1, 1_000_000), RUN, "How many clients or sites.", flag="N", jobs=_FEDERATED, automatic=True)
    per_round: int = _setting(
        0, whole(1), RUN, "Clients in a round. By default all.", flag="N", jobs=_FEDERATED, automatic=True)
    sampling: str = _setting(
        "fixed", one_of("fixed", "poisson"), RUN, "Draw exactly --per-round clients, or each by itself.",
        jobs=_FEDERATED, automatic=True)
    split: str = _setting(
        "iid", kinds.word_or(("iid", "shards", "files"), kinds.tagged("dirichlet", 1e-3, 1e6)), RUN,
        "How a simulation shares the rows out.", flag="iid|shards|dirichlet:A|files", jobs=_FEDERATED, automatic=True)
    rounds: int = _setting(
        50, whole(1, 1_000_000), FREE, "Rounds to run.", flag="N", jobs=_FEDERATED)
    local_epochs: int = _setting(
        1, whole(1, 100_000), RUN, "A client's passes over its rows in a round.", flag="N", jobs=_FEDERATED)
    momentum: float = _setting(
        0.0, _part, RUN, "Of a client's SGD.", flag="X", jobs=_FEDERATED)
    strategy: str = _setting(
        "fedavg", one_of("fedavg", "fedprox", "fedadam", "median"), RUN, "How updates are combined.",
        flag="fedavg|fedprox|fedadam|median", jobs=_FEDERATED)
    proximal: float = _setting(
        0.01, _strength, RUN, "FedProx's pull towards the global weights.", jobs=_FEDERATED)
    server_lr: float = _setting(
        0.01, _rate, RUN, "FedAdam's learning rate.", jobs=_FEDERATED)
    buffers: str = _setting(
        "average", one_of("average", "local"), RUN, "Average a model's buffers by rows, or keep each client's own.",
        jobs=_FEDERATED, automatic=True)
    clip: str = _setting(
        "none", kinds.clipping, RUN, "Bound each update or, by a percentile, each gradient.",
        flag="none|fixed:C|percentile:P|adaptive:Q", jobs=_FEDERATED, automatic=True)
    first_bound: float = _setting(
        0.1, _rate, RUN, "Where an adaptive bound starts.", jobs=_FEDERATED)
    quorum: int = _setting(
        1, whole(1), FREE, "A round with fewer good updates changes nothing.", flag="N", jobs=_FEDERATED)
    deadline: float = _setting(
        600.0, _seconds, FREE, "How long a round waits for its sites or workers.", flag="SECONDS", jobs=_FEDERATED)
    compare: bool = _setting(
        False, switch, LAUNCH, "Also train on the pooled rows, and on each site's alone.", flag="", jobs=_FEDERATED)
    epsilon: float | None = _setting(
        None, number("a number from 0.01 to 1000", lambda value: 0.01 <= value <= 1000), RUN,
        "The privacy budget of the whole run.", flag="X", jobs=_FEDERATED)
    delta: float | None = _setting(
        None, number("a number from 1e-12 to 0.1", lambda value: 1e-12 <= value <= 0.1), RUN,
        "The budget's delta: well under one over the count of units.", flag="X", jobs=_FEDERATED)
    privacy_unit: str | None = _setting(
        None, one_of("client", "row", "group"), RUN, "What the budget protects.", flag="client|row|group",
        jobs=_FEDERATED)
    count_noise: float | None = _setting(
        None, kinds.positive, RUN, "The deviation of the noise on an adaptive bound's count.", jobs=_FEDERATED)

    workers: int = _setting(
        0, whole(0, 1024), LAUNCH, "Worker processes. With none, the job is one process.",
        flag="N", jobs=KINDS)
    servers: int = _setting(
        0, whole(0, 1024), LAUNCH,
        "Parameter server processes. By default a job with tables has one for each worker, and linear has one.",
        flag="N")
    threads: int = _setting(
        1, whole(1, 1024), LAUNCH, "Computing threads in each worker.", flag="N", automatic=True, jobs=KINDS)
    device: str = _setting(
        "auto", kinds.devices, LAUNCH, "auto, cpu, cuda or cuda:N; or a list with one for each worker.", flag="NAME",
        jobs=KINDS)
    allreduce: bool = _setting(
        False, switch, LAUNCH,
        "Sum dense gradients among the workers. On with --workers alone, except for linear and for ctr on local CPUs.",
        automatic=True)
    collective: str = _setting(
        "auto", one_of("auto", "torch", "ring"), LAUNCH, "All-reduce through torch (gloo or NCCL), or paceline's ring.")
    on: str = _setting(
        "local", one_of("local", "ray", "env"), LAUNCH, "Who starts the processes.", flag="local|ray|env", jobs=KINDS)
    listen: str | None = _setting(
        None, _address, LAUNCH, "The address and first port to bind.", flag="HOST[:PORT]", jobs=KINDS)
    advertise: str | None = _setting(
        None, _address, LAUNCH, "Where others reach those, if that differs.", flag="HOST[:PORT]")
    coordinator: str | None = _setting(
        None, _address, LAUNCH, "The coordinator's HOST:PORT, or either part of it.")
    keys: str | None = _setting(
        None, kinds.path, LAUNCH, "The key file, from `paceline keys new`.", flag="FILE", jobs=KINDS)
    trusted_network: bool = _setting(
        False, switch, LAUNCH, "Let gloo and NCCL, which do not encrypt, run between machines.")
    shares: tuple[float, ...] = _setting(
        (), list_of(_speed), LAUNCH, "Each worker's fixed share of a batch.")
    balance: bool = _setting(
        True, switch, LAUNCH, "Resize the workers' slices by their measured speeds.", flag="on|off", automatic=True)
    speeds: tuple[float, ...] = _setting(
        (), list_of(_speed), LAUNCH, "The workers' relative speeds to start from, instead of measured ones.",
        flag="A,B,...")
    slowdown: tuple[float, ...] = _setting(
        (), list_of(_factor), LAUNCH, "Emulate slower workers: each computes this many times as long.", flag="A,B,...")
    compress: str = _setting(
        "none", kinds.compression, LAUNCH, "Send smaller gradients, and carry what is left out to the next step.",
        flag="none|fp16|int8|topk:FRACTION", jobs=KINDS)
    compress_pulls: bool = _setting(
        False, switch, LAUNCH, "Pull values from servers in half precision. On with --compress.", automatic=True)
    prefetch: bool = _setting(
        True, switch, LAUNCH, "Read, sample and fetch features ahead of the step.", jobs=STEP_JOBS)
    shared_memory: bool = _setting(
        True, switch, LAUNCH, "Let local processes hand over arrays in shared memory, beside their sockets.")
    timeout: float = _setting(
        300.0, _seconds, LAUNCH, "Seconds without progress after which a step is tried again, and then given up.")
    start_timeout: float = _setting(
        300.0, _seconds, LAUNCH, "Seconds to wait for the next process to join.", jobs=KINDS)
    stop_timeout: float = _setting(
        STOP_TIMEOUT, _seconds, LAUNCH, "Seconds that a job which is told to stop waits for the step under way. Then "
        "it ends without a new checkpoint.", jobs=KINDS)
    max_restarts: int = _setting(
        10, whole(0, 100_000), LAUNCH, "Lost processes that are started again. One more loss, if no standby or "
        "replica covers it, ends the job.")
    heartbeat_timeout: float = _setting(
        10.0, number("a number of seconds from 0.5 to 60", lambda value: 0.5 <= value <= 60), LAUNCH,
        "Seconds after which a frozen or unreachable process counts as lost.")
    standby: int = _setting(
        0, whole(0, 1024), LAUNCH, "Spare workers, started and loaded, that take a lost one's place.", flag="N")
    replicas: int = _setting(
        1, whole(1, 2), LAUNCH, "Servers that hold each shard. With 2, a lost server costs no replay. That is the "
        "default where each machine has a server beside its worker.", flag="N")

    sync: str = _setting(
        "sync", _sync, FREE, "Wait for every step, run up to N steps ahead, or never wait.",
        flag="sync|ssp:N|async")
    exact: bool = _setting(
        False, switch, RUN, "The same bits on any number of workers, servers and threads.", flag="", jobs=KINDS)
    grain: int = _setting(
        1, whole(1), RUN, "Under --exact, the rows that are always computed together.", automatic=True)
    exact_bits: int = _setting(
        30, whole(1, 48), RUN, "Under --exact, binary places kept in sums of gradients.")
    precision: str = _setting(
        "fp32", one_of("fp32", "bf16"), RUN, "Of the hidden layers' products.", flag="fp32|bf16", jobs=_CTR)
    kernel: str = _setting(
        "auto", one_of("auto", "native", "blas", "torch"), LAUNCH,
        "Matrix kernel: auto, native, blas or torch.", jobs=(*_CTR, *_GRAPH))

    checkpoint_every: int = _setting(
        0, whole(0), FREE, "Also save every so many steps. 0: only after each epoch.", flag="STEPS")
    keep_checkpoints: int = _setting(
        5, whole(1), FREE, "How many of the latest checkpoints within epochs stay.", jobs=KINDS)
    keep_epochs: int = _setting(
        0, whole(0), FREE, "How many of the latest epochs' checkpoints stay, beside the best. 0: all.")
    tensorboard: bool = _setting(
        False, switch, FREE, "Also write the metrics for TensorBoard, in the run's folder.", flag="", jobs=KINDS)
    from_: str | None = _setting(
        None, kinds.path, RUN, "Start from this run's whole state, on new data.", flag="RUN")
# fmt: on

    @property
    def slack(self) -> int | None:
        """How many steps early a slice may be computed. None under async."""
        return None if self.sync == "async" else int(self.sync.partition(":")[2] or 0)

    def negative_rate_of(self, split: str) -> float:
        """Return the share of negative rows that the valid or the test rows kept."""
        is_of_training_files = split == "valid" and self.holdout > 0
        return self.negative_rate if is_of_training_files else self.held_out_negative_rate or self.negative_rate

    def stored(self) -> dict[str, Any]:
        """Return every setting that applies, by its public name, as TOML and JSON can hold it."""
        values = {name: getattr(self, attribute(name)) for name in SETTINGS}
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if value not in (None, ()) and not why_inapplicable(name, self)
        }


SETTINGS: dict[str, SettingInfo] = {item.name.rstrip("_"): item.metadata["about"] for item in fields(Settings)}


OF_COLUMNS = ("label", "positive", "weight", "group", "ignore", "numbers", "categories", "lists", "columns")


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
    if settings.job == "federated" and (needs := _federated_needs(name, settings)):
        return f"applies only with {needs}"
    if name == "cross_layers" and settings.model != "dcn":
        return "applies only with --model dcn"
    if name in OF_COLUMNS and settings.format in _SPARSE_FORMATS:
        return f"applies to a table's columns, and {settings.format} has none"
    if name == "pool_width" and settings.aggregator == "mean":
        return "does not apply to --aggregator mean"
    if name in ("shares", "speeds") and settings.sync == "async" and (name, settings.job) != ("speeds", "graph"):
        return "does not apply to --sync async, where workers take whole batches"
    return None


def _federated_needs(name: str, settings: Settings) -> str | None:
    needs = {
        "hidden": ("--model mlp", settings.model in ("mlp", "dnn")),  # The second, while none is chosen.
        "proximal": ("--strategy fedprox", settings.strategy == "fedprox"),
        "server_lr": ("--strategy fedadam", settings.strategy == "fedadam"),
        **dict.fromkeys(("delta", "privacy_unit", "count_noise"), ("--epsilon", settings.epsilon is not None)),
    }
    return needs[name][0] if name in needs and not needs[name][1] else None


def spelling(name: str) -> str:
    """Return a setting's name as the user would type it."""
    return name if SETTINGS[name].flag is None else "--" + name.replace("_", "-")
