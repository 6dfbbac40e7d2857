"""A worker's next few slices."""

from collections import deque
from collections.abc import Callable, Iterator

from paceline.ps.ledger import Slice
from paceline.ps.store import Store
from paceline.trainer.plan import Batches
from paceline.trainer.slicing import Schedule

# Returns a schedule that covers more steps, if one has arrived. Given True, it waits for one.
Renewal = Callable[[bool], Schedule | None]


class SliceQueue:
    """It runs a few steps past `stop`, so that those can be prefetched during validation and saving."""

    def __init__(self, plan: Batches, first: int, stop: int, depth: int) -> None:
        self._plan, self._first, self._stop, self._depth = plan, first, stop, depth
        self._pieces: Iterator[Slice | None] = iter(())
        self._may_wait, self._looks_ahead = False, True
        self.coming: deque[Slice] = deque()

    def take(self) -> Slice | None:
        self._fill(may_wait=True)
        if not self.coming or self.coming[0].step >= self._stop:
            return None
        piece = self.coming.popleft()
        if self._looks_ahead:
            self._fill(may_wait=False)
        return piece

    def claim_from(self, store: Store) -> None:
        """Under async, take whole batches from the server as this worker becomes free."""
        self._depth = 1  # A claimed batch waits for this worker alone, so it holds only one in reserve.
        self._pieces = map(self._plan.whole, iter(lambda: store.claim(self._stop), None))

    def claim_step_blocks(self, store: Store, step_blocks: list[Slice]) -> None:
        """Take step blocks from the server as this worker becomes free."""
        self._depth, self._looks_ahead = 1, False  # The store holds the next claim.
        self._pieces = (step_blocks[number] for number in store.claim_step_blocks(self._first, len(step_blocks)))

    def step_block(self, most: int) -> None:
        """In one process, take up to `most` steps as one slice."""

        def step_blocks() -> Iterator[Slice]:
            step, count = self._first, 1  # The first step is reported by itself.
            while step < self._stop:
                yield (piece := self._plan.step_block(step, min(count, self._stop - step)))
                step += self._plan.steps_in(piece)
                count = most - step % self._plan.steps_per_epoch % most  # Aligned, so that few straddle two windows.

        self._pieces = step_blocks()

    def follow(self, schedule: Schedule, renew: Renewal, worker: int, last_step: int, keeps_empty: bool) -> None:
        """Take this worker's share of each step from the schedule."""

        def shares(schedule: Schedule) -> Iterator[Slice | None]:
            for step in range(self._first, min(self._stop + self._depth, last_step)):
                while not schedule.settles(step):
                    if newer := renew(waits := self._may_wait and not self.coming and step < self._stop):
                        schedule = newer
                    elif not waits:
                        yield None
                if (piece := schedule.slice_of(worker, self._plan.whole(step))) or keeps_empty:
                    yield piece

        self._pieces = shares(schedule)

    def _fill(self, may_wait: bool) -> None:
        self._may_wait = may_wait
        while len(self.coming) < self._depth and (piece := next(self._pieces, None)) is not None:
            self.coming.append(piece)
