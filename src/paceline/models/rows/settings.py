"""The settings of the jobs that read rows from files."""

from collections.abc import Sequence

from paceline.config import kinds
from paceline.config.kinds import list_of, one_of, switch, whole
from paceline.config.options import FREE, MODEL, RUN, options_class, setting
from paceline.config.schema import Settings
from paceline.data.options import SPARSE_FORMAT_NAMES, ReadOptions
from paceline.errors import InputError

_BETTER_IF_LOWER = ("logloss", "loss", "rmse", "mae", "calibration_error")


# fmt: off
@options_class
class FileSettings(ReadOptions, Settings):
    """The settings of a job that can read rows from files, and keep tables of their ids."""

    bad_rows: str = setting(
        "error", one_of("error", "skip"), FREE, "Whether a malformed row stops the job, or is skipped and counted.",
        flag="error|skip")
    min_count: int = setting(
        1, whole(1, 1_000_000), RUN, "Give an id its own parameters only after it has appeared in N rows.", flag="N",
        inherited=True)
    max_ids: int | None = setting(
        None, whole(1), RUN, "Keep at most N ids. The least recently seen are evicted first.", flag="N", inherited=True)
    max_age: int | None = setting(
        None, whole(1), RUN, "Evict an id that has not appeared for this many steps.", flag="STEPS", inherited=True)
# fmt: on


# fmt: off
@options_class
class RowSettings(FileSettings):
    task: str = setting(
        "binary", kinds.joined(one_of("binary", "soft", "multiclass", "regression")), MODEL,
        "The type of each label: binary, soft, multiclass or regression.", flag="NAME")
    label_weights: tuple[float, ...] = setting(
        (), list_of(kinds.strength), RUN, "With several labels, the weight of each one's loss.", flag="A,B,...",
        inherited=True)
    best_by: str = setting(
        "logloss", kinds.text, RUN, "The validation metric that chooses the final model.", flag="METRIC", earlier="auc")
    add: tuple[str, ...] = setting(
        (), list_of(kinds.text), RUN, "With --from, columns to add as new features.", flag="A,B,...")
    lr: float = setting(
        1.0, kinds.rate, RUN, "The learning rate.", flag="X", automatic=True, derived_from=("optimizer",),
        inherited=True)
    negative_rate: float = setting(
        1.0, kinds.share, RUN,
        "If you downsampled the negative rows, the share that you kept. Scores are corrected for it.", flag="X",
        inherited=True)
    held_out_negative_rate: float | None = setting(
        None, kinds.share, FREE, "The share that the --valid and --test files kept, if it is not --negative-rate.",
        inherited=True)
    stream: bool = setting(
        False, switch, RUN, "Learn from standard input, or from a folder that keeps growing, as rows arrive.", flag="")
    publish: str | None = setting(
        None, kinds.location, FREE, "Where a stream's exports go. By default RUN/exports.", flag="DIR",
        derived_from=("stream",))
    publish_every: float | None = setting(
        None, kinds.seconds, FREE,
        "How often a stream's model is saved and exported. By default that is every second, or five times the time "
        "that an export takes if that is longer.", flag="SECONDS", derived_from=("stream",))
# fmt: on

    def check(self) -> None:
        super().check()
        asked: dict[str, object] = {"--epochs": self.epochs > 1, "--fraction": self.fraction < 1}
        asked |= {"--holdout": self.holdout, "--valid": self.valid}
        asked |= {"--patience": self.patience, "--validate-every": self.validate_every}
        for flag in (flag for flag, value in asked.items() if value and self.stream):
            raise InputError(
                f"{flag} does not apply to --stream, which learns each row once, and scores it first. Leave one out."
            )

    def label_names(self, columns: Sequence[str]) -> list[str]:
        if not self.label or self.label in columns:
            return super().label_names(columns)
        return [*dict.fromkeys(filter(None, map(str.strip, self.label.split(","))))]

    def tasks(self) -> str:
        return self.task

    def named_features(self) -> list[str]:
        return [*super().named_features(), *self.add]

    def best_metric(self) -> str:
        if self.best_by in ("logloss", "auc"):
            return self.best_by
        return f"{'min' if self.best_by.rpartition('.')[2] in _BETTER_IF_LOWER else 'max'}:{self.best_by}"

    def why_inapplicable(self, name: str) -> str | None:
        if name == "add" and self.from_ is None:
            return "applies only with --from, since a new model reads every column"
        if name in ("publish", "publish_every") and not self.stream:
            return "applies only with --stream"
        return super().why_inapplicable(name)

    def negative_rate_of(self, split: str) -> float:
        is_of_training_files = split == "train" or (split == "valid" and self.holdout > 0)
        return self.negative_rate if is_of_training_files else self.held_out_negative_rate or self.negative_rate


# fmt: off
@options_class
class EmbeddingSettings(RowSettings):
    """The settings of a job that gives each category an embedding."""

    optimizer: str = setting(
        "adam", one_of("adam", "adagrad", "sgd"), MODEL, "The optimiser: adam, adagrad or sgd.", flag="NAME")
    embedding_dim: int = setting(
        10, whole(1, 1024), MODEL,
        "The length of each id's embedding. By default it is 10 for ctr, and 64 for retrieval.", flag="N",
        automatic=True)
    embedding_init: float = setting(
        0.01, kinds.not_negative, MODEL, "The standard deviation of a new embedding's values.", automatic=True,
        derived_from=("optimizer",))
    embedding_l2: float = setting(
        0.0, kinds.strength, RUN,
        "The L2 penalty on embeddings. Half of it, times the squared norms of a row's embeddings, is added to that "
        "row's loss.", flag="X", inherited=True)
    embed_numbers: bool = setting(
        False, switch, MODEL, "Also give each number's bucket an embedding.", automatic=True, derived_from=("model",))
    embedding_lr: float = setting(
        0.0, kinds.strength, MODEL,
        "Adagrad's learning rate for the embeddings. With 0, they use --optimizer and --lr instead.", flag="X",
        automatic=True, derived_from=("optimizer",), earlier=0.0)
    embedding_damping: float = setting(
        1.0, kinds.rate, RUN, "Added to the root of an id's summed squared gradients, so that rare ids move less.",
        automatic=True, inherited=True)
    average: int = setting(
        0, whole(0), MODEL,
        "Score with the dense weights averaged over at most this many steps. With 0, the last weights are used.",
        flag="STEPS", automatic=True, derived_from=("optimizer",), earlier=0)
    sequence: tuple[str, ...] = setting(
        (), list_of(kinds.pair("LIST:COLUMN")), MODEL,
        "Treat the column LIST as a history, oldest item first, that shares the embeddings of COLUMN.",
        flag="LIST:COLUMN")
    pretrained: tuple[str, ...] = setting(
        (), list_of(kinds.named_path), RUN, "Start the embeddings of COLUMN from a table of ids and vectors.",
        flag="COLUMN:FILE")
    dropout: float = setting(
        0.5, kinds.below_one, RUN, "The share of hidden values dropped in training.", flag="X", automatic=True,
        inherited=True)
# fmt: on

    def sequences(self) -> Sequence[str]:
        return self.sequence

    def has_average(self) -> bool:
        return self.average > 0

    def why_inapplicable(self, name: str) -> str | None:
        if name in ("sequence", "pretrained") and self.format in SPARSE_FORMAT_NAMES:
            return f"applies to a table's columns, and {self.format} has none"
        return super().why_inapplicable(name)
