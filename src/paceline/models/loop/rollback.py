"""Undoing what a loop's body has done, so that it can run again."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from paceline.errors import InputError
from paceline.models.loop.objects import LoopObjects, cloned, load_optimiser
from paceline.models.pytorch.optimiser import sketch_of
from paceline.trainer.executor import StateLost


class Rollback:
    """One step's way back. Parameters and optimisers' state are large, so they are copied only when that is needed.

    `buffers` are copies of those that may move, and `tensors` are all the others.
    """

    def __init__(
        self, objects: LoopObjects, buffers: dict[str, Tensor], tensors: dict[str, Tensor], compares: bool
    ) -> None:
        self._objects, self._buffers, self._tensors = objects, buffers, tensors
        self._side_state = cloned(objects.side_state())
        self._copies: dict[Tensor, Tensor] = {}
        self._optimisers: dict[Optimizer, Any] = {}
        self._versions = self._read_versions()
        self._sketch = sketch_of(tensors) if compares else None
        self._is_whole = True

    def keep(self, optimisers: Iterable[Optimizer]) -> None:
        """Call it before an update that might have to be undone."""
        self._note_writes()
        for optimiser in (each for each in optimisers if each not in self._optimisers):
            self._optimisers[optimiser] = cloned(optimiser.state_dict())
            self._copy(each for group in optimiser.param_groups for each in group["params"])

    def note_update(self, optimisers: Iterable[Optimizer]) -> None:
        self._is_whole &= all(each in self._optimisers for each in optimisers)

    def keep_the_rest(self) -> None:
        """Call it once the step is known to be lost. The rest of the body may write to anything."""
        self._note_writes()
        self._copy(self._tensors.values())

    def restore(self) -> None:
        self._note_writes()
        if not self._is_whole:
            raise StateLost("The step was interrupted after the loop's body had changed the model.")
        for tensor, was in self._copies.items():
            tensor.data.copy_(was)
        for optimiser, state in self._optimisers.items():
            load_optimiser(optimiser, state)
        self._restore_small()

    def restore_between_parts(self) -> None:
        """Undo a run of the body that was for one micro-batch or grain, and took no step."""
        written = self._written()
        if self._sketch is not None:  # A write through `.data` shows only in the values.
            now = sketch_of(self._tensors)
            written += [name for name, was in self._sketch.items() if not np.array_equal(was, now[name])]
        for name in written:
            raise InputError(
                f"The body writes to {name}, and runs once for each micro-batch or grain. Write to it only when the "
                "step has been taken: if loop.step(loss): ..."
            )
        self._restore_small()

    def _restore_small(self) -> None:
        for name, was in self._buffers.items():
            self._objects.tensor(name).data.copy_(was)
        self._objects.load_side_state(cloned(self._side_state))

    def _copy(self, tensors: Iterable[Tensor]) -> None:
        self._copies |= {each: each.detach().clone() for each in tensors if each not in self._copies}

    def _note_writes(self) -> None:
        self._is_whole &= all(self._tensors[name] in self._copies for name in self._written())

    def _written(self) -> list[str]:
        versions = zip(self._tensors, self._versions, self._read_versions(), strict=True)
        return [name for name, was, now in versions if was != now]

    def _read_versions(self) -> list[int]:
        return [each._version for each in self._tensors.values()]
