"""A table's rows as the batches of a user's model: a dict with a tensor for each column."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.arrays import Array, Indices
from paceline.data import reading
from paceline.data.columns import Columns
from paceline.data.delimited import TableParser
from paceline.data.lines import Lines
from paceline.data.records import BLOCK_ROWS
from paceline.data.scaling import Scaling
from paceline.data.sparse import SparseRows
from paceline.errors import InputError
from paceline.models.pytorch.settings import ModuleSettings
from paceline.trainer.job_type import Features, Notify
from paceline.trainer.plan import RowDataset


@dataclass(frozen=True)
class TableColumns:
    """What the job's `model` is told of the table. Each name is a key of every batch."""

    label: str
    numbers: list[str]  # float32 [rows], scaled
    categories: list[str]  # int64 [rows]
    lists: list[str]  # each a Bag
    vectors: dict[str, int]  # float32 [rows, length], scaled
    times: dict[str, int]  # int64 [rows, parts], such as the hour and the weekday
    weight: str | None


class Bag(NamedTuple):
    """A column of lists, in the form that an EmbeddingBag takes."""

    ids: Tensor
    offsets: Tensor
    weights: Tensor


def columns_of(features: Features) -> TableColumns | None:
    if (found := reading.columns_of(features)) is None:
        return None
    times = {name: len(found.times[name]["parts"]) for name in sorted(found.times)}
    kinds = found.numbers, found.categories, sorted(found.lists), dict(sorted(found.vectors.items())), times
    return TableColumns(found.label or "label", *kinds, found.weight)


def describe(settings: ModuleSettings, train: RowDataset, notify: Notify) -> Features:
    features = reading.describe(settings, train.records, train.sample(reading.SAMPLE_BLOCKS), notify)
    if "columns" not in features:
        raise InputError(
            f"A job takes a table with named columns, but the data is {settings.format}. Read it in the job."
        )
    parse = reading.parser_for(settings, features, buckets=False, blanks=True)
    sample = train.parse_sample(reading.SAMPLE_BLOCKS, parse, settings.bad_rows == "skip")
    assert sample.numbers is not None
    return features | {"scaling": asdict(Scaling.fit(sample.numbers))}


class TableReader:
    """A `Reader`. Without `need_labels`, a label that is absent is NaN."""

    def __init__(self, dataset: RowDataset, features: Features, skip_bad: bool, need_labels: bool = True) -> None:
        self._dataset, self._options = dataset, {"need_labels": need_labels, "skip_bad": skip_bad}
        self._parse = TableParser(Columns.from_stored(features["columns"]), buckets=False, blanks=True)
        self._scaling, columns = Scaling(**features["scaling"]), columns_of(features)
        assert columns is not None
        self._columns = columns

    def read(self, indices: Indices, epoch: int, redraw: bool = False) -> Any:
        blocks, places = np.unique(indices // BLOCK_ROWS, return_inverse=True)
        return self.parse(self._dataset.records.load(blocks).take(places * BLOCK_ROWS + indices % BLOCK_ROWS))[0]

    def parse(self, lines: Lines) -> tuple[dict[str, Any], Indices]:
        """Return the batch of the good rows, and their positions among the lines."""
        rows, columns = self._parse(self._dataset.records, lines, **self._options), self._columns
        assert rows.numbers is not None
        numbers, widths = self._scaling.apply(rows.numbers), [1] * len(columns.numbers) + [*columns.vectors.values()]
        parts = np.split(numbers, np.cumsum(widths), axis=1)
        arrays: dict[str, Array] = dict(zip([*columns.numbers, *columns.vectors], parts, strict=False))
        arrays |= {name: arrays[name][:, 0] for name in columns.numbers}
        arrays |= {columns.label: rows.labels} | ({columns.weight: rows.weights} if columns.weight else {})
        fields = iter(_by_field(rows, len(columns.categories) + len(columns.lists) + sum(columns.times.values())))
        arrays |= {name: next(fields)[0] for name in columns.categories}
        bags = {name: Bag(*map(torch.from_numpy, next(fields))) for name in columns.lists}
        for name, count in columns.times.items():
            arrays[name] = np.array([next(fields)[0] for _ in range(count)], np.int64).reshape(count, len(rows)).T
        return {
            name: torch.from_numpy(np.ascontiguousarray(each)) for name, each in arrays.items()
        } | bags, rows.positions


def _by_field(rows: SparseRows, count: int) -> list[tuple[Array, Array, Array]]:
    """Return each field's ids, where each row's start among them, and their weights."""
    assert rows.fields is not None
    order = rows.fields.argsort(kind="stable")
    owners = np.repeat(np.arange(len(rows)), np.diff(rows.offsets))[order]
    ends = np.bincount(rows.fields, minlength=count).cumsum()
    fields = zip(*(np.split(each, ends)[:count] for each in (rows.ids[order], owners, rows.values[order])), strict=True)
    return [(ids.view(np.int64), own.searchsorted(np.arange(len(rows))), values) for ids, own, values in fields]
