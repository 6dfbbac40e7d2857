"""The types of a site's columns, and how the sites' descriptions of their tables must agree.

A type is a word, with a detail after a colon for some: number, category, list:SEPARATOR, weighted:SEPARATOR,
vector:LENGTH, time, ignored, or empty for a column with no filled cell.
"""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from paceline.data.labels import UnclearLabels, describe_labels
from paceline.errors import InputError

TYPE = re.compile(r"number|category|time|ignored|empty|(list|weighted):.|vector:[1-9][0-9]{0,4}", re.DOTALL)
TEXT_KINDS = ("category", "list", "weighted")  # Where sites differ, a later one wins.

Descriptions = Mapping[str, Mapping[str, Any]]  # What each site has told of its table, by its name.

_HOLDS = {"number": "numbers", "time": "times", "vector": "vectors of {}"}


def kind_of(column_type: str) -> str:
    return column_type.partition(":")[0]


def text_columns(columns: Mapping[str, str]) -> list[str]:
    return [name for name, each in columns.items() if kind_of(each) in TEXT_KINDS]


def merged_types(tables: Iterable[tuple[str, Mapping[str, str]]]) -> dict[str, str]:
    """Return one type for every column that any of these tables has. Raise if two contradict each other."""
    merged: dict[str, tuple[str, str]] = {}
    for source, columns in tables:
        for name, ours in columns.items():
            theirs, other = merged.setdefault(name, (ours, source))
            if ours == theirs or ours == "empty" or theirs == "ignored":
                continue
            kinds = kind_of(ours), kind_of(theirs)
            if ours == "ignored" or theirs == "empty":
                merged[name] = ours, source
            elif {*kinds} <= {*TEXT_KINDS} and ("category" in kinds or ours[-1] == theirs[-1]):
                merged[name] = max((ours, source), merged[name], key=lambda each: TEXT_KINDS.index(kind_of(each[0])))
            else:
                raise InputError(
                    f"The column {name!r} holds {_holds(ours)} in {source}, and {_holds(theirs)} in {other}. Mend it, "
                    "or name it in --numbers, --categories or --lists."
                )
    return {name: each for name, (each, _) in merged.items()}


def _holds(column_type: str) -> str:
    kind, _, detail = column_type.partition(":")
    return _HOLDS.get(kind, "lists with {!r} between their items" if detail else "text").format(detail)


def check_same_study(described: Descriptions, reference: tuple[str, Mapping[str, Any]] | None = None) -> None:
    """Raise unless these tables can train one model. No site may have a column that the `reference` lacks.

    A site may lack up to half of the columns. But if it also has one that no site has beside a lacking one, the two
    are probably one column under two names.
    """
    every = [*([reference] if reference else []), *described.items()]
    first, known = every[0]
    for source, info in every[1:]:
        if info["label"] != known["label"]:
            raise InputError(
                f"The label is {info['label']!r} in {source}, and {known['label']!r} in {first}. Name the right "
                f"column with --label. If they mean the same, add --rename {info['label']}={known['label']}."
            )
        if not (info["columns"] and known["columns"]) and list(info["shape"]) != list(known["shape"]):
            raise InputError(
                f"A row of {source} has the shape {info['shape']}, and one of {first} {known['shape']}. "
                "Make them alike."
            )
    merged = merged_types((source, info["columns"]) for source, info in every)
    used = {name for name, each in merged.items() if each != "ignored"}
    names = {source: used.intersection(info["columns"]) for source, info in every}
    distinct = {frozenset(each) for each in names.values()}
    for source, own in names.items():
        for name in sorted(used - own):
            holder = next(other for other in names if name in names[other])
            fault = f"{holder} has the column {name!r}, and {source} does not"
            if strange := sorted(own.difference(*(each for each in distinct if name in each))):
                raise InputError(
                    f"{fault}; {source} has the column {strange[0]!r}, and {holder} does not. If they are one column, "
                    "give it one name with --rename OLD=NEW. Otherwise leave one out with --ignore, or say with "
                    "--lacks that it is absent."
                )
            if reference and source == first:
                raise InputError(f"{fault}. Leave it out with --ignore, or say with --lacks that it is absent.")
            if 2 * len(own) < len(used):
                raise InputError(f"{fault}, nor most others. Check the file, or name those that it lacks in --lacks.")
    class_mismatch(dict(every))


def class_mismatch(described: Descriptions) -> str | None:
    """Describe two sites that each have a class that the other lacks. Raise if only one's classes are numbers."""
    codings = {tuple(info["classes"]): name for name, info in described.items() if info.get("classes")}
    found = None
    for ours, theirs in itertools.combinations(codings, 2):
        if set(ours) - set(theirs) and set(theirs) - set(ours):
            found = " and ".join(f"{codings[each]} has the labels {', '.join(each[:8])}" for each in (ours, theirs))
            kinds = [{math.isinf(_by_value(name)[0]) for name in each} for each in (ours, theirs)]
            if kinds[0].isdisjoint(kinds[1]):
                raise InputError(f"{found}. Write each class in the same way at every site.")
    return found


def sorted_classes(names: set[str]) -> list[str]:
    """Sort the classes. Of two, a clearly positive one comes second, since its probability is predicted."""
    classes = sorted(names, key=_by_value)
    if len(classes) == 2:
        with suppress(UnclearLabels):
            positives = describe_labels("", classes, None).positives
            classes.sort(key=lambda name: name in positives)
    return classes


def _by_value(name: str) -> tuple[float, str]:
    return (float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else math.inf), name
