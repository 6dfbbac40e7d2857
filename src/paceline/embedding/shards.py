"""The logical shards into which ids are mixed. One is never split, whatever the cluster."""

import numpy as np

from paceline.arrays import Ids, Indices
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import mix

_SHARD_BITS = 10
LOGICAL_SHARDS = 1 << _SHARD_BITS


@compiled
def shard_of(row_id: np.uint64) -> np.uint64:
    return mix(row_id) >> np.uint64(64 - _SHARD_BITS)


@compiled
def logical_shards(ids: Ids) -> Indices:
    shards = np.empty(len(ids), np.int64)
    for at in range(len(ids)):
        shards[at] = shard_of(ids[at])
    return shards
