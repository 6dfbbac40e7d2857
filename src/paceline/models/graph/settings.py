"""The graph job's settings."""

from paceline.config import kinds
from paceline.config.kinds import list_of, number, one_of, switch, whole
from paceline.config.options import LAUNCH, MODEL, RUN, options_class, setting
from paceline.config.schema import Settings
from paceline.data.graph.options import GraphOptions
from paceline.errors import InputError

PARTITIONERS = ("capacity", "equal", "random")
LAYERS = ("sage", "gcn", "gat")
# What each task reports. The first chooses the best epoch by default.
FIGURES = {
    "multiclass": ("accuracy", "auc", "logloss"),
    "multilabel": ("auc", "f1", "logloss"),
    "regression": ("rmse", "mae", "loss"),
    "link": ("mrr", "auc", "hits_at_1", "hits_at_10", "hits_at_50", "loss"),
}


# fmt: off
@options_class
class GraphSettings(GraphOptions, Settings):
    model: str = setting(
        "sage", kinds.model(*LAYERS, file="MODEL.py"), MODEL,
        "The type of layer: sage, gcn, gat, or your own from a MODEL.py.", flag="NAME", automatic=True)
    optimizer: str = setting(
        "adam", one_of("adam", "adagrad", "sgd"), MODEL, "The optimiser: adam, adagrad or sgd.", flag="NAME")
    lr: float = setting(
        1.0, kinds.rate, RUN, "The learning rate.", flag="X", automatic=True, derived_from=("optimizer",),
        inherited=True)
    hidden: tuple[int, ...] = setting(
        (400, 400, 400), list_of(whole(1, 16384)), MODEL,
        "The widths of the hidden layers, or one width for all of them.", flag="N,N,...", automatic=True,
        derived_from=("model",))
    aggregator: str = setting(
        "mean", one_of("mean", "meanpool", "maxpool", "lstm"), MODEL, "How a node's neighbours are combined.",
        flag="mean|meanpool|maxpool|lstm", derived_from=("model",))
    pool_width: int = setting(
        256, whole(1, 16384), MODEL, "The greatest output width of a pooling or LSTM aggregator.",
        derived_from=("aggregator", "model"))
    heads: int = setting(
        4, whole(1, 64), MODEL, "The number of attention heads in --model gat.", flag="N", derived_from=("model",))
    embedding_dim: int = setting(
        0, whole(0, 4096), MODEL,
        "The width of the nodes' learned embeddings. By default it is 128 if many nodes have no features, and "
        "otherwise there are none.", flag="N", automatic=True)
    embed: str = setting(
        "all", one_of("all", "featureless"), MODEL,
        "Which nodes get a learned embedding: all, or only the featureless ones.", automatic=True,
        derived_from=("embedding_dim", "task"))
    negatives: int = setting(
        256, whole(1, 65536), RUN,
        "The number of random nodes of each type that serve as negatives in a step of link prediction.", flag="N",
        derived_from=("task",), inherited=True)
    temperature: float = setting(
        0.1, number("a number from 0.01 to 100", lambda value: 0.01 <= value <= 100), MODEL,
        "A link's score is the cosine of its two nodes' outputs, divided by this. By default it is 0.1, or 0.07 with "
        "learned embeddings.", flag="X", automatic=True, derived_from=("task",))
    fanouts: tuple[int, ...] = setting(
        (25, 10), list_of(kinds.fanout), MODEL,
        "How many neighbours to sample at each hop, nearest first. Give one number for each layer, and -1 for all "
        "neighbours.", flag="N,N,...", automatic=True)
    normalize: bool = setting(
        False, switch, MODEL, "Standardise dense features, or scale sparse rows to length 1.", flag="")
    dropout: float = setting(
        0.5, kinds.below_one, RUN, "The share of hidden values dropped in training.", flag="X", automatic=True,
        inherited=True)
    input_dropout: float = setting(
        0.0, kinds.below_one, RUN, "The share of features dropped in training.", automatic=True, inherited=True)
    weight_decay: float = setting(
        0.0, kinds.strength, RUN, "The L2 penalty. Each weight, times this, is added to its gradient.", flag="X",
        automatic=True, inherited=True)
    self_decay: float = setting(
        1.0, kinds.strength, RUN, "Multiplies the weight decay for the weights on a node's own features.",
        automatic=True, inherited=True)
    class_weights: str | tuple[float, ...] = setting(
        "none", kinds.word_or(("none", "balanced"), list_of(kinds.positive)), RUN,
        "How much each class counts in the loss.", flag="none|balanced|X,X,...", inherited=True, derived_from=("task",))
    best_by: str = setting(
        "accuracy", one_of(*dict.fromkeys(name for names in FIGURES.values() for name in names)), RUN,
        "The validation metric that chooses the best epoch. It may be any that the task reports.", flag="METRIC",
        automatic=True, derived_from=("task",))
    validation: str = setting(
        "exact", one_of("exact", "sampled"), RUN,
        "Whether validation uses all neighbours, or one fixed sample of them.", automatic=True)
    half_features: bool = setting(
        False, switch, RUN, "Hold and send features in half precision.", flag="", inherited=True)
    precision: str = setting(
        "fp32", one_of("fp32", "bf16"), RUN, "The precision of the hidden layers' matrix products.", flag="fp32|bf16")
    partition: str = setting(
        "capacity", kinds.word_or(PARTITIONERS, kinds.path), LAUNCH,
        "How to divide the graph among workers: METIS parts sized by speed (capacity), equal METIS parts, random "
        "parts, or a folder from `paceline partition`.", flag="capacity|equal|random|DIR")
    cache: float | None = setting(
        None, number("a number from 0 to 1", lambda value: 0 <= value <= 1), LAUNCH,
        "The share of all features that a worker caches from other workers. By default it is 0.5 / workers.")
    memory: tuple[int, ...] = setting(
        (), list_of(kinds.size), LAUNCH, "The most memory that each worker may use for features, including its cache.",
        flag="4G,1G,...", derived_from=("workers",))
    kernel: str = setting(
        "auto", one_of("auto", "native", "torch"), LAUNCH,
        "What computes the model: auto, native, or torch for its PyTorch module.",
        derived_from=("device", "precision", "aggregator", "model", "typed", "edge_weight", "embedding_dim"))
# fmt: on

    @property
    def is_plain_sage(self) -> bool:
        """Whether the compiled kernels can compute it."""
        is_extended = self.typed or self.edge_weight or self.embedding_dim
        return (self.model, self.aggregator) == ("sage", "mean") and not is_extended

    @property
    def has_own_layers(self) -> bool:
        return self.model not in LAYERS

    def cache_room(self, part: int, own_bytes: int, all_bytes: int) -> int:
        """Return the bytes that a part's worker may fill with copies of the others' nodes."""
        room = min(
            all_bytes - own_bytes, all_bytes * (0.5 / self.workers if self.cache is None else self.cache)
        )
        return int(min(room, self.memory[part % len(self.memory)] - own_bytes) if self.memory else room)

    def uses_own_parts(self, parts: int) -> bool:
        """Return whether a graph that is stored in so many parts gives one to each worker, as it is."""
        return self.partition == "capacity" and parts == self.workers > 1

    def best_metric(self) -> str:
        if self.task != "link" and self.best_by in FIGURES["multiclass"]:
            return self.best_by
        return f"{'min' if self.best_by in FIGURES['regression'] else 'max'}:{self.best_by}"

    def check(self) -> None:
        super().check()
        if self.link_split and (len(self.link_split) != 2 or sum(self.link_split) >= 1):
            raise InputError("--link-split takes two shares that add up to less than 1, such as 0.05,0.1.")
        if self.link_split and self.holdout:
            raise InputError("--link-split and --holdout both choose the validation links. Give only one.")
        if self.edge_weight and self.aggregator in ("maxpool", "lstm"):
            raise InputError(f"--aggregator {self.aggregator} cannot weigh edges. Use mean or meanpool.")
        if self.aggregator == "lstm" and (self.typed or self.task == "link"):
            raise InputError("--aggregator lstm applies only to the nodes of a graph with no types. Use another.")

    def why_inapplicable(self, name: str) -> str | None:
        if self.model != (own := {"aggregator": "sage", "pool_width": "sage", "heads": "gat"}.get(name, self.model)):
            return f"applies only with --model {own}"
        if name in ("negatives", "temperature") and self.task != "link":
            return "applies only with --task link"
        if name == "class_weights" and self.task not in ("node", "multiclass"):
            return f"does not apply to --task {self.task}"
        if name == "pool_width" and self.aggregator == "mean":
            return "does not apply to --aggregator mean"
        return None if name == "speeds" else super().why_inapplicable(name)  # Speeds also size the partitions.
