"""What the jobs that read rows of text share: opening their files, and checking them before the start."""

import os
from collections.abc import Callable
from pathlib import Path

from paceline.data.records import Sniffer, index_records
from paceline.errors import InputError
from paceline.settings.schema import Settings
from paceline.training import scoring
from paceline.training.job import RowJob
from paceline.training.plan import Dataset, cut_for_holdout


def open_files(settings: Settings, sniff: Sniffer, spool: Path, notify: Callable[[str], None]) -> dict[str, Dataset]:
    if not settings.data:
        raise InputError(f"No training data was given. Name it: paceline train {settings.job} DATA --out RUN.")
    if settings.valid and settings.holdout:
        raise InputError("--valid and --holdout both choose the validation rows. Give only one.")
    datasets = {}
    for split, patterns in (("train", settings.data), ("valid", settings.valid), ("test", settings.test)):
        if patterns:
            records = index_records(patterns, sniff, spool)
            records.require_labels()
            datasets[split] = Dataset(records, 0, records.count)
    trained_on = {os.path.realpath(file.name) for file in datasets["train"].records.files}
    for split in sorted(datasets.keys() - {"train"}):
        if both := [file.name for file in datasets[split].records.files if os.path.realpath(file.name) in trained_on]:
            notify(f"Warning: {both[0]} is also trained on, so the --{split} figures will flatter the model.")
    if settings.holdout:
        records = datasets["train"].records
        cut = cut_for_holdout(records.count, settings.holdout)
        datasets |= {"train": Dataset(records, 0, cut), "valid": Dataset(records, cut, records.count)}
    return datasets


def check_held_out_rows(settings: Settings, job: RowJob, datasets: dict[str, Dataset]) -> None:
    """A bad row there would otherwise surface only after hours of training."""
    for split in datasets.keys() - {"train"} if settings.bad_rows == "error" else ():
        for _ in scoring.batches(job, datasets[split], need_labels=True, skip_bad=False):
            pass
