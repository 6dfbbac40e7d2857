"""Which column holds the label, and which of its values is the positive one."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from functools import lru_cache

from paceline.data.dialect import LABEL_NAMES, Row, column_key, is_unnamed
from paceline.data.number_format import is_blank
from paceline.errors import InputError

_YES, _NO = ("1", "+1", "true", "yes", "y", "t"), ("0", "-1", "false", "no", "n", "f")
_POSITIVE_WORDS = ("positive", "pos", "click", "clicked", "converted", "fraud", "spam", "churn", "churned")


class UnclearLabels(InputError):
    """Nothing shows which of the label's values is the positive one."""

    options: Sequence[str] = ("--positive", "VALUE")  # Those that are likeliest to settle it.


@dataclass(frozen=True)
class Labels:
    """Values as `label_key` gives them. Any other is a bad row's, unless all others are negative."""

    positives: Sequence[str] = _YES
    negatives: Sequence[str] = _NO
    others_negative: bool = False

    def __str__(self) -> str:
        return "a label" if self.others_negative else f"{self.negatives[0]} or {self.positives[0]}"


@lru_cache(1024)
def label_key(cell: str) -> str:
    """So that 1.0e+00 is 1, and neither ASCII case nor the full stop that some exports leave makes another class."""
    return re.sub(r"(?<=.)(\.0*([eE]\+00)?|[eE]\+00)$", "", cell.strip()).encode().lower().decode()


def named_like_label(names: Sequence[str]) -> str | None:
    by_key = {column_key(name): name for name in names}
    return next((by_key[key] for key in LABEL_NAMES if key in by_key), None)


def two_valued(names: Sequence[str], rows: list[Row], among: Container[str] | None = None) -> list[str]:
    whole = [row for row in rows if len(row) >= len(names)]
    cells = {name: {row[place] for row in whole} for place, name in enumerate(names) if among is None or name in among}
    return [name for name, values in cells.items() if len({*map(label_key, values)} - {""}) == 2]


def guess_label(names: Sequence[str], rows: list[Row]) -> str | None:
    """Without a telling name, take the first or the last column, if just one of them has two values."""
    named = [name for name in names if not is_unnamed(name)]
    ends = two_valued(names, rows, named[:1] + named[-1:])
    return named_like_label(names) or (ends[0] if len(ends) == 1 else None)


def rival_labels(label: str, names: Sequence[str], rows: list[Row]) -> list[str]:
    """Return the other columns that could as well be the label that was guessed."""
    is_named = column_key(label) in LABEL_NAMES
    others = {name for name in names if name != label and not is_unnamed(name)}
    others = {name for name in others if column_key(name) in LABEL_NAMES or not is_named}
    return two_valued(names, rows, others) if column_key(label) != "label" else []


def describe_labels(column: str, cells: Sequence[str], positive: str | None, verbatim: bool = False) -> Labels:
    """With `verbatim`, words such as None are values."""
    counts: Counter[str] = Counter()
    for cell, count in Counter(cells).items():
        counts[label_key(cell)] += count * bool(cell if verbatim else not is_blank(cell))
    values = [value for value, count in counts.most_common() if count]
    shown = ", ".join(f"{value!r:.40}" for value in values[:8]) + ", ..." * (len(values) > 8)
    if positive is not None:
        key = label_key(positive)
        for ours, theirs in ((_YES, _NO), (_NO, _YES)):
            if key in ours and set(values) <= {*_YES, *_NO}:
                return Labels(ours, theirs)
        if key not in values and len(values) > 1:
            raise InputError(f"--positive is {positive!r}, but the labels in {column} are {shown}. Name one of those.")
        others = [value for value in values if value != key]
        return Labels([key], others if len(others) == 1 else [], len(others) != 1)
    usual = sum(counts[value] for value in {*_YES, *_NO})
    if usual >= 0.9 * counts.total() and (usual == counts.total() or {*values[:2]} <= {*_YES, *_NO}):
        return Labels()  # The rest are bad rows.
    if sum(counts[value] for value in values[:2]) >= 0.99 * counts.total() and len(values) > 1:
        for one, other in (values[:2], values[1::-1]):
            if _opposes(one, other):
                return Labels([one], [other])
    raise UnclearLabels(
        f"The label {column} has the values {shown}, and it is not clear which is the positive one. Name it with "
        "--positive, or name another column with --label."
    )


def _opposes(positive: str, negative: str) -> bool:
    denied = re.fullmatch(r"(?:no|not|non|un)[ _-]?(.+)", negative)
    if denied and denied[1] == positive:
        return True
    return (positive[0], negative[0]) == (">", "<") or (positive in _POSITIVE_WORDS and negative not in _POSITIVE_WORDS)
