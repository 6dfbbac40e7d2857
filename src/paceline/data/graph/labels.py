"""What the nodes' labels are: classes, sets of classes, or numbers."""

from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array
from paceline.data.column_kinds import list_mark
from paceline.data.graph.nodes import Warn
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.tables import coded
from paceline.data.headers import listed
from paceline.data.number_format import NUMBER, is_blank
from paceline.errors import InputError

_MOST_CLASSES = 10_000
_MANY_CLASSES = 50  # So many whole numbers, each of a few nodes, may well be quantities.
_MARKS = "|;,"


class NodeLabels(NamedTuple):
    numbers: Array  # Each node's class or its place among the `values`, or -1.
    classes: list[str]
    rules: dict[str, Any]  # The `task`, the `mark` between a set's classes, and the label that means `unlabelled`.
    values: Array | None = None  # Each distinct label: a number, or a 0 or 1 for each class.


FIRST_RULES = {"task": "multiclass", "mark": None, "unlabelled": None}  # of the first release


def read_labels(cells: Any, settings: GraphOptions, rules: dict[str, Any] | None, warn: Warn) -> NodeLabels:
    """`rules` are those of a trained model. Without them, they are told from the labels."""
    texts, codes = coded(cells)
    counts = Counter(dict(zip(texts, np.bincount(codes).tolist(), strict=True)))
    counts = Counter({text: count for text, count in counts.items() if not is_blank(text)})
    rules = rules or _rules(counts, settings, warn)
    labels = [text for text in counts if text != rules["unlabelled"]]
    values, numbers = None, {text: number for number, text in enumerate(labels)}
    if rules["task"] == "regression":
        classes, values = list[str](), _quantities(labels)
    elif rules["task"] == "multilabel":
        classes, values = _sets(labels, rules["mark"])
    else:
        classes, numbers = _classes(labels)
    warn_of_capitals(classes, "label", warn)
    return NodeLabels(np.array([numbers.get(text, -1) for text in texts], np.int32)[codes], classes, rules, values)


def warn_of_capitals(names: Collection[str], kind: str, warn: Warn) -> None:
    counts = Counter(map(str.casefold, names))
    if alike := sorted(
        (name for name in names if counts[name.casefold()] > 1), key=lambda name: (name.casefold(), name)
    ):
        warn(
            f"Some {kind}s are written with different capitals, and each spelling is a {kind} of its own: "
            f"{listed([*map(repr, alike)])}. Write them alike if they mean the same."
        )


def _rules(counts: Counter[str], settings: GraphOptions, warn: Warn) -> dict[str, Any]:
    task, unlabelled = settings.task, None if (settings.unlabelled or "").lower() == "none" else settings.unlabelled
    labels = [text for text in counts if text != unlabelled]
    are_numbers = bool(labels) and all(map(NUMBER.fullmatch, labels))
    mark = None if are_numbers else _mark(counts, sure=task == "multilabel")
    if task == "node":
        has_fractions = are_numbers and any(float(text) % 1 for text in labels)
        task = "regression" if has_fractions else "multilabel" if mark else "multiclass"
        if task == "multiclass" and are_numbers and len(labels) > max(_MANY_CLASSES, counts.total() ** 0.5):
            warn(
                f"The labels are {len(labels):,} different whole numbers, and each is taken as a class. If they are "
                "quantities, add --task regression; if they are classes, --task multiclass."
            )
    is_usual_mark = (
        "-1" in counts and {"0", "1"} <= counts.keys() and all(each.isdigit() for each in counts.keys() - {"-1"})
    )
    if settings.unlabelled is None and task == "multiclass" and is_usual_mark:
        unlabelled = "-1"
        warn(f"The label -1 of {counts['-1']:,} nodes is taken as no label. If it is a class, add --unlabelled none.")
    return {"task": task, "mark": (mark or "|") if task == "multilabel" else None, "unlabelled": unlabelled}


def _mark(counts: Counter[str], sure: bool) -> str | None:
    """A bar always parts classes. A comma may also be part of a name."""
    if any("|" in text for text in counts):
        return "|"
    if counts and all(text[0] + text[-1] == "[]" for text in counts):
        return "," if any("," in text for text in counts) else " "
    present = (mark for mark in _MARKS if any(mark in text for text in counts))
    return next((mark for mark in present if sure or mark == ";" or list_mark(counts) == mark), None)


def _quantities(labels: list[str]) -> Array:
    for text in (text for text in labels if not (NUMBER.fullmatch(text) and abs(float(text)) < 1e30)):
        raise InputError(f"The label {text!r:.60} is no number within ±1e30, which regression needs. Mend it.")
    return np.array([*map(float, labels)], np.float32)


def _sets(labels: list[str], mark: str) -> tuple[list[str], Array]:
    items = [text.strip("[]").split("|" if "|" in text else mark) for text in labels]
    items = [[name for item in each if (name := item.strip(" '\""))] for each in items]
    names = {name for each in items for name in each}
    if any("." in name for name in names) and all(map(NUMBER.fullmatch, names)):
        raise InputError("The labels are lists of fractions, and regression predicts one number. Keep one of them.")
    lengths = set(map(len, items))
    if len(lengths) == 1 and names <= {"0", "1"} and any(len(set(each)) < len(each) for each in items):
        return [*map(str, range(*lengths))], (np.array(items) == "1").astype(np.uint8)  # They are masks of classes.
    classes, numbers = _classes(sorted(names))
    values = np.zeros((len(labels), len(classes)), np.uint8)
    for row, each in enumerate(items):
        values[row, [numbers[name] for name in each]] = 1
    return classes, values


def _classes(texts: list[str]) -> tuple[list[str], dict[str, int]]:
    """Number the classes in order of name, or of value where all are numbers."""
    if len(texts) > _MOST_CLASSES:
        raise InputError(
            f"There are {len(texts):,} different labels, but at most {_MOST_CLASSES:,} classes. Group them or, if "
            "they are quantities, add --task regression."
        )
    try:
        keys: list[Any] = list(map(Decimal, texts))  # So that 1 and 1.0 are one class, under its shortest name.
        order = sorted(set(keys))
    except ArithmeticError:
        keys, order = texts, sorted(texts)
    spellings = {
        key: text for text, key in sorted(zip(texts, keys, strict=True), key=lambda pair: (-len(pair[0]), pair[0]))
    }
    numbers = {key: number for number, key in enumerate(order)}
    return [spellings[key] for key in order], {text: numbers[key] for text, key in zip(texts, keys, strict=True)}
