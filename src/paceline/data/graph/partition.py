"""Giving each node an owner, and each owner a cache. This is only placement: any answer trains the same model."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np
from scipy import sparse

from paceline.arrays import Array, Indices
from paceline.data.graph.sampling import neighbours_of
from paceline.data.graph.store import Graph, by_target, targets_of
from paceline.errors import InputError
from paceline.kernels.keyed import key_for, permutation

_TOLERANCE = 1.03
_FEWEST_FOR_METIS = 16  # With fewer nodes in a part it may crash, or write to standard output.
_MOST_EDGES, _FEWEST_DRAWN = 2_000_000, 4  # Beyond that METIS sees a draw of each node's edges, as training does.


def missing_metis(method: str, parts: int) -> str | None:
    """Return a warning if these parts should come from METIS, and it is not installed."""
    if method == "random" or parts == 1 or find_spec("pymetis"):
        return None
    return (
        "Warning: pymetis is not installed, since it has no wheel for Linux on Arm. The parts are drawn at random in "
        "the same sizes, so workers fetch more features from each other. To get METIS, install a C++ compiler and "
        "run: pip install pymetis"
    )


def partition(
    graph: Graph, method: str, speeds: Sequence[float], sizes: Indices, limits: Sequence[int] = (), seed: int = 0
) -> tuple[Array, dict[str, Any]]:
    """Return each node's part, and a report. `sizes` are the nodes' bytes, and `limits` the most for each part."""
    most = np.resize(np.array(limits or np.inf, np.float64), len(speeds))
    targets, rows = _capped(speeds, most, sizes), graph.training_rows()
    links = _undirected(graph, seed)
    if missing_metis(method, len(speeds)):
        method = "random"  # The report says so too, so that no comparison takes these parts for METIS's.
    if method == "random" or len(speeds) == 1 or not links.nnz or graph.count * targets.min() < _FEWEST_FOR_METIS:
        owners = _drawn_owners(graph.count, targets, seed)
    else:
        owners = _metis(links, rows, targets, seed)
    # METIS balances one weight, and may miss even that, so training rows and bytes are each evened out here.
    _even_out(links, owners, rows > 0, rows, targets * rows.sum(), most * np.inf)
    _even_out(links, owners, rows == 0, sizes, targets * sizes.sum(), most)
    if (np.bincount(owners, sizes, len(speeds)) > most).any():
        _even_out(links, owners, np.ones(graph.count, bool), sizes, targets * sizes.sum(), most)
    check_limits(owners, sizes, limits)
    shares = np.array(speeds) / sum(speeds)
    return owners, {"method": method, "speeds": shares.tolist()} | _report(graph, owners, targets, sizes)


def most_read(reads: Array, sizes: Indices, room: int) -> Indices:
    """Return the nodes that are read most for their size, as far as they fit in so many bytes."""
    order = np.argsort(-reads / sizes, kind="stable")
    return order[: sizes[order].cumsum().searchsorted(room, "right")]


def check_limits(owners: Array, sizes: Indices, limits: Sequence[int]) -> None:
    for part, held in enumerate(np.bincount(owners, sizes) if limits else ()):
        if held > (limit := limits[part % len(limits)]):
            raise InputError(
                f"Part {part}'s features take {held:,.0f} bytes, but --memory allows {limit:,}. Raise it or, if the "
                "parts are saved ones, give the same --memory to `paceline partition`."
            )


def _capped(speeds: Sequence[float], most: Array, sizes: Indices) -> Array:
    """Return shares in proportion to speed, but for parts that cannot hold theirs."""
    if most.sum() < sizes.sum():
        raise InputError(
            f"The features take {sizes.sum():,} bytes, but --memory allows {most.sum():,.0f} in all. Raise it, add "
            "workers, or add --half-features."
        )
    # A node is not split, so each part stays one short of its limit if the others have the room.
    roomy = np.maximum(1, most - sizes.max())
    caps, full = (roomy if roomy.sum() >= sizes.sum() else most) / sizes.sum(), np.zeros(len(speeds), bool)
    while not full.all():
        shares = np.where(full, caps, np.array(speeds) * (1 - caps[full].sum()) / np.array(speeds)[~full].sum())
        if not (shares > caps).any():
            return np.asarray(shares)
        full |= shares > caps
    return np.asarray(caps / caps.sum())


def _undirected(graph: Graph, seed: int) -> Any:
    """METIS needs every edge both ways, once, and no loops."""
    offsets, sources = graph.offsets, graph.neighbours
    if len(sources) > _MOST_EDGES:
        fanout = max(_FEWEST_DRAWN, _MOST_EDGES // graph.count)
        offsets, sources = neighbours_of(graph, np.arange(graph.count), fanout, key_for(seed, "partition"))
    targets = targets_of(offsets)
    offsets, sources = by_target(sources[sources != targets], targets[sources != targets], graph.count, symmetric=True)
    return sparse.csr_array((np.ones(len(sources), np.float32), sources, offsets), (graph.count, graph.count))


def _drawn_owners(count: int, targets: Array, seed: int) -> Array:
    places = (permutation(key_for(seed, "partition"), count) + 0.5) / count
    return targets.cumsum()[:-1].searchsorted(places).astype(np.int16)


def _metis(links: Any, rows: Indices, targets: Array, seed: int) -> Array:
    import pymetis

    index = pymetis.zero_copy_dtype()
    # Rows weigh about as much as the nodes do, or up to eight times that.
    weights = 1 + rows * min(1000, len(rows) // max(1, rows.sum()))
    if rows.sum() > len(rows):
        weights += rows // -(-rows.sum() // (8 * len(rows)))
    found = pymetis.part_graph(
        len(targets),
        pymetis.CSRAdjacency(links.indptr.astype(index), links.indices.astype(index)),
        vweights=weights.astype(index),
        tpwgts=(targets / targets.sum()).tolist(),
        options=pymetis.Options(seed=seed % 2**31),
    )
    return np.array(found.vertex_part, np.int16)


def _even_out(links: Any, owners: Array, movable: Array, weights: Array, wanted: Array, most: Array) -> None:
    """Move nodes from the fullest part to the emptiest, those first that cut the fewest edges by it."""
    stuck = np.zeros(len(wanted), bool)
    for _ in range(4 * len(wanted)):
        loads = np.bincount(owners, weights, len(wanted))
        over = ~stuck & (loads > np.minimum(most, wanted * _TOLERANCE + 1))
        if not over.any() and not (loads < wanted / _TOLERANCE - 1).any():
            return
        source = int(np.argmax(np.where(over if over.any() else ~stuck, loads - wanted, -np.inf)))
        target = int(np.argmax(wanted - loads))
        nodes = np.flatnonzero(movable & (owners == source))
        gains = links[nodes] @ ((owners == target).astype(np.float32) - (owners == source))
        nodes = nodes[np.argsort(-gains, kind="stable")]
        running = weights[nodes].cumsum()
        enough = running.searchsorted(min(loads[source] - wanted[source], wanted[target] - loads[target])) + 1
        moved = nodes[: min(enough, running.searchsorted(most[target] - loads[target], "right"))]
        owners[moved] = target
        stuck[source] = len(moved) in (0, len(nodes))


def _report(graph: Graph, owners: Array, targets: Array, sizes: Indices) -> dict[str, Any]:
    parts, training = len(targets), graph.training_rows()
    nodes, trained, held = (np.bincount(owners, each, parts) for each in (None, training, sizes))
    cut = int(np.count_nonzero(np.repeat(owners, np.diff(graph.offsets)) != owners[graph.neighbours]))
    achieved = trained / trained.sum() if training.any() else nodes / graph.count
    return {
        "cut_edges": cut,
        "cut": cut / max(1, len(graph.neighbours)),
        "feature_bytes": int(sizes.sum()),
        "parts": [
            {"target_share": float(targets[part]), "achieved_share": float(achieved[part]), "nodes": int(nodes[part])}
            | {"train_nodes": int(trained[part]), "feature_bytes": int(held[part])}
            for part in range(parts)
        ],
    }
