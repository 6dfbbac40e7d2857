"""The user's own optimiser, stepping the tensors that one shard holds."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, Floats, Indices
from paceline.errors import InputError
from paceline.modules.built import Built
from paceline.modules.source import user_code
from paceline.modules.table_rules import table_rule
from paceline.modules.tensors import to_array, to_tensor
from paceline.modules.uncompiled import step_of
from paceline.ps.layout import CONSTANT, VALUE, Layout, Part

_STATE, _NUMBER = "state.", "number."


class ModuleOptimiser:
    """An `Optimiser`. It is built over the whole model, and only this shard's tensors ever get a gradient."""

    def __init__(self, built: Built, layout: Layout, index: int, step: int, in_worker: bool) -> None:
        self._built, self._in_worker, self._buffers = built, in_worker, layout.spec.buffers
        self._names, self._constants = list(layout.stretches[index]), layout.spec.constants
        # Making one can take seconds of imports, which a worker that holds only constants is spared.
        self._optimiser: Any = None
        self._scheduler: Any = None
        if self._names or layout.spec.tables:
            self._optimiser, self._scheduler = built.make_optimiser(step)
            self._step = step_of(self._optimiser)
        self._sparse = isinstance(self._optimiser, torch.optim.SparseAdam)

    @property
    def nbytes(self) -> int:
        held = [self._built.tensor(name) for name in self._names]
        states = [each for tensor in held for each in self._optimiser.state.get(tensor, {}).values()]
        return sum(each.nbytes for each in held + states if isinstance(each, Tensor))

    def values(self) -> dict[str, Array]:
        """A worker's own module is the one being stepped, and so needs nothing."""
        return {name: to_array(self._built.tensor(name)).reshape(-1) for name in self._names if not self._in_worker}

    def states(self, table: str) -> int:
        found = table_rule(table, self._built.tables[table], self._optimiser)
        return 0 if found is None else found.rule.states

    def step_table(self, table: str, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None:
        found = table_rule(table, self._built.tables[table], self._optimiser)
        assert found is not None
        if found.rule.states >= rows.shape[1]:
            raise InputError(f"The schedule turns momentum on for the table {table}. Start it above 0.")
        if found.decay:
            sums, scale = (sums * scale + found.decay * rows[slots, 0]).astype(np.float32), 1.0
        if found.shrink != 1:
            rows[slots, 0] *= np.float32(found.shrink)
        found.rule.apply(rows, slots, sums, scale, step)

    def step_dense(self, sums: Mapping[str, Array], scale: float, clipped: float, step: int) -> None:
        if self._optimiser is None:
            return
        stepped = []
        for name, total in sums.items():
            tensor, change = self._built.tensor(name), torch.as_tensor(total)
            if name in self._buffers:
                moved = tensor.double() + (change.double() * scale).view(tensor.shape).to(tensor.device)
                tensor.data.copy_(moved if tensor.is_floating_point() else moved.round())
                continue
            if (factor := scale * clipped) != 1 or not change.is_floating_point():
                change = (change if change.is_floating_point() else change.double()) * factor
            change = change.to(tensor).view(tensor.shape)
            tensor.grad = change.to_sparse(1) if self._sparse else change
            stepped.append(tensor)
        with user_code():
            self._step()
            if self._scheduler:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", UserWarning)
                    self._scheduler.step()
        for tensor in stepped:
            tensor.grad = None

    def parts(self) -> Iterator[Part]:
        whole = {(name, CONSTANT): to_array(self._built.tensor(name)) for name in self._constants}
        for name in self._names:
            tensor = self._built.tensor(name)
            whole[name, VALUE] = to_array(tensor)
            for key, state in self._optimiser.state.get(tensor, {}).items():
                if isinstance(state, Tensor):
                    whole[name, _STATE + key] = to_array(state)
                elif isinstance(state, int | float):
                    whole[name, _NUMBER + key] = np.array(state)
                elif state is not None:
                    raise InputError(f"The optimiser keeps {key} as a {type(state).__name__}, which cannot be saved.")
        return Part.bounded(whole)

    def load(self, part: Part) -> None:
        for (name, slot), array in part.whole.items():
            tensor = self._built.tensor(name)
            if slot in (VALUE, CONSTANT):
                value = to_tensor(array, tensor.dtype)
                with torch.no_grad():
                    tensor.copy_(value if tensor.layout == torch.strided else value.to_sparse(layout=tensor.layout))
                continue
            key = slot.partition(".")[2]
            state: Any = array.item() if slot.startswith(_NUMBER) else torch.tensor(array)
            # As in load_state_dict, a count of steps stays on the CPU unless the optimiser is fused.
            fused = any(group.get("fused") or group.get("capturable") for group in self._optimiser.param_groups)
            follows = isinstance(state, Tensor) and (key != "step" or fused)
            self._optimiser.state[tensor][key] = state.to(tensor.device) if follows else state
