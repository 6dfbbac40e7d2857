"""The objective of retrieval: to put a query's own item first among all."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from paceline.metrics.objectives import Objective
from paceline.metrics.scores import Scores

LOSS, PLACE, OUTPUTS = range(3)
UNKNOWN = -1.0  # In place of the place of an item that is no candidate.


@dataclass(frozen=True)
class Retrieval(Objective):
    """A row's outputs are its loss, and how many items beat or tie with its own. In training, that is left at 0."""

    cutoffs: tuple[int, ...]
    name, output_axes = "retrieval", 2

    def described(self) -> dict[str, Any]:
        return {"name": self.name, "cutoffs": [*self.cutoffs]}

    def summed_loss(self, scores: Scores) -> float:
        return scores.weighted_sum(scores.logits[:, LOSS].astype(np.float64))

    def figures(self, predicted: Scores, loss: float) -> dict[str, Any]:
        """An item that is no candidate is a miss, and has no loss."""
        places, weight = predicted.logits[:, PLACE].astype(np.float64), predicted.weight()
        known = predicted.weighted_sum(places != UNKNOWN)
        figures: dict[str, Any] = {"rows": predicted.count(), "loss": loss / known if known else None}
        for cutoff in self.cutoffs:
            hits = (places != UNKNOWN) & (places < cutoff)
            gains = {"recall": hits, "ndcg": hits / np.log2(places.clip(0) + 2)}
            figures |= {
                f"{name}_at_{cutoff}": predicted.weighted_sum(each) / weight if weight else None
                for name, each in gains.items()
            }
        return figures | {"unknown_items": int((places == UNKNOWN).sum()), "skipped_rows": predicted.skipped}
