"""How far a run has come. With the parameters, this is all that a checkpoint needs."""

import math
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass
class TrainingStats:
    """What the run's own training rows have shown. Recent sums fade with each step."""

    labels: list[float] = field(default_factory=list)  # Each class's weight. A user's own loss has none.
    recent_labels: list[float] = field(default_factory=list)
    recent_loss: float = 0.0
    recent_weight: float = 0.0
    first_loss: float | None = None
    blind_loss: float = 0.0  # Where labels are not classes: that of a model whose outputs are 0, over all the rows,
    weight: float = 0.0  # which weigh this much,
    recent_blind_loss: float = 0.0  # and over the recent ones.
    earlier_labels: list[float] = field(default_factory=list)  # Of the --from run,
    earlier_negative_rate: float = 1.0  # and the share of its negative rows that those kept.


@dataclass
class Progress:
    step: int = 0  # Steps completed. The position in the data follows from it.
    age: int = 0  # Steps that earlier runs took on this state, under --from.
    rows: int = 0
    skipped_rows: int = 0  # Counted in the first epoch, so each bad row once.
    seconds: float = 0.0
    epochs: list[dict[str, Any]] = field(default_factory=list)
    epoch_weight: float = 0.0  # Of the rows behind the latest epoch's loss.
    nonzero_weights: int | None = None
    valid: dict[str, Any] | None = None  # At this very step, if it was measured.
    # The figure that chooses the best step: by default AUC, or else the loss alone. A user's starts with max: or min:.
    best_by: str | None = None
    validations: list[dict[str, Any]] = field(default_factory=list)  # Each `step` and `valid` within an epoch.
    curves: dict[str, Any] | None = None  # Of `valid`, if this step is the best so far.
    fit: TrainingStats = field(default_factory=TrainingStats)
    stream: dict[str, Any] | None = None  # Under --stream, the position in each file, and the progressive figures.
    bookmark: dict[str, Any] | None = None  # Of an iterable data set.
    skipped_steps: int | None = None  # Those in which nothing counted, or that were not finite.

    def epoch(self, number: int) -> dict[str, Any]:
        """Return the record of the epoch under way, counted from 1."""
        if len(self.epochs) < number:
            self.epochs.append(
                {"epoch": number, "step": self.step, "complete": False, "rows": 0, "seconds": 0.0}
                | {"loss": None, "valid": None}
            )
        return self.epochs[number - 1]

    def planned_validations(self) -> dict[int, dict[str, Any]]:
        """Return the figures of the epochs' ends and of --validate-every, by step and in order."""
        records = [*(each for each in self.epochs if each["complete"] and each["valid"]), *self.validations]
        return dict(sorted({each["step"]: each["valid"] for each in records}.items()))

    def note_validation(self) -> None:
        """Keep this step's figures. After a disturbance, it may be measured a second time."""
        earlier = [each for each in self.validations if each["step"] < self.step]
        self.validations = [*earlier, {"step": self.step, "valid": self.valid}]

    def is_out_of_patience(self, patience: int | None) -> bool:
        if patience is None or (best := replace(self, valid=None).best_step()) is None:
            return False
        return sum(step > best for step in self.planned_validations()) >= patience

    def best_step(self) -> int | None:
        """Return the step that is best on validation, among the planned ones and this step. The loss breaks ties.

        A stop in mid-epoch is no longer a candidate once the run goes on, so resuming changes nothing.
        """
        measured = self.planned_validations()
        if self.valid:
            measured[self.step] = self.valid
        losses = {step: valid.get("logloss", valid.get("loss")) for step, valid in measured.items()}
        ranks = {
            step: (self._merit(valid), -loss) for step, valid in measured.items() if (loss := losses[step]) is not None
        }
        return max(ranks, key=ranks.__getitem__, default=None)

    def deciding_figure(self, valid: dict[str, Any]) -> float | None:
        """Return the figure that a `best_by` of max:NAME or min:NAME names. One label's is LABEL.NAME."""
        name = (self.best_by or "min:loss").partition(":")[2]
        label, _, own = name.rpartition(".")
        figure: float | None = valid["labels"][label].get(own) if label in valid.get("labels", ()) else valid.get(name)
        return figure

    def _merit(self, valid: dict[str, Any]) -> float:
        if self.best_by and ":" in self.best_by:
            figure = self.deciding_figure(valid)
            return -math.inf if figure is None else figure if self.best_by.startswith("max:") else -figure
        return valid[self.best_by or "auc"] or 0 if "logloss" in valid and self.best_by != "logloss" else 0
