"""The sequence of global batches over a user's own data set, which is indexed or iterated."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Indices
from paceline.kernels.keyed import key_for, permutation
from paceline.ps.ledger import Slice
from paceline.trainer.plan import Batches, kept_rows
from paceline.trainer.streams import ENDLESS

UNCHECKED_DATA = "If the items are meant to differ from one reading to the next, add --set check_data=false."

# Items are sorted by length within so many batches. It is part of the order, so changing it changes models.
_SORTED_BATCHES = 50


@dataclass(frozen=True)
class IndexedDataset:
    """Items `first` to `stop` of the job's data set `source`.

    An iterable data set has a `bookmark`, which changes as it is read, and is saved with each checkpoint. It holds the
    `rows` of an epoch once the end has been seen, and the data set's own state before a recent `batch`, if it has any.
    """

    source: str
    first: int
    stop: int  # ENDLESS for an iterable data set
    digest: str  # of a sample of them, or "" if the data is not to be checked
    contents: str = ""  # the digest of what the data set holds in memory, if there is any
    drop_last: bool = False
    sampling: str = ""  # the digest of whatever else shapes the batches
    bookmark: dict[str, Any] | None = None

    def __len__(self) -> int:
        return (self.bookmark and self.bookmark["rows"]) or self.stop - self.first

    @property
    def fingerprint(self) -> str:
        sampled = f"{self.first}+{self.sampling}" if self.sampling else self.first
        return f"{self.digest}:{sampled}:{self.stop}:{self.contents}".removesuffix(":")

    def matches(self, fingerprint: str) -> bool:
        """Compare what both sides know. The first release stored no digest of the contents."""
        pairs = zip(self.fingerprint.split(":"), fingerprint.split(":"), strict=False)
        return all(ours == theirs for ours, theirs in pairs if ours and theirs)


class Sampling(NamedTuple):
    """Each has a number for every item of the data set, or is None."""

    weights: Array | None = None
    lengths: Array | None = None


class IndexedPlan(Batches):
    """Only a plan that is asked for `indices` needs the `sampling`."""

    def __init__(
        self, items: IndexedDataset, batch: int, *, seed: int = 0, shuffle: bool = False, fraction: float = 1.0
    ) -> None:
        self._kept = kept_rows(len(items), fraction)
        super().__init__(self._kept - self._kept % batch * items.drop_last, batch)
        self._items, self._seed, self._shuffle, self.sampling = items, seed, shuffle, Sampling()
        self._orders: dict[int, Indices] = {}

    def indices(self, piece: Slice) -> Indices:
        epoch, step_in_epoch = divmod(piece.step, self.steps_per_epoch)
        if epoch not in self._orders:  # The epoch before stays, since reading runs ahead.
            self._orders = {number: each for number, each in self._orders.items() if number == epoch - 1}
            self._orders[epoch] = self._order(epoch)
        first = step_in_epoch * self.batch
        return self._orders[epoch][first + piece.start : first + piece.stop]

    def _order(self, epoch: int) -> Indices:
        order = np.arange(self._kept)
        if self._kept < len(self._items):  # The first of one seeded ranking, so smaller fractions lie in larger.
            order = np.sort(permutation(key_for(self._seed, "fraction"), len(self._items))[: self._kept])
        order += self._items.first
        if self.sampling.weights is not None:
            order = order[_drawn(self.sampling.weights[order], key_for(self._seed, "draws", epoch))]
        elif self._shuffle:
            order = order[permutation(key_for(self._seed, "rows", epoch), self._kept)]
        order = order[: self.rows]
        return order if self.sampling.lengths is None else self._bucketed(order, self.sampling.lengths, epoch)

    def _bucketed(self, order: Indices, lengths: Array, epoch: int) -> Indices:
        """Regroup the whole batches, so that each holds items of about one length. A short last batch stays."""
        whole = len(order) - len(order) % self.batch
        places = np.lexsort((lengths[order[:whole]], np.arange(whole) // (_SORTED_BATCHES * self.batch)))
        batches = np.sort(places.reshape(-1, self.batch), axis=1)  # So that no worker gets all the longer items.
        if self._shuffle:
            batches = batches[permutation(key_for(self._seed, "batches", epoch), len(batches))]
        return np.concatenate([order[batches.reshape(-1)], order[whole:]])


def _drawn(weights: Array, key: np.uint64) -> Indices:
    """Draw as many places as there are weights, with replacement."""
    ends = weights.cumsum(dtype=np.float64)
    # numpy keeps a generator's raw stream the same in all its versions, and not the distributions made from it.
    uniform = (np.random.PCG64(int(key)).random_raw(len(weights)) >> np.uint64(11)) * 2.0**-53
    places: Indices = np.minimum(ends.searchsorted(uniform * ends[-1], "right"), ends.searchsorted(ends[-1]))
    return places


class IteratedPlan(Batches):
    """An iterable data set's items, in its own order. The first epoch is endless until a worker has seen its end."""

    def __init__(self, items: IndexedDataset, batch: int) -> None:
        self._items, self.batch = items, batch

    @property
    def rows(self) -> int:  # type: ignore[override]
        return (rows := len(self._items)) - rows % self.batch * (self._items.drop_last and rows < ENDLESS)

    @property
    def steps_per_epoch(self) -> int:  # type: ignore[override]
        return ENDLESS if self.rows == ENDLESS else -(-self.rows // self.batch)
