"""Opening a job's data sets: their lengths, and the digests by which workers and --resume recognise them."""

from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from paceline.arrays import digest
from paceline.errors import InputError
from paceline.models.pytorch.data_digest import DataDigest
from paceline.models.pytorch.feeds import sampling_of
from paceline.models.pytorch.item_reader import SAMPLED_ITEMS, ItemReader, loaders_of
from paceline.models.pytorch.iterable_reader import IterableReader
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.tensors import arrays_in
from paceline.models.pytorch.user_code import list_parts, user_code
from paceline.trainer.items import UNCHECKED_DATA, IndexedDataset
from paceline.trainer.job_type import Notify
from paceline.trainer.plan import cut_for_holdout
from paceline.trainer.streams import ENDLESS
from paceline.user_job import Job, is_iterable

SOURCES = {"train": "data", "valid": "valid", "test": "test"}


def open_datasets(job: Job, settings: ModuleSettings, notify: Notify) -> dict[str, IndexedDataset]:
    if job.data is None:
        raise InputError("The job has no data. Give it a data set, or name a table: paceline train JOB.py DATA.")
    if settings.holdout and job.valid is not None:
        raise InputError("The job's valid and --holdout both choose the validation rows. Give only one.")
    if is_iterable(job.data):
        _check_iterable(job, settings)
    found = {split: span_of(job, source) for split, source in SOURCES.items() if getattr(job, source) is not None}
    sampling = _sampling_digest(job, len(found["train"]))
    if settings.holdout:
        cut = cut_for_holdout(len(found["train"]), settings.holdout)
        found |= {"train": replace(found["train"], stop=cut), "valid": replace(found["train"], first=cut)}
    found["train"] = replace(found["train"], drop_last=bool(job.drop_last), sampling=sampling)
    if not settings.check_data:
        return found
    with user_code():
        held = {each.source: DataDigest(getattr(job, each.source)) for each in found.values() if not each.bookmark}
    if "data" not in held or not held["data"].is_whole:
        also = (
            f", and its attributes {list_parts(names)}" if "data" in held and (names := held["data"].attributes) else ""
        )
        known = f"its length and {SAMPLED_ITEMS} of its items" if "data" in held else f"its first {SAMPLED_ITEMS} items"
        notify(f"To check that workers and --resume have the same data, paceline compares only {known}{also}.")
    return {
        split: replace(
            each, digest=_sample_digest(job, settings, each), contents="" if each.bookmark else held[each.source].digest
        )
        for split, each in found.items()
    }


def span_of(job: Job, source: str) -> IndexedDataset:
    dataset = getattr(job, source)
    with user_code():
        length = len(dataset) if hasattr(dataset, "__len__") else None
    if length == 0:
        raise InputError(f"The job's {source} has no items.")
    if is_iterable(dataset):
        return IndexedDataset(source, 0, ENDLESS, "", bookmark={"rows": length, "batch": None})
    return IndexedDataset(source, 0, length or 0, "")


def _check_iterable(job: Job, settings: ModuleSettings) -> None:
    asked: dict[str, Any] = {"--holdout": settings.holdout, "--fraction": settings.fraction < 1}
    asked |= {"sample_weights": job.sample_weights is not None, "lengths": job.lengths is not None}
    asked |= {"--sync async": settings.slack is None}
    for name in (name for name, value in asked.items() if value):
        raise InputError(f"{name} needs items by index, but the job's data is iterable. Leave it out.")


def _sample_digest(job: Job, settings: ModuleSettings, span: IndexedDataset) -> str:
    if not span.bookmark:
        return ItemReader(job, span.source, settings.seed, loaders_of(job, settings.timeout)).digest(
            span.first, span.stop
        )
    digests = []
    for _ in range(2):
        with closing(IterableReader(getattr(job, span.source), settings.seed, SAMPLED_ITEMS)) as reader:
            digests.append(digest(arrays_in(reader.items(0, 0))))
    if digests[0] != digests[1]:
        raise InputError(
            f"The job's {span.source} gives other items each time that it is iterated, so no two workers would agree "
            f"on a batch. Draw from the global generators, or seed your own in __iter__. {UNCHECKED_DATA}"
        )
    return digests[0]


def _sampling_digest(job: Job, items: int) -> str:
    try:
        sampling = sampling_of(job)
    except (TypeError, ValueError):
        raise InputError("The job's sample_weights and lengths must each be a list of numbers.") from None
    for name, values in zip(("sample_weights", "lengths"), sampling, strict=True):
        if values is not None and values.shape != (items,):
            raise InputError(
                f"The job's {name} has the shape {list(values.shape)}. Give one for each of {items:,} items."
            )
        if values is not None and not (np.isfinite(values).all() and values.min() >= 0 and values.any()):
            raise InputError(f"The job's {name} must be finite and at least 0, and not all 0.")
    if not job.drop_last and all(each is None for each in sampling):
        return ""
    return digest([np.array(bool(job.drop_last)), *(np.zeros(0) if each is None else each for each in sampling)])
