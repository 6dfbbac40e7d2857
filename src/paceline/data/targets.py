"""What a model predicts of each label: a chance, a class or a number.

A model of one label with two values has no targets, and `Columns.labels` describes that label.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.column_kinds import as_numbers
from paceline.data.dialect import in_natural_order
from paceline.data.labels import Labels, UnclearLabels, describe_labels, label_key
from paceline.data.number_format import is_blank
from paceline.errors import InputError

BINARY, SOFT, MULTICLASS, REGRESSION = "binary", "soft", "multiclass", "regression"
MOST_CLASSES = 1000
LARGEST_LABEL = 1e18  # float32 must hold its square.


@dataclass(frozen=True)
class Target:
    label: str
    task: str
    key: int = 0  # Names its own tensors, whichever labels come and go under --from.
    classes: Sequence[str] = ()  # As the rows write them. A row's label is its place among these.
    labels: Labels | None = None  # Of a binary label in a table.
    centre: float = 0.0
    spread: float = 1.0

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Target":
        return replace(cls(**stored), labels=stored["labels"] and Labels(**stored["labels"]))

    @property
    def outputs(self) -> int:
        return len(self.classes) or 1

    @property
    def bounds(self) -> tuple[float, float]:
        """Those of a label that is a number. Any other has an empty range."""
        return {SOFT: (0.0, 1.0), REGRESSION: (-LARGEST_LABEL, LARGEST_LABEL)}.get(self.task, (math.inf, -math.inf))

    def expected(self) -> str:
        """Return what its cells must hold, for a message."""
        if self.task == MULTICLASS:
            return f"one of the model's {len(self.classes):,} classes"
        numbers = {SOFT: "a number from 0 to 1", REGRESSION: f"a number within ±{LARGEST_LABEL:g}"}
        return numbers.get(self.task, str(self.labels))

    def __str__(self) -> str:
        if self.labels is not None:
            return f"{self.label}, positive {self.labels.positives[0]}"
        return f"{self.label}, {f'{len(self.classes):,} classes' if self.classes else self.task}"


def tasks_for(task: str, labels: Sequence[str]) -> list[str]:
    """One task may stand for all the labels."""
    tasks = task.split(",")
    if len(tasks) not in (1, len(labels)):
        raise InputError(
            f"--task names {len(tasks)} tasks for the labels {', '.join(labels)}. Give one for each, or one for all."
        )
    return tasks * len(labels) if len(tasks) == 1 else tasks


def are_soft(numbers: Array) -> bool:
    """Whether labels are chances. NaN stands for a cell that is no number."""
    is_between = (numbers > 0) & (numbers < 1)
    return bool(is_between.sum() > len(numbers) / 100 and ((numbers >= 0) & (numbers <= 1)).mean() >= 0.99)


def describe_target(label: str, task: str, cells: Sequence[str], positive: str | None, verbatim: bool) -> Target:
    """With `verbatim`, words such as None are values."""
    filled = [cell for cell in cells if (cell if verbatim else not is_blank(cell))]
    if task == MULTICLASS:
        return Target(label, task, classes=with_classes(label, (), Counter(filled)))
    if task == BINARY and (positive is not None or not are_soft(as_numbers(filled))):
        try:
            return Target(label, task, labels=describe_labels(label, cells, positive, verbatim))
        except UnclearLabels as error:
            others = " For a number, add --task regression, and for several classes, --task multiclass."
            unclear = UnclearLabels(f"{error}{others * (len(set(filled)) > 2)}")
            if len(set(filled)) > 2:
                unclear.options = ("--task", MULTICLASS if np.isnan(as_numbers(filled)).mean() > 0.5 else REGRESSION)
            raise unclear from None
    numbers = as_numbers([cell for cell in filled if not is_blank(cell)])
    if 2 * np.isnan(numbers).sum() > len(numbers):
        word = next(cell for cell in filled if not is_blank(cell) and np.isnan(as_numbers([cell])[0]))
        raise InputError(
            f"The label {label} holds {word!r:.40}, but --task {task} needs numbers. For classes, give multiclass."
        )
    return fitted(Target(label, REGRESSION if task == REGRESSION else SOFT), numbers)


def fitted(target: Target, numbers: Array) -> Target:
    """Centre and scale a number by a sample of it."""
    if target.task != REGRESSION:
        return target
    if not len(known := numbers[np.abs(numbers) <= LARGEST_LABEL].astype(np.float64)):
        raise InputError(f"No sampled row has a number for the label {target.label}. Fill it in, or leave it out.")
    return Target(target.label, REGRESSION, centre=float(known.mean()), spread=float(known.std()) or 1.0)


def with_classes(label: str, known: Sequence[str], found: Counter[str]) -> list[str]:
    """Return the known classes and those found, in order. Of spellings that differ in case, the commonest is kept."""
    names: dict[str, str] = {}
    for name in [*known, *(cell.strip() for cell, _ in found.most_common())]:
        names.setdefault(key := label_key(name), key if key.lstrip("-").isdecimal() else name)
    if len(names) > MOST_CLASSES:
        raise InputError(
            f"The label {label} has more than {MOST_CLASSES:,} classes. If it is a number, give --task regression. "
            "To choose among many items, train retrieval."
        )
    numbers = as_numbers(every := [*names.values()])
    return in_natural_order(every) if np.isnan(numbers).any() else [every[at] for at in numbers.argsort()]
