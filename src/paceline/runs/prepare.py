"""From what the user gave to a `Setup`, refusing what cannot work before any process starts."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from paceline.data.records import index_records
from paceline.errors import InputError
from paceline.jobs import kind_of
from paceline.machine import usable_cores
from paceline.settings.schema import Settings
from paceline.settings.sources import Given, build
from paceline.training import scoring
from paceline.training.checkpoints import Checkpoint
from paceline.training.plan import Dataset, kept_rows
from paceline.training.setup import Setup
from paceline.training.shares import default_grain
from paceline.training.sums import MAX_EXACT_THREADS

Notify = Callable[[str], None]


def prepare(given: Given, folder: Path, spool: Path, origin: Checkpoint | None, resumed: bool, notify: Notify) -> Setup:
    settings = _place_on_machine(build(given), given, notify)
    kind = kind_of(settings)
    datasets = _open_datasets(settings, spool, notify)
    settings = replace(settings, format=datasets["train"].records.format)
    rows = kept_rows(len(datasets["train"]), settings.fraction)
    defaults = kind.defaults(settings, datasets["train"], rows)
    automatic = {name: value for name, value in defaults.items() if name not in given}
    settings = replace(settings, **automatic)
    if settings.exact and "grain" not in given:
        settings = replace(settings, grain=default_grain(settings.batch))
    features = origin.features if origin else kind.describe(settings, datasets["train"])
    job = kind.create(settings, features)
    if settings.bad_rows == "error":
        # A bad row here would otherwise surface only after hours of training.
        for split in datasets.keys() - {"train"}:
            for _ in scoring.batches(job, datasets[split], need_labels=True, skip_bad=False):
                pass
    return Setup(settings, features, datasets, str(folder), str(origin.path.absolute()) if origin else None, resumed)


def _place_on_machine(settings: Settings, given: Given, notify: Notify) -> Settings:
    workers, servers = settings.workers, settings.servers
    if workers and given.get("servers") == 0:
        raise InputError("--servers 0 leaves the workers no home for the tables. Give 1 or more, or leave it out.")
    if servers and given.get("workers") == 0:
        raise InputError("--workers 0 leaves nobody to train. Give 1 or more, or leave it out.")
    if workers or servers or settings.sync != "sync":
        workers, servers = max(1, workers), max(1, servers)
    computing, cores = max(1, workers), usable_cores()
    if settings.shares and len(settings.shares) != computing:
        raise InputError(f"shares has {len(settings.shares)} values for {computing} workers. Give one for each.")
    settings = kind_of(settings).on_machine(settings, notify)
    # Servers get no cores of their own: most of their work falls while the workers wait for it.
    threads = given.get("threads", max(1, cores // computing) if settings.device == "cpu" else 1)
    if threads * computing > cores:
        notify(f"Warning: {threads * computing} computing threads share {cores} cores, which slows them all.")
    if settings.exact and threads * computing > MAX_EXACT_THREADS:
        raise InputError(f"--exact adds up at most {MAX_EXACT_THREADS} threads' sums. Lower --threads or --workers.")
    return replace(settings, workers=workers, servers=servers, threads=threads)


def _open_datasets(settings: Settings, spool: Path, notify: Notify) -> dict[str, Dataset]:
    if not settings.data:
        raise InputError(f"No training data was given. Name it: paceline train {settings.job} DATA --out RUN.")
    if settings.valid and settings.holdout:
        raise InputError("--valid and --holdout both choose the validation rows. Give only one.")
    datasets, sniff = {}, kind_of(settings).sniffer(settings)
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
        cut = records.count - round(records.count * settings.holdout)
        if not 0 < cut < records.count:
            raise InputError(
                f"--holdout {settings.holdout} of {records.count} rows leaves none to "
                f"{'validate' if cut else 'train'} on. Change it, or give more rows."
            )
        datasets |= {"train": Dataset(records, 0, cut), "valid": Dataset(records, cut, records.count)}
    return datasets
