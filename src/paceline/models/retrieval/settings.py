"""The retrieval job's settings."""

from paceline.config import kinds
from paceline.config.kinds import list_of, number, switch, whole
from paceline.config.options import MODEL, RUN, options_class, setting
from paceline.errors import InputError
from paceline.models.rows.settings import EmbeddingSettings


# fmt: off
@options_class
class RetrievalSettings(EmbeddingSettings):
    has_label = False
    unused = frozenset({
        "label", "positive", "group", "task", "label_weights", "add", "negative_rate", "held_out_negative_rate",
        "stream", "publish", "publish_every", "bucket_values"})

    format: str = setting(
        "table", kinds.format_name(("table",)), MODEL,
        "The format of the files. Only table (CSV, TSV or Parquet) is supported.", flag="NAME")
    query: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "The columns that describe the query, such as the user and their history.",
        flag="A,B,...")
    item: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "The columns that describe the item. The first one is the item's id.",
        flag="A,B,...")
    hidden: tuple[int, ...] = setting(
        (), list_of(whole(1, 16384)), MODEL, "The widths of each tower's ReLU layers. By default there are none.",
        flag="N,N,...")
    vector_dim: int = setting(64, whole(1, 4096), MODEL, "The length of a query's or an item's vector.", flag="N")
    temperature: float = setting(
        0.15, number("a number from 0.04 to 10", lambda value: 0.04 <= value <= 10), MODEL,
        "A score is the cosine of two vectors, divided by this.", flag="X")
    correct_popularity: bool = setting(
        True, switch, RUN, "Correct for popular items being used as negatives more often.", flag="on|off",
        inherited=True)
    at: tuple[int, ...] = setting(
        (10, 50), list_of(whole(1)), RUN, "The list lengths K at which recall and NDCG are measured.", flag="K,K,...",
        inherited=True)
# fmt: on

    def named_features(self) -> list[str]:
        return [*self.query, *self.item]

    def check(self) -> None:
        super().check()
        figures = ["loss", *(f"{name}_at_{cutoff}" for cutoff in self.at for name in ("recall", "ndcg"))]
        if self.best_by not in (*figures, "logloss"):
            raise InputError(f"--best-by is {self.best_by!r}, but this model's metrics are {', '.join(figures)}.")
