"""Several labels at once. Each has a head: its own objective, on its own columns of the model's outputs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from paceline.arrays import Floats
from paceline.metrics.objectives import Supervised
from paceline.metrics.scores import Scores

if TYPE_CHECKING:
    from torch import Tensor


class Head(NamedTuple):
    label: str
    objective: Supervised
    outputs: int = 1
    weight: float = 1.0  # of its loss, in the sum


@dataclass(frozen=True)
class Heads(Supervised):
    """Labels are [rows, heads], with NaN where a row lacks one. A row's loss is the sum over the labels that it has."""

    heads: tuple[Head, ...]
    name, output_axes, label_axes = "heads", 2, 2

    def described(self) -> dict[str, Any]:
        heads = [each._asdict() | {"objective": each.objective.described()} for each in self.heads]
        return {"name": self.name, "heads": heads}

    @cached_property
    def columns(self) -> list[int | slice]:
        """Where each head's outputs are."""
        ends = np.cumsum([each.outputs for each in self.heads]).tolist()
        return [
            end - 1 if head.objective.output_axes == 1 else slice(end - head.outputs, end)
            for head, end in zip(self.heads, ends, strict=True)
        ]

    def loss(self, logits: "Tensor", labels: "Tensor", weights: "Tensor") -> tuple["Tensor", int]:
        total = logits.new_zeros(())
        for head, columns, own in zip(self.heads, self.columns, labels.T, strict=True):
            counted = weights * ~own.isnan() * head.weight
            total = total + head.objective.loss(logits[:, columns], own.nan_to_num(), counted)[0]
        return total, len(labels)

    def gradient(self, logits: Floats, labels: Floats, weights: Floats) -> Floats:
        gradient, is_there = np.empty_like(logits), ~np.isnan(labels.T, order="C")
        known = np.where(is_there, np.ascontiguousarray(labels.T), np.float32(0))
        for head, columns, own, counts in zip(self.heads, self.columns, known, is_there, strict=True):
            outputs, counted = np.ascontiguousarray(logits[:, columns]), weights * counts * np.float32(head.weight)
            gradient[:, columns] = head.objective.gradient(outputs, own, counted)
        return gradient

    def predictions(self, logits: Floats) -> Floats:
        predicted = np.empty_like(logits)
        for head, columns in zip(self.heads, self.columns, strict=True):
            predicted[:, columns] = head.objective.predictions(logits[:, columns])
        return predicted

    def summed_loss(self, scores: Scores) -> float:
        return sum(head.weight * own.loss() for head, own in self.parts(scores))

    def blind_loss(self, scores: Scores) -> float:
        return sum(head.weight * (head.objective.blind_loss(own) or 0) for head, own in self.parts(scores))

    def summed_losses(self, scores: Scores) -> tuple[float, ...]:
        return tuple(own.loss() for _, own in self.parts(scores))

    def measure(self, predicted: Scores, losses: tuple[float, ...]) -> dict[str, Any]:
        parts = zip(self.parts(predicted), losses, strict=True)
        labels = {head.label: head.objective.figures(own, loss) for (head, own), loss in parts}
        total = sum(head.weight * loss for head, loss in zip(self.heads, losses, strict=True))
        return self.figures(predicted, total) | {"labels": labels}

    def figures(self, predicted: Scores, loss: float) -> dict[str, Any]:
        weight = predicted.weight()
        return {"rows": predicted.count(), "loss": loss / weight if weight else None, "skipped_rows": predicted.skipped}

    def parts(self, scores: Scores) -> Iterator[tuple[Head, Scores]]:
        """Yield each head with the rows that have its label."""
        is_whole = not np.isnan(scores.labels).any()
        for head, columns, labels in zip(self.heads, self.columns, scores.labels.T, strict=True):
            own = Scores(head.objective, scores.logits[:, columns], labels, 0, scores.weights, groups=scores.groups)
            yield head, own if is_whole else own.where(~np.isnan(labels))
