"""Reading a user's data set so that an item depends on (seed, epoch, index), and not on who reads it."""

import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset, default_collate

from paceline.arrays import Indices, digest
from paceline.models.pytorch.tensors import arrays_in
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code
from paceline.user_job import Job

SAMPLED_ITEMS = 32


class ItemReader:
    def __init__(self, job: Job, source: str, seed: int) -> None:
        self._dataset, self._collate, self._seed = getattr(job, source), job.collate or default_collate, seed
        self._is_tensors = type(self._dataset) is TensorDataset and job.collate is None
        self._is_random = False

    def read(self, indices: Indices, epoch: int, redraw: bool = False) -> Any:
        """Return a collated batch. `redraw` gives the same items, but another seed for `collate`."""
        with user_code():
            if self._is_tensors:
                return [
                    tensor.index_select(0, torch.from_numpy(indices).to(tensor.device))
                    for tensor in self._dataset.tensors
                ]
            items = self._items(indices.tolist(), epoch)
            if self._collate is not default_collate:
                seed_all(seed_for(self._seed, "collate", epoch, int(indices[0])) + redraw)
            return self._collate(items)

    def digest(self, first: int, stop: int) -> str:
        """Identify the data by its length and a sample."""
        chosen = np.unique(np.linspace(first, stop - 1, SAMPLED_ITEMS).astype(np.int64))
        return digest(arrays_in([stop - first, self.read(chosen, 0)]))

    def _items(self, indices: list[int], epoch: int) -> list[Any]:
        # Seeding each item is slow, so it starts only once the data set is seen to use random numbers.
        if not self._is_random:
            before, many = _generator_states(), getattr(self._dataset, "__getitems__", None)
            items = many(indices) if many else [self._dataset[index] for index in indices]
            if _generator_states() == before:
                return items
            self._is_random = True
        items = []
        for index in indices:
            seed_all(seed_for(self._seed, "item", epoch, index))
            items.append(self._dataset[index])
        return items


def _generator_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), numpy_state[1].tobytes(), numpy_state[2:], random.getstate()
