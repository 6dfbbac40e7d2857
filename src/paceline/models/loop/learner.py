"""A worker's step in a user's own loop. Where a job's loss would be called, the loop's body runs."""

from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch.optim import Optimizer

from paceline.errors import InputError, PacelineError
from paceline.models.loop.objects import LoopObjects
from paceline.models.loop.rollback import Rollback
from paceline.models.pytorch.exchanges import INTERRUPTIONS
from paceline.models.pytorch.guards import is_compared
from paceline.models.pytorch.learner import ModuleLearner
from paceline.models.pytorch.losses import Loss
from paceline.models.pytorch.slice_step import SliceStep
from paceline.models.pytorch.tensors import to_device
from paceline.ps.layout import ModelSpec
from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.executor import PlanChanged
from paceline.trainer.setup import Setup


class Body(Protocol):
    """The script's side of the loop."""

    is_left: bool  # Whether the script has left the loop, as by `break`.

    def run(self, learner: "LoopLearner", batch: Any) -> None:
        """Hand the batch to the script, and return when that asks for the next one."""


class LoopLearner(ModuleLearner):
    def __init__(self, setup: Setup, objects: LoopObjects, spec: ModelSpec, alone: bool, body: Body) -> None:
        super().__init__(setup, objects, spec, alone)
        self._objects, self._body, self._plan = objects, body, setup.plan()
        names = [name for name in setup.features["tensors"] if name not in self._writes.names]
        self._unmoving = {name: objects.tensor(name) for name in names}
        self._group_sizes = self._count_parameters()
        self._of_optimiser = {
            each: {id(one) for group in each.param_groups for one in group["params"]} for each in objects.optimisers
        }
        self._follows_validation, self._plateaus = spec.follows_validation, objects.plateaus
        self._rollback: Rollback | None = None
        self._calls = self._updates = 0  # in this run of the body
        self._uses_at_update = 0
        self._most_exchanges: int | None = None  # In one run of the body: updates, and any gather after the last.
        self._body_steps: dict[int, bool] = {}  # By each scheduler's place: whether the body steps it.
        self.steps = self.epoch = self.rank = 0
        self.workers, self.ends_epoch = 1, False
        objects.module.zero_grad()
        for optimiser in objects.optimisers:  # A body that runs again may step its scheduler first, which would warn.
            vars(optimiser)["_opt_called"] = True

    def update(self, loss: Loss, optimisers: Sequence[Optimizer]) -> bool:
        """Do what `Loop.step` promises."""
        step, store, self._calls = self._step, self._store, self._calls + 1
        assert step is not None
        assert store is not None
        self._check_call()
        held = set().union(*(self._of_optimiser[each] for each in optimisers))
        learned = {name: each for name, each in self._learned.items() if id(each) in held}
        try:
            total = step.add(loss, learned)
            for parameter in (each for each in self._objects.parameters.values() if id(each) not in held):
                parameter.grad = None
            self._check_loss(step, total, loss.value.requires_grad or loss.terms == 0)
            if not step.is_last or step.exchange.interruption:
                return False
            step.push()
            if self._rollback and store.peers.size > 1 and self._calls < (self._most_exchanges or self._calls + 1):
                self._rollback.keep(optimisers)
            self._objects.chosen = list(optimisers)
            places = tuple(map(self._objects.optimisers.index, optimisers))
            store.update(step.good_rows, hash((step.piece.step, self._calls, places)))
        except INTERRUPTIONS as interruption:
            step.exchange.interrupt(interruption)
            return False
        if self._rollback:
            self._rollback.note_update(optimisers)
        self._writes.remember()
        self._updates, self._uses_at_update, self.steps = self._updates + 1, step.exchange.uses, step.piece.step + 1
        return True

    def _compute(self, step: SliceStep, store: Store) -> None:
        objects, number, is_split = self._objects, step.piece.step, self._settings.is_split
        if self._body.is_left:
            raise PlanChanged
        self.rank, self.workers, self.epoch = (
            store.peers.rank,
            store.peers.size,
            number // self._plan.steps_per_epoch + 1,
        )
        self.ends_epoch, self._rollback = (number + 1) % self._plan.steps_per_epoch == 0, None
        if self.workers > 1 or is_split:
            self._rollback = Rollback(objects, self._writes.before, self._unmoving, is_split and is_compared(number))
            step.exchange.on_interruption = self._rollback.keep_the_rest
        before = [each.last_epoch for each in objects.schedulers]
        for rows in step.passes():
            self.steps, self._calls, self._updates = number, 0, 0
            objects.seed("step", number, rows.part.start)
            self._body.run(self, to_device(rows.batch, objects.device))
            exchanges = self._calls + (bool(self._updates) and step.exchange.uses > self._uses_at_update)
            self._most_exchanges = max(exchanges, self._most_exchanges or 0) or None
            if self._body.is_left and not self._updates:
                self._leave(step)
            has_called = self._calls > 0
            if not has_called:  # The body has passed over this slice, so it counts for nothing.
                self.update(Loss(torch.zeros(()), 0), objects.optimisers)
            step.raise_interruption()
            if self._updates:
                self._step_schedulers(before, has_called and not self._body.is_left)
            elif self._rollback:
                self._rollback.restore_between_parts()

    def _undo(self, step: SliceStep) -> None:
        if self._rollback:
            self._rollback.restore()

    def _leave(self, step: SliceStep) -> NoReturn:
        self._objects.module.zero_grad()
        if self._rollback:
            self._rollback.keep_the_rest()
        self._undo(step)
        raise PlanChanged

    def _step_schedulers(self, before: list[int], is_usual: bool) -> None:
        """Each is stepped once: by the body, or else here. One that needs a metric follows the validations, if any."""
        for place, (scheduler, was) in enumerate(zip(self._objects.schedulers, before, strict=True)):
            has_stepped, name = scheduler.last_epoch != was, type(scheduler).__name__
            if scheduler in self._plateaus:
                if has_stepped and self._follows_validation:
                    raise InputError(
                        f"The loop steps {name} after each validation, and so does the body. Leave that out."
                    )
                continue
            if is_usual and self._body_steps.setdefault(place, has_stepped) != has_stepped:
                raise InputError(
                    f"The body steps {name} in some steps only, but a loop's schedule is stepped once in every step. "
                    "Hand it over as state=[scheduler], and the loop only saves it."
                )
            if not has_stepped:
                scheduler.step()

    def _check_call(self) -> None:
        if self._settings.is_split and self._calls > 1:
            raise InputError(
                "With micro-batches or exact=True, the body may call loop.step only once. Leave those out."
            )
        if self._count_parameters() != self._group_sizes:
            raise InputError(
                "An optimiser has gained or lost parameters during training. Give it every parameter at the start: it "
                "leaves a frozen one alone until that is unfrozen."
            )
        assert self._step is not None
        if not self._settings.micro_batch and not self._step.exchange.interruption:
            for name in (name for name, each in self._learned.items() if each.grad is not None):
                raise InputError(
                    f"{name} has a gradient already, but loop.step calls backward itself. Leave yours out."
                )

    def _count_parameters(self) -> list[int]:
        return [len(group["params"]) for each in self._objects.optimisers for group in each.param_groups]

    def _refuse_nan_from_slicing(self, part: Slice) -> None:
        raise PacelineError(
            f"In step {part.step + 1} the loss is NaN on {len(part)} of the batch's {part.size} rows. If it is a mean "
            "over targets that may all be ignored, pass (sum, count), as paceline.token_loss(mean, targets) gives. "
            "Otherwise lower the learning rate, or skip such steps with skip_non_finite=True."
        )
