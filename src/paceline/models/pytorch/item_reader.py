"""Reading a user's data set so that an item depends on (seed, epoch, index), and not on who reads it."""

import random
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from paceline.arrays import Indices, digest
from paceline.cluster.running_job import GIVEN
from paceline.models.pytorch.loaders import Loaders
from paceline.models.pytorch.tensors import arrays_in
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code
from paceline.user_job import Job

SAMPLED_ITEMS = 32

_SLOW_ITEM_SECONDS = 0.002  # Such an item costs far more to read than to send by itself.


class Reader(Protocol):
    def read(self, indices: Indices, epoch: int, redraw: bool = False) -> Any:
        """Return a collated batch. `redraw` gives the same items, but another seed for `collate`."""


class Reading(NamedTuple):
    """Work that has been started, or that is put off until its result is wanted."""

    result: Callable[[], Any]
    futures: Sequence[Future[bytes]] = ()


def collated(job: Job, items: list[Any], seed: int, epoch: int, first: int, redraw: bool = False) -> Any:
    with user_code():
        if job.collate is None:
            return default_collate(items)
        seed_all(seed_for(seed, "collate", epoch, first) + redraw)
        return job.collate(items)


def loaders_of(job: Job, timeout_s: float) -> Loaders | None:
    """Return the loaders that all of this run's readers share, if the job asks for any."""
    if not job.num_workers:
        return None
    if (given := GIVEN.get()).loaders is None:
        given.loaders = Loaders(job, job.num_workers, timeout_s)
    loaders: Loaders = given.loaders
    return loaders


class ItemReader:
    """A `Reader` of a map-style data set."""

    def __init__(self, job: Job, source: str, seed: int, loaders: Loaders | None = None) -> None:
        self._job, self._source, self._dataset, self._seed = job, source, getattr(job, source), seed
        self._is_tensors = type(self._dataset) is TensorDataset and job.collate is None
        self.loaders = None if self._is_tensors else loaders
        self._is_random = self._is_slow = False

    def read(self, indices: Indices, epoch: int, redraw: bool = False) -> Any:
        if self._is_tensors:
            places = torch.from_numpy(indices)
            return [tensor.index_select(0, places.to(tensor.device)) for tensor in self._dataset.tensors]
        if self.loaders is None:
            items = self.items(indices, epoch)
        else:
            items = self._in_shares(self.loaders, indices, epoch).result()
        return collated(self._job, items, self._seed, epoch, int(indices[0]), redraw)

    def start(self, batches: list[Indices], epoch: int, is_urgent: bool) -> Reading:
        """Start on several batches. One loader reads and collates them all, unless sharing them out is faster."""
        if (loaders := self.loaders) is None:
            return Reading(lambda: [self.read(each, epoch) for each in batches])
        if not (is_urgent or self._is_slow):
            whole = loaders.submit(_read_batches, self._source, self._seed, batches, epoch)
            return Reading(lambda: loaders.result(whole), [whole])
        shared = self._in_shares(loaders, np.concatenate(batches), epoch)

        def result() -> list[Any]:
            items = iter(shared.result())
            return [
                collated(self._job, [*islice(items, len(each))], self._seed, epoch, int(each[0])) for each in batches
            ]

        return Reading(result, shared.futures)

    def digest(self, first: int, stop: int) -> str:
        """Identify the data by its length and a sample."""
        chosen = np.unique(np.linspace(first, stop - 1, SAMPLED_ITEMS).astype(np.int64))
        return digest(arrays_in([stop - first, self.read(chosen, 0)]))

    def items(self, places: Indices, epoch: int) -> list[Any]:
        indices = places.tolist()
        with user_code():
            # Seeding each item is slow, so it starts only once the data set is seen to use random numbers.
            if not self._is_random:
                before, many = _generator_states(), getattr(self._dataset, "__getitems__", None)
                items: list[Any] = many(indices) if many else [self._dataset[index] for index in indices]
                if _generator_states() == before:
                    return items
                self._is_random = True
            items = []
            for index in indices:
                seed_all(seed_for(self._seed, "item", epoch, index))
                items.append(self._dataset[index])
            return items

    def _in_shares(self, loaders: Loaders, indices: Indices, epoch: int) -> Reading:
        shares = np.array_split(indices, min(loaders.count, len(indices)))
        futures = [loaders.submit(_read_items, self._source, self._seed, share, epoch) for share in shares]

        def result() -> list[Any]:
            items, seconds = zip(*map(loaders.result, futures), strict=True)
            self._is_slow = sum(seconds) > _SLOW_ITEM_SECONDS * len(indices)
            return list(chain(*items))

        return Reading(result, futures)


_in_loader: dict[tuple[str, int], ItemReader] = {}


def _reader_in_loader(job: Job, source: str, seed: int) -> ItemReader:
    return _in_loader.setdefault((source, seed), ItemReader(job, source, seed))


def _read_batches(job: Job, source: str, seed: int, batches: list[Indices], epoch: int) -> list[Any]:
    return [_reader_in_loader(job, source, seed).read(each, epoch) for each in batches]


def _read_items(job: Job, source: str, seed: int, indices: Indices, epoch: int) -> tuple[list[Any], float]:
    began = time.perf_counter()
    return _reader_in_loader(job, source, seed).items(indices, epoch), time.perf_counter() - began


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), numpy_state[1].tobytes(), numpy_state[2:], random.getstate()
