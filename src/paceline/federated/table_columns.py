"""Reading a site's table as numbers. Each site reads alone, so no rule here may depend on another site's values."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.cells import USUAL
from paceline.data.column_kinds import LIST_MARKS, holds_vectors, is_id
from paceline.data.columns import named_kinds
from paceline.data.headers import resolved_name
from paceline.data.labels import label_key, named_like_label
from paceline.data.sparse import LARGEST_WEIGHT
from paceline.data.tables import LoadedTable, as_numbers, is_blank, read_text
from paceline.data.typed_cells import add_text_items
from paceline.errors import InputError
from paceline.federated.privacy import public_columns
from paceline.federated.settings import FederatedSettings

BUCKETS = 32  # Categories are hashed into buckets, so that no site has to list its values.

_SEED = 4  # The first seed that has no collision among digits, first letters, the sexes, or yes and no.
_LARGEST, _GLANCE_CELLS = 1e30, 200
_KINDS = {"numbers": "number", "categories": "category", "lists": "category"}


def read_columns(path: Path, settings: FederatedSettings, spool: Path, known: dict[str, Any] | None) -> dict[str, Any]:
    """Return the fields of `ClientRows`. With `known`, a trained model's features, only its inputs are required."""
    table = read_text(path, spool, settings)
    names = list(table.text)
    optional = (
        ("ignore",) if known is None else ("ignore", "numbers", "categories", "lists", "label", "weight", "group")
    )
    chosen = named_kinds(settings, names, str(path), optional)
    label = known["label"] if known else next((name for name in chosen if chosen[name] == "label"), None)
    label = label or named_like_label(names) or names[-1]
    columns, inputs = {}, []
    for name in names:
        if name != label and (name in known["columns"] if known else chosen.get(name) in (None, *_KINDS)):
            kind = known["columns"][name] if known else _KINDS.get(chosen.get(name, ""))
            separators = settings.list_separator or (LIST_MARKS.strip() if chosen.get(name) == "lists" else "|")
            columns[name], cells = _column(table, name, kind, separators)
            inputs.append(cells)
    if not columns:
        raise InputError(f"{path} has no column beside its label. Add features.")
    found = {"inputs": np.stack(inputs, axis=1), "columns": columns, "source": str(path), "label": label}
    if (group := resolved_name(settings.group or "", names)) in names:
        found["groups"] = np.array(table.text[group].to_pylist(), str)
    if (weight := resolved_name(settings.weight or "", names)) in names:
        found["weights"] = _weights(table, weight)
    if (labels := _labels(table, label, needed=known is None)) is not None and known is None:
        if settings.epsilon is not None:
            public_columns.check_header(table, columns, label, labels, settings)
        public_columns.check_labels(table, label, labels, settings)
    return found | {"labels": labels}


def _weights(table: LoadedTable, name: str) -> Array:
    weights = as_numbers(table.text[name])[0]
    for row in np.flatnonzero(~((weights >= 0) & (weights <= LARGEST_WEIGHT)))[:1].tolist():
        cell = table.text[name][row].as_py()
        raise InputError(f"{table.place(row)}: {name} is {cell!r:.60}, but a weight is from 0 to {LARGEST_WEIGHT:g}.")
    return weights.astype(np.float32)


def _labels(table: LoadedTable, label: str, needed: bool) -> Array | None:
    if label not in table.text:
        return None
    if len(blank := np.flatnonzero(np.asarray(is_blank(table.text[label])))):
        if needed:
            raise InputError(f"{table.place(blank[0])}: the label {label!r} is missing. Fill it in, or remove the row.")
        return None
    return np.array([*map(label_key, table.text[label].to_pylist())], str)


def _column(table: LoadedTable, name: str, kind: str | None, separators: str) -> tuple[str, Array]:
    cells = table.text[name]
    (numbers, wrong), filled = as_numbers(cells), ~np.asarray(is_blank(cells))
    if kind is None and filled.any():
        if holds_vectors(Counter(cells.filter(filled)[:_GLANCE_CELLS].to_pylist())):
            raise InputError(
                f"{table.file.name}: {name} holds vectors, which a federated job cannot read. Give each of their "
                f"numbers a column, or add --ignore {name}."
            )
        is_text = 2 * np.count_nonzero(~np.isnan(numbers)) < filled.sum()
        kind = "category" if is_text or is_id(name, cells.filter(filled).unique().to_pylist()) else "number"
    if kind == "category":
        masks = {cell: _buckets(cell, separators) for cell in cells.unique().to_pylist()}
        return kind, np.where(filled, [*map(masks.__getitem__, cells.to_pylist())], np.nan)
    for row in [wrong] if wrong is not None else np.flatnonzero(np.abs(numbers) > _LARGEST)[:1].tolist():
        raise InputError(
            f"{table.place(row)}: {name} is {cells[row].as_py()!r:.60}, among numbers. Mend it, or leave it blank."
        )
    return kind or "empty", numbers


def _buckets(cell: str, separators: str) -> int:
    """Return the cell's buckets as a bit mask.

    The list separator is found per cell. One inferred from a column could differ between sites, or leak a row.
    """
    text, separator = (
        np.frombuffer(bytearray(cell.encode()), np.uint8),
        next((each for each in separators if each in cell), "|"),
    )
    ids = np.empty(len(text) + 1, np.uint64)
    terms = ids, np.empty(len(ids), np.float32), np.empty(len(ids), np.int32)
    count = add_text_items(text, 0, len(text), ord(separator), (_SEED, USUAL, 0.0), terms, 0)
    return sum({1 << each % BUCKETS for each in ids[:count].tolist()})
