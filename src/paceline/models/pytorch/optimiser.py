"""The user's own optimiser, stepping the tensors that one shard holds."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, Floats, Indices, digest
from paceline.errors import InputError
from paceline.gpu import upload
from paceline.models.pytorch.after_step import Callbacks, Scheduler, WeightAverage
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.eager_optimisers import eager_step
from paceline.models.pytorch.features import having, learning_at_start
from paceline.models.pytorch.forward_writes import ForwardWrites
from paceline.models.pytorch.guards import USE_ALLREDUCE, unfrozen_error
from paceline.models.pytorch.optimiser_state import OptimiserState, numbers_in
from paceline.models.pytorch.step_figures import rate_of, squared_norm
from paceline.models.pytorch.table_rules import table_rule
from paceline.models.pytorch.tensors import to_array
from paceline.models.pytorch.user_code import user_code
from paceline.ps.layout import CONSTANT, OPTIMISER, VALUE, Layout, ModelSpec, Part

_CHUNK_VALUES = 1 << 18


class ModuleOptimiser:
    """An `Optimiser`. It is built over the whole model, but only this shard's tensors get gradients.

    `spec` describes the whole model. `layout` may cover only its tables, or only its constants.
    """

    def __init__(
        self,
        built: BuiltModel,
        features: dict[str, Any],
        spec: ModelSpec,
        layout: Layout,
        index: int,
        step: int,
        in_worker: bool,
    ) -> None:
        self._built, self._in_worker, self._buffers = built, in_worker, set(layout.spec.buffers)
        self._names = [name for name in layout.ranges[index] if name not in spec.carriers]
        self._constants, self._infinite = layout.spec.constants, set(having(features, "infinite"))
        self._saved = {holder for kind, holder in features["state_dict"].values() if kind == "tensor"}
        self._changes, self._learning = ForwardWrites(built, features, spec), learning_at_start(features)
        self._is_custom, self._is_resumed = features["custom_optimizer"], step > 0
        self._must_check_state = self._is_custom
        self._saves_rest = index == 0 and bool(layout.spec.dense) == bool(spec.dense)
        # Building an optimiser can take seconds of imports, so a shard that holds only constants skips it.
        self._optimiser: Any = None
        scheduler = None
        if self._names or layout.spec.tables:
            self._optimiser, scheduler = built.make_optimiser(step)
            self._step, self._groups = eager_step(self._optimiser), len(self._optimiser.param_groups)
            self._state = OptimiserState(built, self._optimiser, self._learning)
        self._scheduler, self._average, self._steps = Scheduler(scheduler), WeightAverage(built, self._names), step
        self._callbacks = Callbacks(built, built.job.callbacks if self._saves_rest and self._optimiser else ())
        self._figures: dict[str, Any] = {}
        self._table_squares = 0.0
        self._sparse = isinstance(self._optimiser, torch.optim.SparseAdam)
        # On a server, a step's writes to other tensors reach no worker and no checkpoint, so watch for them.
        self._is_remote = not in_worker and bool(self._names)
        may_write = self._is_custom or features["custom_schedule"] or features.get("callbacks")
        elsewhere = spec.constants if self._is_remote and may_write else ()
        self._versions, self._digests = built.versions(elsewhere), {name: self._digest(name) for name in elsewhere}

    @property
    def nbytes(self) -> int:
        held = [self._built.tensor(name) for name in self._names]
        states = [self._optimiser.state.get(tensor) for tensor in held]
        held += [each for state in states if isinstance(state, dict) for each in state.values()]
        return sum(each.nbytes for each in held if isinstance(each, Tensor))

    def values(self) -> dict[str, Array]:
        """Return the values for workers to pull. A shard inside a worker steps its module directly, so has none."""
        return {name: to_array(self._built.tensor(name)).reshape(-1) for name in self._names if not self._in_worker}

    def sketch(self) -> dict[str, Array]:
        return sketch_of(
            {name: self._built.tensor(name) for name in self._saved.intersection([*self._names, *self._constants])}
        )

    def averages(self) -> dict[str, Array]:
        return self._average.values()

    def figures(self) -> dict[str, Any]:
        return self._figures

    def validated(self, step: int, figure: float) -> None:
        self._scheduler.validated(step, figure)

    def skip_step(self, step: int) -> None:
        if self._optimiser is not None:
            self._end_step({"step": step, "lr": rate_of(self._optimiser)})

    def numbers(self) -> dict[str, float]:
        return numbers_in(self._optimiser) if self._is_custom and self._names else {}

    def states(self, table: str) -> int:
        found = table_rule(table, self._built.tables[table], self._optimiser)
        return 0 if found is None else found.rule.states

    def step_table(self, table: str, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None:
        if (found := table_rule(table, self._built.tables[table], self._optimiser)) is None:
            return  # The schedule has frozen it.
        if found.rule.states >= rows.shape[1]:
            raise InputError(f"The schedule turns momentum on for the table {table}. Start it above 0.")
        self._table_squares += float(np.square(sums, dtype=np.float64).sum()) * scale**2
        if found.decay:
            sums, scale = (sums * scale + found.decay * rows[slots, 0]).astype(np.float32), 1.0
        if found.shrink != 1:
            rows[slots, 0] *= np.float32(found.shrink)
        found.rule.apply(rows, slots, sums, scale, step)

    def step_dense(self, sums: Mapping[str, Array], scale: float, clipped: float, step: int) -> None:
        if self._optimiser is None:
            return
        gradients = gradients_of(self._built, self._changes, self._buffers, sums, scale, clipped)
        squares, self._table_squares = squared_norm(gradients.values()) + self._table_squares, 0.0
        for tensor, gradient in gradients.items():
            tensor.grad = gradient.to_sparse(1) if self._sparse else gradient
        figures = {"step": step, "lr": rate_of(self._optimiser), "squares": squares}
        with user_code():
            if self._is_custom:
                self._built.seed("optimiser", step)  # A random optimiser must draw alike in every process.
                self._state.track_step(self._step)
            else:
                self._step()
        for tensor in gradients:
            tensor.grad = None
        self._end_step(figures)
        self._average.update(self._steps)  # After the callbacks, which may constrain the weights.

    def _end_step(self, figures: dict[str, Any]) -> None:
        self._steps += 1
        self._scheduler.step()
        self._figures = figures | {"logged": self._callbacks.run(self._steps, self._in_worker)}
        self._check_step()

    def parts(self) -> Iterator[Part]:
        self._refuse_lost_writes([name for name, was in self._digests.items() if self._digest(name) != was])
        whole = {(name, CONSTANT): to_array(self._built.tensor(name)) for name in self._constants}
        for name in self._names:
            # A checkpoint is refused if any VALUE is not finite.
            whole[name, CONSTANT if name in self._infinite else VALUE] = to_array(self._built.tensor(name))
            whole |= self._state.of_parameter(name) | self._average.slots(name)
        if self._saves_rest and self._optimiser is not None:
            whole |= self._state.rest(set(self._names))
        return Part.bounded(whole | self._callbacks.slots() | self._scheduler.slots())

    def load(self, part: Part) -> None:
        for (name, slot), array in part.whole.items():
            if name != OPTIMISER and slot in (VALUE, CONSTANT):
                self._built.assign(name, array)
            elif self._optimiser is not None:
                learning = self._state.load(name, slot, array)
                self._callbacks.load(slot, array)
                if self._is_resumed:  # Under --from, these start afresh.
                    self._restore_requires_grad(learning)
                    self._scheduler.load(slot, array)
                    self._average.load(name, slot, array)

    def _restore_requires_grad(self, learning: dict[str, bool]) -> None:
        for name in learning.keys() & self._learning.keys():
            if self._in_worker:
                self._built.tensor(name).requires_grad_(learning[name])
            elif self._is_remote and learning[name] and not self._learning[name]:
                raise unfrozen_error(name, on_servers=True)

    def _check_step(self) -> None:
        if len(self._optimiser.param_groups) != self._groups:
            raise InputError(
                "The optimiser has gained or lost a group during training, which no checkpoint could hold. Give it "
                "every parameter at the start: it leaves a frozen one alone until that is unfrozen."
            )
        if self._must_check_state:  # Report state that cannot be saved now, not at the first checkpoint.
            self._state.rest(set(self._names))
            self._must_check_state = False
        if not self._is_remote:
            return
        parameters = self._built.parameters
        if changed := [name for name, was in self._learning.items() if parameters[name].requires_grad != was]:
            raise InputError(
                f"The optimiser, its schedule or a callback freezes or unfreezes {changed[0]}, but it runs on a "
                f"server, where the workers cannot see that. {USE_ALLREDUCE}"
            )
        versions = self._built.versions(self._versions)
        self._refuse_lost_writes([name for name, was in self._versions.items() if versions[name] != was])

    def _refuse_lost_writes(self, written: list[str]) -> None:
        if written:
            raise InputError(
                f"The optimiser, its schedule or a callback writes to {written[0]}, but did not in a trial, so the "
                f"servers do not hold that tensor and the write would be lost. {USE_ALLREDUCE}"
            )

    def _digest(self, name: str) -> str:
        return digest([to_array(self._built.tensor(name))])


def gradients_of(
    built: BuiltModel,
    writes: ForwardWrites,
    buffers: Container[str],
    sums: Mapping[str, Array],
    scale: float,
    clipped: float,
) -> dict[Tensor, Tensor]:
    """Apply the buffers' changes, and return the parameters' gradients. See `Optimiser.step_dense`."""
    gradients = {}
    for name, total in sums.items():
        if name in buffers:
            writes.apply(name, total, scale)
            continue
        tensor = built.tensor(name)
        change = upload(total, tensor.device)
        if not change.is_floating_point():
            change = change.double() * (scale * clipped)
        elif scale * clipped != 1:
            change.mul_(scale * clipped)
        gradients[tensor] = change.to(tensor.dtype).view(tensor.shape)
    return gradients


def sketch_of(tensors: Mapping[str, Tensor]) -> dict[str, Array]:
    """See `Optimiser.sketch`."""
    found = {}
    for name, tensor in tensors.items():
        if tensor.layout == torch.strided and not tensor.is_complex():
            chunks = (
                each.float().nan_to_num(0, 0, 0) for each in torch.split(tensor.detach().flatten(), _CHUNK_VALUES)
            )
            found[name] = np.sum([(each.sum().item(), each.abs().sum().item()) for each in chunks], axis=0)
    return found
