"""What the jobs that read rows share: opening their files, and checking them before the start."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from paceline.data import reading
from paceline.data.formats import SPARSE_FORMATS, FormatSniffer
from paceline.data.options import ReadOptions
from paceline.data.records import Records, index_records
from paceline.data.targets import BINARY, MULTICLASS, REGRESSION
from paceline.errors import InputError, warn_of_data
from paceline.models.rows import scoring
from paceline.models.rows.model import RowModel
from paceline.models.rows.settings import FileSettings, RowSettings
from paceline.trainer.plan import RowDataset, cut_for_holdout
from paceline.trainer.streams import StreamDataset

GLANCE_BLOCKS = 8
_OF_HOLDOUT = "--holdout keeps the last rows. If the file is sorted by that column, shuffle it or sort it by time."
_LARGE_VALUE, _LEAST_LARGE_VALUES, _OTHER_SCALE = 30.0, 10, 5.0


def open_rows(
    settings: ReadOptions, features: dict[str, Any], files: Sequence[str], spool: Path, kept: Sequence[str] = ()
) -> Records:
    """Open files for a trained model, whose settings hold its format and columns."""
    records = index_records(files, FormatSniffer(settings, kept=kept), spool)
    sample = RowDataset(records, 0, records.count).sample(GLANCE_BLOCKS)
    for text in [*records.warnings, *reading.strange_columns(features, records, sample)]:
        warn_of_data(text)
    return records


def open_datasets(
    settings: FileSettings, spool: Path, notify: Callable[[str], None], stream: StreamDataset | None = None
) -> dict[str, RowDataset]:
    """`stream` is given where another process has opened it."""
    if not settings.data:
        raise InputError(f"No training data was given. Name it: paceline train {settings.job} DATA --out RUN.")
    if settings.valid and settings.holdout:
        raise InputError("--valid and --holdout both choose the validation rows. Give only one.")
    datasets, sniff = dict[str, RowDataset](), FormatSniffer(settings)
    if isinstance(settings, RowSettings) and settings.stream:
        from paceline.streaming.opening import open_stream

        datasets["train"] = stream or open_stream(sniff, spool, notify)
    for split, patterns in (("train", settings.data), ("valid", settings.valid), ("test", settings.test)):
        if patterns and split not in datasets:
            records = index_records(patterns, sniff, spool)
            records.require_labels()
            for text in records.warnings:
                notify(f"Warning: {text}")
            datasets[split] = RowDataset(records, 0, records.count)
    trained_on = {os.path.realpath(file.name) for file in datasets["train"].records.files}
    for split in sorted(datasets.keys() - {"train"}):
        if both := [file.name for file in datasets[split].records.files if os.path.realpath(file.name) in trained_on]:
            notify(f"Warning: {both[0]} is also trained on, so the --{split} metrics will flatter the model.")
    if settings.holdout:
        records = datasets["train"].records
        cut = cut_for_holdout(records.count, settings.holdout)
        datasets |= {"train": RowDataset(records, 0, cut), "valid": RowDataset(records, cut, records.count)}
    return datasets


def check_rows(
    settings: RowSettings,
    features: dict[str, Any],
    model: RowModel,
    datasets: dict[str, RowDataset],
    notify: Callable[[str], None],
) -> None:
    """A lacking column, or a bad row among the held-out ones, would otherwise surface only after hours of training."""
    reading.check_columns(features, datasets["train"].records, notify)
    if not settings.bucket_values and (size := large_values(settings, features, datasets["train"])) > _LARGE_VALUE:
        notify(
            f"Warning: many rows have values of {size:g} or more, and values far from 1 are learned badly. "
            "Add --bucket-values on, or scale them."
        )
    if settings.from_:
        _warn_of_other_scales(model, datasets["train"], notify)
    for split, dataset in datasets.items():
        remedy = [_OF_HOLDOUT] * (split == "valid" and bool(settings.holdout))
        for text in reading.strange_columns(features, dataset.records, dataset.sample(GLANCE_BLOCKS), *remedy):
            notify(f"Warning: {text}")
        if split != "train":
            _check_held_out(settings, model, split, dataset, notify)


def _warn_of_other_scales(model: RowModel, train: RowDataset, notify: Callable[[str], None]) -> None:
    """A number keeps the centre and the spread that the first run gave it."""
    if not any(each.task == REGRESSION for each in model.targets):
        return
    labels = train.parse_sample(GLANCE_BLOCKS, model.parser, True).labels.reshape(-1, len(model.targets))
    for target, own in zip(model.targets, labels.T.astype(np.float64), strict=True):
        if target.task != REGRESSION or len(own := own[~np.isnan(own)]) < _LEAST_LARGE_VALUES:
            continue
        has_moved = abs(own.mean() - target.centre) > _OTHER_SCALE * target.spread
        if has_moved or not target.spread / _OTHER_SCALE < own.std() < target.spread * _OTHER_SCALE:
            notify(
                f"Warning: {target.label} is {own.mean():.4g} ± {own.std():.4g} in these rows, and the model was "
                f"scaled for {target.centre:.4g} ± {target.spread:.4g}. If its unit has changed, convert it back, or "
                "train from scratch."
            )


def _check_held_out(
    settings: RowSettings, model: RowModel, split: str, dataset: RowDataset, notify: Callable[[str], None]
) -> None:
    labels, skip_bad = set[float](), settings.bad_rows == "skip"
    is_one_class = len(model.targets) == 1 and model.targets[0].task in (BINARY, MULTICLASS)
    for batch, _ in scoring.batches(model, dataset, need_labels=True, skip_bad=skip_bad):
        labels.update(np.unique(batch.labels).tolist() if is_one_class else (0, 1))
        if skip_bad and len(labels) > 1:
            return
    if len(labels) == 1 and split == "valid" and settings.holdout:
        notify(
            f"Warning: all {len(dataset):,} held-out rows have one label, so they give no AUC. --holdout takes the "
            "last rows, and the file may be sorted by its label. Shuffle it, or give --valid DATA."
        )
    elif len(labels) == 1:
        notify(f"Warning: all {len(dataset):,} --{split} rows have one label, so they give no AUC.")


def large_values(settings: RowSettings, features: dict[str, Any], train: RowDataset) -> float:
    """Return a size that a value reaches in one of twenty sparse rows. A step that suits 1 overshoots on these."""
    if settings.format not in SPARSE_FORMATS:
        return 0.0
    parse = reading.parser_for(settings, features)
    rows = parse(train.records, train.sample(GLANCE_BLOCKS), need_labels=False, skip_bad=True)
    sizes = np.sort(np.abs(rows.values))[::-1]
    return float(sizes[least]) if (least := max(_LEAST_LARGE_VALUES, len(rows) // 20)) < len(sizes) else 0.0
