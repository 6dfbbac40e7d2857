"""Permutation importance: how much worse a model scores once a feature's values are shuffled among the rows."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.arrays import Array, Indices
from paceline.data import wabbit
from paceline.data.lines import Lines
from paceline.data.reading import columns_of, parser_for
from paceline.data.records import Records
from paceline.data.sparse import SparseRows
from paceline.errors import InputError
from paceline.kernels.keyed import key_for, permutation
from paceline.metrics.evaluation import evaluate, flat_figures
from paceline.metrics.scores import Scores
from paceline.models.rows.model import RowModel

_REPEATS, _MOST_FEATURES = 3, 100
_QUALITIES = ("auc", "accuracy", "rmse", "recall")
_NAMESPACE = re.compile(rb"\|([^\s:|]*)")


class LabelledSample:
    """Some labelled rows, as lines and as the model's parser reads them."""

    def __init__(self, model: RowModel, records: Records, lines: Lines, skip_bad: bool) -> None:
        self.model, self.records = model, records
        self.rows = model.parser(records, lines, need_labels=True, skip_bad=skip_bad)
        if not len(self.rows):
            raise InputError(f"All {len(lines):,} sampled rows are bad. Stop skipping them to see why.")
        self.lines, self.fields = lines.take(self.rows.positions), self.rows.fields
        if model.settings.format == "vw":
            parse = parser_for(model.settings, model.features, namespaces=True)
            self.fields = parse(records, self.lines, need_labels=True, skip_bad=False).fields

    def features(self) -> Iterator[tuple[str, Array, list[int]]]:
        """Yield each feature's name, which of the rows' ids are its own, and which of their numbers."""
        if (columns := columns_of(self.model.input_features)) is not None:
            fields, numbers = (
                columns.field_names(self.model.settings.stored().get("embed_numbers", True)),
                columns.number_names(),
            )
            for name in columns.features:
                own = np.array([each == name for each, _ in fields])[self.fields]
                yield name, own, [at for at, (each, _) in enumerate(numbers) if each == name]
            return
        keys, names = self.rows.ids if self.fields is None else self.fields, {}
        if self.model.settings.format == "vw":
            found = {
                each.decode() for row in range(len(self.lines)) for each in _NAMESPACE.findall(self.lines.record(row))
            }
            names = {wabbit.field_of(each): f"|{each}" for each in found}
        distinct, counts = np.unique(keys, return_counts=True)
        for key in distinct[np.argsort(-counts, kind="stable")[:_MOST_FEATURES]].tolist():
            yield names.get(key, f"{'index' if self.fields is None else 'field'} {key}"), keys == key, []


def importance(sample: LabelledSample, score: Callable[[SparseRows], Scores]) -> dict[str, Any]:
    """Return the rows' figures, and each feature's mean change of them over a few shuffles, the most harmful first."""
    rate, rows = sample.model.settings.negative_rate_of("test"), sample.rows
    figures = evaluate([score(rows)], rate)
    before, found = _flat(figures), []
    orders = [permutation(key_for("importance", repeat), len(rows)) for repeat in range(_REPEATS)]
    for name, own, numbers in sample.features():
        after = [_flat(evaluate([score(shuffled(rows, own, numbers, order))], rate)) for order in orders]
        changes = {key: [each[key] - value for each in after] for key, value in before.items()}
        loss = changes.pop("loss")
        means = {f"{key}_change": float(np.mean(each)) for key, each in changes.items()}
        found.append({"feature": name, "importance": float(np.mean(loss)), "spread": float(np.std(loss))} | means)
    return {"figures": figures, "importance": sorted(found, key=lambda each: -each["importance"])}


def _flat(figures: dict[str, Any]) -> dict[str, float]:
    found = {
        name: each for name, each in flat_figures(figures).items() if name.rpartition(".")[2].startswith(_QUALITIES)
    }
    return {name: each for name, each in found.items() if each is not None} | {
        "loss": figures.get("logloss", figures.get("loss")) or 0.0
    }


def shuffled(rows: SparseRows, own: Array, numbers: list[int], order: Indices) -> SparseRows:
    """Return the rows with these features and numbers of row i moved to row `order[i]`."""
    owners = np.repeat(np.arange(len(rows)), np.diff(rows.offsets))
    owners[own] = order[owners[own]]
    moved, offsets = owners.argsort(kind="stable"), np.append(0, np.bincount(owners, minlength=len(rows)).cumsum())
    fields, values = None if rows.fields is None else rows.fields[moved], rows.numbers
    if values is not None and numbers:
        values = values.copy()
        values[order[:, None], numbers] = values[:, numbers]
    return replace(rows, offsets=offsets, ids=rows.ids[moved], values=rows.values[moved], fields=fields, numbers=values)
