"""The layouts in which a graph may come: tables, OGB's raw files, and the Reddit pair."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from paceline.arrays import Array
from paceline.data import memory_tables
from paceline.data.files import matching
from paceline.data.graph.array_files import ArrayFile, spans_of
from paceline.data.graph.edges import EdgeReader
from paceline.data.graph.feature_files import FeatureFile, load_matrix, reading
from paceline.data.graph.nodes import NodeList, Warn, read_nodes
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.sorting import edge_records
from paceline.data.graph.store import SPLITS
from paceline.data.graph.tables import GraphTable
from paceline.data.headers import listed
from paceline.errors import InputError, warn_of_data

_KINDS = (".csv", ".tsv", ".parquet", ".txt")
_ENDINGS = tuple(f"{kind}{packing}" for kind in _KINDS for packing in ("", ".gz", ".bz2", ".xz", ".zst"))
_PART = r"[-_.]?(part[-_.]?)?[0-9].*"  # What follows a table's name in that of a part.
_OWN_FILE = re.compile(rf"nodes{_PART}|(nodes|edges?|features)(\.[a-z][a-z0-9]*)+|(node-|reddit_).*", re.IGNORECASE)
_NAMING = "A graph's tables must be named nodes and edges, such as nodes.csv and edges.csv."


class EdgeSource(Protocol):
    """All but `pieces` is known only once those have been read."""

    relations: list[list[str]]
    dangling: int
    listed: int  # the edges in the pieces

    @property
    def has_splits(self) -> bool: ...

    def pieces(self) -> Iterator[Array]:
        """Yield `sorting.edge_records`, at least once."""

    def nodes(self) -> NodeList: ...

    def remark(self, warn: Warn, training: bool) -> None: ...


class RawGraph(NamedTuple):
    edges: EdgeSource
    features: FeatureFile | None


def read_graph(
    paths: list[Path],
    spool: Path,
    settings: GraphOptions,
    labelled: bool,
    is_new: bool,
    first_release: bool,
    warn: Warn,
) -> RawGraph:
    """`paths` are a folder, any of a graph's own files in it, or the files of a table of edges under other names."""
    path = paths[0]
    if all(each.is_file() and not _OWN_FILE.fullmatch(each.name) for each in paths):
        return RawGraph(EdgeReader(paths, spool, settings, None, is_new), None)
    folder = path.parent if path.is_file() else path
    node_files, edge_files = (_parts(folder, name, paths) for name in ("nodes", "edges"))
    tables = _tables(folder)
    if not (node_files or edge_files) and all(each.name.startswith("part-") for each in tables):
        edge_files = tables
    meant = tables if is_new and not node_files else [each for each in tables if each in paths]
    unused = [each.name for each in meant if each not in node_files and each not in edge_files]
    if edge_files and unused:
        warn(f"Tables in {folder} are not used: {listed(unused)}. {_NAMING}")
    if node_files:
        nodes = read_nodes(node_files, spool, settings, labelled, first_release)
        edges = EdgeReader(edge_files or [_needed(folder, "edges")], spool, settings, nodes, is_new)
        return RawGraph(edges, FeatureFile.beside(folder, nodes.ids))
    if edge_files:
        if any(folder.glob("features.np[yz]")):
            raise InputError(f"{folder} has features but no nodes.csv, which says whose each row is. Add it.")
        return RawGraph(EdgeReader(edge_files, spool, settings, None, is_new), None)
    for raw in (folder / "raw", folder):
        if _table(raw, "edge"):
            return _from_ogb(raw, spool, settings, labelled)
        if (raw / "reddit_data.npz").exists():
            return _from_reddit(raw, settings)
    if not path.exists() and path.name.endswith(memory_tables.ENDING):
        raise InputError("The run was given a graph in memory, and keeps no copy. Give that graph again.")
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    if unused:
        raise InputError(f"{folder} holds no graph, only {listed(unused)}. {_NAMING} Rename or link yours.")
    raise InputError(
        f"{path} holds no graph. Name a table of edges, or a folder with edges.csv, with OGB's raw/edge.csv.gz, or "
        "with reddit_data.npz and reddit_graph.npz."
    )


def _tables(folder: Path) -> list[Path]:
    named = (path for path in sorted(folder.glob("[!._]*")) if path.name.lower().endswith(_ENDINGS))
    return [path for path in named if path.is_file()]


def _table(folder: Path, name: str) -> Path | None:
    files = {path.name.lower(): path for path in _tables(folder)}
    return next((files[name + ending] for ending in _ENDINGS if name + ending in files), None)


def _parts(folder: Path, name: str, given: list[Path]) -> list[Path]:
    """Return a table's one file, or the files in a folder of its name, or those that have its name and a number."""
    if whole := _table(folder, name):
        return [whole]
    for inner in sorted(folder.glob("*")):
        if inner.is_dir() and inner.name.lower() in (name + ending for ending in ("", *_KINDS)):
            parts = [*map(Path, matching(str(inner)) or ())]
            for part in (each for each in parts if "=" in str(each.parent.relative_to(inner))):
                raise InputError(
                    f"{part.parent} holds a column in its name, which a graph's tables cannot. Export the table "
                    "without partitioning it by a column."
                )
            return parts
    numbered = [path for path in _tables(folder) if re.fullmatch(name + _PART, path.name.lower())]
    return [path for path in numbered if path in given] or numbered


def _needed(folder: Path, name: str) -> Path:
    if (path := _table(folder, name)) is None:
        raise InputError(f"{folder} has no {name}.csv. Add it.")
    return path


def _refuse_table_options(settings: GraphOptions, layout: str) -> None:
    if settings.typed or settings.edge_weight:
        raise InputError(f"{layout} hold no types and no weights. Leave --typed and --edge-weight out.")


def _of_numbers(path: Path, spool: Path) -> GraphTable:
    return GraphTable(
        [path], spool, GraphOptions(separator=",", decimal="point"), [], "Copy it again.", numbers_first=1
    )


def _from_ogb(raw: Path, spool: Path, settings: GraphOptions, labelled: bool) -> RawGraph:
    _refuse_table_options(settings, "OGB's raw files")
    table = _of_numbers(_needed(raw, "node-feat"), spool)
    features = ArrayFile(spool / "node-feat.npy", np.float32, len(table.columns))
    for rows in table.pieces([*table.columns]):
        with np.errstate(over="ignore"):
            features.append(np.stack([*map(rows.numbers, rows.cells)], axis=1))
    nodes = NodeList.numbered(count := features.count, None, np.full(count, -1, np.int8))
    if labelled:
        labels = _of_numbers(_needed(raw, "node-label"), spool)
        columns = [*labels.whole([*labels.columns]).cells.values()]
        nodes.labels = pc.binary_join_element_wise(*columns, pa.scalar("|", pa.large_string()))
        if len(nodes.labels) != count:
            raise InputError(f"{labels.name} must hold a label for each of the {count:,} nodes, or nan for none.")
        _read_ogb_splits(raw.absolute().parent / "split", spool, nodes)
    edges = EdgeReader([_needed(raw, "edge")], spool, settings, nodes, is_new=False)
    return RawGraph(edges, FeatureFile(features.path, nodes.ids, name=table.name))


def _read_ogb_splits(folder: Path, spool: Path, nodes: NodeList) -> None:
    assert nodes.splits is not None
    kinds = sorted(each for each in folder.glob("*") if each.is_dir())
    if len(kinds) > 1:
        warn_of_data(f"Of several splits, {kinds[0].name} is used.")
    for number, split in enumerate(SPLITS):
        if kinds and (file := _table(kinds[0], split)):
            rows = _of_numbers(file, spool).whole(["column_1"])
            members = nodes.index.find(rows.cells["column_1"])
            faulty = (members < 0) | (nodes.splits[members] >= 0)
            rows.refuse(faulty, "column_1", "{} is no node, or is in another split too.")
            nodes.splits[members] = number


class _MatrixEdges:
    """An `EdgeSource`."""

    has_splits, dangling = False, 0

    def __init__(self, sources: Array, targets: Array, nodes: NodeList) -> None:
        self._sources, self._targets, self._nodes = sources, targets, nodes
        self.relations, self.listed = list[list[str]](), len(sources)

    def pieces(self) -> Iterator[Array]:
        for span in spans_of(max(1, self.listed)):
            yield edge_records(source=self._sources[span], target=self._targets[span])

    def nodes(self) -> NodeList:
        return self._nodes

    def remark(self, warn: Warn, training: bool) -> None:
        return None


def _from_reddit(folder: Path, settings: GraphOptions) -> RawGraph:
    _refuse_table_options(settings, "Reddit's files")
    data_file, edge_file = folder / "reddit_data.npz", folder / "reddit_graph.npz"
    with reading(data_file, "the arrays feature, label and node_types"), np.load(data_file) as data:
        features, labels, types = data["feature"], data["label"].reshape(-1), data["node_types"].reshape(-1)
        if len(types) != len(labels):
            raise ValueError("their lengths differ")
    count, edges = len(labels), load_matrix(edge_file).tocoo()
    if edges.shape != (count, count):
        raise InputError(f"{edge_file} has shape {edges.shape}, but there are {count:,} nodes. Use the matching file.")
    splits = np.where(np.isin(types, (1, 2, 3)), types.astype(np.int64) - 1, -1)
    nodes = NodeList.numbered(count, pa.array(labels.astype(str)), splits)
    return RawGraph(_MatrixEdges(edges.row, edges.col, nodes), FeatureFile(data_file, nodes.ids, features))
