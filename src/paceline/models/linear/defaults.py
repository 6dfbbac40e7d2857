"""Choosing between two ways to run FTRL.

A pass or two at a small rate suits rows of many weak features, such as a click log's. Rows of a few ids that say much
need more: many passes at a larger rate, which near the optimum under an L2 penalty.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from paceline.data.lines import Lines
from paceline.data.sparse import usual_weight
from paceline.kernels.keyed import key_for, permutation
from paceline.metrics.scores import Scores
from paceline.models.linear.model import CompiledLinearModel
from paceline.models.linear.settings import LinearSettings
from paceline.models.rows.row_files import GLANCE_BLOCKS
from paceline.ps.layout import Layout
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.ps.store import LocalStore
from paceline.trainer.plan import RowDataset

_MOST_EPOCHS, _ROWS_TO_LEARN, _MANY_FEATURES = 10, 1_000_000, 16
_TRIED_FACTORS = (0.4, 1, 2.5)  # A large rate learns rare ids sooner, and leaves common ones noisy.
_TRIED_ROWS, _TRIED_BYTES = range(500, 100_000), 64 << 20


def ftrl_defaults(
    settings: LinearSettings, features: dict[str, Any], train: RowDataset, rows: int, may_repeat: bool
) -> dict[str, Any]:
    """Return the settings of the second way, or nothing for the first. Small data is tried with both."""
    model = CompiledLinearModel(settings, features)
    sample = train.parse_sample(GLANCE_BLOCKS, model.parse, settings.bad_rows == "skip")
    # A step moves a logit once for each of a row's features, so rows of fewer features need a larger rate.
    active = max(1.0, float(np.square(sample.values.clip(-1, 1)).sum()) / len(sample))
    epochs = min(_MOST_EPOCHS, -(-_ROWS_TO_LEARN // rows)) if may_repeat else settings.epochs
    alpha = max(0.07, min(0.4, 1.6 / active)) * (_MOST_EPOCHS / min(epochs, _MOST_EPOCHS)) ** 0.4
    l2 = 0.5 * (epochs - 1) * min(4, max(1, active / 8)) * usual_weight(sample.every_weight())
    found: dict[str, Any] = {"epochs": epochs, "alpha": float(f"{alpha:.2g}"), "l2": float(f"{l2:.2g}")}
    found["learn_blanks"] = settings.learn_blanks or settings.format == "table"
    is_small = len(train) in _TRIED_ROWS and len(train) * len(sample.places) * 12 / len(sample) < _TRIED_BYTES
    if settings.stream or not is_small or (active >= _MANY_FEATURES and epochs == 1):
        return found if active < _MANY_FEATURES else {}
    lines = train.sample(len(train))
    lines = lines.take(permutation(key_for("defaults"), len(lines)))
    ways: list[dict[str, Any]] = [{}, *(found | {"alpha": float(f"{alpha * factor:.2g}")} for factor in _TRIED_FACTORS)]
    return min(ways, key=lambda each: _held_out_loss(replace(settings, exact=False, **each), features, train, lines))


def _held_out_loss(settings: LinearSettings, features: dict[str, Any], train: RowDataset, lines: Lines) -> float:
    """Learn from four fifths of the lines, and score the rest."""
    model, cut = CompiledLinearModel(settings, features), len(lines) * 4 // 5
    store = LocalStore(Shard(Layout(model.spec, 1), 0))
    steps = model.parse_steps(train.records, lines.take(slice(cut)), settings.batch, skip_bad=True)
    for _ in range(min(settings.epochs, _MOST_EPOCHS)):
        model.take_steps(store.shard, steps)
    batch = model.batch_of(model.parser(train.records, lines.take(slice(cut, None)), need_labels=True, skip_bad=True))
    store.request(Slice(0, 0, 0, 0), batch.ids)
    logits = model.network(store.receive()).logits(batch, slice(0, len(batch)))
    return Scores(model.objective, logits, batch.labels, 0, batch.weights).loss()
