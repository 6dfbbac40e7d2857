"""A trained model in this process. It needs no cluster, and scoring never changes it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array
from paceline.config.kinds import list_of, text
from paceline.config.sources import build, read_values
from paceline.data.memory_tables import table_names
from paceline.errors import InputError, warn_of_data
from paceline.jobs import job_type
from paceline.mirrors import mirrored
from paceline.serving import exports
from paceline.serving.scorer import Data, PathLike, Wanted, paths_of
from paceline.serving.stored import StoredModel
from paceline.storage import location

if TYPE_CHECKING:
    import pyarrow


def load(run: PathLike, checkpoint: str | None = None, *, base: Data = (), job: object = None) -> "Model":
    """Load an export, or a run's final model: its best on validation data if it had any, else its last.

    `checkpoint` picks another of a run's: "epoch:N", "step:N", "best" or "last".
    A delta export is applied to its bases, which lie beside it or are named by `base`.
    A model of your own needs its `job` to predict or evaluate: what `paceline.train` was given.
    """
    with mirrored() as mirrors:
        bases = [mirrors.of_model(location(each)) for each in (paths_of(base) if base else ())]
        stored = exports.read(mirrors.of_model(location(run)), None if checkpoint is None else str(checkpoint), bases)
    if stored.failure:
        warn_of_data(f"{run} holds a model that has failed. {stored.failure}")
    model = Model(stored)
    if job is not None:
        model._scorer.use_job(job)
    return model


class Model:
    """A trained model, from `paceline.load`.

    In its methods, `data` is a file, a folder, a glob, a table in memory, or a list of them. It may also be records
    (a dict, or a list of dicts), or a dict of columns.

    For a job of your own that has data sets, it is a data set, "train", "valid", "test", or a path for its `read`.

    `job` is the name of its job, and `step` the number of steps that its run had taken.
    """

    def __init__(self, stored: StoredModel) -> None:
        self.job, self.step = stored.settings.job, stored.step
        self._scorer = job_type(self.job).scorer(stored)

    def predict(self, data: Data, *, bad_rows: str = "error") -> Array:
        """Return each row's probability of a positive label, in order. With bad_rows="skip", NaN for bad rows.

        For a graph, or a federated model of more than two classes, return the predicted labels. For a model of
        your own, return what its job's `predict` does. A regression gives numbers, and a label of several classes
        gives the class. Several labels give a structured array, with a field for each.
        """
        return np.concatenate(list(self.predict_batches(data, bad_rows=bad_rows)) or [np.empty(0, np.float32)])

    def predict_table(
        self,
        data: Data,
        *,
        keep: Sequence[str] = (),
        probabilities: bool = False,
        top: int | None = None,
        items: Data = (),
        embeddings: bool = False,
        bad_rows: str = "error",
    ) -> "pyarrow.Table":
        """Return what `paceline predict` writes with these options, as an Arrow table."""
        from paceline.serving.output import as_table, joined_tables

        if top is not None and not (isinstance(top, int) and top > 0):
            raise InputError(f"top is {top!r}, but must be a whole number of at least 1.")
        with table_names() as tables:
            named = () if isinstance(items, tuple) and not items else paths_of(items, tables)
            wanted = Wanted(bad_rows, list_of(text)(keep), probabilities, top, named, embeddings)
            return joined_tables(as_table(piece) for piece in self._scorer.predict_pieces(data, wanted))

    def item_vectors(self, items: Data | None = None) -> dict[str, Array]:
        """Return a retrieval model's `item` values and each one's `vector`: those of training, or of a table."""
        with table_names() as tables:
            return self._scorer.item_vectors(() if items is None else paths_of(items, tables))

    def onnx_inputs(self, data: Data) -> dict[str, Array]:
        """Return rows as the inputs of the model.onnx that `paceline export --onnx` writes."""
        return self._scorer.onnx_inputs(data)

    def explain(self, data: Data, *, rows: int = 20_000, top: int = 20, bad_rows: str = "error") -> dict[str, Any]:
        """Return each feature's permutation `importance` on about this many labelled `rows`, and their `figures`.

        For a linear model, also its `top` largest `weights` among those rows' features, by name.
        """
        return self._scorer.explain(data, bad_rows, max(1, rows), top)

    def predict_nodes(self, data: Data, *, embeddings: bool = False) -> dict[str, Array]:
        """Return a graph's `node` ids, with each one's `prediction`, `probability` and perhaps `embedding`.

        The probability is that of the prediction or, with two classes, that of the positive one. A model of links
        gives only the embeddings, and a typed graph also each node's `type`.
        """
        return self._scorer.predict_nodes(data, embeddings)

    def predict_pairs(self, data: Data, pairs: Data, *, bad_rows: str = "error") -> Array:
        """Return a score for each `source` and `target` in the table `pairs`. A higher one is a likelier link."""
        return np.concatenate([np.empty(0, np.float32), *self._scorer.pair_batches(data, pairs, bad_rows)])

    def nearest_nodes(self, data: Data, top: int = 10) -> dict[str, Array]:
        """Return each of a graph's nodes with its `top` nearest others, as `node`, `rank`, `nearest` and `score`."""
        return self._scorer.nearest_nodes(data, top)

    def predict_batches(self, data: Data, *, bad_rows: str = "error") -> Iterator[Array]:
        """Yield the values of `predict` a few thousand at a time, for files of any size."""
        return self._scorer.predict_batches(data, bad_rows)

    def evaluate(
        self,
        data: Data,
        *,
        bad_rows: str = "error",
        split: str | None = None,
        negative_rate: float | None = None,
        by: str | None = None,
    ) -> dict[str, Any]:
        """Return `rows`, `skipped_rows`, the exact `auc`, `logloss` and calibration. An undefined metric is None.

        `negative_rate` is the share of negative rows that `data` kept, by default that of the run's held-out files.
        For a graph, also the `accuracy`, on a `split`: by default test, or all labelled nodes if it has none.
        With `by`, a column's name, `by` in the result holds the metrics for each of its values.
        """
        kept = self._scorer.settings.negative_rate_of("test")
        if negative_rate is not None:
            kept = build(read_values({"job": self.job, "negative_rate": negative_rate})).negative_rate_of("train")
        if by is not None:
            return self._scorer.evaluate_by(data, bad_rows, kept, by)
        return (
            self._scorer.evaluate(data, bad_rows, kept) if split is None else self._scorer.evaluate_split(data, split)
        )

    def arrays(self) -> dict[str, Array]:
        """Return copies of the parameters. A table is "<name>.ids", sorted, and "<name>.rows"."""
        return self._scorer.arrays()

    def state_dict(self) -> dict[str, Any]:
        """Return the tensors of a user's own model, for its `load_state_dict`."""
        return self._scorer.state_dict()

    def inputs(self, data: Data) -> Array:
        """Return rows as a federated run fed them to its model: scaled, with blanks filled."""
        return self._scorer.inputs(data)
