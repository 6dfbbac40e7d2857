"""One process against the cluster and against a plain loop, step by step.

All start each step from the values that the one process saved, so rounding cannot pile up.
"""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import digest
from paceline.ps.layout import Part
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.differences import (
    Tensors,
    agreement,
    gathered,
    gradient_differences,
    number_differences,
    unsaved,
    update_differences,
)
from paceline.trainer.executor import Executor, LocalExecutor, PlanChanged, Position
from paceline.trainer.learning import Reference, Referenced, Training
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer
from paceline.trainer.worker import SliceReport

# Relative differences. Rounding alone stays far below the first. Now and then it also tips one ReLU or
# maximum in one row, which leaves the loss alone, so only a large or a recurring difference counts then.
_ROUNDING, _RECURRING, _LARGE = 2e-5, 1e-3, 0.05
_COARSE = 300  # times as much, for bfloat16 and GPUs
_RECURRENCES = 3


@dataclass(frozen=True)
class _Step:
    number: int
    other_inputs: list[int]  # the workers that read other rows
    losses: tuple[float, float]
    gradients: dict[str, float]  # each one's relative difference
    updates: dict[str, float]  # likewise, where the gradients agree
    largest: float


@dataclass(frozen=True)
class _Outcome:
    """What the one process made of a step."""

    loss: float
    pushed: Part
    values: Tensors


class Checker:
    """`workers` is what each said when it was ready."""

    def __init__(
        self, setup: Setup, training: Training, cluster: Executor, workers: list[dict[str, Any]], observe: Observer
    ) -> None:
        self._setup, self._training, self._cluster, self._observe = setup, training, cluster, observe
        self._alone = replace(setup, settings=replace(setup.settings, workers=0, shares=(), speeds=(), sync="sync"))
        coarse = setup.settings.stored().get("precision") == "bf16" or any(each["device"] != "cpu" for each in workers)
        # A step moves these by a few units in their last place, so only their gradients can be compared.
        self._rounded = {
            name for name, each in setup.features.get("tensors", {}).items() if each["dtype"] == "bfloat16"
        }
        self._slack = _COARSE if coarse or self._rounded else 1
        ours = training.digests()
        self._other_starts = sorted(
            {name for each in workers for name in ours if each["digests"].get(name) != ours[name]}
        )
        self._with_gradient: set[str] = set()
        self._moved: set[str] = set()

    def run(self) -> dict[str, Any]:
        steps: list[_Step] = []
        plain_steps: list[_Step] = []
        self._cluster.regroup()
        origin = self._setup.origin and Checkpoint.open(Path(self._setup.origin))
        age = origin.progress.age + origin.progress.step if origin else 0
        parts = [part.copy() for part in (origin.parts() if origin else self._training.initial_parts())]
        plain = self._training.reference(parts, age) if isinstance(self._training, Referenced) else None
        with closing(LocalExecutor(self._alone, self._training)) as local:
            fault, hidden = None, list[str]()
            while len(steps) < self._setup.last_step() and fault is None:
                try:
                    step, ours, saved = self._compare(local, len(steps), age, parts)
                except PlanChanged as change:
                    assert self._setup.bookmark is not None
                    self._setup.bookmark["rows"] = change.rows
                    continue
                steps.append(step)
                said = f"step {step.number}: loss {step.losses[0]:.6g} alone, {step.losses[1]:.6g} on the cluster"
                if plain is not None:
                    plain_steps.append(self._compare_with(plain, step.number - 1, parts, ours))
                    said += f", {plain_steps[-1].losses[1]:.6g} in a plain loop"
                self._observe("notice", {"text": said})
                parts, fault = saved, self._first_fault(steps) or self._first_fault(plain_steps)
            if fault is None:
                if self._slack > 1 and isinstance(self._training, Referenced):  # The wider limits could hide these.
                    hidden = self._training.faults_of_loss(self._setup.plan().whole(0))
                causes = hidden or self._remarks(len(steps))
            elif self._first_fault(steps):
                causes = self._causes(fault)
            else:
                causes, steps = self._causes_in_one_process(fault), plain_steps
        worst = (
            {}
            if fault is None
            else fault.updates | {name: each for name, each in fault.gradients.items() if each > _ROUNDING}
        )
        largest = max((step.largest for step in steps), default=0.0)
        return {
            "same": fault is None and not hidden,
            "max_difference": largest if math.isfinite(largest) else None,
            "first_step": fault and fault.number,
            "parameter": max(worst, key=worst.__getitem__, default=None),
            "causes": causes,
            "steps": len(steps),
        }

    def _compare(
        self, local: LocalExecutor, step: int, age: int, start: list[Part]
    ) -> tuple[_Step, _Outcome, list[Part]]:
        """Take a step on both sides. Return how they compare, and the one process's outcome and state."""
        reports, pushed, gradients, states, carriers = [], [], [], [], self._training.spec.carriers
        for executor, setup in ((local, self._alone), (self._cluster, self._setup)):
            executor.reset(Position(step, 0), age)
            for part in start:
                executor.load(part)
            reports.append(
                [each for each in executor.train(step, step + 1, setup.schedule()) if isinstance(each, SliceReport)]
            )
            pushed.append([part.copy() for part in executor.dump(step + 1, gradient=True)])
            gradients.append({name: each for name, each in gathered(pushed[-1]).items() if name not in carriers})
            states.append([part.copy() for part in executor.dump(step + 1)])
        before, ours, theirs = map(gathered, (start, *states))
        self._with_gradient |= {name for name, each in gradients[0].items() if each.any()}
        self._moved |= {name for name, each in ours.items() if not np.array_equal(each, before.get(name, ()))}
        learner = local.learner
        others = [
            each.worker
            for each in reports[1]
            if each.inputs != digest(learner.inputs(learner.parse(learner.read(each.piece))))
        ]
        relative, largest = gradient_differences(*gradients)
        updates, also = update_differences(
            before, self._fine(ours), theirs, agreement((gradients[0], gradients[1]), ours)
        )
        updates |= dict.fromkeys(unsaved(*states), math.inf) | number_differences(*pushed)
        losses = _mean_loss(reports[0]), _mean_loss(reports[1])
        compared = _Step(step + 1, sorted(others), losses, relative, updates, max(largest, also))
        return compared, _Outcome(losses[0], pushed[0][0], ours), states[0]

    def _compare_with(self, plain: Reference, step: int, start: list[Part], ours: _Outcome) -> _Step:
        loss, pushed, state = plain.step(self._setup.plan().whole(step), start, ours.pushed)
        buffers = self._training.spec.buffers
        gradients = {name: each for name, each in gathered([ours.pushed]).items() if name not in buffers}
        relative, largest = gradient_differences(gradients, gathered([pushed]))
        updates, also = update_differences(gathered(start), self._fine(gathered([state])), ours.values, {})
        updates |= number_differences([ours.pushed], [pushed])
        return _Step(step + 1, [], (ours.loss, loss), relative, updates, max(largest, also))

    def _fine(self, tensors: Tensors) -> Tensors:
        return {name: each for name, each in tensors.items() if name not in self._rounded}

    def _first_fault(self, steps: list[_Step]) -> _Step | None:
        recurring = []
        for step in steps:
            gradient = max(step.gradients.values(), default=0.0)
            same_loss = math.isclose(*step.losses, rel_tol=_ROUNDING * self._slack, abs_tol=1e-7)
            if (
                step.other_inputs
                or not same_loss
                or gradient > _LARGE
                or max(step.updates.values(), default=0) > _LARGE
            ):
                return step
            recurring += [step] * (gradient > _RECURRING * self._slack)
        return recurring[0] if len(recurring) >= max(_RECURRENCES, len(steps) // 2) else None

    def _causes(self, fault: _Step) -> list[str]:
        settings, causes = self._setup.settings, []
        if settings.compress != "none" or settings.compress_pulls:
            causes.append("Compression rounds what is sent, so it promises only the same quality. Check without it.")
        if fault.other_inputs:
            causes.append(
                f"The data differs between processes: worker {fault.other_inputs[0]} read other values for the same "
                "rows. Seed whatever makes, shuffles or augments the data set, or draw from the global generators of "
                "torch, numpy or random, which paceline seeds; and sort any list of files."
            )
        if unshared := [name.partition(" ")[2] for name in self._other_starts if name.startswith("attribute")]:
            causes.append(
                f"Initial values differ between processes in {', '.join(unshared[:4])}, which is neither a parameter "
                "nor a buffer, and so is not copied to the workers. Register it as a buffer, or seed it."
            )
        causes += self._training.diagnose(self._setup.plan().whole(fault.number - 1))
        if not causes and max(fault.gradients.values(), default=0.0) <= _RECURRING:
            causes.append(
                "The gradients agree, and what is saved after the step does not. The optimiser, its hooks or its "
                "schedule have hidden state, or use tensors that the servers do not hold. Try all-reduce."
            )
        return causes or [
            "No known cause fits. Look for a hook or a custom backward that acts on a whole slice's gradient (clip "
            "with the job's clip_norm instead), or for hidden state or initial values that differ between processes."
        ]

    def _causes_in_one_process(self, fault: _Step) -> list[str]:
        opening = "The cluster agrees with one process, but neither agrees with a plain PyTorch loop."
        is_same_loss = math.isclose(*fault.losses, rel_tol=_ROUNDING * self._slack, abs_tol=1e-7)
        if is_same_loss and max(fault.gradients.values(), default=0.0) <= _RECURRING:
            return [
                f"{opening} The gradients agree, and what is saved after the step does not. The optimiser, its hooks "
                "or its schedule keep state that no checkpoint holds, so --resume or a lost process would change the "
                "model. Keep it in the optimiser's state, or in a buffer."
            ]
        return [opening, *self._training.diagnose(self._setup.plan().whole(fault.number - 1))]

    def _remarks(self, steps: int) -> list[str]:
        """Return what is worth knowing about a job whose runs agree."""
        spec, remarks = self._training.spec, []
        learning = spec.tables.keys() - set(self._setup.features.get("frozen_tables", ()))
        for name in [*(name for name in spec.dense if name not in spec.seldom), *sorted(learning)] if steps else ():
            if name not in self._with_gradient and name not in spec.buffers:
                remarks.append(
                    f"{name} gets no gradient in {steps} steps. Check that the loss uses it, and none detaches it."
                )
            elif name not in self._moved and name not in spec.buffers:
                remarks.append(f"{name} has a gradient but never moves in {steps} steps. Check its learning rate.")
        for name, tensor in self._setup.features.get("tensors", {}).items():
            if tensor["left_out"]:
                remarks.append(f"{name} never moves: the optimiser was not given it. Add it, or freeze it.")
        if copied := [name.partition(" ")[2] for name in self._other_starts if name.startswith("tensor")]:
            remarks.append(
                f"Initial values differ between processes in {', '.join(copied[:4])}. All start from the "
                "coordinator's, so the runs agree, but --seed will not repeat them. Draw them from "
                "torch's global generator."
            )
        return remarks


def _mean_loss(reports: list[SliceReport]) -> float:
    return sum(each.loss for each in reports) / (sum(each.scores.weight() for each in reports) or 1)
