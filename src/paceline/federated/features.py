"""A model's features as the sites' descriptions settle them. `survey` later adds the columns' statistics."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.data.dialect import column_key
from paceline.data.headers import listed
from paceline.data.tables import read_table
from paceline.errors import InputError
from paceline.federated.column_statistics import hashed_categories
from paceline.federated.column_types import Descriptions, check_same_study, class_mismatch, merged_types, sorted_classes
from paceline.federated.encoding import number_names
from paceline.federated.rows import MOST_CLASSES
from paceline.federated.settings import FederatedSettings

_MANY_CLASSES = 20


def features_of(described: Descriptions, settings: FederatedSettings, spool: Path) -> dict[str, Any]:
    """The order of the sites does not matter."""
    described = dict(sorted(described.items()))
    check_same_study(described)
    every = [info for info in described.values() if info["rows"]]
    types = dict(sorted(merged_types((name, info["columns"]) for name, info in described.items()).items()))
    columns = {name: each for name, each in types.items() if each != "ignored"}
    if types and not columns:
        raise InputError(f"The only columns beside the label are {listed([*types])}, which name rows. Add features.")
    features = {
        "columns": columns,
        "shape": [len(columns)] if columns else every[0]["shape"],
        "classes": _classes(every, settings),
        "label": every[0]["label"],
        "ignored": [name for name in types if name not in columns],
        "verbatim": sorted({name for info in every for name in info.get("verbatim", ())} & columns.keys()),
    }
    features["categories"] = hashed_categories(features, settings)
    return features | {"scaling": _given_scaling(features, settings, spool)}


def as_reference(features: dict[str, Any]) -> dict[str, Any]:
    """Return a model's features in the form of a site's description."""
    return features | {"columns": dict.fromkeys(features.get("ignored", ()), "ignored") | features["columns"]}


def clients_of(described: Descriptions) -> dict[str, Any]:
    """Return the features that tell of the clients. `sharing` lists those that give figures on each split."""
    every = list(described.values())
    sharing = {
        split: [client for client, info in enumerate(every) if split in info.get("shares", ())]
        for split in ("valid", "test")
    }
    counts = {name: [info[name] for info in every] for name in ("rows", "units")}
    return {"names": list(described), **counts, "sharing": {split: own for split, own in sharing.items() if own}}


def doubts(described: Descriptions, features: dict[str, Any], are_sites: bool) -> Iterator[str]:
    """Yield warnings. Unless the clients `are_sites`, they are shares of one table, and may differ by chance."""
    if are_sites and (mismatch := class_mismatch(described)):
        yield f"{mismatch}. If they mean the same classes, write them in the same way."
    for name, info in described.items() if are_sites else ():
        if lacking := [each for each in features.get("columns", ()) if each not in info["columns"]]:
            yield f"{name} lacks the column{'s' * (len(lacking) > 1)} {listed(lacking)}. Its rows are blank there."
    classes = features.get("classes", ())
    if features.get("columns") and len(classes) > _MANY_CLASSES and all(each[-1:].isdigit() for each in classes):
        yield f"the label has {len(classes):,} numbers as its classes. To predict a number, add --task regression."


def _classes(every: list[Any], settings: FederatedSettings) -> list[str]:
    if settings.task == "regression":
        return []
    classes, most = sorted_classes({name for info in every for name in info["classes"]}), MOST_CLASSES
    if not 2 <= len(classes) <= (2 if settings.task == "binary" else most):
        needs = "--task binary needs 2" if settings.task == "binary" else f"needs from 2 to {most:,}"
        raise InputError(
            f"The label {every[0]['label']!r} has {len(classes):,} different values, but {needs}. Name its column "
            "with --label or, to predict a number, add --task regression."
        )
    return classes


def _given_scaling(features: dict[str, Any], settings: FederatedSettings, spool: Path) -> dict[str, list[float]]:
    """The file must cover every plain number. Whatever else it lacks, such as a time, is learned from the sites."""
    if settings.scaling is None:
        return {}
    table = read_table(Path(settings.scaling), spool, settings, ["column"], numbers=True)
    figures = {name: column.to_pylist() for name, column in table.numbers.items()}
    pairs = [*map(list, zip(figures.get("mean", []), figures.get("deviation", []), strict=False))]
    if len(pairs) != len(table.text["column"]) or not all(None not in pair and pair[1] > 0 for pair in pairs):
        raise InputError(
            f"{settings.scaling} must have the header column,mean,deviation, and on each line a deviation above 0."
        )
    given = dict(zip(map(column_key, table.text["column"].to_pylist()), pairs, strict=True))
    for name, column_type in features["columns"].items():
        if column_type in ("number", "empty") and name not in given:
            raise InputError(f"--scaling has no line for the column {name!r}. Add its mean and deviation.")
    return {name: given[name] for name in number_names(features) if name in given}
