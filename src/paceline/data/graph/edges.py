"""A table of edges, or of pairs to score: their ends, types, weights and splits."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.arrays import Array, Indices
from paceline.data.graph.node_index import AMBIGUOUS, NodeIndex, keys_of
from paceline.data.graph.nodes import MOST_TYPES, ONLY_TYPE, NodeList, SplitColumns, Warn, has_column, type_column
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.sorting import MOST_RELATIONS, edge_records
from paceline.data.graph.tables import GraphTable, TablePiece, coded
from paceline.data.headers import listed
from paceline.errors import InputError

ONLY_NAME = "to"  # of the edges of a graph in which only the nodes have types

# As paceline, DGL, SNAP, MUSAE and knowledge graphs name the two ends.
_ENDS = [("source", "target"), ("src", "dst"), ("src_id", "dst_id"), ("source_id", "target_id"), ("from", "to")]
_ENDS += [("source", "destination"), ("fromnodeid", "tonodeid"), ("id_1", "id_2"), ("node_1", "node_2")]
_ENDS += [("node1", "node2"), ("head", "tail")]
_END_TYPES = ("source_type", "src_type"), ("target_type", "dst_type")
_TRIPLE = re.compile(r"(.+?)(:|__)(.+)\2(.+)")  # user:rates:movie
_HEAVIEST = 1e15
_LINK_LABELS = {"label", "edge_label", "y"}  # Other tools take rows with 0 here as pairs that have no link.

EndTypes = tuple[list[str], Array | int]  # as `NodeIndex.find` takes them


class EdgeTable:
    """`node_types` are those that the graph has, or None if its nodes are to come from this table."""

    def __init__(
        self,
        paths: Sequence[Path],
        spool: Path,
        settings: GraphOptions,
        node_types: list[str] | None,
        is_new: bool = False,
    ) -> None:
        """The columns that options name must be there if the model `is_new`. Later files may have the usual names."""
        named = settings.source_column or "source", settings.target_column or "target"
        is_bound = is_new and bool(settings.source_column or settings.target_column)
        remedy = "Add or rename the header, or give --source-column and --target-column."
        if len(paths) > 1:
            remedy += " A table of nodes must be named nodes.csv, and be beside edges.csv."
        self.table = table = GraphTable(
            paths, spool, settings, [named] if is_bound else [named, *_ENDS], remedy, 0 if is_bound else 2
        )
        self.ends, self._node_types, self._typed = table.roles, node_types, settings.typed
        self.kind = type_column(table, settings, "edge_type", "relation")
        self._end_types = [table.column(None, "", *names) for names in _END_TYPES]
        self.has_own_names = tuple(self.ends) not in _ENDS and self.ends[0] != "column_1"
        self.keys = [*self.ends, *([self.kind, *self._end_types] if settings.typed else ())]

    def names(self, rows: TablePiece) -> tuple[list[str], Indices]:
        """Return the names of the edges' types, and each edge's place among them."""
        if self.kind is None:
            return [ONLY_NAME], np.zeros(len(rows.lines), np.int64)
        rows.refuse(np.asarray(pc.equal(rows.cells[self.kind], "")), self.kind, "the edge has no type. Give it one.")
        texts, codes = coded(rows.cells[self.kind])
        return [triple[1] if (triple := self._triple(text)) else text for text in texts], codes

    def end_types(self, rows: TablePiece, end: int) -> EndTypes:
        """An end's type is in a column of its own, or in the edge's type, or is the name of the end's column."""
        if not self._typed:
            return [], 0
        if key := self._end_types[end]:
            return coded(rows.cells[key])
        texts, codes = coded(rows.cells[self.kind]) if self.kind else ([""], 0)
        if all(triples := [*map(self._triple, texts)]):
            return [triple[2 * end] for triple in triples], codes
        name = re.sub(r"(?<=.)[_ ]?(id|ID|Id)$", "", self.table.columns[self.ends[end]])
        if self._node_types is None:
            return [name if self.has_own_names else ONLY_TYPE], 0
        return [name] * (name in self._node_types), 0

    def nodes(self, rows: TablePiece, end: int, index: NodeIndex, likely: EndTypes = ([], 0)) -> Indices:
        """Return the numbers of the nodes at one end, or UNKNOWN. An id that several types have is of the `likely`."""
        nodes = index.find(ids := rows.cells[self.ends[end]], *self.end_types(rows, end))
        if likely[0] and (nodes == AMBIGUOUS).any():
            nodes = np.where(nodes == AMBIGUOUS, index.find(ids, *likely), nodes)
        why = "nodes of several types have the id {}. Add the columns source_type and target_type."
        rows.refuse(nodes == AMBIGUOUS, self.ends[end], why)
        return nodes

    def _triple(self, text: str) -> tuple[str, ...]:
        found = _TRIPLE.fullmatch(text)
        is_one = found and (self._node_types is None or {found[1], found[4]} <= set(self._node_types))
        return (found[1], found[3], found[4]) if found and is_one else ()


class EdgeReader:
    """Turns a table of edges into records. With no `nodes` given, it collects those that the edges name."""

    def __init__(
        self, paths: Sequence[Path], spool: Path, settings: GraphOptions, nodes: NodeList | None, is_new: bool
    ) -> None:
        self._edges = EdgeTable(paths, spool, settings, nodes.index.type_names if nodes else None, is_new)
        self._table, self._settings, self._nodes = self._edges.table, settings, nodes
        self._index, self._new_ids = nodes.index if nodes else NodeIndex(), list[Any]()
        self._types = nodes.types if nodes and nodes.types is not None else np.empty(0, np.int16)
        self._weight = self._table.column(settings.edge_weight, "--edge-weight")
        self._split = SplitColumns(self._table, settings, needed=settings.task == "link" and is_new)
        if is_new and not (nodes and nodes.table and has_column(nodes.table, settings.type_column)):
            self._table.column(settings.type_column, "--type-column")
        self.relations: list[list[str]] = []  # Each is a type of source, a type of edge and a type of target.
        self.dangling = self.listed = self._weightless = 0
        self._first_dangling = ""

    @property
    def has_splits(self) -> bool:
        return bool(self._split.keys)

    def pieces(self) -> Iterator[Array]:
        splits = self._split.keys if self._settings.task == "link" else []
        keys, is_empty = [*self._edges.keys, self._weight, *splits], True
        for rows in self._table.pieces(keys):
            is_empty = False
            yield self._records(rows, bool(splits))
        if is_empty:
            nothing = np.empty(0)
            yield edge_records(
                source=nothing,
                target=nothing,
                relation=nothing if self._settings.typed else None,
                weight=nothing if self._weight else None,
            )

    def nodes(self) -> NodeList:
        """Call it once all the pieces are read."""
        if self.dangling and not self.listed:
            raise InputError(
                f"Not one edge joins two nodes. The first: {self._first_dangling}. Write the ids alike in both files."
            )
        if self._nodes is None and not self._new_ids:
            raise InputError(f"{self._table.name} has no edges. Add a line for each.")
        types = self._types if self._settings.typed else None
        return self._nodes or NodeList(pa.concat_arrays(self._new_ids), self._index, types)

    def remark(self, warn: Warn, training: bool) -> None:
        """Say what was left out."""
        if self.dangling:
            counts = f"{self.dangling:,} of {self.dangling + self.listed + self._weightless:,}"
            warn(f"Dangling edges are left out: {counts}. The first: {self._first_dangling}.")
        if self._weightless:
            warn(f"{self._weightless:,} edges have the weight 0, and are left out.")
        used = {*self._edges.keys, self._weight, *self._split.keys}
        if training and (unused := [name for key, name in self._table.columns.items() if key not in used]):
            options = ["--edge-weight COLUMN reads their weights"] * (self._weight is None)
            options += ["--typed reads their types"] * (self._edges.kind not in used)
            remedy = f" {', and '.join(options)}." if options else ""
            if self._settings.task == "link" and {*map(str.lower, unused)} & _LINK_LABELS:
                remedy = f" Every row is a link, so leave out any that stand for no link.{remedy}"
            warn(f"Columns of {self._table.paths[0].name} are not used: {listed(unused)}.{remedy}")
        if training and self._nodes is None and self._edges.has_own_names and not self._settings.typed:
            warn(
                f"An id in {self._edges.ends[0]} and the same id in {self._edges.ends[1]} are one node. If those "
                "columns name different things, add --typed."
            )

    def _records(self, rows: TablePiece, with_splits: bool) -> Array:
        if self._nodes is None:
            sources, targets = self._added(rows)
        else:
            sources, targets = (self._edges.nodes(rows, end, self._index) for end in (0, 1))
        kept = (sources >= 0) & (targets >= 0)
        if not kept.all() and not self.dangling:
            assert self._nodes is not None
            row, where = int(kept.argmin()), "the nodes"
            if self._nodes.table and len(self._nodes.table.paths) == 1:
                where = self._nodes.table.paths[0].name
            unknown = rows.cells[self._edges.ends[int(sources[row] >= 0)]][row].as_py()
            self._first_dangling = f"{rows.place(row)}: {unknown!r:.60} is not in {where}"
        self.dangling += int((~kept).sum())
        weights = self._weights(rows) if self._weight else None
        if weights is not None:
            self._weightless += int((kept & (weights == 0)).sum())
            kept &= weights > 0
        relations = self._relations(rows, sources, targets, kept) if self._settings.typed else None
        splits = self._split.of(rows) if with_splits else None
        self.listed += int(kept.sum())
        records = edge_records(source=sources, target=targets, relation=relations, weight=weights, split=splits)
        return records if kept.all() else records[kept]

    def _added(self, rows: TablePiece) -> tuple[Indices, Indices]:
        """New nodes are numbered row by row, so that the size of the pieces does not matter."""
        ids, names, count = [rows.cells[key] for key in self._edges.ends], self._index.type_names, len(rows.lines)
        keys, types = np.empty((count, 2), np.uint64), np.zeros((count, 2), np.int16)
        for end, key in enumerate(self._edges.ends):
            rows.refuse(np.asarray(pc.equal(ids[end], "")), key, "the edge lacks an end. Mend it.")
            own, codes = self._edges.end_types(rows, end)
            names += [name for name in dict.fromkeys(own) if name not in names]
            if len(names) > MOST_TYPES:
                raise InputError(f"{self._table.name} has over {MOST_TYPES} types of node. Group them.")
            keys[:, end], types[:, end] = keys_of(ids[end], own, codes), np.array([*map(names.index, own), 0])[codes]
        known = self._index.count
        nodes = self._index.add(keys.reshape(-1))
        firsts = np.flatnonzero(np.diff(np.maximum.accumulate(np.append(known - 1, nodes))))
        self._new_ids.append(pa.concat_arrays(ids).take(firsts // 2 + firsts % 2 * count))
        if self._settings.typed:
            self._types = np.concatenate([self._types, types.reshape(-1)[firsts]])
        return nodes[::2], nodes[1::2]

    def _weights(self, rows: TablePiece) -> Array:
        assert self._weight is not None
        weights = rows.numbers(self._weight)
        why = f"the weight is {{}}, but must be a number from 0 to {_HEAVIEST:g}. Mend it."
        rows.refuse(~((weights >= 0) & (weights <= _HEAVIEST)), self._weight, why)
        return weights.astype(np.float32)

    def _relations(self, rows: TablePiece, sources: Indices, targets: Indices, kept: Array) -> Array:
        (names, codes), types = self._edges.names(rows), self._index.type_names
        triples = (codes * MOST_TYPES + self._types[sources]) * MOST_TYPES + self._types[targets]
        distinct, firsts, which = np.unique(triples[kept], return_index=True, return_inverse=True)
        numbers, relations = np.empty(len(distinct), np.int16), np.zeros(len(kept), np.int16)
        for at in firsts.argsort():  # Of a relation and its reverse, the one that is listed first is predicted.
            rest, target = divmod(int(distinct[at]), MOST_TYPES)
            relation = [types[rest % MOST_TYPES], names[rest // MOST_TYPES], types[target]]
            self.relations += [relation] * (relation not in self.relations)
            if 2 * len(self.relations) > MOST_RELATIONS:  # Each may get a reverse.
                raise InputError(
                    f"{self._table.name} has over {MOST_RELATIONS // 2} relations, and each needs weights of its own. "
                    "Group the edges' types."
                )
            numbers[at] = self.relations.index(relation)
        relations[kept] = numbers[which]
        return relations
