"""A saved partition: a `Graph`'s folder with a part for each worker, and a manifest with checksums."""

import hashlib
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.graph.array_files import mapped
from paceline.data.graph.store import Graph, save_part
from paceline.errors import InputError
from paceline.storage import check_format, json_checksum, write_json

FORMAT = 2
MANIFEST = "partition.json"

_COMMON = ("ids.json", "offsets.npy", "neighbours.npy", "labels.npy", "splits.npy")
_OPTIONAL = tuple(
    f"{name}.npy" for name in ("keys", "weights", "relations", "edge_splits", "types", "featureless", "label_values")
)


def is_partition(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def save(graph: Graph, owners: Array, report: dict[str, Any], out: Path) -> None:
    """Fill an empty folder. The manifest comes last, so a folder with one is whole."""
    graph = graph.listed
    for name in (*_COMMON, *(name for name in _OPTIONAL if (graph.folder / name).exists())):
        shutil.copyfile(graph.folder / name, out / name)
    np.save(out / "owners.npy", owners)
    for part in range(parts := len(report["speeds"])):
        save_part(out, part, graph.features(np.flatnonzero(owners == part)))
    about = {name: value for name, value in graph.about.items() if name not in ("source", "stamps")}
    files = {str(file.relative_to(out)): _checksum(file) for file in sorted(out.rglob("*")) if file.is_file()}
    manifest = {"format": FORMAT, "graph": about | {"parts": parts, "report": report}, "files": files}
    write_json(out / MANIFEST, manifest | {"sha256": json_checksum(manifest)})


def link(partition: Path, folder: Path) -> dict[str, Any]:
    """Check the files that are there, link them into a scratch folder, and return what `Graph.about` holds."""
    manifest = _read_manifest(partition)
    parts = [part for number in range(manifest["graph"]["parts"]) if (partition / (part := f"part-{number}")).is_dir()]
    common = (*_COMMON, "owners.npy", *(name for name in _OPTIONAL if name in manifest["files"]))
    for name in (*common, *(name for name in manifest["files"] if name.partition("/")[0] in parts)):
        _check(partition, name, manifest)
    for name in (*common, *parts):
        (folder / name).symlink_to((partition / name).absolute())
    offsets, neighbours = mapped(folder / "offsets.npy"), mapped(folder / "neighbours.npy")
    count = manifest["graph"]["nodes"]
    # Compiled code checks no bounds, and a checksum only shows that nothing has changed.
    in_order = len(offsets) == count + 1 and offsets[0] == 0 and (np.diff(offsets) >= 0).all()
    if not (in_order and offsets[-1] == len(neighbours) and ((neighbours >= 0) & (neighbours < count)).all()):
        raise _damaged(partition / "neighbours.npy", "does not fit the nodes")
    for name in ("weights.npy", "relations.npy", "edge_splits.npy"):
        if name in common and mapped(folder / name).shape != neighbours.shape:
            raise _damaged(partition / name, "does not fit the edges")
    return dict(manifest["graph"])


def read_owners(partition: Path, graph: Graph) -> tuple[Array, dict[str, Any]]:
    """Return each node's part and the report, of a partition that was made for this graph's nodes."""
    manifest = _read_manifest(partition)
    if manifest["graph"]["ids_digest"] != graph.about["ids_digest"]:
        raise InputError(
            f"{partition} was made for other nodes than those of {graph.about['source']}, or for another order of "
            "them. Run `paceline partition` again."
        )
    _check(partition, "owners.npy", manifest)
    return np.load(partition / "owners.npy"), manifest["graph"]["report"]


def _read_manifest(partition: Path) -> dict[str, Any]:
    file = partition / MANIFEST
    if not file.is_file():
        raise InputError(
            f"{partition} is no saved partition. Give capacity, equal, random, or the --out of `paceline partition`."
        )
    try:
        manifest = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise _damaged(file, "is not a manifest") from None
    check_format(file, manifest.get("format"), FORMAT)
    if manifest.pop("sha256", None) != json_checksum(manifest):
        raise _damaged(file, "does not match its checksum")
    return manifest


def _check(partition: Path, name: str, manifest: dict[str, Any]) -> None:
    if not (file := partition / name).is_file():
        raise _damaged(file, "is missing")
    if _checksum(file) != manifest["files"].get(name):
        raise _damaged(file, "does not match its checksum")


def _checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def _damaged(file: Path, problem: str) -> InputError:
    return InputError(f"The partition is damaged: {file} {problem}. Copy it again, or run `paceline partition` again.")
