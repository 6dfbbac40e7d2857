"""The settings of the jobs that read rows from files."""

from dataclasses import dataclass

from paceline.config import kinds
from paceline.config.kinds import one_of, switch, whole
from paceline.config.options import FREE, MODEL, RUN, setting
from paceline.config.schema import Settings
from paceline.data.options import ReadOptions
from paceline.errors import InputError


# fmt: off
@dataclass(frozen=True, kw_only=True)
class FileSettings(ReadOptions, Settings):
    """The settings of a job that can read rows from files, and keep tables of their ids."""

    bad_rows: str = setting(
        "error", one_of("error", "skip"), FREE, "Stop at a bad row, or skip and count it.", flag="error|skip")
    min_count: int = setting(
        1, whole(1, 1_000_000), RUN, "An id gets a row of its own once so many rows have held it.", flag="N",
        inherited=True)
    max_ids: int | None = setting(
        None, whole(1), RUN, "The most ids to keep. Those longest unseen leave first.", flag="N", inherited=True)
    max_age: int | None = setting(
        None, whole(1), RUN, "Forget an id that so many steps have not seen.", flag="STEPS", inherited=True)
# fmt: on


# fmt: off
@dataclass(frozen=True, kw_only=True)
class RowSettings(FileSettings):
    lr: float = setting(
        1.0, kinds.rate, RUN, "Learning rate.", flag="X", automatic=True, derived_from=("optimizer",), inherited=True)
    negative_rate: float = setting(
        1.0, kinds.share, RUN, "The share of negative rows that the data kept. Scores are corrected for it.", flag="X",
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
        "How often a stream is saved and exported. By default each second, or five times as long as that takes.",
        flag="SECONDS", derived_from=("stream",))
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

    def why_inapplicable(self, name: str) -> str | None:
        if name in ("publish", "publish_every") and not self.stream:
            return "applies only with --stream"
        return super().why_inapplicable(name)

    def negative_rate_of(self, split: str) -> float:
        is_of_training_files = split == "train" or (split == "valid" and self.holdout > 0)
        return self.negative_rate if is_of_training_files else self.held_out_negative_rate or self.negative_rate


# fmt: off
@dataclass(frozen=True, kw_only=True)
class EmbeddingSettings(RowSettings):
    """The settings of a job that gives each category an embedding."""

    optimizer: str = setting(
        "adam", one_of("adam", "adagrad", "sgd"), MODEL, "The optimiser: adam, adagrad or sgd.", flag="NAME")
    embedding_dim: int = setting(10, whole(1, 1024), MODEL, "Values for each id.", flag="N")
    embedding_init: float = setting(
        0.01, kinds.not_negative, MODEL, "Standard deviation of an id's first values.", automatic=True,
        derived_from=("optimizer",))
    embedding_l2: float = setting(
        0.0, kinds.strength, RUN, "Half this, times the squared norms of a row's embeddings, is added to its loss.",
        flag="X", inherited=True)
    embed_numbers: bool = setting(
        False, switch, MODEL, "Also give each number's bucket an embedding.", automatic=True, derived_from=("model",))
    dropout: float = setting(
        0.5, kinds.below_one, RUN, "The share of hidden values dropped in training.", flag="X", automatic=True,
        inherited=True)
# fmt: on
