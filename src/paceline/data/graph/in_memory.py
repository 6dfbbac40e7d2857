"""Graphs that a Python caller holds: PyTorch Geometric's Data and HeteroData, SciPy matrices and data frames.

Each is written to a scratch folder as tables, so that it is read by the rules of any other graph.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy import sparse

from paceline.arrays import Array
from paceline.data import memory_tables
from paceline.errors import InputError, warn_of_data

_PARTS = ("nodes", "edges", "features")
_MASKS = ("train_mask", "val_mask", "test_mask")
_WEIGHT = "weight"


def written(data: Any, spool: Path) -> dict[str, Any]:
    """Return the settings that stand for the graph: its folder as `data`, and what it implies. Empty for a path."""
    if hasattr(data, "node_stores"):
        parts = _of_geometric(data)
    elif isinstance(data, Mapping) and "edges" in data:
        parts = dict(data)
    elif sparse.issparse(data) or isinstance(data, Mapping) or hasattr(data, "__arrow_c_stream__"):
        parts = {"edges": data}
    else:
        return {}
    implied = parts.pop("settings") if hasattr(data, "node_stores") else {}
    for name in parts.keys() - set(_PARTS):
        raise InputError(f"A graph has nodes, edges and features, and no {name!r}. Make that a column of its nodes.")
    nodes, edges, features = map(parts.get, _PARTS)
    nodes = None if nodes is None else _table(nodes)
    if sparse.issparse(edges):
        nodes, edges, implied = _of_adjacency(edges, nodes)
    elif nodes is None and features is not None:
        nodes = pa.table({"node": np.arange(features.shape[0])})
    (folder := spool / f"<graph{memory_tables.ENDING}").mkdir()
    pq.write_table(_table(edges), folder / "edges.parquet", compression="none")
    if nodes is not None:
        pq.write_table(nodes, folder / "nodes.parquet", compression="none")
    if sparse.issparse(features):
        sparse.save_npz(folder / "features.npz", sparse.csr_array(features), compressed=False)
    elif features is not None:
        np.save(folder / "features.npy", _array(features))
    return dict(implied, data=str(folder))


def _table(data: Any) -> Any:
    with memory_tables.table_names() as names:
        if not isinstance(path := names.of(data, "table"), str) or not memory_tables.is_held(path):
            raise InputError(f"The nodes and edges of a graph must be tables, and not a {type(data).__name__}.")
        table = memory_tables.held(path).table
    return table.to_table() if hasattr(table, "scanner") else table


def _array(values: Any) -> Array:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        values = values.float() if values.is_floating_point() else values
    return np.asarray(values)


def _of_adjacency(matrix: Any, nodes: Any) -> tuple[Any, Any, dict[str, Any]]:
    """An entry is an edge from its row to its column. Those of a matrix that is not square are two types of node."""
    (entries := sparse.coo_array(matrix, copy=True)).sum_duplicates()
    entries.eliminate_zeros()
    (rows, columns), implied = entries.shape, dict[str, Any]()
    ends, own = [entries.row, entries.col], {"node": np.arange(rows)}
    if rows != columns:
        own = {"node": np.r_[:rows, :columns], "type": np.repeat(["row", "column"], entries.shape)}
        implied["typed"] = True
    if nodes is not None and len(nodes) != len(own["node"]):
        raise InputError(
            f"The matrix has the shape {entries.shape}, but there are {len(nodes):,} nodes. Give a row for each."
        )
    for name, values in own.items() if nodes is not None else ():
        nodes = nodes if name in nodes.column_names else nodes.append_column(name, pa.array(values))
    nodes = pa.table(own) if nodes is None else nodes
    ends[1] = ends[1] + rows * (rows != columns)
    edges = {name: nodes["node"].take(each) for name, each in zip(("source", "target"), ends, strict=True)}
    if rows != columns:
        edges |= {f"{name}_type": nodes["type"].take(each) for name, each in zip(edges, ends, strict=True)}
    if (entries.data != 1).any():
        edges[_WEIGHT], implied["edge_weight"] = entries.data.astype(np.float64), _WEIGHT
    return nodes, pa.table(edges), implied


def _of_geometric(data: Any) -> dict[str, Any]:
    is_typed = hasattr(data, "node_types")
    nodes = dict(data.node_items()) if is_typed else {None: data}
    edges = dict(data.edge_items()) if is_typed else {None: data}
    if any("edge_index" not in each for each in edges.values()):
        raise InputError(
            f"The {type(data).__name__} has no edge_index{' for one of its edge types' * is_typed}. Add it."
        )
    for name in ("edge_attr", "edge_label_index"):
        if any(name in each for each in edges.values()):
            warn_of_data(f"{name} is not used. paceline reads edge_index and edge_weight, and holds out links itself.")
    is_weighted = any("edge_weight" in each for each in edges.values())
    counts = {kind: _count_of(kind, store, edges) for kind, store in nodes.items()}
    has_masks = any(mask in each for each in nodes.values() for mask in _MASKS)
    tables = [_nodes_of(store, kind, counts[kind], has_masks) for kind, store in nodes.items()]
    # The links run the way of the relation that is listed first.
    in_order = sorted(edges, key=lambda triple: _is_reverse(triple, edges))
    return {
        "nodes": pa.concat_tables(tables, promote_options="permissive"),
        "edges": pa.concat_tables([_edges_of(edges[kind], kind, edges, is_weighted) for kind in in_order]),
        "features": _features_of([(store.get("x"), counts[kind]) for kind, store in nodes.items()]),
        "settings": ({"typed": True} if is_typed else {}) | ({"edge_weight": _WEIGHT} if is_weighted else {}),
    }


def _count_of(kind: str | None, store: Any, edges: dict[Any, Any]) -> int:
    if kind is None or any(name in store for name in ("x", "num_nodes")):
        return int(store.num_nodes)
    ends = [each.edge_index[end] for triple, each in edges.items() for end in (0, 1) if triple[2 * end] == kind]
    return max([len(store.y) if "y" in store else 0, *(int(each.max()) + 1 for each in ends if len(each))])


def _nodes_of(store: Any, kind: str | None, count: int, has_masks: bool) -> Any:
    columns: dict[str, Any] = {"node": np.arange(count)} | ({} if kind is None else {"type": pa.repeat(kind, count)})
    if store.get("y") is not None:
        labels = _array(store.y)
        if labels.ndim not in (1, 2) or len(labels) != count:
            raise InputError(f"y has the shape {labels.shape}, but must have a label for each of the {count:,} nodes.")
        labels = labels.reshape(count, -1) * 1
        if labels.shape[1] > 1 and not np.isin(labels, (0, 1)).all():
            raise InputError("y has several columns, which must then be 0 or 1 for each class. Keep one of them.")
        sets = [np.flatnonzero(each) for each in labels] if labels.shape[1] > 1 else None
        columns["label"] = (
            pa.array(labels[:, 0], from_pandas=True) if sets is None else pa.array(sets, pa.list_(pa.int64()))
        )
    for name in _MASKS if has_masks else ():
        mask = _array(store[name]) if name in store else np.zeros(count, bool)
        if mask.ndim > 1:
            warn_of_data(f"{name} holds {mask.shape[1]} splits, of which the first is used.")
        mask = mask[:, 0] if mask.ndim > 1 else mask
        columns[name] = mask != 0 if mask.dtype.kind in "bu" else np.isin(np.arange(count), mask)
    return pa.table(columns)


def _is_reverse(triple: Any, every: dict[Any, Any]) -> bool:
    """ToUndirected names a reverse relation rev_NAME. Within one type, only that name tells the directions apart."""
    if triple is None:
        return False
    source, name, target = triple
    return bool(source != target and name.startswith("rev_") and (target, name.removeprefix("rev_"), source) in every)


def _edges_of(store: Any, triple: Any, every: dict[Any, Any], is_weighted: bool) -> Any:
    sources, targets = _array(store.edge_index).astype(np.int64)
    columns: dict[str, Any] = {"source": sources, "target": targets}
    if triple is not None:
        source, name, target = triple
        name = name.removeprefix("rev_") if _is_reverse(triple, every) else name
        kinds = {"source_type": source, "type": name, "target_type": target}
        columns |= {key: pa.repeat(value, len(sources)) for key, value in kinds.items()}
    if is_weighted:
        weights = _array(store.edge_weight).reshape(-1) if "edge_weight" in store else np.ones(len(sources))
        columns[_WEIGHT] = weights.astype(np.float64)
    return pa.table(columns)


def _features_of(pieces: list[tuple[Any, int]]) -> Any:
    """Each type's features stand in the first columns. A model maps each type's by weights of its own."""
    if all(values is None for values, _ in pieces):
        return None
    rows: list[Any] = [
        np.zeros((count, 0), np.float32) if values is None else _rows_of(values) for values, count in pieces
    ]
    width = max(each.shape[1] for each in rows)
    if not any(map(sparse.issparse, rows)):
        return (
            rows[0]
            if len(rows) == 1
            else np.vstack([np.pad(each, ((0, 0), (0, width - each.shape[1]))) for each in rows])
        )
    rows = [*map(sparse.csr_array, rows)]
    return sparse.vstack(
        [sparse.csr_array((each.data, each.indices, each.indptr), (each.shape[0], width)) for each in rows]
    )


def _rows_of(values: Any) -> Any:
    if "sparse" not in str(getattr(values, "layout", "")):
        return _array(values).reshape(len(values), -1)
    entries = values.to_sparse_coo().coalesce()
    return sparse.csr_array((_array(entries.values()), tuple(_array(entries.indices()))), tuple(values.shape))
