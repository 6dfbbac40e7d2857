"""Everything that is decided before a run starts, and that all of its processes share."""

import time
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.config.schema import Settings
from paceline.config.sources import build, read_values
from paceline.data.records import Records
from paceline.data.text_files import DataFile
from paceline.ps.layout import ATTACHED, Layout, ModelSpec, attached_among
from paceline.trainer.items import IndexedDataset, IndexedPlan, IteratedPlan
from paceline.trainer.plan import BatchPlan, RowDataset
from paceline.trainer.slicing import Schedule
from paceline.trainer.streams import StreamDataset, StreamPlan
from paceline.transport.message import Message


@dataclass(frozen=True)
class Setup:
    settings: Settings
    features: dict[str, Any]  # What the job learned from its sample of the rows. Stored with the model.
    datasets: dict[str, RowDataset | IndexedDataset]  # train, and valid and test where there are any
    folder: str
    origin: str | None = None  # The checkpoint to start from.
    resumed: bool = False  # Whether that checkpoint is this run's own.
    checking: bool = False  # Whether this is `paceline check`, and no training.
    finished: bool = False  # Whether the run needs nothing more, so that the ranks only hear its summary.
    # What the job learned from its rows, if that is too large for `features`. It is stored with the model too.
    attachments: dict[str, Array] = field(default_factory=dict)
    launched_at: float = field(default_factory=time.time)

    @property
    def stream(self) -> StreamDataset | None:
        return train if isinstance(train := self.datasets.get("train"), StreamDataset) else None

    @property
    def bookmark(self) -> dict[str, Any] | None:
        """See `IndexedDataset`."""
        return train.bookmark if isinstance(train := self.datasets.get("train"), IndexedDataset) else None

    def plan(self) -> BatchPlan | IndexedPlan | IteratedPlan:
        given, train = self.settings, self.datasets["train"]
        if self.stream:
            return StreamPlan(self.stream, given.batch)
        if isinstance(train, IndexedDataset) and train.bookmark:
            return IteratedPlan(train, given.batch)
        order: dict[str, Any] = {"seed": given.seed, "shuffle": given.shuffle, "fraction": given.fraction}
        return (
            IndexedPlan(train, given.batch, **order)
            if isinstance(train, IndexedDataset)
            else BatchPlan(train, given.batch, **order)
        )

    def last_step(self) -> int:
        steps = self.settings.steps
        return self.settings.epochs * self.plan().steps_per_epoch if steps is None else steps

    def schedule(self, shares: tuple[float, ...] = ()) -> Schedule:
        given = self.settings
        spare = int(self.features.get("normalises_batches", False))  # One row alone has no statistics.
        shares = shares or given.shares or given.speeds or (1.0,) * max(1, given.workers)
        return Schedule.constant(shares, max(given.grain, 1 + spare), spare)

    def best_by(self) -> str | None:
        """See `Progress.best_by`."""
        found: str | None = self.features.get("best_by")
        return found or self.settings.best_metric()

    def fingerprints(self) -> dict[str, str]:
        """Identify the rows that shape the model. Test rows do not."""
        return {split: data.fingerprint for split, data in self.datasets.items() if split != "test"}

    def own_layout(self, spec: ModelSpec) -> Layout:
        """Return the layout of what each worker holds itself."""
        return Layout(spec.divided(self.settings.allreduce)[0], 1, partial=bool(spec.tables))

    def served_layout(self, spec: ModelSpec, shards: int) -> Layout:
        given = self.settings
        return Layout(spec.divided(given.allreduce)[1], shards, given.slack, given.allreduce)

    def to_message(self) -> Message:
        datasets, arrays = {}, dict[str, Any]()
        for split, data in self.datasets.items():
            if isinstance(data, StreamDataset):
                datasets[split], arrays = dict((head := data.to_message()).fields), arrays | dict(head.arrays)
            elif isinstance(data, IndexedDataset):
                datasets[split] = asdict(data)
            else:
                records = data.records
                arrays |= {f"{split}/offsets": records.block_offsets, f"{split}/digests": records.digests}
                datasets[split] = {"files": [*map(asdict, records.files)], "count": records.count}
                datasets[split] |= {"first": data.first, "stop": data.stop}
        arrays |= {ATTACHED + name: each for name, each in self.attachments.items()}
        plain = {"settings": self.settings.stored(), "datasets": datasets, "attachments": {}}
        return Message("setup", vars(self) | plain, arrays)

    @classmethod
    def from_message(cls, message: Message) -> "Setup":
        datasets: dict[str, RowDataset | IndexedDataset] = {}
        for split, data in message.get("datasets", dict).items():
            if "expected_rows" in data:
                datasets[split] = StreamDataset.from_message(Message("stream", data, message.arrays))
            elif "files" in data:
                offsets = message.array(f"{split}/offsets", np.int64, None)
                digests = message.array(f"{split}/digests", np.uint64, len(offsets))
                records = Records(tuple(map(DataFile.from_fields, data["files"])), data["count"], offsets, digests)
                datasets[split] = RowDataset(records, data["first"], data["stop"])
            else:
                datasets[split] = IndexedDataset(**data)
        settings = build(read_values(message.get("settings", dict)))
        fields: dict[str, Any] = {**message.fields, "settings": settings, "datasets": datasets}
        return replace(cls(**fields), attachments=attached_among(message.arrays))
