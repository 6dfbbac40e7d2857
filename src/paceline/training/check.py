"""One process against the cluster, step by step. Both start each step from one state, so rounding cannot pile up."""

import math
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array, digest
from paceline.ps.layout import VALUE, Part
from paceline.training.checkpoints import Checkpoint
from paceline.training.driver import Observer
from paceline.training.learning import Training
from paceline.training.setup import Setup
from paceline.training.team import LocalTeam, Position, Team
from paceline.training.worker import Report

# Relative differences. Rounding alone stays far below the first. Now and then it also tips one ReLU or
# maximum in one row, which leaves the loss alone, so only a large or a recurring difference counts then.
_ROUNDING, _RECURRING, _LARGE = 2e-5, 1e-3, 0.05
_COARSE = 300  # times as much, for bfloat16 and GPUs
_RECURRENCES = 3

_Tensors = dict[str, Array]


@dataclass(frozen=True)
class _Step:
    number: int
    other_inputs: list[int]  # the workers that read other rows
    losses: tuple[float, float]
    gradients: dict[str, float]  # each one's relative difference
    updates: dict[str, float]  # likewise, where the gradients agree
    largest: float


class Checker:
    """`workers` is what each said when it was ready."""

    def __init__(
        self, setup: Setup, training: Training, cluster: Team, workers: list[dict[str, Any]], observe: Observer
    ) -> None:
        self._setup, self._training, self._cluster, self._observe = setup, training, cluster, observe
        self._alone = replace(setup, settings=replace(setup.settings, workers=0, shares=(), speeds=(), sync="sync"))
        coarse = setup.settings.precision == "bf16" or any(each["device"] != "cpu" for each in workers)
        self._slack = _COARSE if coarse else 1
        ours = training.digests()
        self._other_starts = sorted(
            {name for each in workers for name in ours if each["digests"].get(name) != ours[name]}
        )
        self._with_gradient: set[str] = set()
        self._moved: set[str] = set()

    def run(self) -> dict[str, Any]:
        steps: list[_Step] = []
        self._cluster.regroup()
        with closing(LocalTeam(self._alone, self._training)) as local:
            origin = self._setup.origin and Checkpoint.open(Path(self._setup.origin))
            age = origin.progress.age + origin.progress.step if origin else 0
            parts = [part.copy() for part in (origin.parts() if origin else self._training.initial_parts())]
            while len(steps) < self._setup.last_step() and not self._first_fault(steps):
                step, parts = self._compare(local, len(steps), age, parts)
                steps.append(step)
                alone, together = step.losses
                self._observe(
                    "notice", {"text": f"step {step.number}: loss {alone:.6g} alone, {together:.6g} on the cluster"}
                )
            fault = self._first_fault(steps)
            causes = self._causes(fault) if fault else self._remarks(len(steps))
        worst = (
            {}
            if fault is None
            else fault.updates | {name: each for name, each in fault.gradients.items() if each > _ROUNDING}
        )
        largest = max((step.largest for step in steps), default=0.0)
        return {
            "same": fault is None,
            "max_difference": largest if math.isfinite(largest) else None,
            "first_step": fault and fault.number,
            "parameter": max(worst, key=worst.__getitem__, default=None),
            "causes": causes,
            "steps": len(steps),
        }

    def _compare(self, local: LocalTeam, step: int, age: int, start: list[Part]) -> tuple[_Step, list[Part]]:
        """Take a step on both sides. Return how they compare, and the one process's state."""
        reports, gradients, states = [], [], []
        for team, setup in ((local, self._alone), (self._cluster, self._setup)):
            team.reset(Position(step, 0), age)
            for part in start:
                team.load(part)
            reports.append([each for each in team.train(step, step + 1, setup.schedule()) if isinstance(each, Report)])
            gradients.append(_gathered(team.dump(step + 1, gradient=True)))
            states.append([part.copy() for part in team.dump(step + 1)])
        before, ours, theirs = map(_gathered, (start, *states))
        self._with_gradient |= {name for name, each in gradients[0].items() if each.any()}
        self._moved |= {name for name, each in ours.items() if not np.array_equal(each, before.get(name, ()))}
        learner = local.learner
        others = [
            each.worker
            for each in reports[1]
            if each.inputs != digest(learner.inputs(learner.parse(learner.read(each.piece))))
        ]
        relative, largest = _gradient_differences(*gradients)
        updates, also = _update_differences(before, (ours, theirs), gradients)
        losses = _mean_loss(reports[0]), _mean_loss(reports[1])
        return _Step(step + 1, sorted(others), losses, relative, updates, max(largest, also)), states[0]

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
                "The gradients agree and the update does not. The optimiser or its schedule has hidden state, draws at "
                "random, or couples tensors that lie on different servers. Try one server, or all-reduce."
            )
        return causes or [
            "No known cause fits. Look for a hook or a custom backward that acts on a whole slice's gradient (clip "
            "with the job's clip_norm instead), or for hidden state or initial values that differ between processes."
        ]

    def _remarks(self, steps: int) -> list[str]:
        """Return what is worth knowing about a job whose runs agree."""
        spec, remarks = self._training.spec, []
        learning = spec.tables.keys() - set(self._setup.features.get("frozen_tables", ()))
        for name in [*spec.dense, *sorted(learning)] if steps else ():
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


def _gathered(parts: Iterable[Part]) -> _Tensors:
    """Return each parameter's values as a flat array. A table's follow its sorted ids, which are "<name> ids"."""
    dense: dict[tuple[str, int], Array] = {}
    tables: dict[str, list[tuple[Array, Array]]] = {}
    found: _Tensors = {}
    for part in parts:
        dense |= {key: block[0] for key, block in part.dense.items()}
        found |= {
            name: array.astype(np.float64).reshape(-1) for (name, slot), array in part.whole.items() if slot == VALUE
        }
        for name, (ids, rows) in part.tables.items():
            tables.setdefault(name, []).append((ids, rows[:, 0]))
    for name in dict.fromkeys(name for name, _ in dense):
        found[name] = np.concatenate([dense[key] for key in sorted(dense) if key[0] == name], dtype=np.float64)
    for name, pages in tables.items():
        ids, rows = map(np.concatenate, zip(*pages, strict=True))
        found |= {f"{name} ids": np.sort(ids), name: rows[ids.argsort()].astype(np.float64)}
    return found


def _aligned(tensors: _Tensors, name: str, like: _Tensors) -> Array:
    """Return a parameter in the shape that it has in `like`, with zeros for what is missing."""
    values = np.zeros_like(like[name])
    if f"{name} ids" not in like:
        return tensors.get(name, values)
    if name in tensors:
        _, there, here = np.intersect1d(like[f"{name} ids"], tensors[f"{name} ids"], True, return_indices=True)
        values[there] = tensors[name][here]
    return values


def _gradient_differences(ours: _Tensors, theirs: _Tensors) -> tuple[dict[str, float], float]:
    both = {name: each for name, each in (theirs | ours).items() if not name.endswith(" ids")}
    # A gradient that is zero but for rounding is measured against the others.
    floor = 1e-3 * math.hypot(*(np.linalg.norm(each) for each in both.values())) + 1e-30
    relative, largest = {}, 0.0
    for name in both:
        like = ours if name in ours else theirs
        difference = np.nan_to_num(_aligned(ours, name, like) - _aligned(theirs, name, like), nan=np.inf)
        relative[name] = float(np.linalg.norm(difference) / max(float(np.linalg.norm(like[name])), floor))
        largest = max(largest, float(np.abs(difference).max(initial=0)))
    return relative, largest


def _update_differences(
    before: _Tensors, after: tuple[_Tensors, _Tensors], gradients: list[_Tensors]
) -> tuple[dict[str, float], float]:
    """Compare only where the gradients agree: Adam makes a whole step of a gradient that is all rounding."""
    ours, relative, largest = after[0], {}, 0.0
    for name in (name for name in ours if not name.endswith(" ids")):
        one, other = (_aligned(each, name, ours) for each in gradients)
        agreed = np.abs(one - other) <= 1e-3 * np.abs(one)
        difference = np.abs(ours[name] - _aligned(after[1], name, ours))[agreed].max(initial=0)
        moved = np.abs(ours[name] - _aligned(before, name, ours)).max(initial=0)
        relative[name] = float(difference / (moved + 1e-5 * np.abs(ours[name]).max(initial=0) + 1e-30))
        largest = max(largest, float(difference))
    return relative, largest


def _mean_loss(reports: list[Report]) -> float:
    return sum(each.loss for each in reports) / (sum(each.scores.weight() for each in reports) or 1)
