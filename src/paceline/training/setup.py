"""Everything that is settled before a run starts, and that every role must agree on."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from paceline.data.records import Records, TextFile
from paceline.settings.schema import Settings
from paceline.settings.sources import build, read_values
from paceline.training.plan import BatchPlan, Dataset
from paceline.training.shares import Schedule
from paceline.wire.message import Message


@dataclass(frozen=True)
class Setup:
    settings: Settings
    features: dict[str, Any]  # What the job learned from its sample of the rows. Stored with the model.
    datasets: dict[str, Dataset]  # train, and valid and test where there are any
    folder: str
    origin: str | None = None  # The checkpoint to start from.
    resumed: bool = False  # Whether that checkpoint is this run's own.

    def plan(self) -> BatchPlan:
        given = self.settings
        train = self.datasets["train"]
        return BatchPlan(train, given.batch, seed=given.seed, shuffle=given.shuffle, fraction=given.fraction)

    def last_step(self) -> int:
        steps = self.settings.steps
        return self.settings.epochs * self.plan().steps_per_epoch if steps is None else steps

    def schedule(self) -> Schedule:
        given = self.settings
        return Schedule.constant(given.shares or (1.0,) * max(1, given.workers), given.grain)

    def fingerprints(self) -> dict[str, str]:
        """Identify the rows that shape the model. Test rows do not."""
        return {split: data.fingerprint for split, data in self.datasets.items() if split != "test"}

    def to_message(self) -> Message:
        datasets = {
            split: [
                [*map(asdict, data.records.files)],
                data.records.count,
                data.records.digest,
                data.first,
                data.stop,
            ]
            for split, data in self.datasets.items()
        }
        fields = vars(self) | {"settings": self.settings.stored(), "datasets": datasets}
        return Message("setup", fields, {split: data.records.block_offsets for split, data in self.datasets.items()})

    @classmethod
    def from_message(cls, message: Message) -> "Setup":
        datasets = {}
        for split, (files, count, digest, first, stop) in message.get("datasets", dict).items():
            offsets = message.array(split, np.int64, None)
            records = Records(tuple(TextFile(**file) for file in files), count, digest, offsets)
            datasets[split] = Dataset(records, first, stop)
        settings = build(read_values(message.get("settings", dict)))
        fields: dict[str, Any] = {**message.fields, "settings": settings, "datasets": datasets}
        return cls(**fields)
