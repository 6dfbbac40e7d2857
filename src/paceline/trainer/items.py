"""The sequence of global batches over a data set that is indexed, as a user's own is."""

from dataclasses import dataclass

import numpy as np

from paceline.arrays import Indices
from paceline.kernels.keyed import key_for, permutation
from paceline.ps.ledger import Slice
from paceline.trainer.plan import Batches, kept_rows

UNCHECKED_DATA = "If the items are meant to differ from one reading to the next, add --set check_data=false."


@dataclass(frozen=True)
class IndexedDataset:
    """Items `first` to `stop` of the job's data set `source`."""

    source: str
    first: int
    stop: int
    digest: str  # of a sample of them, or "" if the data is not to be checked
    contents: str = ""  # the digest of what the data set holds in memory, if there is any

    def __len__(self) -> int:
        return self.stop - self.first

    @property
    def fingerprint(self) -> str:
        return f"{self.digest}:{self.first}:{self.stop}:{self.contents}".removesuffix(":")

    def matches(self, fingerprint: str) -> bool:
        """Compare what both sides know. The first release stored no digest of the contents."""
        pairs = zip(self.fingerprint.split(":"), fingerprint.split(":"), strict=False)
        return all(ours == theirs for ours, theirs in pairs if ours and theirs)


class IndexedPlan(Batches):
    def __init__(
        self, items: IndexedDataset, batch: int, *, seed: int = 0, shuffle: bool = False, fraction: float = 1.0
    ) -> None:
        super().__init__(kept_rows(len(items), fraction), batch)
        self._items, self._seed, self._shuffle = items, seed, shuffle
        self._order: tuple[int, Indices] | None = None

    def indices(self, piece: Slice) -> Indices:
        epoch, step_in_epoch = divmod(piece.step, self.steps_per_epoch)
        if self._order is None or self._order[0] != epoch:
            order = np.arange(self.rows)
            if self.rows < len(self._items):  # The first of one seeded ranking, so smaller fractions lie in larger.
                order = np.sort(permutation(key_for(self._seed, "fraction"), len(self._items))[: self.rows])
            if self._shuffle:
                order = order[permutation(key_for(self._seed, "rows", epoch), self.rows)]
            self._order = epoch, order + self._items.first
        first = step_in_epoch * self.batch
        return self._order[1][first + piece.start : first + piece.stop]
