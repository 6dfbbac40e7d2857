"""Workers that hold a part of the features each, serve it to the others, and keep a cache of theirs."""

import threading
from collections.abc import Mapping

import numpy as np

from paceline.arrays import Array, Indices
from paceline.data.graph import matrix
from paceline.data.graph.matrix import Matrix
from paceline.data.graph.store import Graph
from paceline.models.graph.features import Features, FeatureTransform, loaded, slots_of
from paceline.transport.message import BadMessage, Message
from paceline.transport.sockets import IDLE_SECONDS, Link, Listener, refusal


class FeatureExchange:
    """One worker's side. `owners` are each node's part; a worker that joined later has none of its own."""

    def __init__(
        self, graph: Graph, form: FeatureTransform, owners: Array, part: int, cached: Indices, listener: Listener
    ) -> None:
        """Load the part, and start serving it."""
        self._graph, self._form, self._owners, self._network = graph, form, owners, listener.network
        own, self._cached = np.flatnonzero(owners == part), cached[np.lexsort((cached, owners[cached]))]
        self._held, self._own = loaded(graph, own, form, len(cached)), len(own)
        self._slots = slots_of(np.concatenate([own, self._cached]), graph.count)
        self._links: dict[int, Link] = {}
        self._asking = threading.Lock()
        serving = listener, self._held, self._slots, len(own)
        threading.Thread(target=_serve, args=serving, name="features", daemon=True).start()

    def meet(self, peers: Mapping[int, str], generation: int) -> None:
        """Learn who serves which part. The rest is read from this machine's files."""
        with self._asking:
            for link in self._links.values():
                link.close()
            self._links = {part: Link(self._network, at, f"worker {part}", generation) for part, at in peers.items()}

    def filled(self) -> Features:
        """Fill the cache, which is in the order in which `fetch` returns rows."""
        held, cached, graph = self._held, self._cached, self._graph
        # A stretch at a time, since ZeroMQ drops the connection that brings a frame beyond its limit.
        spans = matrix.chunks(len(cached), graph.about["values"] // graph.count) if len(cached) else ()
        if matrix.is_sparse(held):
            held = matrix.stack([held, *(self.fetch(cached[span])[0] for span in spans)])
        else:
            for span in spans:
                held[self._own :][span] = self.fetch(cached[span])[0]
        return Features(held, self._slots, self.fetch, self._own)

    def fetch(self, nodes: Indices) -> tuple[Matrix, Indices]:
        """A `Fetch`. It asks all owners at once."""
        owners = self._owners.take(nodes)
        asked = {part: np.flatnonzero(owners == part) for part in np.flatnonzero(np.bincount(owners)).tolist()}
        with self._asking:
            for part in asked.keys() & self._links.keys():
                self._links[part].send(Message("features", arrays={"nodes": nodes.take(asked[part])}))
            pieces = [self._rows(part, nodes.take(places)) for part, places in asked.items()]
        return matrix.stack(pieces), np.concatenate(list(asked.values()))

    def _rows(self, part: int, nodes: Indices) -> Matrix:
        if part not in self._links:
            return self._form.apply(self._graph.features(nodes))
        try:
            rows = matrix.from_arrays(self._links[part].receive().arrays, self._graph.width)
        except (KeyError, ValueError) as error:
            raise BadMessage(f"worker {part} sent features that cannot be used: {error}.") from None
        if rows.shape[0] != len(nodes) or rows.dtype != self._held.dtype:
            raise BadMessage(f"worker {part} sent other features than were asked for.")
        return rows


def _serve(listener: Listener, held: Matrix, slots: Array, own: int) -> None:
    while True:  # Until the process ends.
        if (arrival := listener.receive(IDLE_SECONDS)) is None:
            continue
        try:
            nodes = arrival[1].array("nodes", np.int64, None)
            places = slots.take(nodes, mode="clip")
            if ((nodes < 0) | (nodes >= len(slots)) | (places < 0) | (places >= own)).any():
                raise BadMessage("It does not own all of those nodes.")
            listener.offer(arrival[0], Message("features", arrays=matrix.to_arrays(matrix.take(held, places))))
        except BadMessage as error:
            listener.offer(arrival[0], refusal(error))
