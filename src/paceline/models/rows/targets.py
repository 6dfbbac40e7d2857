"""From a model's targets to its objective, and from its outputs to what `predict` writes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data import reading
from paceline.data.delimited import TableParser
from paceline.data.number_format import is_blank
from paceline.data.records import Records
from paceline.data.samples import sample_columns
from paceline.data.targets import MULTICLASS, REGRESSION, Target, with_classes
from paceline.data.typed_rows import float_text
from paceline.errors import InputError
from paceline.metrics import objectives
from paceline.metrics.heads import Head, Heads
from paceline.models.rows.settings import RowSettings
from paceline.trainer.job_type import Features
from paceline.trainer.plan import BatchPlan, RowDataset

_SCANNED_ROWS = 32_768
_FIGURES = {MULTICLASS: ("logloss", "accuracy", "auc"), REGRESSION: ("loss", "rmse", "mae")}
_BINARY_FIGURES = ("logloss", "auc", "group_auc", "calibration_error")


def objective_of(targets: Sequence[Target], weights: Sequence[float] = ()) -> objectives.Supervised:
    if len(targets) == 1:
        return _own_objective(targets[0])
    pairs = zip(targets, weights or [1.0] * len(targets), strict=False)
    return Heads(tuple(Head(each.label, _own_objective(each), each.outputs, weight) for each, weight in pairs))


def _own_objective(target: Target) -> objectives.Supervised:
    if target.task == REGRESSION:
        return objectives.Regression(target.centre, target.spread)
    return objectives.MULTICLASS if target.task == MULTICLASS else objectives.BINARY


def output_names(targets: Sequence[Target]) -> list[tuple[int, str]]:
    """Return the key of each output's target, and its class."""
    return [(each.key, name) for each in targets for name in each.classes or [""]]


def with_every_class(settings: RowSettings, features: Features, records: Records) -> Features:
    """Read all the labels, since a sample may lack a rare class."""
    targets = reading.targets_of(features)
    if not any(each.task == MULTICLASS for each in targets):
        return features
    plan = BatchPlan(RowDataset(records, 0, records.count), _SCANNED_ROWS)
    columns = reading.columns_of(features)
    for number, target in enumerate(targets):
        for step in range(plan.steps_per_epoch if target.task == MULTICLASS else 0):
            lines, known = plan.read(plan.whole(step)), targets[number]
            if columns is None:
                found = [*map(float_text, np.unique(reading.sparse_labels(settings, records, lines)).tolist())]
            else:
                parse = TableParser(
                    replace(columns.only(()), targets=[known], weight=None), buckets=False, blanks=False
                )
                good = parse(records, lines, need_labels=True, skip_bad=True).positions
                others = lines.take(np.setdiff1d(np.arange(len(lines)), good))
                cells = sample_columns(records, others, [target.label])[target.label].cells if len(others) else []
                words_are_values = target.label in columns.verbatim or columns.missing
                found = [each for each in cells if (each if words_are_values else not is_blank(each))]
                found = [each for each in found if each not in columns.missing]
            targets[number] = replace(known, classes=with_classes(target.label, known.classes, Counter(found)))
    return reading.with_targets(features, targets)


def check_targets(settings: RowSettings, targets: Sequence[Target]) -> None:
    """Refuse the settings that do not suit these targets."""
    for each in (each for each in targets if each.task == MULTICLASS and len(each.classes) < 2):
        raise InputError(f"The label {each.label} has fewer than two classes, so there is nothing to learn.")
    if settings.label_weights and (len(settings.label_weights) != len(targets) or len(targets) == 1):
        raise InputError(
            f"--label-weights has {len(settings.label_weights)} values for {len(targets)} labels. It needs several "
            "labels, and one value for each."
        )
    is_sampled = settings.negative_rate < 1 or (settings.held_out_negative_rate or 1) < 1
    if is_sampled and (len(targets) > 1 or targets[0].task != "binary"):
        raise InputError("--negative-rate applies only to one binary label. Weigh the rows with --weight instead.")
    figures = [*_FIGURES.get(targets[0].task, _BINARY_FIGURES)]
    if len(targets) > 1:
        figures = [
            "loss",
            *(f"{each.label}.{name}" for each in targets for name in _FIGURES.get(each.task, _BINARY_FIGURES)),
        ]
    figures = [each for each in figures if settings.group or not each.endswith("group_auc")]
    if settings.best_by not in (*figures, "logloss"):
        raise InputError(f"--best-by is {settings.best_by!r}, but this model's metrics are {', '.join(figures)}.")


def predicted_columns(
    targets: Sequence[Target], predictions: Floats, positions: Indices, size: int, probabilities: bool = False
) -> dict[str, Array]:
    """Return a column for each label, of `size` rows. One that was skipped has NaN, or None for its class."""
    if len(positions) < size:
        predictions, known = np.full((size, *predictions.shape[1:]), np.nan, np.float32), predictions
        predictions[positions] = known
    if predictions.ndim == 1:
        return {targets[0].label: predictions}
    columns, first = dict[str, Array](), 0
    for target in targets:
        own, first = predictions[:, first : first + target.outputs], first + target.outputs
        columns[target.label] = _classes(target, own) if target.classes else own[:, 0]
        if probabilities:
            columns |= {f"{target.label}={name}": own[:, at] for at, name in enumerate(target.classes)}
    return columns


def _classes(target: Target, chances: Floats) -> Array:
    are_whole = all(
        len(name) < 19 and name == str(int(name)) if name.lstrip("-").isdecimal() else False for name in target.classes
    )
    classes = np.array([*map(int, target.classes)]) if are_whole else np.array(target.classes, object)
    chosen, skipped = classes[chances.argmax(axis=1)], np.isnan(chances[:, 0])
    return np.where(skipped, np.array(None), chosen) if skipped.any() else chosen
