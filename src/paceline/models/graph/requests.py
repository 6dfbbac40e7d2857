"""The nodes that a request names: known ones by their ids, and new ones by their features and neighbours."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.dialect import column_key
from paceline.data.graph import matrix
from paceline.data.graph.arranging import shown
from paceline.data.graph.columns import ColumnEncoder
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.node_index import AMBIGUOUS, keys_of
from paceline.data.graph.scaling import with_large_columns_scaled
from paceline.data.graph.store import Graph
from paceline.data.requests import RequestReader
from paceline.decoding import cleaned
from paceline.errors import InputError
from paceline.models.graph.model import GraphModel
from paceline.models.graph.new_nodes import NewNode

_MOST_NEIGHBOURS = 10_000
_OF_NODE, _OF_NEIGHBOUR = {"node", "type", "embedding"}, {"node", "type", "relation", "weight"}
_OF_NEW = {"features", "columns", "neighbours", "neighbors"}


class NodeReader:
    def __init__(self, graph: Graph, model: GraphModel) -> None:
        self._graph, self._features, self._types = graph, model.features, model.features.get("node_types", [])
        self._encoding = model.features.get("encoding")
        if self._encoding and (fit := self._encoding["table"]):
            self._encoder = ColumnEncoder(fit, model.settings)
            self._columns = RequestReader(replace(self._encoder.options, label=None), fit["reading"])

    def node(self, given: Any, kind: Any = None, likely: str = "") -> int | NewNode:
        """`given` is an id, or an object. `kind` is its type unless it has one, and `likely` that if it is unclear."""
        if not isinstance(given, dict):
            return self._known(given, kind, likely)
        _check_keys(given, _OF_NODE | _OF_NEW)
        kind = given.get("type", kind)
        is_new = given.keys() & _OF_NEW
        return self._new(given, kind or likely or None) if is_new else self._known(given.get("node"), kind, likely)

    def type_of(self, node: int | NewNode) -> int:
        if isinstance(node, NewNode):
            return node.type
        return 0 if self._graph.types is None else int(self._graph.types[node])

    def _known(self, given: Any, kind: Any, likely: str = "") -> int:
        names = [] if kind is None else [self._types[self._type(kind)]]
        node = int(self._graph.index.find([_id(given)], names)[0])
        if node == AMBIGUOUS and likely:
            return self._known(given, likely)
        if node == AMBIGUOUS:
            example = json.dumps({"node": _id(given)[:60], "type": self._types[0]})
            raise InputError(f"nodes of several types have the id {given!r:.60}. Give its type, as in {example}.")
        if node < 0:
            raise InputError(f"{given!r:.60} is no node of the graph. For a new one, give its features and neighbours.")
        return node

    def _type(self, kind: Any) -> int:
        if kind is None and len(self._types) < 2:
            return 0
        if kind is None:
            raise InputError(f"a new node needs a type. Give it one of {', '.join(self._types)}.")
        if kind not in self._types:
            raise InputError(f"the type is {kind!r:.60}, but the model knows {', '.join(self._types) or 'no types'}.")
        return int(self._types.index(kind))

    def _new(self, given: dict[str, Any], kind: Any) -> NewNode:
        number, name = self._type(kind), _id(given.get("node", ""))
        listed = given.get("neighbours", given.get("neighbors", []))
        if not isinstance(listed, list) or len(listed) > _MOST_NEIGHBOURS:
            raise InputError(f"neighbours must be a list of at most {_MOST_NEIGHBOURS:,} ids.")
        edges: dict[tuple[int, int], float] = {}  # As in a file, a repeated edge counts once, or by all its weight.
        for edge, weight in (self._edge(each, number) for each in listed):
            edges[edge] = weight + edges.get(edge, 0) * (self._graph.weights is not None)
        edges = {edge: weight for edge, weight in edges.items() if weight}
        neighbours, relations = np.array([*edges], np.int64).reshape(-1, 2).T
        key, weights = keys_of([name], self._types, number)[0], np.array([*edges.values()], np.float32)
        return NewNode(name, key, number, *self._row(given), neighbours, relations, weights)

    def _edge(self, given: Any, target_type: int) -> tuple[tuple[int, int], float]:
        given = given if isinstance(given, dict) else {"node": given}
        _check_keys(given, _OF_NEIGHBOUR - ({"weight"} if self._graph.weights is None else set()))
        relations = self._features.get("relations", [])
        possible = [
            each
            for each in relations
            if each[2] == self._types[target_type] and given.get("relation") in (None, each[1], shown(each))
        ]
        likely = possible[0][0] if len({each[0] for each in possible}) == 1 else ""
        source, weight = self._known(given.get("node"), given.get("type"), likely), given.get("weight", 1)
        if not isinstance(weight, int | float) or not 0 <= weight <= 1e15:
            raise InputError(f"a weight is {weight!r:.60}, but must be a number from 0 to 1e15.")
        if not self._types:
            return (source, 0), weight
        found = [each for each in possible if each[0] == self._types[self.type_of(source)]]
        if len(found) != 1:
            raise InputError(
                f"the edge from {given['node']!r:.60} must be of one of the relations "
                f"{', '.join(map(shown, (found or relations)[:20]))}. Give it as an object with a node and a relation."
            )
        return (source, relations.index(found[0])), weight

    def _row(self, given: dict[str, Any]) -> tuple[Matrix, bool]:
        """`features` are a row of the feature file, and `columns` those of the table. With one kind, either will do."""
        vector, columns = given.get("features"), given.get("columns")
        if isinstance(vector, dict) and columns is None:
            vector, columns = None, vector
        if not isinstance(columns, dict | None):
            raise InputError("columns must be an object, with a key for each column of the nodes' table.")
        names, pieces, is_blank = self._features["feature_names"], [], True
        if columns and not names:
            raise InputError("the model reads no columns. Give the features as a list of numbers.")
        if self._encoding and self._encoding["table"]:
            rows = self._columns.records([columns or {}])
            row, blanks = self._encoder.encode(rows.records, rows.lines)
            pieces, is_blank = [row], bool(blanks[0])
        elif names:  # A model of the first release reads plain numbers.
            by_key = {column_key(name): value for name, value in (columns or {}).items()}
            pieces = [_numbers([by_key.get(name) for name in names], len(names), f"the columns {', '.join(names)}")]
        width = self._encoding["file_width"] if self._encoding else self._features["width"] - len(names)
        if not width and vector is not None:
            raise InputError(f"the model reads {', '.join(names) or 'no features'}, and no list. Give columns by name.")
        if width:
            is_left_out = vector is None and self._features.get("has_embeddings")
            row = _numbers([0] * width if is_left_out else vector, width, "features")
            scaling, is_blank = self._encoding and self._encoding["file"], is_blank and not row.any()
            pieces.append(with_large_columns_scaled(row, scaling) if scaling else row)
        return matrix.side_by_side(pieces or [np.zeros((1, 1))], self._features["sparse"]), is_blank


def _check_keys(given: dict[str, Any], known: set[str]) -> None:
    for key in given.keys() - known:
        raise InputError(f"the key {key!r:.60} is not one of {', '.join(sorted(known - {'neighbors'}))}.")


def _id(given: Any) -> str:
    given = int(given) if isinstance(given, float) and given.is_integer() else given
    if not isinstance(given, str | int) or isinstance(given, bool):
        raise InputError(f'an id must be a text or a whole number, as in {{"node": "a"}}, and not {given!r:.60}.')
    return cleaned(str(given).encode(errors="replace")).decode().strip()


def _numbers(values: Any, count: int, what: str) -> Array:
    is_list = isinstance(values, list) and len(values) == count
    if not (is_list and all(isinstance(each, int | float) and abs(each) < 3e38 for each in values)):
        raise InputError(f"{what} must be {count:,} finite numbers.")
    return np.array([values], np.float32)
