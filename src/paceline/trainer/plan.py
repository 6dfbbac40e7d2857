"""The sequence of global batches. It depends on the rows, the seed and the batch size, never on the cluster."""

from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from paceline.arrays import Indices
from paceline.data.lines import Lines, joined
from paceline.data.records import BLOCK_ROWS, Records
from paceline.embedding.index import distinct
from paceline.errors import BadRow, InputError
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import key_for, permutation, rank_of
from paceline.ps.ledger import Slice

Rows = TypeVar("Rows", bound=Sized)

# Rows are shuffled within this many blocks. It is part of the order, so changing it changes every model.
_SHUFFLED_BLOCKS = 256
_UNSHUFFLED_BLOCKS = 32


@dataclass(frozen=True)
class RowDataset:
    """Records `first` to `stop` of some files."""

    records: Records
    first: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.first

    @property
    def blocks(self) -> Indices:
        return np.arange(self.first // BLOCK_ROWS, -(-self.stop // BLOCK_ROWS))

    @property
    def fingerprint(self) -> str:
        return f"{self.records.digest}:{self.first}:{self.stop}"

    def parse_sample(self, blocks: int, parse: Callable[..., Rows], skip_bad: bool) -> Rows:
        """Parse `sample(blocks)`, and refuse it if every row is bad."""
        lines = self.sample(blocks)
        rows = parse(self.records, lines, need_labels=True, skip_bad=skip_bad)
        if not len(rows):
            try:
                parse(self.records, lines, need_labels=True, skip_bad=False)
            except BadRow as first:
                raise InputError(f"Not one of {len(lines):,} sampled rows is good. The first: {first.fault}") from None
        return rows

    def sample(self, blocks: int) -> Lines:
        """Return the records of so many evenly spaced blocks."""
        every = self.blocks
        chosen = every[np.unique(np.linspace(0, len(every) - 1, min(blocks, len(every))).astype(np.int64))]
        bounds = (self.records.count, self.first, self.stop, len(self))
        return self.records.load(chosen).take(_kept(chosen, bounds, np.uint64(0)))


def kept_rows(rows: int, fraction: float) -> int:
    return min(rows, max(1, round(rows * fraction)))


def cut_for_holdout(rows: int, holdout: float) -> int:
    """Return where the held-out rows start."""
    cut = rows - round(rows * holdout)
    if not 0 < cut < rows:
        raise InputError(
            f"--holdout {holdout} of {rows} rows leaves none to {'validate' if cut else 'train'} on. "
            "Change it, or give more rows."
        )
    return cut


class Batches:
    """How an epoch's rows are cut into steps."""

    def __init__(self, rows: int, batch: int) -> None:
        self.rows, self.batch, self.steps_per_epoch = rows, batch, -(-rows // batch)

    def size(self, step: int) -> int:
        """Return the positions in a step's batch. An epoch's last batch may be short."""
        return min(self.batch, self.rows - step % self.steps_per_epoch * self.batch)

    @property
    def known_steps(self) -> int | None:
        """Of a stream, the step up to which rows have come."""
        return None

    def whole(self, step: int) -> Slice:
        return Slice(step, 0, self.size(step), self.size(step))

    def step_block(self, step: int, count: int) -> Slice:
        """Return up to `count` batches of one epoch as one slice, which carries the number of the first step."""
        size = min(count * self.batch, self.rows - step % self.steps_per_epoch * self.batch)
        return Slice(step, 0, size, size)

    def steps_in(self, piece: Slice) -> int:
        return -(-piece.size // self.batch)


class BatchPlan(Batches):
    """An epoch permutes the blocks, then the rows within each window of blocks. One window is in memory."""

    def __init__(
        self, dataset: RowDataset, batch: int, *, seed: int = 0, shuffle: bool = False, fraction: float = 1.0
    ) -> None:
        super().__init__(kept_rows(len(dataset), fraction), batch)
        self.dataset, self._seed, self._shuffle = dataset, seed, shuffle
        self._bounds = (dataset.records.count, dataset.first, dataset.stop, self.rows)
        self._fraction_key = key_for(seed, "fraction")
        self._window_blocks = _SHUFFLED_BLOCKS if shuffle else _UNSHUFFLED_BLOCKS
        self._counts: Indices | None = None
        self._epoch: tuple[int, Indices, Indices] | None = None
        self._window: tuple[tuple[int, int], Lines] | None = None

    def read(self, piece: Slice, only_its_blocks: bool = False) -> Lines:
        """Return the records at a slice's positions. They may share the text of their whole window.

        With `only_its_blocks`, no window is kept, for a reader whose next slice will lie in another.
        """
        epoch, step_in_epoch = divmod(piece.step, self.steps_per_epoch)
        first = step_in_epoch * self.batch
        spans = list(self._spans(epoch, first + piece.start, first + piece.stop))
        if only_its_blocks:
            return self._load_only(epoch, spans)
        return joined([self._kept_window(epoch, window).take(span) for window, span in spans])

    def window_step_blocks(self, first: int, stop: int, least_rows: int) -> list[Slice]:
        """Cut these steps of one epoch into step blocks, each ending where a shuffling window ends."""
        epoch, cuts = first // self.steps_per_epoch, [first]
        for end in (epoch * self.steps_per_epoch - (-self._order(epoch)[1] // self.batch)).tolist():
            if (end - cuts[-1]) * self.batch >= least_rows and end < stop:
                cuts.append(end)
        return [self.step_block(start, end - start) for start, end in pairwise([*cuts, stop]) if start < end]

    def _spans(self, epoch: int, start: int, stop: int) -> Iterator[tuple[int, slice]]:
        """Yield each window that holds some of these positions of an epoch, with the range that it holds."""
        window_starts = self._order(epoch)[1]
        while start < stop:
            window = int(window_starts.searchsorted(start, "right")) - 1
            first, end = int(window_starts[window]), min(stop, int(window_starts[window + 1]))
            yield window, slice(start - first, end - first)
            start = end

    def _kept_window(self, epoch: int, window: int) -> Lines:
        if self._window is None or self._window[0] != (epoch, window):
            self._window = None  # Free the old window before the next is loaded.
            blocks, picks = self._picks(epoch, window)
            self._window = (epoch, window), self.dataset.records.load(blocks).take(picks)
        return self._window[1]

    def _load_only(self, epoch: int, spans: list[tuple[int, slice]]) -> Lines:
        chosen = [(*self._picks(epoch, window), span) for window, span in spans]
        picks = np.concatenate([picks[span] for _, picks, span in chosen])
        owners = np.concatenate([blocks[picks[span] // BLOCK_ROWS] for blocks, picks, span in chosen])
        # In order, so that the one block that may be short comes last.
        blocks, places = distinct(owners.view(np.uint64))
        order = blocks.argsort()
        loaded = self.dataset.records.load(blocks.view(np.int64)[order])
        return loaded.take(order.argsort()[places] * BLOCK_ROWS + picks % BLOCK_ROWS)

    def _order(self, epoch: int) -> tuple[Indices, Indices]:
        """Return the epoch's blocks in order, and the position at which each window starts."""
        if self._epoch is None or self._epoch[0] != epoch:
            blocks = self.dataset.blocks
            if self._counts is None:
                self._counts = _count_kept(blocks, self._bounds, self._fraction_key)
            order = np.arange(len(blocks))
            if self._shuffle:
                order = permutation(key_for(self._seed, "blocks", epoch), len(blocks))
            sizes = np.add.reduceat(self._counts[order], np.arange(0, len(blocks), self._window_blocks))
            self._epoch = epoch, blocks[order], np.concatenate([[0], np.cumsum(sizes)])
        return self._epoch[1:]

    def _picks(self, epoch: int, window: int) -> tuple[Indices, Indices]:
        """Return a window's blocks, and its rows in order, numbered as those blocks' records are loaded."""
        order = self._order(epoch)[0]
        blocks = np.sort(order[window * self._window_blocks : (window + 1) * self._window_blocks])
        picks = _kept(blocks, self._bounds, self._fraction_key)
        if self._shuffle:
            picks = picks[permutation(key_for(self._seed, "rows", epoch, window), len(picks))]
        return blocks, picks


@compiled
def _is_kept(record: int, bounds: tuple[int, int, int, int], key: np.uint64) -> bool:
    _, first, stop, kept = bounds
    if not first <= record < stop:
        return False
    # The first so many in one seeded ranking, so that smaller fractions lie inside larger ones.
    return kept == stop - first or rank_of(key, record - first, stop - first) < kept


@compiled
def _kept(blocks: Indices, bounds: tuple[int, int, int, int], key: np.uint64) -> Indices:
    """Return which of these blocks' records, numbered as they are loaded, belong to the plan."""
    picks = np.empty(len(blocks) * BLOCK_ROWS, np.int64)
    count = loaded = 0
    for block in blocks:
        for record in range(block * BLOCK_ROWS, min((block + 1) * BLOCK_ROWS, bounds[0])):
            picks[count] = loaded
            count += _is_kept(record, bounds, key)
            loaded += 1
    return picks[:count]


@compiled
def _count_kept(blocks: Indices, bounds: tuple[int, int, int, int], key: np.uint64) -> Indices:
    counts = np.zeros(len(blocks), np.int64)
    for at in range(len(blocks)):
        for record in range(blocks[at] * BLOCK_ROWS, (blocks[at] + 1) * BLOCK_ROWS):
            counts[at] += _is_kept(record, bounds, key)
    return counts
