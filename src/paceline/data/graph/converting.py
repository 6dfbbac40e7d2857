"""From a user's files to the arrays of a `Graph`. The memory that it takes grows with the nodes, and not the edges."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.dialect import column_key
from paceline.data.graph.array_files import mapped, piece_of, spans_of
from paceline.data.graph.columns import NodeColumns
from paceline.data.graph.feature_files import FeatureFile
from paceline.data.graph.feature_store import FeatureSource, NoFeatures, store_features
from paceline.data.graph.first_release import PlainColumns
from paceline.data.graph.labels import FIRST_RULES, read_labels, warn_of_capitals
from paceline.data.graph.layouts import read_graph
from paceline.data.graph.nodes import ONLY_TYPE, NodeList, Warn
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.scaling import fit_large_columns
from paceline.data.graph.sorting import sorted_edges, write_edges, write_offsets
from paceline.data.reading import columns_of
from paceline.errors import InputError

_DIGESTED = (
    "offsets",
    "neighbours",
    "labels",
    "splits",
    "weights",
    "relations",
    "edge_splits",
    "types",
    "label_values",
)


def convert(
    paths: list[Path], folder: Path, settings: GraphOptions, model: dict[str, Any] | None, labelled: bool, warn: Warn
) -> dict[str, Any]:
    """Fill the folder, and return what `Graph.about` holds. `model` is a trained one's features, which it must suit."""
    source, is_first_release = paths[0], model is not None and "encoding" not in model
    raw = read_graph(paths, folder, settings, labelled, model is None, is_first_release, warn)
    degrees = write_edges(sorted_edges(raw.edges.pieces(), folder), folder)
    nodes = raw.edges.nodes()
    if (count := len(nodes.ids)) >= 2**31:
        raise InputError(f"{source} has {count:,} nodes, and the most is {2**31 - 1:,}.")
    write_offsets(degrees, count, folder)
    raw.edges.remark(warn, training=model is None)
    about: dict[str, Any] = {"nodes": count, "edges": int(degrees.sum()), "dangling": raw.edges.dangling, "parts": 1}
    about |= {"duplicates": raw.edges.listed - about["edges"], "lists_edge_splits": raw.edges.has_splits}
    if nodes.types is not None:
        about |= {"node_types": nodes.index.type_names, "relations": raw.edges.relations}
        np.save(folder / "types.npy", nodes.types)
        names = {relation[1] for relation in about["relations"]}, about["node_types"]
        for each in names:
            warn_of_capitals(each, "type", warn)
        if model is None and about["node_types"] == [ONLY_TYPE] and len(about["relations"]) < 2:
            warn(f"--typed finds one type of node and one of edge in {source}. Name their column with --type-column.")
    np.save(folder / "keys.npy", nodes.index.keys)
    np.save(folder / "owners.npy", np.zeros(count, np.int16))
    about["ids_digest"] = _store_ids(nodes, folder / "ids.json")
    rules = None if model is None else model.get("labels", FIRST_RULES)
    about |= _store_labels(nodes if labelled else None, count, settings, rules, folder, warn)
    about["digest"] = _digest([file for name in _DIGESTED if (file := folder / f"{name}.npy").exists()])
    if is_first_release:
        assert model is not None
        sources, read = _as_first_release(nodes, raw.features, folder, settings, model, warn)
    else:
        sources, read = _encoded(nodes, raw.features, folder, settings, model and model["encoding"], warn)
    training = mapped(folder / "splits.npy") == 0
    counted = training if training.any() else ~training
    return about | read | store_features(sources or [NoFeatures()], counted, model["sparse"] if model else None, folder)


def _encoded(
    nodes: NodeList,
    file: FeatureFile | None,
    spool: Path,
    settings: GraphOptions,
    encoding: dict[str, Any] | None,
    warn: Warn,
) -> tuple[list[FeatureSource], dict[str, Any]]:
    """Return the sources of features, and how they are encoded: as a trained model's were, or as suits them."""
    sources, fit = list[FeatureSource](), encoding and encoding["table"]
    if fit and nodes.table is None:
        raise InputError("The model reads columns of a table of nodes, and this graph has none. Add nodes.csv.")
    if nodes.table is not None and (fit or encoding is None):
        columns = NodeColumns(nodes, spool, settings, fit, warn)
        sources, fit = [columns] if columns.fit else [], columns.fit
    width = file.width if file else 0
    if encoding and width != encoding["file_width"]:
        raise InputError(
            f"The graph has {width:,} features in a file, but the model was trained on {encoding['file_width']:,}. "
            "Give the same ones, as features.npy or features.npz."
        )
    if file is not None:
        file.scaling = encoding["file"] if encoding else fit_large_columns(file.sample())
        sources.append(file)
    kinds = columns_of(fit["reading"]) if fit else None
    return sources, {
        "encoding": {"table": fit, "file": file and file.scaling, "file_width": width},
        "feature_names": [*map(column_key, kinds.features)] if kinds else [],
    }


def _as_first_release(
    nodes: NodeList, file: FeatureFile | None, spool: Path, settings: GraphOptions, model: dict[str, Any], warn: Warn
) -> tuple[list[FeatureSource], dict[str, Any]]:
    if nodes.table and len(nodes.table.paths) > 1:
        raise InputError("This model is of the first release, and needs the nodes in one file. Join their parts.")
    columns = nodes.table and PlainColumns(nodes.table.paths[0], spool, settings, model["feature_names"], warn)
    sources = [each for each in (columns, file) if each and each.width]
    if not sources:
        raise InputError(f"The graph has no features, but the model was trained on {model['width']:,}. Add them.")
    return [*sources], {"feature_names": columns.names if columns else []}


def _store_ids(nodes: NodeList, path: Path) -> str:
    hashed = hashlib.sha256()
    with path.open("wb") as file:
        for span in spans_of(len(nodes.ids)):
            text = json.dumps(nodes.ids[span].to_pylist())[1:-1]
            text = (", " if span.start else "[") + text + "]" * (span.stop == len(nodes.ids))
            file.write(content := text.encode())
            hashed.update(content)
    if nodes.types is not None:
        hashed.update(nodes.index.keys.data)
    return hashed.hexdigest()[:16]


def _store_labels(
    nodes: NodeList | None, count: int, settings: GraphOptions, rules: dict[str, Any] | None, folder: Path, warn: Warn
) -> dict[str, Any]:
    numbers, about = np.full(count, -1, np.int32), dict[str, Any](classes=[])
    if nodes is not None and nodes.labels is not None:
        labels = read_labels(nodes.labels, settings, rules, warn)
        numbers, about = labels.numbers, {"classes": labels.classes, "labels": labels.rules}
        if labels.values is not None:
            np.save(folder / "label_values.npy", labels.values)
    given: Array | None = None if nodes is None else nodes.splits
    splits = np.where(numbers >= 0, 0 if given is None else given, -1).astype(np.int8)
    if given is not None and (unlabelled := int((splits != given).sum())):
        warn(f"{unlabelled:,} nodes have a split but no label. They are not trained on, and count in no metric.")
    np.save(folder / "labels.npy", numbers)
    np.save(folder / "splits.npy", splits)
    return about


def _digest(files: list[Path]) -> str:
    """Return `arrays.digest` of the files' arrays, without holding any."""
    hashed = hashlib.blake2b(digest_size=8)
    for file in files:
        array = mapped(file)
        hashed.update(f"{array.dtype.str}{array.shape}".encode())
        for span in spans_of(len(array)):
            hashed.update(piece_of(file, span).data)
    return hashed.hexdigest()
