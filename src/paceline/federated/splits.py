"""Partitioning rows among simulated clients. Every row goes to exactly one client."""

import numpy as np

from paceline.arrays import Array, Indices
from paceline.kernels.keyed import key_for, permutation


def split_rows(how: str, labels: Array, clients: int, seed: int, groups: Array | None = None) -> list[Indices]:
    """Return each client's row indices. A group stays together, and counts as having its first row's label."""
    if groups is not None:
        _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
        return [np.flatnonzero(np.isin(members, own)) for own in split_rows(how, labels[firsts], clients, seed)]
    order = permutation(key_for(seed, "split"), len(labels))
    if how == "iid":
        return [np.sort(each) for each in np.array_split(order, clients)]
    if how == "shards":  # As in the FedAvg paper: sorted by label, and two shards to a client.
        shards = np.array_split(order[labels[order].argsort(kind="stable")], 2 * clients)
        pairs = permutation(key_for(seed, "shards"), 2 * clients).reshape(clients, 2)
        return [np.sort(np.concatenate([shards[one], shards[other]])) for one, other in pairs]
    draws, pieces = np.random.default_rng(int(key_for(seed, "dirichlet"))), []
    for label in np.unique(labels):
        own, shares = order[labels[order] == label], draws.dirichlet([float(how.partition(":")[2])] * clients)
        pieces.append(np.split(own, np.rint(shares.cumsum()[:-1] * len(own)).astype(np.int64)))
    return [np.sort(np.concatenate(own)) for own in zip(*pieces, strict=True)]


def held_back(share: float, rows: int, groups: Array | None, seed: int, client: str) -> Array:
    """Return which of a client's rows are held out: a seeded share of them, or of its groups."""
    units = np.arange(rows) if groups is None else np.unique(groups, return_inverse=True)[1]
    count = len(np.unique(units))
    return np.asarray((permutation(key_for(seed, "holdout", client), count) < int(share * count))[units])
