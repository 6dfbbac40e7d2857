"""The federated job's settings."""

from paceline.config import kinds
from paceline.config.kinds import list_of, number, one_of, switch, whole
from paceline.config.options import FREE, LAUNCH, MODEL, RUN, options_class, setting
from paceline.config.schema import Settings
from paceline.data.options import OF_ROW_JOBS, ReadOptions
from paceline.errors import InputError

# Rounds have no global batch, so most settings of steps and clusters do not apply.
_CORE_SETTINGS = {"job", "batch", "seed", "workers", "threads", "device", "on", "listen", "keys", "compress", "exact"}
_CORE_SETTINGS |= {"start_timeout", "stop_timeout", "keep_checkpoints", "tensorboard", "patience", "holdout", "from"}
_OF_OTHER_READERS = {"format", "positive"} | (OF_ROW_JOBS - {"weighted", "times", "missing"})


def _renaming(value: object) -> str:
    if not isinstance(value, str) or len(names := value.split("=")) != 2 or not all(map(str.strip, names)):
        raise ValueError("written as OLD=NEW")
    return value.strip()


# fmt: off
@options_class
class FederatedSettings(ReadOptions, Settings):
    unused = frozenset(Settings.declared()) - _CORE_SETTINGS | _OF_OTHER_READERS

    model: str = setting(
        "mlp", kinds.model("linear", "mlp", "cnn"), MODEL, "The model: linear, mlp, cnn or a JOB.py.", flag="NAME",
        automatic=True)
    hidden: tuple[int, ...] = setting(
        (400, 400, 400), list_of(whole(1, 16384)), MODEL, "The widths of the ReLU layers in --model mlp.",
        flag="N,N,...", automatic=True, derived_from=("model",))
    task: str = setting(
        "auto", one_of("auto", "binary", "multiclass", "regression"), MODEL,
        "What to predict: binary, multiclass or regression. By default the number of classes decides between the "
        "first two.", flag="NAME")
    optimizer: str = setting(
        "sgd", one_of("sgd", "job"), RUN, "The clients' optimiser: sgd, or job for the one that your JOB.py defines.",
        flag="NAME")
    lr: float = setting(
        1.0, kinds.rate, RUN, "The clients' learning rate.", flag="X", automatic=True, derived_from=("optimizer",),
        inherited=True)
    classes: tuple[str, ...] = setting(
        (), list_of(kinds.label_value), MODEL,
        "All the classes of the label. Naming them makes them public. A private run needs this, unless the labels are "
        "small whole numbers, yes and no, or true and false.", flag="A,B,...")
    scaling: str | None = setting(
        None, kinds.path, FREE, "A table of each column's mean and deviation, from public knowledge.", flag="FILE")
    category_inputs: int = setting(
        0, whole(0, 65_536), MODEL,
        "Hash each category column into this many inputs. With 0, each value has its own input. The default for a "
        "JOB.py is 32.", automatic=True, derived_from=("model",), earlier=32)
    rename: tuple[str, ...] = setting(
        (), list_of(_renaming), FREE, "Rename columns to the names that the study uses.", flag="OLD=NEW,...",
        inherited=True)
    lacks: tuple[str, ...] = setting(
        (), list_of(kinds.text), FREE, "Columns that a file may lack. Their cells count as blank.", flag="A,B,...",
        inherited=True)
    bad_rows: str = setting(
        "error", one_of("error", "skip"), FREE, "Stop at a bad row, or skip and count it.", flag="error|skip")
    clients: int = setting(
        10, whole(1, 1_000_000), RUN, "The number of clients or sites.", flag="N", automatic=True,
        derived_from=("split", "data"))
    per_round: int = setting(
        0, whole(1), RUN, "How many clients take part in each round. By default all do.", flag="N", automatic=True,
        derived_from=("clients",))
    sampling: str = setting(
        "fixed", one_of("fixed", "poisson"), RUN,
        "Whether each round draws exactly --per-round clients, or draws each client independently.", automatic=True,
        derived_from=("epsilon",))
    split: str = setting(
        "iid", kinds.word_or(("iid", "shards", "files"), kinds.tagged("dirichlet", 1e-3, 1e6)), RUN,
        "How a simulation divides the rows among its clients.", flag="iid|shards|dirichlet:A|files", automatic=True)
    rounds: int = setting(50, whole(1, 1_000_000), FREE, "The number of rounds.", flag="N")
    local_epochs: int = setting(
        1, whole(1, 100_000), RUN, "How many passes a client makes over its rows in each round.", flag="N")
    momentum: float = setting(
        0.0, kinds.below_one, RUN, "The momentum of the clients' SGD.", flag="X", derived_from=("optimizer",))
    strategy: str = setting(
        "fedavg", one_of("fedavg", "fedprox", "fedadam", "scaffold", "median"), RUN,
        "How the clients' updates are combined.", flag="fedavg|fedprox|fedadam|scaffold|median")
    proximal: float = setting(
        0.01, kinds.strength, RUN, "How strongly FedProx pulls a client towards the global weights.",
        derived_from=("strategy",))
    server_lr: float = setting(0.01, kinds.rate, RUN, "FedAdam's learning rate.", derived_from=("strategy",))
    server_momentum: float = setting(
        0.0, kinds.below_one, RUN,
        "The momentum of the combined updates. By default it is 0.5 for scaffold, and otherwise 0.", automatic=True,
        derived_from=("strategy",))
    control_weight: float = setting(
        1.0, kinds.share, RUN,
        "The weight of SCAFFOLD's control variates. By default it is 1, or 0.8 if a round leaves some clients out.",
        automatic=True, derived_from=("strategy", "per_round", "clients"))
    average_weights: bool = setting(
        False, switch, RUN,
        "Evaluate and save a running average of the rounds' weights. It is on by default for scaffold.", automatic=True,
        derived_from=("strategy",))
    buffers: str = setting(
        "average", one_of("average", "local"), RUN,
        "Whether a model's buffers are averaged, weighted by rows, or each client keeps its own.", automatic=True,
        derived_from=("epsilon",))
    clip: str = setting(
        "none", kinds.clipping, RUN,
        "Limit the norm of each client's update. With percentile, each gradient is limited instead.",
        flag="none|fixed:C|percentile:P|adaptive:Q", automatic=True, derived_from=("epsilon",))
    first_bound: float = setting(0.1, kinds.rate, RUN, "The first bound of adaptive clipping.")
    quorum: int = setting(
        1, whole(1), FREE, "The fewest valid updates that a round needs. With fewer, the model does not change.",
        flag="N")
    deadline: float = setting(
        600.0, kinds.seconds, FREE, "How long a round waits for its sites or workers.", flag="SECONDS")
    compare: bool = setting(
        False, switch, LAUNCH, "For comparison, also train on the pooled rows, and on each site's rows alone.", flag="")
    fine_tune: int = setting(
        0, whole(0, 100_000), LAUNCH,
        "Fine-tune the final model at each site for this many epochs, and report the gain.", flag="EPOCHS")
    compare_code: bool = setting(True, switch, FREE, "Refuse a site whose JOB.py differs from the coordinator's.")
    secure_aggregation: bool = setting(
        False, switch, RUN, "Mask the updates, so that the coordinator learns only sums over several sites.", flag="")
    threshold: int = setting(
        2, whole(2), RUN,
        "The fewest sites that a secure sum may cover. By default it is just over half of a round's sites.", flag="N",
        automatic=True, derived_from=("clients", "per_round", "data", "secure_aggregation"))
    epsilon: float | None = setting(
        None, number("a number from 0.01 to 1000", lambda value: 0.01 <= value <= 1000), RUN,
        "Train with differential privacy, within this budget for the whole run.", flag="X")
    delta: float | None = setting(
        None, number("a number from 1e-12 to 0.1", lambda value: 1e-12 <= value <= 0.1), RUN,
        "The delta of the privacy budget. Keep it well below one over the number of protected units.", flag="X")
    privacy_unit: str | None = setting(
        None, one_of("client", "row", "group"), RUN,
        "What the privacy budget protects: a whole client, a row, or all the rows of a --group.",
        flag="client|row|group")
    count_noise: float | None = setting(
        None, kinds.positive, RUN, "The standard deviation of the noise that adaptive clipping adds to its count.")
    precision: str = setting(
        "fp32", one_of("fp32", "bf16"), RUN, "The precision of the hidden layers' matrix products.", flag="fp32|bf16")
    on: str = setting(
        "local", one_of("local", "ray"), LAUNCH,
        "What starts the workers: paceline on this machine (local), or Ray (ray).", flag="local|ray")
    device: str = setting(
        "auto", one_of("auto", "cpu", "cuda"), LAUNCH, "Where to compute: auto, cpu or cuda.", flag="NAME",
        derived_from=("kernel",))
# fmt: on

    @property
    def has_own_model(self) -> bool:
        return self.model.endswith(".py")

    def check(self) -> None:
        """Allow --exact with --compress: each client compresses its own update, so workers change no bit."""
        if self.precision == "bf16" and self.privacy_unit in ("row", "group"):
            raise InputError(
                "--precision bf16 rounds too coarsely to show that one row cannot affect another's gradient, which "
                f"--privacy-unit {self.privacy_unit} rests on. Leave --precision out."
            )

    def why_inapplicable(self, name: str) -> str | None:
        needs = {
            "hidden": ("--model mlp", self.model == "mlp"),
            "proximal": ("--strategy fedprox", self.strategy == "fedprox"),
            "server_lr": ("--strategy fedadam", self.strategy == "fedadam"),
            "control_weight": ("--strategy scaffold", self.strategy == "scaffold"),
            "server_momentum": ("another strategy than fedadam", self.strategy != "fedadam"),
            "threshold": ("--secure-aggregation", self.secure_aggregation),
            "compare_code": ("--model JOB.py", self.has_own_model),
            "classes": ("a label that has classes", self.task != "regression"),
            **dict.fromkeys(("lr", "momentum"), ("--optimizer sgd", self.optimizer == "sgd")),
            **dict.fromkeys(("delta", "privacy_unit", "count_noise"), ("--epsilon", self.epsilon is not None)),
        }
        if name in needs and not needs[name][1]:
            return f"applies only with {needs[name][0]}"
        return super().why_inapplicable(name)
