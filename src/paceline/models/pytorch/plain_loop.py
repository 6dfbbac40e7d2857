"""The plain PyTorch loop that `paceline check` compares a run with."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, Ids
from paceline.embedding.repeats import summed_by_id
from paceline.models.pytorch.after_step import Callbacks, Scheduler
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.features import having, learning_at_start
from paceline.models.pytorch.feeds import Feed
from paceline.models.pytorch.losses import Loss
from paceline.models.pytorch.optimiser_state import OptimiserState, numbers_in
from paceline.models.pytorch.preflight import NOT_A_MEAN
from paceline.models.pytorch.tensors import to_array, to_device, widened
from paceline.models.pytorch.user_code import user_code
from paceline.ps.clipping import FACTOR
from paceline.ps.compression import RESIDUAL
from paceline.ps.layout import CONSTANT, NUMBER, VALUE, Part
from paceline.ps.ledger import Slice
from paceline.trainer.setup import Setup


class PlainLoop:
    """A `Reference`. Its optimiser is never saved or rebuilt, so it exposes state that a checkpoint misses.

    It reads the tables' rows but does not step them, since no PyTorch optimiser updates rows in the same way.
    """

    def __init__(self, setup: Setup, built: BuiltModel, feed: Feed, origin: Iterable[Part], age: int) -> None:
        self._setup, self._built, self._age = setup, built, age
        self._feed = feed
        self._optimiser, scheduler = built.make_optimiser(0)
        self._scheduler, self._callbacks = Scheduler(scheduler), Callbacks(built, built.job.callbacks)
        state = OptimiserState(built, self._optimiser, learning_at_start(setup.features))
        for (name, slot), array in (each for part in origin for each in part.whole.items()):
            if slot not in (VALUE, CONSTANT, RESIDUAL):
                state.load(name, slot, array)
                self._callbacks.load(slot, array)
        # Under --exact, dropout and batch statistics are meant to act on grains. A loss is not.
        is_sliceable = setup.features.get("loss") not in NOT_A_MEAN and not setup.features.get("gathers")
        self._by_grains = setup.settings.exact and is_sliceable
        self._written = having(setup.features, "moving") + having(setup.features, "rewritten")
        self._looked_up: list[tuple[str, Ids, Tensor]] = []

    def step(self, batch: Slice, start: list[Part], pushed: Part) -> tuple[float, Part, Part]:
        built, settings = self._built, self._setup.settings
        self._start_from(start)
        built.module.zero_grad()
        pieces = self._setup.schedule().grains_of(batch) if self._by_grains else [batch]
        total, count = map(sum, zip(*self._backward(pieces), strict=True))
        loss = total / (rows := count or 1)
        held = {id(each) for group in self._optimiser.param_groups for each in group["params"]}
        learning = {name: each for name, each in built.parameters.items() if id(each) in held and each.grad is not None}
        dense: dict[Any, Array] = {
            (name, VALUE): to_array(widened(_gradient(each))) / rows for name, each in learning.items()
        }
        tables = self._table_gradients(1 / rows)
        if count and (most := built.job.clip_norm) is not None:
            gradients = [*dense.values(), *(sums for _, sums in tables.values())]
            norm = np.sqrt(sum(np.square(each, dtype=np.float64).sum() for each in gradients))
            dense[FACTOR, NUMBER] = np.array(min(1.0, most / (norm + 1e-6)))
        for name, each in learning.items():
            if (name, 0) in pushed.dense:
                theirs = torch.from_numpy(pushed.dense[name, 0]).to(each.device) * pushed.whole[FACTOR, NUMBER].item()
                theirs = theirs.to(each).view(each.shape)
                each.grad = theirs.to_sparse(1) if _gradient(each).is_sparse else theirs
        built.seed("optimiser", self._age + batch.step + 1)
        with user_code():
            if count:
                self._optimiser.step()
        self._scheduler.step()
        self._callbacks.run(batch.step + 1)
        dense |= {(name, NUMBER): np.array(each) for name, each in numbers_in(self._optimiser).items()}
        # Under --exact the grains' writes are averaged, unlike in a plain loop, so they are not compared.
        names = [name for name in self._setup.features["tensors"] if not (settings.exact and name in self._written)]
        return (
            loss,
            Part({}, tables, dense),
            Part({}, {}, {(name, VALUE): to_array(built.tensor(name)) for name in names}),
        )

    def _backward(self, pieces: list[Slice]) -> Iterator[tuple[float, float]]:
        """Yield each piece's loss, and its share of what the sum of the gradients is divided by."""
        built = self._built
        before = {name: built.tensor(name).detach().clone() for name in self._written}
        for piece in pieces:
            for name, was in before.items():
                built.tensor(name).data.copy_(was)
            (rows,) = self._feed.start([piece], True).result()
            if not rows.size:
                yield 0.0, 0.0
                continue
            built.seed("step", piece.step, piece.start)
            # Grains are scaled as the run scales them, since half precision would round another scale differently.
            loss = built.counted_loss(to_device(rows.batch, built.device))
            if not self._by_grains:
                loss = Loss(loss.mean(), float(loss.terms != 0))
            if loss.value.requires_grad and loss.terms != 0:
                with user_code():
                    (loss.value * (rows.size if loss.terms is None else 1)).backward()  # type: ignore[no-untyped-call]
            yield loss.totals(rows.size)

    def _start_from(self, start: list[Part]) -> None:
        """Copy the run's values, so that rounding errors cannot add up. Missing rows come from the model."""
        for (name, slot), array in (each for part in start for each in part.whole.items()):
            if slot in (VALUE, CONSTANT):
                self._built.assign(name, array)
        self._looked_up = []
        for name, table in self._built.tables.items():
            pages = [part.tables[name] for part in start if name in part.tables]
            pages = [(ids, rows[:, 0]) for ids, rows in pages] + [table._loaded()] * (self._setup.origin is None)
            ids, places = np.unique(np.concatenate([np.zeros(0, np.uint64), *(ids for ids, _ in pages)]), True)
            rows = np.concatenate([np.zeros((0, table.dim), np.float32), *(rows for _, rows in pages)])[places]
            table.ids, table.rows.data = torch.from_numpy(ids), torch.from_numpy(rows).to(table.rows)
            table._source = partial(self._rows, name)

    def _rows(self, name: str, ids: Ids, places: Array) -> Tensor:
        table = self._built.tables[name]
        with torch.no_grad():
            rows = table._own_rows(ids).float().cpu()
        if table.rows.requires_grad and name not in self._setup.features["frozen_tables"]:
            self._looked_up.append((name, ids, rows.requires_grad_()))
        return rows

    def _table_gradients(self, scale: float) -> dict[str, Any]:
        found = defaultdict(list)
        for name, ids, rows in self._looked_up:
            if rows.grad is not None:
                found[name].append((ids, rows.grad.numpy()))
        summed = {name: summed_by_id(each) for name, each in found.items()}
        return {name: (ids, scale * sums[:, None]) for name, (ids, sums) in summed.items()}


def _gradient(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad
