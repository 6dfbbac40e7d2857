"""The three layouts in which a graph may come: tables, OGB's raw files, and the Reddit pair."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from paceline.arrays import Array, Indices
from paceline.data.graph.columns import feature_columns
from paceline.data.graph.matrix import Matrix, is_sparse
from paceline.data.graph.store import SPLITS
from paceline.data.options import GraphOptions
from paceline.data.tables import LoadedTable, first, indices, is_blank, read_numbers, read_table
from paceline.errors import InputError

_SPLIT_NAMES = {"train": 0, "training": 0, "valid": 1, "val": 1, "validation": 1, "dev": 1, "test": 2, "testing": 2}
_ENDINGS = [
    f"{kind}{packing}" for kind in (".csv", ".tsv", ".parquet") for packing in ("", ".gz", ".bz2", ".xz", ".zst")
]


@dataclass
class RawGraph:
    """A graph as it was given, with nodes numbered in their input order."""

    ids: list[str]
    sources: Array  # -1 for an id that is no node's
    targets: Array
    labels: Any  # Arrow strings, with nulls for nodes that have none
    splits: Array  # each node's place in SPLITS, or -1
    features: Matrix
    feature_file: Path
    feature_names: list[str] = field(default_factory=list)  # of the first columns
    remarks: list[str] = field(default_factory=list)


def read_graph(path: Path, spool: Path, settings: GraphOptions, columns: Sequence[str] | None = None) -> RawGraph:
    """For scoring, `columns` are those of the nodes' table that the model was trained on."""
    folder = path.parent if path.is_file() else path
    if nodes := _table(folder, "nodes"):
        return _from_tables(nodes, _needed(folder, "edges"), spool, settings, columns)
    for raw in (folder / "raw", folder):
        if _table(raw, "edge"):
            return _from_ogb(raw, spool)
        if (raw / "reddit_data.npz").exists():
            return _from_reddit(raw)
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    raise InputError(
        f"{path} holds no graph. Name a folder with nodes.csv and edges.csv, with OGB's raw/edge.csv.gz, or with "
        "reddit_data.npz and reddit_graph.npz."
    )


def _table(folder: Path, name: str) -> Path | None:
    files = {path.name.lower(): path for path in sorted(folder.glob("*")) if path.is_file()}
    return next((files[name + ending] for ending in _ENDINGS if name + ending in files), None)


def _needed(folder: Path, name: str) -> Path:
    if (path := _table(folder, name)) is None:
        raise InputError(f"{folder} has no {name}.csv. Add it.")
    return path


def _from_tables(
    node_file: Path, edge_file: Path, spool: Path, settings: GraphOptions, columns: Sequence[str] | None
) -> RawGraph:
    remarks: list[str] = []
    columns = columns or feature_columns(node_file, spool, settings, remarks, training=columns is None)
    nodes = read_table(node_file, spool, settings, ["node"], ["label", "split"], set(columns))
    ids = nodes.text["node"].combine_chunks()
    if not len(ids):
        raise InputError(f"{node_file} has no nodes. Add a line for each.")
    if (row := first(pc.equal(ids, ""))) is not None:
        raise InputError(f"{nodes.place(row)}: the node has no id. Give it one.")
    firsts = pc.index_in(ids, ids).to_numpy()
    if len(again := np.flatnonzero(firsts != np.arange(len(ids)))):
        earlier = nodes.place(firsts[again[0]]).rpartition(", ")[2]
        raise InputError(
            f"{nodes.place(again[0])}: the node {ids[again[0]].as_py()!r:.60} is on {earlier} too. Keep one."
        )
    edges = read_table(edge_file, spool, settings, ["source", "target"])
    both = pa.chunked_array([*edges.text["source"].chunks, *edges.text["target"].chunks], ids.type)
    sources, targets = _places_among(both, ids).fill_null(-1).to_numpy().reshape(2, -1)
    if len(dangling := np.flatnonzero((sources < 0) | (targets < 0))):
        unknown = edges.text["source" if sources[dangling[0]] < 0 else "target"][dangling[0]].as_py()
        example = f"{edges.place(dangling[0])}: {unknown!r:.60} is not in {node_file.name}"
        if len(dangling) == len(sources):
            raise InputError(f"Not one edge joins two nodes. The first: {example}. Write the ids alike in both files.")
        remarks.append(f"Dangling edges are left out. The first: {example}.")
    labels = nodes.text.get("label", pa.array([""] * len(ids), ids.type))
    labels = pc.if_else(is_blank(labels), None, labels)
    features, feature_file = _features_beside(nodes, len(ids), remarks)
    return RawGraph(
        ids.to_pylist(), sources, targets, labels, _splits(nodes, labels), features, feature_file,
        list(nodes.numbers), remarks,
    )  # fmt: skip


def _places_among(wanted: Any, ids: Any) -> Any:
    with suppress(pa.ArrowInvalid):  # Whole numbers are found several times as fast as text.
        if (numbers := pc.cast(ids, pa.int64())).cast(ids.type).equals(ids) and not _any_padded(wanted):
            return pc.index_in(pc.cast(wanted, pa.int64()), numbers)
    return pc.index_in(wanted, ids)


def _any_padded(texts: Any) -> bool:
    """Arrow reads both 007 and 0x7 as the number 7, but they are other ids."""
    padded = pc.and_(pc.starts_with(texts, "0"), pc.not_equal(texts, "0"))
    return bool(pc.any(pc.or_(padded, pc.starts_with(texts, "-0"))).as_py())


def _splits(nodes: LoadedTable, labels: Any) -> Array:
    if "split" not in nodes.text:
        return np.where(np.asarray(pc.is_valid(labels)), 0, -1)
    names = nodes.text["split"]
    places = pc.index_in(pc.utf8_lower(names), pa.array(list(_SPLIT_NAMES), names.type))
    if (row := first(pc.and_(pc.is_null(places), pc.invert(is_blank(names))))) is not None:
        raise InputError(
            f"{nodes.place(row)}: the split is {names[row].as_py()!r:.60}, but must be train, valid, test or blank."
        )
    return np.array([*_SPLIT_NAMES.values(), -1]).take(np.asarray(places.fill_null(-1)))


def _features_beside(nodes: LoadedTable, count: int, remarks: list[str]) -> tuple[Matrix, Path]:
    files = [file for name in ("features.npy", "features.npz") if (file := nodes.path.with_name(name)).exists()]
    if len(files) == 2:
        raise InputError(f"{nodes.path.parent} has both features.npy and features.npz. Keep one.")
    if not files and not nodes.numbers:
        raise InputError(
            f"{nodes.path.parent} has no features. Add columns of numbers to {nodes.path.name}, or features.npy or "
            "features.npz with a row for each node."
        )
    pieces = []
    if nodes.numbers:
        columns = nodes.matrix()
        for row, column in np.argwhere(np.isinf(columns))[:1]:
            raise InputError(f"{nodes.place(row)}: {list(nodes.numbers)[column]} is beyond float32's range. Scale it.")
        if (blanks := np.isnan(columns)).any():
            row, column = divmod(int(blanks.argmax()), columns.shape[1])
            where = f"{nodes.place(row)}, column {list(nodes.numbers)[column]}"
            remarks.append(f"Missing features are read as 0: {blanks.sum():,} in all. The first: {where}.")
        pieces.append(np.nan_to_num(columns, copy=False))
    pieces += [_matrix(file, _load_matrix(file), count) for file in files]
    if len(pieces) == 2:
        pieces = [
            sparse.hstack(list(map(sparse.csr_array, pieces)), "csr") if is_sparse(pieces[1]) else np.hstack(pieces)
        ]
    return pieces[0], files[0] if files else nodes.path


def _load_matrix(file: Path) -> Matrix:
    if file.suffix == ".npy":
        with _reading(file, "an array of numbers, from numpy.save"):
            return np.asarray(np.load(file, mmap_mode="r"))
    with _reading(file, "a sparse matrix, from scipy.sparse.save_npz"):
        loaded = sparse.load_npz(file)
        if hasattr(loaded, "check_format"):
            loaded.check_format()
        return sparse.csr_array(loaded)


def _matrix(file: Path, rows: Matrix, count: int) -> Matrix:
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or rows.shape[0] != count or not rows.shape[1] or rows.dtype.kind not in "biuf":
        raise InputError(
            f"{file} holds {rows.dtype} of shape {rows.shape}, but must hold a row of numbers for each of the "
            f"{count:,} nodes, in their order."
        )
    return rows


def _from_ogb(raw: Path, spool: Path) -> RawGraph:
    feature_file, label_file = _needed(raw, "node-feat"), _needed(raw, "node-label")
    features = read_numbers(feature_file, spool).matrix()
    count, edges = len(features), read_numbers(_needed(raw, "edge"), spool, whole=True)
    if len(edges.text) != 2:
        raise InputError(f"{edges.path} has {len(edges.text)} columns, but an edge is two nodes' numbers.")
    sources, targets = (np.where((ends := indices(edges, name)) < count, ends, -1) for name in edges.text)
    labels = read_numbers(label_file, spool, whole=True).text
    if len(labels) != 1 or len(labels["1"]) != count:
        raise InputError(f"{label_file} must hold one label for each of the {count:,} nodes, or nan for none.")
    splits = np.full(count, -1)
    kinds = sorted(each for each in (raw.absolute().parent / "split").glob("*") if each.is_dir())
    for number, split in enumerate(SPLITS):
        if kinds and (file := _table(kinds[0], split)):
            members = indices(columns := read_numbers(file, spool, whole=True), "1")
            for row in np.flatnonzero((members >= count) | (splits[np.minimum(members, count - 1)] >= 0))[:1]:
                raise InputError(f"{columns.place(row)}: {members[row]} is no node, or is in another split too.")
            splits[members] = number
    named = pc.if_else(is_blank(labels["1"]), None, pc.replace_substring_regex(labels["1"], r"\.0*$", ""))
    remarks = [f"Of several splits, {kinds[0].name} is used."] if len(kinds) > 1 else []
    return RawGraph(list(map(str, range(count))), sources, targets, named, splits, features, feature_file, [], remarks)


def _from_reddit(folder: Path) -> RawGraph:
    data_file, edge_file = folder / "reddit_data.npz", folder / "reddit_graph.npz"
    with _reading(data_file, "the arrays feature, label and node_types"), np.load(data_file) as data:
        features, labels, types = data["feature"], data["label"].reshape(-1), data["node_types"].reshape(-1)
        if len(types) != len(labels):
            raise ValueError("their lengths differ")
    count, edges = len(labels), _load_matrix(edge_file).tocoo()
    if edges.shape != (count, count):
        raise InputError(f"{edge_file} has shape {edges.shape}, but there are {count:,} nodes. Use the matching file.")
    splits: Indices = np.where(np.isin(types, (1, 2, 3)), types.astype(np.int64) - 1, -1)
    named, ids = pa.array(labels.astype(str)), list(map(str, range(count)))
    return RawGraph(ids, edges.row, edges.col, named, splits, _matrix(data_file, features, count), data_file)


@contextmanager
def _reading(file: Path, expected: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{file} does not exist. Add it.") from None
    except (OSError, ValueError, KeyError, TypeError, EOFError, AttributeError, zipfile.BadZipFile, zlib.error):
        raise InputError(f"{file} is damaged, or does not hold {expected}. Write it again.") from None
