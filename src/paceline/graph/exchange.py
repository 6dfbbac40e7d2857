"""Workers that hold a part of the features each, serve it to the others, and keep a cache of theirs."""

import threading
from collections.abc import Sequence

import numpy as np

from paceline.arrays import Array, Indices
from paceline.graph import matrix
from paceline.graph.features import Features, Form, loaded, slots_of
from paceline.graph.matrix import Matrix
from paceline.graph.store import Graph
from paceline.wire.message import BadMessage, Message
from paceline.wire.sockets import Link, Listener, refusal

_IDLE_SECONDS = 60.0


def occupy(
    graph: Graph, form: Form, owners: Array, worker: int, cached: Indices, listener: Listener, peers: Sequence[str]
) -> Features:
    """Load a worker's part, start serving it, and fill the cache from the others."""
    own = np.flatnonzero(owners == worker)
    cached = cached[np.lexsort((cached, owners[cached]))]  # The order in which they will come.
    held = loaded(graph, own, form, len(cached))
    slots = slots_of(np.concatenate([own, cached]), graph.count)
    threading.Thread(target=_serve, args=(listener, held, slots, len(own)), name="features", daemon=True).start()
    links = {peer: Link(listener.network, at, f"worker {peer}") for peer, at in enumerate(peers) if peer != worker}
    fetch = _Fetcher(owners, links, held)
    if len(cached) and matrix.is_sparse(held):
        held = matrix.stack([held, fetch(cached)[0]])
    elif len(cached):
        for span in matrix.chunks(len(cached), graph.width):
            held[len(own) :][span] = fetch(cached[span])[0]
    return Features(held, slots, fetch, len(own))


def most_read(reads: Array, sizes: Indices, room: float) -> Indices:
    """Return the nodes that are read most for their size, as far as they fit in so many bytes."""
    order = np.argsort(-reads / sizes, kind="stable")
    return order[: sizes[order].cumsum().searchsorted(room, "right")]


class _Fetcher:
    """A `Fetch`. It asks all owners at once."""

    def __init__(self, owners: Array, links: dict[int, Link], like: Matrix) -> None:
        self._owners, self._links, self._dtype, self._width = owners, links, like.dtype, like.shape[1]
        self._asking = threading.Lock()

    def __call__(self, nodes: Indices) -> tuple[Matrix, Indices]:
        owners = self._owners.take(nodes)
        asked = {peer: places for peer in self._links if len(places := np.flatnonzero(owners == peer))}
        with self._asking:
            for peer, places in asked.items():
                self._links[peer].send(Message("features", arrays={"nodes": nodes.take(places)}))
            pieces = [self._rows(self._links[peer].receive(), len(places)) for peer, places in asked.items()]
        return matrix.stack(pieces), np.concatenate(list(asked.values()))

    def _rows(self, reply: Message, count: int) -> Matrix:
        try:
            rows = matrix.from_arrays(reply.arrays, self._width)
        except (KeyError, ValueError) as error:
            raise BadMessage(f"A worker sent features that cannot be used: {error}.") from None
        if rows.shape[0] != count or rows.dtype != self._dtype:
            raise BadMessage("A worker sent other features than were asked for.")
        return rows


def _serve(listener: Listener, held: Matrix, slots: Array, own: int) -> None:
    while True:  # Until the process ends.
        if (arrival := listener.receive(_IDLE_SECONDS)) is None:
            continue
        try:
            nodes = arrival[1].array("nodes", np.int64, None)
            places = slots.take(nodes, mode="clip")
            if ((nodes < 0) | (nodes >= len(slots)) | (places < 0) | (places >= own)).any():
                raise BadMessage("It does not own all of those nodes.")
            listener.offer(arrival[0], Message("features", arrays=matrix.to_arrays(matrix.take(held, places))))
        except BadMessage as error:
            listener.offer(arrival[0], refusal(error))
