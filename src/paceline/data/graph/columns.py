"""A node table's columns as features. The click model's readers tell their kinds, and parse them.

A node's features are its scaled numbers, then a flag for each number that may be blank, and then a value for each
category and each item of a list that recurs in the table.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from paceline.arrays import Array
from paceline.data import reading
from paceline.data.columns import Columns, named_kinds
from paceline.data.dialect import column_key
from paceline.data.drift import habits
from paceline.data.formats import FormatSniffer
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.nodes import NodeList, Warn, holds_splits
from paceline.data.graph.options import OF_NODE_COLUMNS, OF_TEXT, GraphOptions
from paceline.data.graph.scaling import fit_scaling, scaled
from paceline.data.headers import listed
from paceline.data.lines import Lines
from paceline.data.options import ReadOptions
from paceline.data.records import BLOCK_ROWS, Records, index_records
from paceline.data.sparse import SparseRows
from paceline.errors import BadRow, InputError

_MOST_VALUES = 20_000  # Each is a column of the first layer's weights, which every step updates.
_COUNTED_BLOCKS = 512


class ColumnEncoder:
    """`fit` is `NodeColumns.fit`, which is stored with the model."""

    def __init__(self, fit: dict[str, Any], settings: GraphOptions) -> None:
        self._fit, self.options = fit, _table_options(settings)
        self._parse = reading.parser_for(self.options, fit["reading"], buckets=False)
        self._values = np.array(fit["values"], np.uint64)
        self.width = len(fit["centres"]) + len(fit["flagged"]) + len(self._values)

    def parse(self, records: Records, lines: Lines) -> SparseRows:
        try:
            return self._parse(records, lines, need_labels=False, skip_bad=False)
        except BadRow as error:
            raise InputError(f"{error.fault} Mend the row.") from None

    def encode(self, records: Records, lines: Lines) -> tuple[Matrix, Array]:
        """Return the rows' features, and which rows have only blanks."""
        rows, fit = self.parse(records, lines), self._fit
        assert rows.numbers is not None
        known = ~np.isnan(rows.numbers)
        numbers = np.hstack([scaled(rows.numbers, fit["centres"], fit["spreads"]), known[:, fit["flagged"]]])
        is_blank = ~known.any(axis=1) & (np.diff(rows.offsets) == 0)
        if not len(self._values):
            return numbers, is_blank
        places = self._values.searchsorted(rows.ids).clip(max=len(self._values) - 1)
        values = rows.values * (self._values[places] == rows.ids)
        hot = sparse.csr_array((values, places, rows.offsets), (len(rows), len(self._values)))
        return sparse.hstack([sparse.csr_array(numbers), hot], "csr"), is_blank


class NodeColumns:
    """The feature columns of one table. `fit` is None if it has none."""

    def __init__(
        self, nodes: NodeList, spool: Path, settings: GraphOptions, fit: dict[str, Any] | None, warn: Warn
    ) -> None:
        """Without a trained model's `fit`, the columns are told from the table."""
        assert nodes.table is not None
        names, roles = nodes.table.columns, nodes.roles
        options = _table_options(settings)
        if fit is None:
            ignored = named_kinds(options, [*names.values()], nodes.table.name)
            wanted = [name for key, name in names.items() if key not in roles and ignored.get(name) != "ignore"]
        else:
            features = Columns.from_stored(fit["reading"]["columns"]).features
            wanted = [name for key, name in names.items() if key in {column_key(each) for each in _tops(features)}]
        self.fit = fit
        if fit is None and not wanted:
            return
        # The ids are read too, so that a row of blanks is still a row.
        unused = tuple(name for key, name in names.items() if name not in wanted and key != roles[0])
        options = replace(options, ignore=(*unused, *(options.ignore if fit is None else ())))
        sniff = FormatSniffer(replace(options, label=names[roles[0]]))
        self._records = records = index_records([*map(str, nodes.table.paths)], sniff, spool)
        if records.count != len(nodes.ids):
            raise InputError(f"{nodes.table.name} has a row with features and no id. Give it one, or remove it.")
        blocks = len(records.block_offsets) - 1
        sample = records.load(np.unique(np.linspace(0, blocks - 1, reading.SAMPLE_BLOCKS).astype(np.int64)))
        if fit is None:
            self.fit = fit = self._fitted(options, names[roles[0]], sample, settings, warn)
            is_unsplit = nodes.labels is not None and nodes.splits is None
            for name in Columns.from_stored(fit["reading"]["columns"]).categories if fit and is_unsplit else ():
                if column_key(name) in names and holds_splits(nodes.table, column_key(name)):
                    warn(f"{name} seems to hold the splits, but is read as a feature. Add --split-column {name!r}.")
        else:
            for text in reading.strange_columns(fit["reading"], records, sample):
                warn(text)
        if fit is not None:
            self._encoder = ColumnEncoder(fit, settings)
            self.width = self._encoder.width

    def rows(self, span: slice) -> tuple[Matrix, Array]:
        """Return `ColumnEncoder.encode` of these nodes."""
        first = span.start // BLOCK_ROWS
        lines = self._records.load(np.arange(first, -(-span.stop // BLOCK_ROWS)))
        return self._encoder.encode(self._records, lines.take(np.arange(span.start, span.stop) - first * BLOCK_ROWS))

    def _fitted(
        self, options: ReadOptions, ids: str, sample: Lines, settings: GraphOptions, warn: Warn
    ) -> dict[str, Any] | None:
        # A table of rows must have a feature, and one of nodes need not. So the ids stand in for one, at first.
        options = replace(options, categories=(*options.categories, ids))
        described = reading.describe(options, self._records, sample, lambda text: warn(text.removeprefix("Warning: ")))
        columns = Columns.from_stored(described["columns"])
        columns = replace(columns, categories=[name for name in columns.categories if name != ids], ignored=[])
        if not columns.features:
            return None
        thinned = sample.take(slice(None, None, 1 + len(sample) // 2000))
        described |= {"columns": columns.stored(), "habits": habits(columns, self._records, thinned)}
        fit: dict[str, Any] = {"reading": described, "centres": [], "flagged": [], "values": []}
        encoder = ColumnEncoder(fit, settings)
        numbers = encoder.parse(self._records, sample).numbers
        assert numbers is not None
        blanks = np.isnan(numbers)
        # A vector is blank as a whole, so one flag serves all of its numbers.
        flagged: Any = np.unique(np.packbits(blanks, axis=0), return_index=True, axis=1)[1] if blanks.any() else []
        fit |= fit_scaling(numbers) | {"flagged": [int(each) for each in sorted(flagged) if blanks[:, each].any()]}
        if columns.hashed or columns.times:
            fit["values"] = _recurring(self._parsed(encoder), columns.hashed, warn)
        return fit if fit["centres"] or fit["values"] else None

    def _parsed(self, encoder: ColumnEncoder) -> Iterator[SparseRows]:
        blocks = np.arange(len(self._records.block_offsets) - 1)
        for first in range(0, len(blocks), _COUNTED_BLOCKS):
            yield encoder.parse(self._records, self._records.load(blocks[first : first + _COUNTED_BLOCKS]))


def _table_options(settings: GraphOptions) -> ReadOptions:
    return ReadOptions(format="table", **{name: getattr(settings, name) for name in (*OF_TEXT, *OF_NODE_COLUMNS)})


def _tops(features: list[str]) -> set[str]:
    """A struct's fields are read through the struct."""
    return {*features, *(name.partition(".")[0] for name in features)}


def _recurring(pieces: Iterator[SparseRows], names: list[str], warn: Warn) -> list[int]:
    """Return the ids of the commonest values that more than one node has, in rising order."""
    found = []
    for rows in pieces:
        assert rows.fields is not None
        ids, firsts, counts = np.unique(rows.ids, return_index=True, return_counts=True)
        found.append((ids, rows.fields[firsts], counts))
    every, fields, counts = map(np.concatenate, zip(*found, strict=True))
    ids, firsts, which = np.unique(every, return_index=True, return_inverse=True)
    fields, totals = fields[firsts], np.bincount(which, counts)
    order = np.argsort(-totals, kind="stable")[: int((totals > 1).sum())]
    kept, rare = order[:_MOST_VALUES], order[_MOST_VALUES:]
    if lost := [name for field, name in enumerate(names) if field in fields and field not in fields[order]]:
        warn(
            f"No two nodes share a value of {listed(lost)}, so nothing is learned from that. Leave it out with "
            "--ignore COLUMN."
        )
    if cut := [name for field, name in enumerate(names) if field in fields[rare]]:
        warn(f"Only the commonest {_MOST_VALUES:,} values of categories are used, and not all of {listed(cut)}.")
    return list(map(int, np.sort(ids[kept])))
