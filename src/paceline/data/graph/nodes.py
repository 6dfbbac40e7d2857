"""A table of nodes: their ids, types, labels and splits. Its other columns are features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.arrays import Array
from paceline.data.graph.node_index import NodeIndex, keys_of
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.tables import GraphTable, TablePiece, coded
from paceline.data.number_format import is_blank
from paceline.errors import InputError

Warn = Callable[[str], None]

ONLY_TYPE = "node"  # of the nodes of a graph in which only the edges have types
MOST_TYPES = 256

_SPLIT_NAMES = {"train": 0, "training": 0, "valid": 1, "val": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
_MASKS = {"train_mask": 0, "val_mask": 1, "valid_mask": 1, "test_mask": 2}
_TRUTHS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_ID_NAMES = ("node", "node_id", "id", "nid")
_LABEL_NAMES = ("label", "labels", "class", "target")


@dataclass
class NodeList:
    """The nodes in their input order."""

    ids: Any  # Arrow's large strings
    index: NodeIndex
    types: Array | None = None  # Each one's place in `index.type_names`.
    labels: Any = None  # Arrow strings, as they were written
    splits: Array | None = None  # each one's place in SPLITS, or -1
    table: GraphTable | None = None
    roles: list[str] = field(default_factory=list)  # The table's columns that are no features. The first has the ids.

    @classmethod
    def numbered(cls, count: int, labels: Any, splits: Array) -> "NodeList":
        ids = pa.array(np.arange(count)).cast(pa.large_string())
        (index := NodeIndex()).add(keys_of(ids))
        return cls(ids, index, None, labels, splits)


def read_nodes(
    paths: Sequence[Path], spool: Path, settings: GraphOptions, labelled: bool, first_release: bool
) -> NodeList:
    """Labels and splits are read only if `labelled`. A model of the first release knows no masks, nor other names."""
    headers = [[name] for name in ([settings.node_column] if settings.node_column else _ID_NAMES)]
    table = GraphTable(paths, spool, settings, headers, "Add or rename the header, or give --node-column.")
    node, *_ = table.roles
    # A graph that is only scored need not have the columns that training read.
    label = table.column(
        settings.label if labelled or has_column(table, settings.label) else None,
        "--label",
        *_LABEL_NAMES[: 1 if first_release else None],
    )
    split = SplitColumns(table, settings, labelled, masks=not first_release)
    kind = type_column(table, settings, "node_type") if settings.typed else None
    rows = table.whole([node, kind, *([label, *split.keys] if labelled else ())])
    if not len(ids := rows.cells[node]):
        raise InputError(f"{table.name} has no nodes. Add a line for each.")
    rows.refuse(np.asarray(pc.equal(ids, "")), node, "the node has no id. Give it one.")
    names, types = _types(rows, kind) if settings.typed else ([], None)
    numbers = (index := NodeIndex(names)).add(keys_of(ids, names, 0 if types is None else types))
    if index.count < len(ids):
        again = int((numbers != np.arange(len(ids))).argmax())
        has_types = not settings.typed and type_column(table, settings, "node_type")
        earlier = rows.place(numbers[again]).removeprefix(f"{rows.file_of(again).name}, ")
        raise InputError(
            f"{rows.place(again)}: the node {ids[again].as_py()!r:.60} is on {earlier} too. "
            + ("If they are of different types, add --typed." if has_types else "Keep one.")
        )
    roles = [node, *filter(None, [kind, label, *split.keys])]
    labels, splits = (rows.cells.get(label or ""), split.of(rows)) if labelled else (None, None)
    return NodeList(ids, index, types, labels, splits, table, roles)


def type_column(table: GraphTable, settings: GraphOptions, *usual: str) -> str | None:
    """--type-column may name a column of the nodes, of the edges, or of both."""
    return table.column(settings.type_column if has_column(table, settings.type_column) else None, "", "type", *usual)


class SplitColumns:
    """Where a table says which split a row is in: in one column of names, or in a mask for each split."""

    def __init__(self, table: GraphTable, settings: GraphOptions, needed: bool, masks: bool = True) -> None:
        named = settings.split_column if needed or has_column(table, settings.split_column) else None
        self._named = table.column(named, "--split-column", "split")
        self._masks = [key for key in _MASKS if masks and key in table.columns]
        self.keys = [*filter(None, [self._named]), *self._masks]

    def of(self, rows: TablePiece) -> Array | None:
        """Return each row's place in SPLITS, or -1. None if the table has no such column."""
        if self._named:
            return _meanings(rows, self._named, _SPLIT_NAMES, -1, "the split is {}, but must be train, valid, test or")
        splits = np.full(len(rows.lines), -1, np.int8)
        for key in self._masks:
            is_in = _meanings(rows, key, _TRUTHS, 0, f"{key} is {{}}, but must be 1, 0, true, false or") > 0
            rows.refuse(is_in & (splits >= 0), key, f"{key} is set, and so is another mask. Keep one.")
            splits[is_in] = _MASKS[key]
        return splits if self._masks else None


def holds_splits(table: GraphTable, key: str) -> bool:
    """Whether a column's first cells name several splits, and nothing else."""
    first = next(table.pieces([key]), None)
    found = (
        {_SPLIT_NAMES.get(text.lower()) for text in coded(first.cells[key])[0] if not is_blank(text)}
        if first
        else set()
    )
    return len(found) > 1 and None not in found


def _meanings(rows: TablePiece, key: str, meanings: dict[str, Any], of_blank: int, why: str) -> Array:
    texts, codes = coded(rows.cells[key])
    found = np.array([of_blank if is_blank(text) else meanings.get(text.lower(), -2) for text in texts], np.int8)[codes]
    rows.refuse(found == -2, key, f"{why} blank.")
    return found


def has_column(table: GraphTable, typed: str | None) -> bool:
    try:
        return table.column(typed, "") is not None
    except InputError:
        return False


def _types(rows: TablePiece, key: str | None) -> tuple[list[str], Array]:
    if key is None:
        return [ONLY_TYPE], np.zeros(len(rows.lines), np.int16)
    rows.refuse(np.asarray(pc.equal(rows.cells[key], "")), key, "the node has no type. Give it one.")
    texts, codes = coded(rows.cells[key])
    if len(texts) > MOST_TYPES:
        raise InputError(
            f"{rows.file_of(0).name} has {len(texts):,} types of node, and the most is {MOST_TYPES}. Group them, "
            "or rename the column so that it is a feature."
        )
    names = sorted(texts)
    return names, np.array([*map(names.index, texts)], np.int16)[codes]
