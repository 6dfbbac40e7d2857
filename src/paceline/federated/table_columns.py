"""Reading a site's table. Each site reads alone, so no rule here may depend on another site's values."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.arrays import Array
from paceline.data.columns import named_kinds
from paceline.data.dialect import column_key
from paceline.data.headers import listed, resolved_name
from paceline.data.labels import label_key, named_like_label
from paceline.data.samples import Declared
from paceline.data.sparse import LARGEST_WEIGHT
from paceline.data.tables import RAGGED, LoadedTable, Opens, as_numbers, declared_types, is_blank, read_text
from paceline.errors import BadRow, InputError
from paceline.federated import cells
from paceline.federated.column_types import TEXT_KINDS, kind_of
from paceline.federated.privacy import public_columns
from paceline.federated.settings import FederatedSettings

_TYPES = {"numbers": "number", "categories": "category", "times": "time", "ignore": "ignored"}
_KIND_OPTIONS = ("numbers", "categories", "lists", "weighted", "times")


class ClientTableReader:
    """With `known`, a trained model's features, only its inputs are required, and they keep their types.

    With `allowed`, no other column is read as an input.
    """

    def __init__(
        self,
        path: Path,
        settings: FederatedSettings,
        spool: Path,
        known: dict[str, Any] | None,
        allowed: Collection[str] | None = None,
    ) -> None:
        table = read_text(path, spool, settings, settings.bad_rows == "skip", _opened_structs(settings, known))
        self._header, self._path, self._settings, self._known = tuple(table.text), path, settings, known
        new_names = _new_names(table, settings)
        self._declared = {new_names[name]: each for name, each in declared_types(table, spool).items()}
        self._is_bad = np.asarray(pc.equal(next(iter(table.text.values())), RAGGED))
        text = {new_names[name]: self._with_blanks(each) for name, each in table.text.items()}
        text |= {name: _as_dict(text[name]) for name, each in self._declared.items() if each is Declared.MAP}
        self._table, self._allowed = replace(table, text=text), allowed
        self._old_names = {new: old for old, new in new_names.items()}

    def read(self, needs_labels: bool) -> dict[str, Any]:
        """Return the fields of `ClientRows`."""
        settings, known, names = self._settings, self._known, list(self._table.text)
        lacking = [name for name in map(column_key, settings.lacks) if name not in names]
        optional = ("ignore",) if known is None else ("ignore", *_KIND_OPTIONS, "label", "weight", "group")
        if known is None and settings.label and resolved_name(settings.label, names) not in names:
            raise InputError(
                f"{self._path} has no column {settings.label!r} for --label. Its columns are {listed(names, 40)}. "
                f"If one of them means the same, add --rename ITS_NAME={settings.label}."
            )
        chosen = named_kinds(settings, names + lacking, str(self._path), optional)
        label = known["label"] if known else next((name for name in chosen if chosen[name] == "label"), None)
        candidates = [name for name in names if chosen.get(name) not in ("ignore", "group", "weight")] or names
        label = label or named_like_label(candidates) or candidates[-1]
        read = [
            name
            for name in names
            if name != label
            and (name in known["columns"] if known else chosen.get(name) in (None, *_KIND_OPTIONS))
            and chosen.get(name) != "ignore"
            and (self._allowed is None or name in self._allowed)
        ]
        columns = {name: known["columns"][name] if known else self._type(name, chosen.get(name)) for name in read}
        absent = (name for name in map(column_key, settings.lacks) if name not in (*read, label))
        columns |= {name: "empty" for name in absent if known is None or name in known["columns"]}
        if not columns:
            raise InputError(f"{self._path} has no column beside its label. Add features.")
        filled = {name: self._cells(name, columns[name]) for name in read if columns[name] != "ignored"}
        if known:  # Even a column that was empty in training is read, as numbers.
            columns |= dict.fromkeys([name for name in filled if columns[name] == "empty"], "number")
        by_row = {"labels": self._labels(label, columns) if needs_labels else None}
        if (group := resolved_name(settings.group or "", names)) in names:
            by_row["groups"] = np.array(self._table.text[group].to_pylist(), str)
        if needs_labels and (weight := resolved_name(settings.weight or "", names)) in names:
            by_row["weights"] = self._weights(weight)
        good = ~self._is_bad
        return {name: None if each is None else each[good] for name, each in by_row.items()} | {
            "images": np.empty((np.count_nonzero(good), 0), np.uint8),
            "cells": {name: each[good] for name, each in filled.items() if columns[name] != "empty"},
            "columns": columns,
            "source": str(self._path),
            "label": label,
            "verbatim": tuple(name for name in filled if self._is_verbatim(name, columns[name])),
            "header": self._header,
            "is_skipped": self._is_bad,
        }

    def _with_blanks(self, column: Any) -> Any:
        """Empty the cells of ragged rows, and those that --missing names."""
        if not (missing := self._settings.missing) and not self._is_bad.any():
            return column
        is_same_number = np.isin(as_numbers(column)[0], as_numbers(cells.as_column(missing))[0])
        is_missing = np.asarray(pc.is_in(column, pa.array(missing, column.type))) | is_same_number
        return pc.if_else(is_missing | self._is_bad, "", column)

    def _is_verbatim(self, name: str, column_type: str) -> bool:
        is_declared = self._declared.get(name) is Declared.STRING and not self._settings.category_inputs
        return kind_of(column_type) in TEXT_KINDS and (is_declared or bool(self._settings.missing))

    def _type(self, name: str, option: str | None) -> str:
        column, is_hashed = self._table.text[name], bool(self._settings.category_inputs)
        declared = self._declared.get(name, Declared.NOTHING)
        is_verbatim = declared is Declared.STRING and option is None and not is_hashed
        filled = column.filter(pc.not_equal(column, "") if is_verbatim else pc.invert(is_blank(column)))
        if not len(filled):
            return "category" if option in ("categories", "lists") else "empty"
        if is_hashed:  # A user's model has a fixed count of inputs, so no further type is inferred.
            kind = {"lists": "categories"}.get(option or "", option) or cells.plain_kind(name, filled)
            if kind == "vectors":
                raise InputError(
                    f"{self._path}: {name} holds vectors, for which this model has no inputs. Give each of their "
                    f"numbers a column, add --ignore {name}, or let the job's model take the count of its inputs."
                )
        else:
            kind = option or cells.inferred_kind(name, column, filled, declared)
        if kind in ("lists", "weighted"):
            return f"{kind.removesuffix('s')}:{self._settings.list_separator or cells.separator_of(filled)}"
        length = cells.length_of_vectors(filled) if kind == "vectors" or option == "numbers" else 1
        return f"vector:{max(1, length)}" if kind == "vectors" or length > 1 else _TYPES[kind]

    def _cells(self, name: str, column_type: str) -> Array:
        column, (kind, _, detail) = self._table.text[name], column_type.partition(":")
        if kind in TEXT_KINDS:
            return np.asarray(column.to_numpy(zero_copy_only=False), object)
        if kind == "vector":
            (values, is_bad), among = cells.read_vectors(column, int(detail)), f"vectors of {detail} numbers"
        elif kind == "time":
            (values, is_bad), among = cells.read_times(column), "times such as 2024-01-31 13:45"
        else:
            (values, is_bad), among = cells.read_numbers(column), "numbers"
        self._reject(is_bad, f"{name} is {{cell}}, among {among}.", column)
        return values

    def _weights(self, name: str) -> Array:
        weights = as_numbers(column := self._table.text[name])[0]
        is_bad = ~((weights >= 0) & (weights <= LARGEST_WEIGHT))
        self._reject(is_bad, f"{name} is {{cell}}, but a weight is from 0 to {LARGEST_WEIGHT:g}.", column)
        return np.where(is_bad, 0, weights).astype(np.float32)

    def _labels(self, label: str, columns: dict[str, str]) -> Array | None:
        if (column := self._table.text.get(label)) is None:
            return None
        settings, is_missing = self._settings, np.asarray(is_blank(column))
        if self._known and is_missing.all() and len(column):
            return None
        self._reject(is_missing, f"the label {label!r} is missing.", column)
        labels = np.array([*map(label_key, column.to_pylist())], str)
        if not self._known and settings.epsilon is not None:
            kinds = {self._old_names[name]: each for name, each in columns.items() if name in self._old_names}
            public_columns.check_header(self._table, kinds, self._old_names[label], labels, settings)
        if settings.task == "regression":
            numbers, is_bad = cells.read_numbers(column)
            self._reject(is_bad, f"the label {label!r} is not a number, which --task regression needs.", column)
            return numbers
        if self._known and settings.bad_rows == "skip":
            self._is_bad = self._is_bad | ~np.isin(labels, self._known["classes"])
        elif not self._known and (rule := public_columns.label_rule(settings)):
            is_bad, fault = ~np.isin(labels, rule[0]), f"the label in the column {label!r} {rule[1]}."
            if not settings.classes:  # Skipping would hide that this is the wrong column.
                for row in np.flatnonzero(is_bad & ~self._is_bad)[:1].tolist():
                    raise InputError(f"{self._table.place(row)}: {fault}")
            self._reject(is_bad, fault, column)
        return labels

    def _reject(self, is_bad: Array, fault: str, column: Any) -> None:
        for row in np.flatnonzero(is_bad)[:1].tolist() if self._settings.bad_rows == "error" else ():
            raise BadRow(f"{self._table.place(row)}: {fault.replace('{cell}', f'{column[row].as_py()!r:.60}')}")
        self._is_bad = self._is_bad | is_bad


def renamings(settings: FederatedSettings) -> dict[str, str]:
    return {column_key(old): column_key(new) for old, _, new in (each.partition("=") for each in settings.rename)}


def _opened_structs(settings: FederatedSettings, known: dict[str, Any] | None) -> Opens:
    """A struct stays one column if it stands for a map, or if the model was trained on it whole."""
    if settings.category_inputs or settings.columns:
        return None
    whole, renamed = {*map(column_key, settings.weighted), *(known["columns"] if known else ())}, renamings(settings)
    return lambda key: renamed.get(key, key) not in whole


def is_named(column: str, typed: Collection[str]) -> bool:
    """Return whether the column is among these names. A struct's name stands for all its fields."""
    return any(f"{column}.".startswith(f"{column_key(name)}.") for name in typed)


def _as_dict(maps: Any) -> Any:
    """Rewrite printed lists of pairs as printed dicts, which the parser of weighted items reads."""
    pairs = pc.replace_substring_regex(maps, r"\((.*?), ([^,()]*)\)", r"\1: \2")
    return pc.replace_substring_regex(pairs, r"^\[(.*)\]$", r"{\1}")


def _new_names(table: LoadedTable, settings: FederatedSettings) -> dict[str, str]:
    renamed = renamings(settings)
    names = {name: renamed.get(name, name) for name in table.text}
    for old in [name for name in names if name in renamed and [*names.values()].count(names[name]) > 1][:1]:
        raise InputError(
            f"--rename gives {old!r} the name {names[old]!r}, which another column of {table.file.name} has. "
            "Rename that one too."
        )
    return names
