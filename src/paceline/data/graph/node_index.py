"""From the user's ids to the nodes' numbers. An id is known by its key: a hash of it and of its type's name."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paceline.arrays import Array, Bytes, Ids, Indices
from paceline.embedding import index
from paceline.kernels.hashing import hash_text
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import key_for, mix

UNKNOWN, AMBIGUOUS = index.MISSING, -2


def keys_of(ids: Any, type_names: Sequence[str] = (), types: Array | int = 0) -> Ids:
    """`ids` are texts, or an Arrow array of large strings. `types` are places among the names, if there are any."""
    if isinstance(ids, list):
        texts = [each.encode(errors="replace") for each in ids]
        content, offsets = b"".join(texts), np.cumsum([0, *map(len, texts)])
    else:
        _, starts, content = ids.buffers()
        offsets = np.frombuffer(starts, np.int64)[ids.offset : ids.offset + len(ids) + 1].copy()
    salts = np.array([key_for("node type", name) for name in type_names] or [np.uint64(0)], np.uint64)
    text = np.frombuffer(content or b"", np.uint8)
    text.flags.writeable = False  # So that one compiled version serves.
    return _hashed(text, offsets, np.broadcast_to(salts[types], len(ids)).copy())


@compiled
def _hashed(text: Bytes, offsets: Indices, keys: Ids) -> Ids:
    for at in range(len(keys)):
        keys[at] = mix(keys[at] ^ hash_text(text, offsets[at], offsets[at + 1], np.uint64(0)))
    return keys


class NodeIndex:
    """Nodes are numbered in the order in which they were added."""

    def __init__(self, type_names: Sequence[str] = ()) -> None:
        self.type_names, self.count = list(type_names), 0
        self._keys, self._index = np.empty(0, np.uint64), np.zeros(1, np.uint32)

    @property
    def keys(self) -> Ids:
        return self._keys[: self.count]

    def add(self, keys: Ids) -> Indices:
        """Return each key's node, which is a new one if there was none."""
        if (needed := self.count + len(keys)) > len(self._keys):
            self._keys = np.resize(self._keys, max(needed, 2 * self.count))
            self._index = np.zeros(index.size_for(len(self._keys), 2 * len(self._keys)), np.uint32)
            index.refill(self._index, self.keys)
        nodes, self.count = index.find(self._index, self._keys, self.count, np.require(keys, None, ["C", "W"]), True)
        return nodes

    def find(self, ids: Any, type_names: Sequence[str] = (), types: Array | int = 0) -> Indices:
        """Return each id's node, or UNKNOWN. In a typed graph, an id with no type is AMBIGUOUS if several have it."""
        if type_names or not self.type_names:
            return index.find(self._index, self._keys, self.count, keys_of(ids, type_names, types), False)[0]
        nodes = np.full(len(ids), UNKNOWN)
        for found in (self.find(ids, [name]) for name in self.type_names):
            nodes = np.where(found == UNKNOWN, nodes, np.where(nodes == UNKNOWN, found, AMBIGUOUS))
        return nodes
