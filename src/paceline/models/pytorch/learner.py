"""A worker's step on a user's model: run forward and backward on a slice, and push each gradient."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, Ids
from paceline.embedding.repeats import summed_by_id
from paceline.errors import InputError, PacelineError, UserCodeError
from paceline.metrics.scores import Scores
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import having, learning_at_start, steps_on_servers
from paceline.models.pytorch.forward_writes import ForwardWrites
from paceline.models.pytorch.guards import Guards, unfrozen_error
from paceline.models.pytorch.item_reader import ItemReader
from paceline.models.pytorch.tensors import arrays_in, to_array, to_device, to_tensor
from paceline.models.pytorch.user_code import seed_all, seed_for, user_code
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.gradient_sums import GradientSum
from paceline.trainer.items import IndexedDataset, IndexedPlan
from paceline.trainer.setup import Setup
from paceline.transport.sockets import GenerationChanged

_MOST_GRADLESS = 16


@dataclass(frozen=True)
class ModuleBatch:
    pieces: list[tuple[Slice, Any]]  # The slice's batch or, under --exact, each grain's.
    ids: dict[str, Ids] = field(default_factory=dict)  # Empty, since ids are not known before the model runs.


class ModuleLearner:
    """A `Learner`. It reads on the computing thread, since a data set and dropout share the global generators."""

    step_block, parsers = 1, 0

    def __init__(self, setup: Setup, built: BuiltModel, spec: ModelSpec, alone: bool) -> None:
        self._setup, self._settings, self._built, self._spec = setup, setup.settings, built, spec
        plan = setup.plan()
        assert isinstance(plan, IndexedPlan)
        self._plan, self._reader = plan, ItemReader(built.job, "data", setup.settings.seed)
        features, on_servers = setup.features, steps_on_servers(setup.settings)
        self._writes = ForwardWrites(built, features, spec)
        self._guards = Guards(built, setup.settings, features, spec, alone)
        # A lone worker without --exact sees the whole batch, so the forward pass's writes can stay.
        self._averaged = () if alone and not self._settings.exact else self._writes.names
        # The job's `optimizer` function may set requires_grad, but with servers it never runs in this process.
        for name, learns in learning_at_start(features).items():
            built.parameters[name].requires_grad_(learns)
        learned = [*reversed(having(features, "learned")), *([] if on_servers else having(features, "thawable"))]
        self._learned = {name: built.parameters[name] for name in learned}
        self._left_out = [built.parameters[name] for name in having(features, "left_out") if name in built.parameters]
        self._restored_after_eval = list(
            dict.fromkeys([*self._writes.names, *having(features, "learned") * (not on_servers)])
        )
        self._gradless = 0
        self._schedule = setup.schedule()
        self._store: Store | None = None
        self._looked_up: list[tuple[str, Ids, Tensor]] = []
        self._pushed: set[str] = set()
        for name, table in built.tables.items():
            table._source = partial(self._rows, name, name not in features["frozen_tables"], table.rows.requires_grad)
        # Push each gradient as soon as it is complete, while the backward pass continues.
        self._hooks = [
            each.register_post_accumulate_grad_hook(partial(self._push_gradient, name))  # type: ignore[no-untyped-call]
            for name, each in self._learned.items()
            if not alone and not self._settings.exact and each.requires_grad
        ]
        self._threads = torch.get_num_threads()
        torch.set_num_threads(1 if self._settings.exact else self._settings.threads)

    def close(self) -> None:
        torch.set_num_threads(self._threads)
        for hook in self._hooks:
            hook.remove()
        for table in self._built.tables.values():
            table._source = None

    def warm_up(self) -> None:
        """Do nothing, since an extra call could change the state of the user's code."""

    def read(self, piece: Slice) -> ModuleBatch:
        epoch = piece.step // self._plan.steps_per_epoch
        grains = self._schedule.grains_of(piece) if self._settings.exact else [piece]
        return ModuleBatch([(each, self._reader.read(self._plan.indices(each), epoch)) for each in grains])

    def parse(self, batch: ModuleBatch) -> ModuleBatch:
        return batch

    def inputs(self, batch: ModuleBatch) -> list[Array]:
        return list(arrays_in([rows for _, rows in batch.pieces]))

    def learn(self, store: Store, piece: Slice, batch: ModuleBatch) -> Scores:
        self._pull_values(store)
        before = {name: self._built.tensor(name).detach().clone() for name in self._averaged}
        try:
            return self._learn(store, piece, batch, before)
        except GenerationChanged:  # The slice will be computed again, so restore the model.
            self._built.module.zero_grad()
            for name, was in before.items():
                self._built.tensor(name).data.copy_(was)
            raise

    def _learn(self, store: Store, piece: Slice, batch: ModuleBatch, before: dict[str, Tensor]) -> Scores:
        bits, loss = self._spec.fixed_point_bits, 0.0
        dense: dict[str, GradientSum] = {}
        extremes: dict[str, Array] = {}
        tables: dict[str, list[tuple[Ids, Array]]] = defaultdict(list)

        def add(name: str, gradient: Tensor) -> None:
            if bits is None:
                store.push(name, gradient)  # type: ignore[arg-type]
            else:
                dense.setdefault(name, GradientSum(name, bits, None)).add(to_array(gradient).reshape(-1))

        for grain, rows in batch.pieces:
            # In fixed point, workers push sums over rows and the shard divides. In floats, shares of the batch's mean.
            weight = len(grain) / (1 if bits else piece.size)
            loss += len(grain) * self._backward(grain, rows, weight, add)
            for name, change in self._writes.extract(before, grain, weight, extremes):
                add(name, change)
            for name, ids, found in self._looked_up:
                if found.grad is not None:
                    (total := GradientSum(name, bits, None)).add(found.grad.numpy())
                    tables[name].append((ids, total.total))
        for name, total in dense.items():
            store.push(name, total.total)
        for name, values in extremes.items():
            store.push(name, values.reshape(-1))
        for name, gradients in tables.items():
            ids, sums = summed_by_id(gradients)
            store.push(name, sums.astype(self._spec.gradient_dtype, copy=False), ids)
        store.commit(len(piece))
        return Scores.of_totals({"rows": len(piece), "loss": loss})

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        items, built, seed = self._setup.datasets[split], self._built, self._settings.seed
        assert isinstance(items, IndexedDataset)
        plan, reader = IndexedPlan(items, self._settings.batch), ItemReader(built.job, items.source, seed)
        store.request(Slice(step, 0, 0, 0), {})
        self._pull_values(store)
        # Some models write even in eval mode. Undo that, since each worker scores different rows.
        before = {name: built.tensor(name).detach().to("cpu", copy=True) for name in self._restored_after_eval}
        built.set_training(False)
        try:
            for number in range(worker, plan.steps_per_epoch, workers):
                rows = to_device(reader.read(plan.indices(plan.whole(number)), 0), built.device)
                seed_all(seed_for(seed, split, number))
                with torch.no_grad():
                    means = {"loss": built.loss(rows).item()} | built.metrics(rows)
                size = plan.size(number)
                yield Scores.of_totals({name: mean * size for name, mean in means.items()} | {"rows": size})
        finally:
            built.set_training(True)
            for name, was in before.items():
                built.tensor(name).data.copy_(was)

    def _pull_values(self, store: Store) -> None:
        self._store, self._pushed = store, set()
        for name, array in store.receive().dense.items():
            tensor = self._built.tensor(name)
            tensor.data.copy_(to_tensor(array, tensor.dtype))

    def _backward(self, grain: Slice, rows: Any, weight: float, add: Callable[[str, Tensor], None]) -> float:
        built, self._looked_up = self._built, []
        built.seed("step", grain.step, grain.start)
        with self._guards.watching(grain.step):
            loss = built.loss(to_device(rows, built.device))
            if loss.requires_grad:
                with user_code():
                    # Passing the weight to `backward` would give the same bits, but would import sympy.
                    (loss * weight).backward()  # type: ignore[no-untyped-call]
        # One slice may use no trainable parameter. A whole batch, or many slices in a row, must use one.
        self._gradless = (
            0 if loss.requires_grad else self._gradless + (_MOST_GRADLESS if len(grain) == grain.size else 1)
        )
        if self._gradless >= _MOST_GRADLESS:
            raise InputError("The job's loss has no gradient. Look for detach, item or no_grad on its way.")
        if not math.isfinite(value := loss.item()):
            self._refuse_nan_from_slicing(grain, value)
            raise PacelineError(
                f"Training has diverged: the loss of step {grain.step + 1} is {value}. "
                "Lower the learning rate, give the job a clip_norm, or check the data for NaN."
            )
        for name, parameter in self._learned.items():
            if parameter.grad is not None:
                add(name, _pop_gradient(parameter))
        for parameter in self._left_out:
            parameter.grad = None
        return value

    def _refuse_nan_from_slicing(self, part: Slice, loss: float) -> None:
        """Raise if the loss is NaN only because it saw a part of the batch, where a lower rate would not help."""
        if not math.isnan(loss) or len(part) == part.size:
            return
        batch = self._plan.indices(Slice(part.step, 0, part.size, part.size))
        try:
            rows = self._reader.read(batch, part.step // self._plan.steps_per_epoch)
            with torch.no_grad():
                whole = self._built.loss(to_device(rows, self._built.device)).item()
        except UserCodeError:  # The whole batch may not fit in one worker's memory.
            return
        if math.isfinite(whole):
            raise InputError(
                f"In step {part.step + 1} the loss is NaN on a {'grain' if self._settings.exact else 'slice'} of "
                f"{len(part)} rows, but is {whole:.4g} on the whole batch of {part.size}. A mean over the targets "
                "that count is 0/0 where all of them are ignored. Compute a loss for each row and return their mean, "
                "as in cross_entropy(..., reduction='none').mean(). Or else train in one process, without --exact."
            )

    def _push_gradient(self, name: str, parameter: Tensor) -> None:
        assert self._store is not None
        if name in self._pushed:
            raise InputError(
                f"{name} got a gradient twice in one step. The loss must not call backward, and "
                "torch.utils.checkpoint needs use_reentrant=False."
            )
        self._pushed.add(name)
        self._store.push(name, _pop_gradient(parameter))  # type: ignore[arg-type]

    def _rows(self, name: str, learns: bool, could_learn: bool, ids: Ids) -> Tensor:
        assert self._store is not None
        can_learn = self._built.tables[name].rows.requires_grad
        if can_learn and not (learns or could_learn):
            raise unfrozen_error(name or "The model", on_servers=False)
        rows = torch.from_numpy(
            self._store.look_up(name, ids) if len(ids) else np.zeros((0, self._spec.tables[name].dim), np.float32)
        )
        if learns and can_learn and torch.is_grad_enabled():
            self._looked_up.append((name, ids, rows.requires_grad_()))
        return rows


def _pop_gradient(parameter: Tensor) -> Tensor:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    return gradient.to_dense() if gradient.is_sparse else gradient
