"""A client's rows, read from tables or IDX images, and the description of them that it sends to the coordinator."""

import glob
import itertools
import math
import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.dialect import column_key
from paceline.data.files import expand, unpacked
from paceline.data.labels import UnclearLabels, describe_labels
from paceline.data.tables import read_table
from paceline.errors import InputError
from paceline.federated.privacy import public_columns
from paceline.federated.settings import FederatedSettings
from paceline.federated.table_columns import BUCKETS, read_columns

_MOST_CLASSES = 1000
_MODEL = "the model"
_BY_ROW = ("inputs", "labels", "groups", "weights")


@dataclass(frozen=True)
class ClientRows:
    """`inputs` holds each image's bytes, or a table's cells. A cell is a number, a bit mask of buckets, or NaN."""

    inputs: Array
    labels: Array | None  # as text
    columns: dict[str, str]  # Each column's kind: number, category or empty. Images have no columns.
    source: str
    groups: Array | None = None
    label: str | None = None
    weights: Floats | None = None

    def __len__(self) -> int:
        return len(self.inputs)

    def take(self, indices: Indices) -> "ClientRows":
        return replace(self, **{name: each[indices] for name in _BY_ROW if (each := getattr(self, name)) is not None})

    def describe(self, settings: FederatedSettings) -> dict[str, Any]:
        """Return the description for the coordinator. Under privacy, it has no statistics of the values."""
        assert self.labels is not None
        info: dict[str, Any] = {
            "rows": len(self),
            "columns": self.columns,
            "shape": list(self.inputs.shape[1:]),
            "label": self.label,
        }
        info["classes"] = public_columns.public_classes(np.unique(self.labels).tolist(), settings)[: _MOST_CLASSES + 1]
        info["units"] = len(self if self.groups is None or settings.privacy_unit != "group" else np.unique(self.groups))
        if self.columns and settings.epsilon is None:
            known = [column[~np.isnan(column)] for column in self.inputs.T]
            moments = (
                [len(each), float(each.mean()), float(each.var())] if len(each) else [0, 0.0, 0.0] for each in known
            )
            info["moments"] = {
                name: each for name, each in zip(self.columns, moments, strict=True) if self.columns[name] == "number"
            }
        return info


def read_files(
    patterns: Sequence[str],
    settings: FederatedSettings,
    spool: Path,
    test: bool = False,
    known: dict[str, Any] | None = None,
) -> list[ClientRows]:
    """Return each file's rows. From a folder of images, read the training set, or the test set if `test`.

    With `known`, a trained model's features, the label may be absent and columns keep the kinds from training.
    """
    files = expand(patterns)
    if images := [file for file in files if re.search(r"images.idx3", Path(file).name)]:
        if settings.group:
            raise InputError("Images have no columns, so --group does not apply. Leave it out.")
        held_out = [file for file in images if re.search(r"t10k|test", Path(file).name)]
        wanted = (held_out if test else [file for file in images if file not in held_out]) or images
        return [_read_images(file, spool) for file in wanted]
    return [ClientRows(**read_columns(Path(file), settings, spool, known)) for file in files]


def has_test_images(patterns: Sequence[str]) -> bool:
    names = [Path(file).name for file in expand(patterns) if re.search(r"images.idx3", Path(file).name)]
    return 0 < sum(bool(re.search(r"t10k|test", name)) for name in names) < len(names)


def concat_rows(pieces: Sequence[ClientRows]) -> ClientRows:
    first, columns = pieces[0], merged_columns([(each.source, each.columns, each.inputs.shape[1:]) for each in pieces])
    inputs = [
        each.inputs[:, [list(each.columns).index(name) for name in columns]] if columns else each.inputs
        for each in pieces
    ]

    def together(name: str) -> Any:
        arrays = inputs if name == "inputs" else [getattr(each, name) for each in pieces]
        return None if any(each is None for each in arrays) else np.concatenate(arrays)

    return replace(first, columns=columns, **{name: together(name) for name in _BY_ROW})


def merged_columns(described: Sequence[tuple[str, dict[str, str], Sequence[int]]]) -> dict[str, str]:
    """Merge the columns of several (name, columns, row shape) by name. Raise if they do not match."""
    first, merged, shape = described[0][0], dict(described[0][1]), list(described[0][2])
    for source, columns, own_shape in described[1:]:
        sides = (merged.keys() - columns.keys(), first, source), (columns.keys() - merged.keys(), source, first)
        if odd := [f"{has} has the column {min(only)!r}, and {lacks} does not" for only, has, lacks in sides if only]:
            remedy = "Add it" if first == _MODEL else "Mend whichever is wrong, or leave it out with --ignore"
            raise InputError(f"{'; '.join(odd)}. {remedy}.")
        if list(own_shape) != shape:
            raise InputError(
                f"A row of {source} has the shape {list(own_shape)}, and one of {first} {shape}. Make them alike."
            )
        for name, kind in columns.items():
            if {kind, merged[name]} == {"number", "category"}:
                raise InputError(
                    f"The column {name!r} holds {_HOLDS[kind]} in {source}, and {_HOLDS[merged[name]]} in "
                    f"{first}. Mend it, or name it in --numbers or --categories."
                )
            merged[name] = merged[name] if kind == "empty" else kind
    return merged


_HOLDS = {"number": "numbers", "category": "text"}


def class_mismatch(described: dict[str, dict[str, Any]]) -> str | None:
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


def features_of(described: dict[str, dict[str, Any]], given: dict[str, list[float]] | None) -> dict[str, Any]:
    """Return the model's features from the sites' descriptions. The order of the sites does not matter."""
    every = [info for _, info in sorted(described.items()) if info["rows"]]
    if not every:
        raise InputError("No client has any rows. Check the files.")
    columns = merged_columns([(name, info["columns"], info["shape"]) for name, info in sorted(described.items())])
    classes = _sorted_classes({name for info in every for name in info["classes"]})
    if not 2 <= len(classes) <= _MOST_CLASSES:
        raise InputError(
            f"The label {every[0]['label']!r} has {len(classes):,} different values, but needs from 2 to "
            f"{_MOST_CLASSES:,}. Name its column with --label."
        )
    numbers, scaling = [name for name in sorted(columns) if columns[name] != "category"], None
    if given is not None:
        for name in [name for name in numbers if name not in given][:1]:
            raise InputError(f"--scaling has no line for the column {name!r}. Add its mean and deviation.")
        scaling = {name: given[name] for name in numbers}
    elif all("moments" in info for info in every):
        scaling = {name: _pooled_moments([info["moments"].get(name, [0, 0, 0]) for info in every]) for name in numbers}
    return {
        "columns": dict(sorted(columns.items())),
        "shape": every[0]["shape"],
        "classes": classes,
        "scaling": scaling,
        "label": every[0]["label"],
    }


def width_of(features: dict[str, Any]) -> int:
    width = sum(BUCKETS if kind == "category" else 1 for kind in features["columns"].values())
    return width or math.prod(features["shape"])


def inputs_of(rows: ClientRows, features: dict[str, Any]) -> Floats:
    """Return the model's inputs. Without scaling, a number x becomes sign(x) log(1 + |x|)."""
    merged_columns(
        [(_MODEL, features["columns"], features["shape"]), (rows.source, rows.columns, rows.inputs.shape[1:])]
    )
    if not rows.columns:
        return rows.inputs.reshape(len(rows), width_of(features)) * np.float32(1 / 255)
    inputs, at, names = np.zeros((len(rows), width_of(features)), np.float32), 0, list(rows.columns)
    for name, kind in features["columns"].items():
        cells = rows.inputs[:, names.index(name)]
        known = np.flatnonzero(~np.isnan(cells))
        if kind == "category":
            inputs[known, at : at + BUCKETS] = cells[known, None].astype(np.int64) >> np.arange(BUCKETS) & 1
        elif features["scaling"] is None:
            inputs[known, at] = np.sign(cells[known]) * np.log1p(np.abs(cells[known]))
        else:
            inputs[known, at] = (cells[known] - features["scaling"][name][0]) / (features["scaling"][name][1] or 1)
        at += BUCKETS if kind == "category" else 1
    return inputs


def classes_of(rows: ClientRows, features: dict[str, Any]) -> Indices:
    if rows.labels is None:
        raise InputError(f"{rows.source} has no labels, in a column {features['label']!r}. Add them, or use predict.")
    names, indices = np.unique(rows.labels, return_inverse=True)
    for name in [name for name in names.tolist() if name not in features["classes"]][:1]:
        raise InputError(
            f"{rows.source} has the label {name!r}, but the model's are {', '.join(features['classes'][:20])}. Mend it."
        )
    return np.array([features["classes"].index(name) for name in names], np.int64)[indices]


def read_scaling(path: str, spool: Path, settings: FederatedSettings) -> dict[str, list[float]]:
    table = read_table(Path(path), spool, settings, ["column"], numbers=True)
    figures = {name: column.to_pylist() for name, column in table.numbers.items()}
    pairs = [*map(list, zip(figures.get("mean", []), figures.get("deviation", []), strict=False))]
    if len(pairs) != len(table.text["column"]) or not all(None not in pair and pair[1] > 0 for pair in pairs):
        raise InputError(f"{path} must have the header column,mean,deviation, and on each line a deviation above 0.")
    return dict(zip(map(column_key, table.text["column"].to_pylist()), pairs, strict=True))


def _pooled_moments(moments: list[list[float]]) -> list[float]:
    count = sum(each[0] for each in moments) or 1
    mean = math.fsum(rows * own for rows, own, _ in moments) / count
    squares = math.fsum(rows * (variance + (own - mean) ** 2) for rows, own, variance in moments)
    return [mean, math.sqrt(squares / count)]


def _sorted_classes(names: set[str]) -> list[str]:
    """Sort the classes. Of two, a clearly positive one comes second, since its probability is predicted."""
    classes = sorted(names, key=_by_value)
    if len(classes) == 2:
        with suppress(UnclearLabels):
            positives = describe_labels("", classes, None).positives
            classes.sort(key=lambda name: name in positives)
    return classes


def _by_value(name: str) -> tuple[float, str]:
    return (float(name) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) else math.inf), name


def _read_images(file: str, spool: Path) -> ClientRows:
    label_file = Path(file).with_name(re.sub(r"images(.)idx3", r"labels\1idx1", Path(file).name))
    bare = re.sub(r"(ubyte)\.\w+$", r"\1", label_file.name)  # Only one of the two files may be compressed.
    if not label_file.exists():
        label_file = min(label_file.parent.glob(f"{glob.escape(bare)}*"), default=label_file)
    images = _read_idx(file, spool, 3)
    labels = _read_idx(str(label_file), spool, 1).astype(str) if label_file.exists() else None
    if labels is not None and len(labels) != len(images):
        raise InputError(f"{label_file} has {len(labels):,} labels for {len(images):,} images. Use the matching file.")
    return ClientRows(images, labels, {}, file, label="label")


def _read_idx(file: str, spool: Path, dimensions: int) -> Array:
    content = Path(unpacked(file, spool)).read_bytes()
    head = 4 + 4 * dimensions
    shape = struct.unpack(f">{dimensions}I", content[4:head].ljust(head - 4))
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != head + math.prod(shape):
        raise InputError(f"{file} is cut off, or is not an IDX file of bytes. Copy it again.")
    return np.frombuffer(content, np.uint8, offset=head).reshape(shape)
