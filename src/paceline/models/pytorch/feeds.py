"""The batches of one split, whether its data set is indexed, iterated or a table; and reading them ahead."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from paceline.arrays import Indices
from paceline.data.lines import Lines
from paceline.errors import InputError
from paceline.models.pytorch.item_reader import ItemReader, Reader, Reading, collated, loaders_of
from paceline.models.pytorch.iterable_reader import IterableReader
from paceline.models.pytorch.loaders import Loaders
from paceline.models.pytorch.settings import ModuleSettings
from paceline.models.pytorch.table_reader import TableReader
from paceline.ps.ledger import Slice
from paceline.trainer.executor import PlanChanged
from paceline.trainer.items import IndexedDataset, IndexedPlan, IteratedPlan, Sampling
from paceline.trainer.job_type import Features
from paceline.trainer.plan import BatchPlan, RowDataset
from paceline.user_job import Job


class Rows(NamedTuple):
    """A part of a step's batch."""

    part: Slice
    batch: Any
    size: int  # It is less than the part's where bad rows were skipped.
    positions: Indices | None = None  # Of those that were not, if any may have been.


class Feed(Protocol):
    depth: int  # How many steps are worth starting ahead.

    def start(self, parts: list[Slice], is_urgent: bool) -> Reading:
        """Start on some parts of one step. The result is their `Rows`."""

    def scored(self, worker: int, workers: int) -> Iterator[Rows]:
        """Yield this worker's whole batches of one epoch."""

    def of_step(self, piece: Slice) -> tuple[Reader, Indices]:
        """Return a reader, and the indices at which it has a slice's rows."""

    def sampler(self, most: int) -> tuple[Reader, int]:
        """Return a reader for trials, and how many items it has. That may be only the `most` that are wanted."""

    def close(self) -> None: ...


def feed_of(
    job: Job,
    settings: ModuleSettings,
    features: Features,
    dataset: IndexedDataset | RowDataset,
    need_labels: bool = True,
    **order: Any,
) -> Feed:
    """With no `order`, all rows come once, as they lie."""
    if isinstance(dataset, RowDataset):
        return _TableFeed(
            TableReader(dataset, features, settings.bad_rows == "skip", need_labels),
            BatchPlan(dataset, settings.batch, **order),
        )
    if dataset.bookmark is not None:
        return _IterableFeed(job, settings, dataset)
    plan = IndexedPlan(dataset, settings.batch, **order)
    plan.sampling = sampling_of(job) if order else Sampling()
    return _IndexedFeed(
        ItemReader(job, dataset.source, settings.seed, loaders_of(job, settings.timeout)), plan, dataset
    )


def training_feed(job: Job, settings: ModuleSettings, features: Features, dataset: IndexedDataset | RowDataset) -> Feed:
    return feed_of(
        job, settings, features, dataset, seed=settings.seed, shuffle=settings.shuffle, fraction=settings.fraction
    )


def sampling_of(job: Job) -> Sampling:
    return Sampling(*(None if each is None else _numbers(each) for each in (job.sample_weights, job.lengths)))


def _numbers(given: Any) -> Any:
    return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given, np.float64)


class _IndexedFeed:
    def __init__(self, reader: ItemReader, plan: IndexedPlan, dataset: IndexedDataset) -> None:
        self._reader, self._plan, self._dataset = reader, plan, dataset
        self.depth = 0 if reader.loaders is None else reader.loaders.count + 2

    def start(self, parts: list[Slice], is_urgent: bool) -> Reading:
        epoch = parts[0].step // self._plan.steps_per_epoch
        reading = self._reader.start([self._plan.indices(each) for each in parts], epoch, is_urgent)
        return reading._replace(result=lambda: [*map(Rows, parts, reading.result(), map(len, parts))])

    def scored(self, worker: int, workers: int) -> Iterator[Rows]:
        coming: deque[Reading] = deque()
        for number in range(worker, self._plan.steps_per_epoch, workers):
            coming.append(self.start([self._plan.whole(number)], is_urgent=not coming))
            if len(coming) > self.depth:
                yield from coming.popleft().result()
        while coming:
            yield from coming.popleft().result()

    def of_step(self, piece: Slice) -> tuple[Reader, Indices]:
        return self._reader, self._plan.indices(piece)

    def sampler(self, most: int) -> tuple[Reader, int]:
        return _Shifted(self._reader, self._dataset.first), len(self._dataset)

    def close(self) -> None:
        """The loaders belong to the run."""


class _Shifted(NamedTuple):
    reader: Reader
    first: int

    def read(self, indices: Indices, epoch: int, redraw: bool = False) -> Any:
        return self.reader.read(indices + self.first, epoch, redraw)


class _LinesReader(NamedTuple):
    reader: TableReader
    lines: Lines

    def read(self, indices: Indices, epoch: int, redraw: bool = False) -> Any:
        return self.reader.parse(self.lines.take(indices))[0]


class _TableFeed:
    """Compiled code parses a table far faster than a model computes, so nothing is read ahead."""

    depth = 0

    def __init__(self, reader: TableReader, plan: BatchPlan) -> None:
        self._reader, self._plan = reader, plan

    def start(self, parts: list[Slice], is_urgent: bool) -> Reading:
        return Reading(lambda: [*map(self._rows, parts)])

    def scored(self, worker: int, workers: int) -> Iterator[Rows]:
        return (self._rows(self._plan.whole(number)) for number in range(worker, self._plan.steps_per_epoch, workers))

    def of_step(self, piece: Slice) -> tuple[Reader, Indices]:
        lines = self._plan.read(piece)
        return _LinesReader(self._reader, lines), np.arange(len(lines))

    def sampler(self, most: int) -> tuple[Reader, int]:
        return _Shifted(self._reader, self._plan.dataset.first), len(self._plan.dataset)

    def close(self) -> None:
        """It holds no file open."""

    def _rows(self, part: Slice) -> Rows:
        batch, positions = self._reader.parse(self._plan.read(part))
        return Rows(part, batch, len(positions), positions)


class _IterableFeed:
    """The items come in one order, so more than one loader would not help."""

    def __init__(self, job: Job, settings: ModuleSettings, dataset: IndexedDataset) -> None:
        assert dataset.bookmark is not None
        self._job, self._settings, self._dataset, self._bookmark = job, settings, dataset, dataset.bookmark
        self._plan, self._batches = IteratedPlan(dataset, settings.batch), _IteratedBatches(job, settings, dataset)
        self._loader: Loaders | None = None
        self.depth = 3 * bool(job.num_workers)

    def start(self, parts: list[Slice], is_urgent: bool) -> Reading:
        arguments = parts, *divmod(parts[0].step, self._plan.steps_per_epoch), dict(self._bookmark)
        if not self.depth:
            return Reading(lambda: self._noted(parts, *self._batches.read(*arguments)))
        self._loader = loader = self._loader or Loaders(self._batches, 1, self._settings.timeout)
        future = loader.submit(_IteratedBatches.read, *arguments)
        return Reading(lambda: self._noted(parts, *loader.result(future)), [future])

    def scored(self, worker: int, workers: int) -> Iterator[Rows]:
        batch, seed = self._settings.batch, self._settings.seed
        with closing(self._batches.reader) as reader:
            for number in count(worker, workers):
                if not (items := reader.items(0, number)):
                    return
                whole = Slice(number, 0, len(items), len(items))
                yield Rows(whole, collated(self._job, items, seed, 0, number * batch), len(items))

    def of_step(self, piece: Slice) -> tuple[Reader, Indices]:
        items = self._batches.reader.items(*divmod(piece.step, self._plan.steps_per_epoch))[piece.start : piece.stop]
        return self._reader_of(items), np.arange(len(items))

    def sampler(self, most: int) -> tuple[Reader, int]:
        with closing(self._batches.reader) as reader:
            items = reader.first_items(min(most, self._settings.batch))
        return self._reader_of(items), len(items)

    def _reader_of(self, items: list[Any]) -> Reader:
        return ItemReader(replace(self._job, data=items), "data", self._settings.seed)

    def close(self) -> None:
        self._batches.reader.close()
        if self._loader is not None:
            self._loader.close()

    def _noted(self, parts: list[Slice], batches: list[Any], bookmark: Any, is_uneven: bool) -> list[Rows]:
        self._bookmark["batch"] = bookmark
        if is_uneven:
            warnings.warn(
                f"The iterable data set does not have {self._bookmark['rows']:,} items in every epoch. A longer one "
                "is cut, and a shorter one is filled up with its first items.",
                stacklevel=1,
            )
        return [*map(Rows, parts, batches, map(len, parts))]


class _IteratedBatches:
    def __init__(self, job: Job, settings: ModuleSettings, dataset: IndexedDataset) -> None:
        self._job, self._seed, self._batch = job, settings.seed, settings.batch
        self.reader = IterableReader(getattr(job, dataset.source), settings.seed, settings.batch)

    def read(
        self, parts: list[Slice], epoch: int, number: int, bookmark: dict[str, Any]
    ) -> tuple[list[Any], Any, bool]:
        """Return the parts' batches, a new bookmark, and whether this epoch has another length than the first."""
        reader, rows, first = self.reader, bookmark["rows"], number * self._batch
        items, mark = reader.items(epoch, number, bookmark["batch"]), reader.bookmark(number)
        is_last = rows is not None and first + self._batch >= rows
        following = reader.items(epoch, number + 1) if rows is None or is_last else []
        if rows is None and epoch in reader.lengths:
            if self._job.drop_last and reader.lengths[epoch] < self._batch:
                raise no_whole_batch(reader.lengths[epoch], self._batch)
            raise PlanChanged(reader.lengths[epoch])
        is_uneven = reader.lengths.get(epoch, rows) != rows or (is_last and bool(following))
        places = (at % reader.lengths[epoch] for at in range(first + len(items), first + parts[0].size))
        items = [*items, *(reader.items(epoch, at // self._batch)[at % self._batch] for at in places)]
        batches = [
            collated(self._job, items[each.start : each.stop], self._seed, epoch, first + each.start) for each in parts
        ]
        return batches, mark, is_uneven


def no_whole_batch(rows: int, batch: int) -> InputError:
    return InputError(f"With drop_last, {rows:,} items leave no batch of {batch:,}. Lower --batch, or keep the last.")


class Lookahead:
    """A `ReadAhead` with no thread, since a data set and dropout share the global generators."""

    def __init__(self, start: Callable[[Slice, bool], Reading], depth: int) -> None:
        self._start, self._is_ahead, self.depth = start, depth > 0, max(1, depth)
        self._coming: dict[Slice, Reading] = {}

    def expect(self, pieces: Iterable[Slice]) -> None:
        before = self._coming
        wanted = pieces if self._is_ahead else ()
        self._coming = {each: before.pop(each) if each in before else self._start(each, False) for each in wanted}
        for future in (future for reading in before.values() for future in reading.futures):
            future.cancel()

    def take(self, piece: Slice) -> Any:
        return (self._coming.pop(piece, None) or self._start(piece, True)).result()

    def ready(self, piece: Slice) -> Any:
        """A user's model knows no ids before it runs, so nothing is gained by looking early."""
        return None

    def close(self) -> None:
        self.expect(())
