"""The linear job: logistic or least-squares regression on sparse features, by FTRL or gradient descent."""

from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from paceline.data.dialect import column_key
from paceline.data.reading import SAMPLE_BLOCKS, parser_for, targets_of
from paceline.embedding.index import distinct
from paceline.models.linear.defaults import ftrl_defaults
from paceline.models.linear.model import CompiledLinearModel, LinearModel
from paceline.models.linear.settings import LinearSettings
from paceline.models.rows.job import RowJob
from paceline.trainer.job_type import Features, Notify
from paceline.trainer.plan import RowDataset
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.models.rows.scorer import RowScorer
    from paceline.serving.stored import StoredModel

_BATCH, _SGD_RATE = 128, 0.5
_ONE_EPOCH_ROWS, _FEWEST_ROWS, _MOST_EPOCHS = 100_000, 2000, 10
_CHECKED_BLOCKS = 32


class LinearJob(RowJob[LinearSettings]):
    settings = LinearSettings
    default_layout = "one server"
    synthetic_format = "libsvm"

    def model(self, settings: LinearSettings, features: Features, device: str = "cpu") -> LinearModel:
        return (LinearModel if settings.kernel == "autograd" else CompiledLinearModel)(settings, features)

    def scorer(self, stored: "StoredModel") -> "RowScorer":
        from paceline.models.linear.scorer import LinearScorer

        return LinearScorer(stored, self.model(stored.settings.as_type(LinearSettings), stored.features))

    def on_machine(self, settings: LinearSettings, notify: Notify) -> LinearSettings:
        return replace(settings, device="cpu")

    def continued(self, stored: dict[str, Any], given: dict[str, Any], features: Features) -> dict[str, Any]:
        """A new cross has new ids, whose weights start at zero. A dropped column takes its crosses with it."""
        dropped = {*map(column_key, given.get("ignore", ()))}
        kept = [each for each in stored.get("cross", ()) if dropped.isdisjoint(map(column_key, each.split(":")))]
        return super().continued(stored, given, features) | {"cross": given.get("cross", (*kept,))}

    def defaults(self, settings: LinearSettings, train: RowDataset, rows: int, features: Features) -> dict[str, Any]:
        """Small files need more steps, but without a penalty further passes soon overfit rare ids."""
        epochs = 1
        if rows < _ONE_EPOCH_ROWS:
            sample = train.parse_sample(SAMPLE_BLOCKS, parser_for(settings, features), settings.bad_rows == "skip")
            common_ids = 10 * len(distinct(sample.ids)[0]) <= len(sample)
            epochs = min(_MOST_EPOCHS, -(-(_ONE_EPOCH_ROWS if common_ids else _FEWEST_ROWS) // rows))
        # A mean over fewer rows is noisier, and needs shorter steps.
        rate = float(f"{_SGD_RATE * (min(settings.batch or _BATCH, _BATCH) / _BATCH) ** 0.75:.2g}")
        found = self.reading_defaults(settings, train, features) | {"batch": _BATCH, "epochs": epochs}
        return found | ({"lr": rate} if settings.optimizer == "sgd" else {})

    def tuned(
        self, settings: LinearSettings, given: Collection[str], train: RowDataset, rows: int, features: Features
    ) -> dict[str, Any]:
        """FTRL's defaults suit each other, so one who sets any of them gets the plain ones for the rest."""
        if settings.optimizer != "ftrl" or {"alpha", "beta", "l1", "l2"} & {*given}:
            return {}
        return ftrl_defaults(settings, features, train, rows, may_repeat="epochs" not in given)

    def validate(
        self, settings: LinearSettings, datasets: dict[str, RowDataset], features: Features, notify: Notify
    ) -> dict[str, Any]:
        sample = datasets["train"].parse_sample(
            _CHECKED_BLOCKS, parser_for(settings, features), settings.bad_rows == "skip"
        )
        if not len(sample.ids):
            hint = " A word that touches a | is a namespace." if settings.format == "vw" else ""
            notify(f"Warning: not one of {len(sample):,} sampled rows has a feature.{hint}")
        model = self.model(settings, features)
        if model.crosses:
            rows = datasets["train"].parse_sample(_CHECKED_BLOCKS, model.parser, settings.bad_rows == "skip")
            for cross in model.crosses.unseen(rows):
                notify(f"Warning: no sampled row has the cross {cross}. A namespace is named in full.")
        if len(sample) >= _FEWEST_ROWS // 10 and not targets_of(features) and len(set(sample.labels.tolist())) == 1:
            notify(
                f"Warning: all {len(sample):,} sampled rows have the label {sample.labels[0]:g}. "
                "Labels are 1, and 0 or -1."
            )
        return super().validate(settings, datasets, features, notify)

    def row_seconds(self, setup: Setup) -> float:
        return 2e-6
