"""A user's job with a run's trained values, for `eval` and `predict`."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from paceline.arrays import Array
from paceline.cluster.running_job import running
from paceline.config import kinds
from paceline.config.sources import read_values
from paceline.data.memory_tables import table_names
from paceline.errors import InputError
from paceline.generators import generators_kept
from paceline.machine import usable_cores
from paceline.metrics.evaluation import Evaluation
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.datasets import SOURCES, span_of
from paceline.models.pytorch.feeds import Rows, feed_of
from paceline.models.pytorch.scoring import measure, predictions_of, score
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.table_reader import columns_of
from paceline.models.pytorch.tensors import to_device
from paceline.models.pytorch.user_code import load_job, user_code
from paceline.models.rows.row_files import open_rows
from paceline.serving.scorer import paths_of
from paceline.trainer.devices import numbered, resolved_devices
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features
from paceline.trainer.plan import RowDataset, cut_for_holdout
from paceline.user_job import Job, check_dataset


class LoadedJob:
    """`job` is a `Job`, a function that makes one, or the path of a file that defines either."""

    def __init__(
        self, job: object, settings: ModuleSettings, features: Features, state: Any, tensors: Mapping[str, Array]
    ) -> None:
        is_path, device = (
            isinstance(job, str | os.PathLike),
            numbered(resolved_devices(replace(settings, device="auto")), 0),
        )
        self._settings, self._features = settings, features
        self._shape: tuple[int, ...] = ()  # of one row's prediction
        if settings.micro_batch and not features.get("gathers"):
            self._settings = replace(settings, batch=min(settings.batch, settings.micro_batch))
        with generators_kept(), running(None if is_path else job):
            made = load_job(kinds.path(job) if is_path else None, None if isinstance(job, Job) else settings.arg)
            self._built = built = BuiltModel(made, settings.seed, device, columns_of(features))
        try:
            built.module.load_state_dict(state)
        except RuntimeError as error:
            raise InputError(f"The job's model is not the one that this run trained. {error}") from None
        for name in set(built.buffer_names).intersection(tensors).difference(state):  # They are not persistent.
            if (buffer := built.tensor(name)).layout == torch.strided and buffer.shape == tensors[name].shape:
                buffer.copy_(torch.tensor(tensors[name]))

    def evaluate(self, data: Any, bad_rows: str) -> dict[str, Any]:
        with self._batches(data, bad_rows, need_labels=True) as batches:
            split = data if isinstance(data, str) and data in SOURCES else "test"
            found = Evaluation(score(self._built, rows, split, self._features) for rows in batches)
        if not found.figures["rows"]:
            raise InputError("All the rows are bad. Stop skipping them to see why.")
        return found.figures | (measure(self._built.job, found.outputs) if found.outputs else {})

    def predict_batches(self, data: Any, bad_rows: str) -> Iterator[Array]:
        if self._built.job.predict is None:
            raise InputError("The job does not say what to predict. Give it predict=lambda model, batch: ...")
        with self._batches(data, bad_rows, need_labels=False) as batches:
            waiting = 0  # Bad rows whose NaN cannot be written until a good row has shown its shape.
            for rows in batches:
                if rows.size:
                    yield self._predictions(rows, waiting)
                waiting = 0 if rows.size else waiting + len(rows.part)
            if waiting:
                yield np.full((waiting, *self._shape), np.nan)

    def _predictions(self, rows: Rows, bad_before: int) -> Array:
        with self._built.evaluating():
            found = predictions_of(self._built, to_device(rows.batch, self._built.device))
        if len(found) != rows.size:
            raise InputError(f"The job's predict returned {len(found):,} predictions for {rows.size:,} rows.")
        found = found.reshape(rows.size) if found.size == rows.size else found
        self._shape = found.shape[1:]
        if rows.positions is None or (rows.size == len(rows.part) and not bad_before):
            return found
        padded = np.full((bad_before + len(rows.part), *self._shape), np.nan, np.result_type(found, np.float32))
        padded[bad_before + rows.positions] = found
        return padded

    @contextmanager
    def _batches(self, data: Any, bad_rows: str, need_labels: bool) -> Iterator[Iterator[Rows]]:
        job, settings = self._built.job, replace(self._settings, **read_values({"bad_rows": bad_rows}))
        dataset: IndexedDataset | RowDataset
        with ExitStack() as held:
            held.enter_context(generators_kept())
            if os.environ.get("OMP_NUM_THREADS") == "1" == str(torch.get_num_threads()):  # As the command sets it.
                held.callback(torch.set_num_threads, 1)
                torch.set_num_threads(usable_cores())
            if "columns" in self._features:
                tables = held.enter_context(table_names())
                records = open_rows(settings, self._features, paths_of(data, tables), tables.folder)
                if need_labels:
                    records.require_labels()
                dataset = RowDataset(records, 0, records.count)
            else:
                job, dataset = self._own_data(data)
            feed = feed_of(replace(job, num_workers=0), settings, self._features, dataset, need_labels)
            yield held.enter_context(closing(feed)).scored(0, 1)

    def _own_data(self, data: Any) -> tuple[Job, IndexedDataset]:
        """`data` is a data set; or train, valid or test; or a path that the job's `read` takes."""
        job, is_path = self._built.job, isinstance(data, str | os.PathLike)
        if isinstance(data, str) and data in SOURCES:
            if self._settings.holdout and data != "test":
                whole = span_of(job, "data")
                cut = cut_for_holdout(len(whole), self._settings.holdout)
                return job, replace(whole, stop=cut) if data == "train" else replace(whole, first=cut)
            if getattr(job, SOURCES[data]) is None:
                raise InputError(f"The job has no {data} set. Give it one, or name another.")
            return job, span_of(job, SOURCES[data])
        if is_path and job.read is None:
            raise InputError(
                f"The job does not say how to read {data}. Give it read=lambda path: a data set, or name one of its "
                "own: train, valid or test."
            )
        if job.read is not None and is_path:
            with user_code():
                data = job.read(os.fspath(data))
        check_dataset(data, "The data")
        job = replace(job, test=data)
        return job, span_of(job, "test")
