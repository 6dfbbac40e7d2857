"""Sorting edges by target on disk, in memory that grows with the nodes and not with the edges.

An edge is a record with a `source` and a `target`, and perhaps a `relation`, a `weight`, a `split`, and `mirrored` if
it is only the reverse of one that was listed.
"""

from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from paceline.arrays import Array, Indices
from paceline.data.graph.array_files import ArrayFile, piece_of, spans_of

MOST_RELATIONS = 1 << 10

# Each field's type, and the file that holds it once the edges are sorted.
FIELDS = {"source": "int32", "target": "int32", "relation": "int16", "weight": "float32", "split": "int8"}
FIELDS |= {"mirrored": "bool"}
FILES = {"source": "neighbours", "relation": "relations", "weight": "weights", "split": "edge_splits"}

# A bucket holds about so many edges and nodes. That leaves a key of 63 bits room for a target, a relation and a source.
_BUCKET = 1 << 21
_SOURCE_BITS, _RELATION_BITS = 31, 10


def edge_records(**fields: Array | None) -> Array:
    """Fields that are None are left out."""
    given = {name: values for name in FIELDS if (values := fields.get(name)) is not None}
    records = np.empty(len(given["source"]), [(name, FIELDS[name]) for name in given])
    for name, values in given.items():
        records[name] = values
    return records


def fields_of(records: Array) -> dict[str, Array]:
    return {name: records[name] for name in records.dtype.names or ()}


def sorted_edges(pieces: Iterator[Array], scratch: Path) -> Iterator[Array]:
    """Yield the edges by target, relation and source, each once. There is at least one piece, in and out."""
    first = next(pieces)
    unsorted, bucketed = ArrayFile(scratch / "unsorted.npy", first.dtype), scratch / "bucketed"
    degrees = np.zeros(1, np.int64)
    for edges in chain([first], pieces):
        if (needed := int(edges["target"].max(initial=0)) + 1) > len(degrees):
            degrees = np.concatenate([degrees, np.zeros(max(needed, len(degrees)), np.int64)])
        np.add.at(degrees, edges["target"], 1)
        unsorted.append(edges)
    buckets = np.unique((degrees + 1).cumsum() // _BUCKET, return_inverse=True)[1].astype(np.uint16)
    starts = np.append(0, np.bincount(buckets, degrees, 1).astype(np.int64).cumsum())
    _distribute(unsorted, buckets, starts, bucketed)
    unsorted.path.unlink()
    for start, stop in pairwise(starts.tolist()):
        yield _merged(np.fromfile(bucketed, first.dtype, stop - start, offset=start * first.itemsize))
    bucketed.unlink()


def _distribute(unsorted: ArrayFile, buckets: Array, starts: Indices, out: Path) -> None:
    """Write each edge to its bucket's range of the file, in the order in which they came."""
    ends = starts[:-1].copy()
    with out.open("wb") as file:
        for span in spans_of(unsorted.count):
            edges = piece_of(unsorted.path, span)
            own = buckets.take(edges["target"])
            sizes = np.bincount(own, minlength=len(ends))
            for bucket, part in enumerate(np.split(edges.take(own.argsort(kind="stable")), sizes.cumsum()[:-1])):
                file.seek(int(ends[bucket]) * edges.itemsize)
                file.write(part.view(np.uint8).data)
            ends += sizes


def _merged(edges: Array) -> Array:
    """Sort a bucket. A repeated edge gets the sum of its weights, and the latest of its splits."""
    if not len(edges):
        return edges
    fields, least = fields_of(edges), edges["target"].min()
    keys = (fields["target"] - least).astype(np.int64) << _RELATION_BITS | fields.get("relation", 0)
    keys = keys << _SOURCE_BITS | fields["source"]
    if others := fields.keys() - {"source", "target", "relation"}:
        order = keys.argsort(kind="stable")  # So that weights are added in one order on every machine.
        keys, fields = keys.take(order), {name: fields[name].take(order) for name in others}
    else:
        keys.sort()
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    merged, keys = np.empty(len(firsts), edges.dtype), keys.take(firsts)
    merged["source"], merged["target"] = keys & (2**_SOURCE_BITS - 1), (keys >> _SOURCE_BITS + _RELATION_BITS) + least
    if "relation" in fields_of(merged):
        merged["relation"] = keys >> _SOURCE_BITS & (MOST_RELATIONS - 1)
    if "mirrored" in others:
        merged["mirrored"] = np.minimum.reduceat(fields["mirrored"], firsts)
    if "split" in others:
        merged["split"] = np.maximum.reduceat(fields["split"], firsts)
    if "weight" in others:
        weights = fields["weight"].astype(np.float64)
        if "mirrored" in others:  # An edge that is listed both ways keeps its own weight in each.
            weights *= fields["mirrored"] == merged["mirrored"].repeat(np.diff(firsts, append=len(weights)))
        merged["weight"] = np.add.reduceat(weights, firsts)
    return merged


def write_edges(pieces: Iterator[Array], folder: Path) -> Indices:
    """Write sorted edges as the arrays of a `Graph`, all but the offsets. Return the first nodes' counts of edges."""
    files: dict[str, ArrayFile] = {}
    degrees = [np.zeros(0, np.int64)]
    for edges in pieces:
        fields = fields_of(edges)
        files = files or {
            name: ArrayFile(folder / f"{FILES[name]}.npy", FIELDS[name]) for name in fields if name in FILES
        }
        for name, file in files.items():
            file.append(fields[name])
        degrees.append(np.bincount(fields["target"] - sum(map(len, degrees))))
    return np.concatenate(degrees)


def write_offsets(degrees: Indices, count: int, folder: Path) -> None:
    np.save(folder / "offsets.npy", np.pad(degrees, (1, count - len(degrees))).cumsum())


def stored_edges(folder: Path, offsets: Indices) -> Iterator[Array]:
    """Yield what `write_edges` wrote, in at least one piece."""
    paths = {name: path for name in FILES if (path := folder / f"{FILES[name]}.npy").exists()}
    for span in [*spans_of(int(offsets[-1]))] or [slice(0, 0)]:
        first, stop = offsets.searchsorted(span.start, "right") - 1, offsets.searchsorted(span.stop)
        sizes = np.diff(offsets[first : stop + 1].clip(span.start, span.stop))
        targets = np.arange(first, first + len(sizes)).repeat(sizes)
        yield edge_records(target=targets, **{name: piece_of(path, span) for name, path in paths.items()})
