"""Scoring with a linear model, and naming its weights. An id is a hash, so its name is found in rows that have it."""

import re
from collections.abc import Iterator
from itertools import combinations
from typing import Any

import numpy as np

from paceline.data import cells
from paceline.data.columns import Columns
from paceline.data.normalising import ITEM_MARK
from paceline.data.reading import columns_of
from paceline.data.samples import sample_columns
from paceline.data.sparse import SparseRows, in_buckets
from paceline.data.targets import REGRESSION
from paceline.kernels.keyed import draw, key_for, mix
from paceline.models.linear.model import INTERCEPT, TABLE, LinearModel
from paceline.models.rows.importance import LabelledSample
from paceline.models.rows.scorer import RowScorer
from paceline.ps.ledger import Slice

_MOST_PLACES = 400  # of a time's part


class LinearScorer(RowScorer):
    model: LinearModel

    def named_weights(self, sample: LabelledSample, top: int) -> dict[str, Any]:
        """For each output, the largest weights among these rows' features. A regression's are in its label's units."""
        batch, store = self.model.batch_of(sample.rows), self.store()
        store.request(Slice(self.step, 0, 0, 0), batch.ids)
        weights, ids = store.receive().rows[TABLE], batch.ids[TABLE]
        holders, owners = np.bincount(batch.places, minlength=len(ids)), np.empty(len(ids), np.int64)
        owners[batch.places] = np.repeat(np.arange(len(batch)), np.diff(batch.offsets))
        outputs = [
            (each, f"{each.label}={name}" if name else each.label)
            for each in self.model.targets
            for name in each.classes or [""]
        ]
        found = {}
        for (target, output), own, intercept in zip(outputs, weights.T, self.dense[INTERCEPT].tolist(), strict=True):
            scale, centre = (target.spread, target.centre) if target.task == REGRESSION else (1.0, 0.0)
            found[output] = [{"feature": "(intercept)", "weight": centre + scale * intercept, "rows": len(batch)}]
            for at in (at for at in np.argsort(-np.abs(own), kind="stable")[:top] if own[at]):
                name = self._name(sample, int(owners[at]), int(ids[at]))
                found[output].append({"feature": name, "weight": scale * float(own[at]), "rows": int(holders[at])})
        return {"weights": found}

    def _name(self, sample: LabelledSample, row: int, wanted: int) -> str:
        rows, columns = sample.rows, columns_of(self.features)
        own = slice(rows.offsets[row], rows.offsets[row + 1])
        if columns is not None:
            names = _table_names(columns, sample, row, own)
        elif self.model.settings.format == "vw":
            names = [*_wabbit_names(sample.lines.record(row).decode(errors="replace"))]
        else:
            names = [*map(str, rows.ids[own].tolist())]
        ids = in_buckets(rows.ids[own], rows.values[own])[0] if self.model.settings.bucket_values else rows.ids[own]
        names = [
            f"{name} near {value:g}" if one != other else name
            for name, one, other, value in zip(names, ids, rows.ids[own], rows.values[own], strict=False)
        ]
        named = [*zip(ids.tolist(), names, strict=False)]
        for name in (name for own_id, name in named if own_id == wanted):
            return name
        mixed = [(int(draw(np.uint64(own_id), 0)), name) for own_id, name in named]
        for cross in (each for size in (2, 3) for each in combinations(mixed, size)):
            if mix(np.uint64(sum(own_id for own_id, _ in cross) % 2**64)) == wanted:
                return " & ".join(name for _, name in cross)
        return f"id {wanted}"


def _wabbit_names(line: str) -> Iterator[str]:
    for section in line.split("|")[1:]:
        namespace, *words = re.split(r"[ \t]+", section.rstrip())
        for word in words:
            name, _, value = word.partition(":")
            yield f"{namespace.partition(':')[0]}^{word if value[:1].isalpha() else name}".removeprefix("^")


def _table_names(columns: Columns, sample: LabelledSample, row: int, own: slice) -> list[str]:
    rows, fields = sample.rows, columns.field_names(buckets=True)
    assert rows.fields is not None
    texts = sample_columns(sample.records, sample.lines.take(slice(row, row + 1)), columns.features)
    return [
        _table_name(columns, fields[field], texts[fields[field][0]].cells[0], own_id, rows, row)
        for own_id, field in zip(rows.ids[own].tolist(), rows.fields[own].tolist(), strict=True)
    ]


def _table_name(
    columns: Columns, field: tuple[str, int | str], cell: str, wanted: int, rows: SparseRows, row: int
) -> str:
    (name, part), key = field, columns.key_of(field[0])
    if name in columns.categories:
        return f"{name}={cell}"
    if name in columns.lists:
        marks = f"[{re.escape(columns.lists[name])}{ITEM_MARK}{', ' * cell.startswith('[')}]"
        items = [each.strip(" []{}'\"") for each in re.split(marks, cell)]
        items += [each.rpartition(":")[0].strip("'\" ") for each in items if name in columns.weighted]
        for item, rule in ((item, rule) for item in items for rule in (cells.VERBATIM, cells.USUAL)):
            if cells.item(text := cells.as_bytes(item), 0, len(text), np.uint64(key), rule)[0] == wanted:
                return f"{name}={item}"
        return f"{name}: an item of {cell.replace(ITEM_MARK, '|'):.60}"
    if isinstance(part, str):
        place = next((at for at in range(_MOST_PLACES) if draw(key_for("time", key, part), at) == wanted), "?")
        return f"{name}: {part} {place}"
    assert rows.numbers is not None
    value, shown = (
        rows.numbers[row, columns.number_names().index((name, part))],
        f"{name}[{part}]" if name in columns.vectors else name,
    )
    if np.isnan(value):
        return f"{shown}="
    if columns.edges is None:
        return f"{shown} near {value:g}"
    edges = columns.edges_by_number()[name, part]
    at = int(np.searchsorted(edges, value, "right"))
    return "".join([f"{edges[at - 1]:g} <= " if at else "", shown, f" < {edges[at]:g}" if at < len(edges) else ""])
