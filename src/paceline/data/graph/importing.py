"""From a user's files, or a saved partition, to a `Graph` in a scratch folder."""

import hashlib
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from paceline.arrays import Array, digest
from paceline.data.dialect import column_key
from paceline.data.files import downloaded
from paceline.data.graph import matrix, saved
from paceline.data.graph.store import ABOUT, SPLITS, Graph, by_target, linked_stamps, save_part, targets_of
from paceline.data.options import GraphOptions
from paceline.errors import InputError
from paceline.object_storage import is_url
from paceline.storage import writing_to

if TYPE_CHECKING:
    from paceline.data.graph.layouts import RawGraph

_MOST_CLASSES = 10_000


def open_graph(
    data: Sequence[str],
    spool: Path,
    settings: GraphOptions,
    notify: Callable[[str], None],
    columns: Sequence[str] | None = None,
) -> Graph:
    paths = [downloaded(each, spool) if is_url(each) else Path(each) for each in data]
    if len({path.parent if path.is_file() else path for path in paths}) != 1:
        raise InputError(f"A graph is one folder, but {len(paths)} paths were given. Name just that folder.")
    folder = Path(tempfile.mkdtemp(prefix="graph-", dir=spool))
    with writing_to(spool):
        return _imported(paths[0], folder, settings, notify, columns)


def _imported(
    source: Path, folder: Path, settings: GraphOptions, notify: Callable[[str], None], columns: Sequence[str] | None
) -> Graph:
    if saved.is_partition(source):
        about = saved.link(source, folder)
        if held := [name for name in settings.ignore if column_key(name) in about["feature_names"]]:
            raise InputError(f"{source} was saved with the feature {held[0]}. Give --ignore to `paceline partition`.")
    else:
        from paceline.data.graph.layouts import read_graph  # Roles that get the graph ready-made need no Arrow.

        about = _store(read_graph(source, folder.parent, settings, columns), folder, notify)
    (folder / ABOUT).write_text(json.dumps(about | {"source": str(source), "stamps": linked_stamps(folder)}))
    graph = Graph(folder)
    if settings.symmetric:
        both_ways = by_target(graph.neighbours, targets_of(graph.offsets), graph.count, symmetric=True)
        for name, array in zip(("offsets", "neighbours"), both_ways, strict=True):
            (folder / f"{name}.npy").unlink()  # It may be a link to the user's own file.
            np.save(folder / f"{name}.npy", array)
    return Graph(folder)


def describe(graph: Graph) -> list[str]:
    about, edges = graph.about, len(graph.neighbours)
    reached = np.diff(graph.offsets) > 0
    reached[graph.neighbours] = True
    both_ways = f" ({about['edges']:,} before --symmetric)" if edges != about["edges"] else ""
    sizes = ", ".join(f"{len(graph.nodes_in(split)):,} {split}" for split in SPLITS)
    return [
        f"Graph: {graph.count:,} nodes, {edges:,} edges{both_ways}, mean degree {edges / graph.count:.1f}; "
        f"{graph.width:,} {'sparse' if about['sparse'] else 'dense'} features, {len(about['classes']):,} classes",
        f"Splits: {sizes}",
        f"Found: {about['dangling']:,} dangling edges, {about['duplicates']:,} duplicate edges, "
        f"{graph.count - int(reached.sum()):,} isolated nodes",
    ]


def _store(raw: "RawGraph", folder: Path, notify: Callable[[str], None]) -> dict[str, Any]:
    count, joined = len(raw.ids), (raw.sources >= 0) & (raw.targets >= 0)
    offsets, neighbours = by_target(raw.sources[joined], raw.targets[joined], count)
    classes, labels = _numbered(raw.labels)
    if alike := [name for name, many in Counter(map(str.casefold, classes)).items() if many > 1]:
        raw.remarks.append(
            f"The label {alike[0]!r} is written with different capitals, and each is a class of its own."
        )
    splits = np.where(labels >= 0, raw.splits, -1).astype(np.int8)
    if unlabelled := int((splits != raw.splits).sum()):
        raw.remarks.append(f"{unlabelled:,} nodes have a split but no label, and so are in none.")
    arrays = {"offsets": offsets, "neighbours": neighbours, "labels": labels, "splits": splits}
    for name, array in (arrays | {"owners": np.zeros(count, np.int16)}).items():
        np.save(folder / f"{name}.npy", array)
    (folder / "ids.json").write_bytes(ids := json.dumps(raw.ids).encode())
    for remark in raw.remarks:
        notify(f"Warning: {remark}")
    return {
        "nodes": count,
        "edges": len(neighbours),
        "dangling": int((~joined).sum()),
        "duplicates": int(joined.sum()) - len(neighbours),
        "classes": classes,
        "parts": 1,
        "ids_digest": hashlib.sha256(ids).hexdigest()[:16],
        "digest": digest(arrays.values()),
    } | _store_features(raw, splits == 0, folder)


def _numbered(labels: Any) -> tuple[list[str], Array]:
    """Number the classes in order of name, or of value where all are numbers."""
    import pyarrow.compute as pc

    names = pc.unique(labels).drop_null()
    if len(names) > _MOST_CLASSES:
        raise InputError(
            f"There are {len(names):,} different labels, but at most {_MOST_CLASSES:,} classes. Group them."
        )
    texts = names.to_pylist()
    try:
        keys: list[Any] = list(map(Decimal, texts))  # So that 1 and 1.0 are one class, under its shortest name.
        order = sorted(set(keys))
    except ArithmeticError:
        keys, order = texts, sorted(texts)
    spellings = {
        key: text for text, key in sorted(zip(texts, keys, strict=True), key=lambda pair: (-len(pair[0]), pair[0]))
    }
    numbers = {key: number for number, key in enumerate(order)}
    places = np.asarray(pc.index_in(labels, names).fill_null(-1))
    return [spellings[key] for key in order], np.array([*map(numbers.__getitem__, keys), -1], np.int32)[places]


def _store_features(raw: "RawGraph", training: Array, folder: Path) -> dict[str, Any]:
    rows, is_sparse = raw.features, matrix.is_sparse(raw.features)
    with np.errstate(over="ignore"):
        if is_sparse:
            save_part(folder, 0, rows := _canonical(rows))
        else:
            rows = _stored_dense(rows, raw.feature_file, folder)
    (count, width), hashed = rows.shape, hashlib.sha256()
    moments = np.zeros((2, 0 if is_sparse else width))
    origin = 0 if is_sparse else rows[training.argmax()].astype(np.float64)  # Keeps large offsets out of the squares.
    for span in matrix.chunks(count, 1 if is_sparse else width):
        chunk = rows[span]
        if not (finite := np.isfinite(matrix.values_of(chunk))).all():
            row = span.start + int(np.argwhere(matrix.with_values(chunk, ~finite))[0][0])
            raise InputError(
                f"{raw.feature_file}, row {row + 1}: a feature of the node {raw.ids[row]!r:.60} is missing, or is "
                "beyond float32's range. Fill it in."
            )
        for array in matrix.to_arrays(chunk).values():
            hashed.update((array.astype(np.int64) if array.dtype.kind == "i" else array).data)
        if not is_sparse:
            centred = chunk[training[span]] - origin
            moments += centred.sum(axis=0), np.einsum("ij,ij->j", centred, centred)
    mean, square = moments / max(1, training.sum())
    return {
        "width": width,
        "sparse": is_sparse,
        "values": rows.nnz if is_sparse else count * width,
        "feature_names": raw.feature_names,
        "feature_digest": hashed.hexdigest()[:16],
        "mean": (mean + origin).tolist(),
        "spread": np.sqrt(np.maximum(0, square - mean**2)).tolist(),
    }


def _canonical(rows: matrix.Matrix) -> matrix.Matrix:
    rows = rows.astype(np.float32)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    index = np.int32 if rows.nnz < 2**31 else np.int64
    rows.indices, rows.indptr = rows.indices.astype(index), rows.indptr.astype(index)
    return rows


def _stored_dense(rows: Array, source: Path, folder: Path) -> Array:
    (folder / "part-0").mkdir()
    file = folder / "part-0/values.npy"
    as_it_lies = source.suffix == ".npy" and np.load(source, mmap_mode="r").shape == rows.shape
    if as_it_lies and rows.dtype == np.float32 and rows.flags.c_contiguous:
        file.symlink_to(source.absolute())
        return rows
    copy = np.lib.format.open_memmap(file, "w+", np.float32, rows.shape)
    for span in matrix.chunks(*rows.shape):
        copy[span] = rows[span]
    return np.asarray(copy)
