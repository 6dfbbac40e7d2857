"""Reading an iterable data set, whose order is the order of the global batches.

Every worker goes through all the items, and keeps those of its own slice. So the step is the position, on any cluster.
"""

import copy
import json
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from paceline.arrays import digest
from paceline.errors import InputError
from paceline.models.pytorch.tensors import arrays_in
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code

_KEPT_BATCHES = 4  # A regroup may go back a step.
_DIGESTED_ITEMS, _MOST_STATE_BYTES = 8, 1 << 16


class _Batch(NamedTuple):
    items: list[Any]
    state: Any  # The data set's own, before these items. None if it has none that can be saved.


class IterableReader:
    """Batches are numbered within their epoch. The global generators are seeded anew for each."""

    def __init__(self, dataset: Any, seed: int, batch: int) -> None:
        self._given, self._dataset, self._seed, self._batch = dataset, dataset, seed, batch
        self._is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        with user_code():
            self._initial = copy.deepcopy(dataset.state_dict()) if self._is_stateful else None
        self._iterator: Iterator[Any] = iter(())
        self._epoch, self._next, self._kept = -1, 0, dict[int, _Batch]()
        self.lengths: dict[int, int] = {}  # Of the epochs whose end has been seen.

    def close(self) -> None:
        """Leave the data set as it was found."""
        self._iterator, self._epoch = iter(()), -1
        with user_code():
            self._rewind()

    def first_items(self, count: int) -> list[Any]:
        batches = (self.items(0, number) for number in range(-(-count // self._batch)))
        return [item for items in batches for item in items][:count]

    def items(self, epoch: int, number: int, bookmark: dict[str, Any] | None = None) -> list[Any]:
        """Return a batch's items: fewer at the end, and none after it. A `bookmark` may spare those before it."""
        if number * self._batch >= self.lengths.get(epoch, number * self._batch + 1):
            return []
        if epoch != self._epoch or (number < self._next and number not in self._kept):
            self._open(epoch)
        if bookmark and bookmark["epoch"] == epoch and self._next < bookmark["number"] <= number:
            self._seek(bookmark)
        while self._next <= number and self._next * self._batch < self.lengths.get(epoch, (number + 1) * self._batch):
            self._read_next()
        return self._kept[number].items if number in self._kept else []

    def bookmark(self, number: int) -> dict[str, Any] | None:
        """Return what takes another reader to a batch that has just been read, if the data set can say."""
        if (batch := self._kept.get(number)) is None or batch.state is None:
            return None
        return {"epoch": self._epoch, "number": number, "state": batch.state, "digest": _digest(batch.items)}

    def _seek(self, bookmark: dict[str, Any]) -> None:
        """Some data sets do not continue as they would have, such as one whose shuffling buffer is not in its state."""
        self._open(bookmark["epoch"], bookmark["number"], bookmark["state"])
        known = dict(self.lengths)
        if not bookmark["digest"] or _digest(self._read_next()) != bookmark["digest"]:
            self.lengths = known
            self._open(bookmark["epoch"])

    def _open(self, epoch: int, number: int = 0, state: Any = None) -> None:
        self._epoch, self._next, self._kept, self._iterator = epoch, number, {}, iter(())
        seed_all(seed_for(self._seed, "iterate", epoch))
        with user_code():
            self._rewind()
            if state is not None:
                self._dataset.load_state_dict(copy.deepcopy(state))
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            self._iterator = iter(self._dataset)

    def _rewind(self) -> None:
        """Go on with a shallow copy of the data set as it was given.

        Loading its first state would not do: Hugging Face's report where a user's own look at them has ended.
        """
        if not self._is_stateful:
            return
        if digest(arrays_in(self._given.state_dict())) != digest(arrays_in(self._initial)):  # The copy shared it.
            self._given.load_state_dict(copy.deepcopy(self._initial))
        self._dataset = copy.copy(self._given)
        self._dataset.__dict__ = dict(vars(self._given))

    def _read_next(self) -> list[Any]:
        number, self._next = self._next, self._next + 1
        with user_code():
            state = _as_json(self._dataset.state_dict()) if self._is_stateful and number else None
            seed_all(seed_for(self._seed, "iterate", self._epoch, number))
            items = list(islice(self._iterator, self._batch))
        self._kept[number] = _Batch(items, state)
        self._kept.pop(number - _KEPT_BATCHES, None)
        if len(items) < self._batch:
            self.lengths[self._epoch] = number * self._batch + len(items)
        if not items and not number:
            raise InputError(
                f"The iterable data set has no items in epoch {self._epoch + 1}. Its __iter__ must start anew."
            )
        return items


def _as_json(state: Any) -> Any:
    with suppress(TypeError, ValueError):
        if len(text := json.dumps(state, allow_nan=False)) <= _MOST_STATE_BYTES and json.loads(text) == state:
            return json.loads(text)
    return None


def _digest(items: list[Any]) -> str:
    """It is empty if the items hold no plain data."""
    arrays = list(arrays_in(items[:: 1 + len(items) // _DIGESTED_ITEMS]))
    return digest(arrays) if arrays else ""
