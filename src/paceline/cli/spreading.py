"""`paceline predict` with --workers or --on."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import paceline
from paceline.cli import predictions
from paceline.cli.options import echo
from paceline.data.files import expand
from paceline.errors import InputError
from paceline.launch.environment import parse_slot
from paceline.machine import usable_cores
from paceline.serving.scorer import Wanted
from paceline.serving.spread import forked, on_ray
from paceline.storage import as_url


@dataclass(frozen=True)
class Scoring:
    """All that another process needs to compute the same pieces."""

    run: str
    checkpoint: str | None
    bases: Sequence[str]
    data: Sequence[str]
    wanted: Wanted
    form: str

    @contextmanager
    def opened(
        self, threads: int | None, model: "paceline.Model | None" = None
    ) -> Iterator[tuple[int, Callable[[int], bytes]]]:
        model = model or paceline.load(self.run, self.checkpoint, base=self.bases)
        with model._scorer.pieces(self.data, self.wanted, threads) as pieces:
            yield pieces.total, lambda number: predictions.encoded(self.form, pieces.compute(number))


@contextmanager
def spread(
    scoring: Scoring, model: "paceline.Model", on: str, workers: int | None, output: Path | None
) -> Iterator[tuple[Iterator[bytes], Path | None]]:
    """Yield the pieces that this process is to write, and where."""
    notify = partial(echo, err=True)
    if on == "env":
        with _own_share(scoring, model, output) as share:
            yield share
    elif on == "ray":
        run, *bases = (as_url(each) or os.path.abspath(each) for each in (scoring.run, *scoring.bases))
        with scoring.opened(None, model) as (total, compute):
            pieces = on_ray(total, compute, replace(scoring, run=run, bases=bases).opened, workers or 1024, notify)
            with closing(pieces):
                yield pieces, output
    else:
        assert workers is not None
        with (
            scoring.opened(max(1, usable_cores() // workers), model) as (total, compute),
            closing(forked(total, compute, workers, notify)) as pieces,
        ):
            yield pieces, output


@contextmanager
def _own_share(
    scoring: Scoring, model: "paceline.Model", folder: Path | None
) -> Iterator[tuple[Iterator[bytes], Path]]:
    """A launcher's ranks need not talk. Each writes one part, and the parts in order are the whole."""
    if folder is None or folder.is_file():
        raise InputError("With --on env, each rank writes a part into a folder. Name it with -o.")
    slot = parse_slot(os.environ, {})
    rank, size, files = slot.index, slot.workers, [*expand(scoring.data)]
    suffix = ".parquet" if scoring.form == predictions.PARQUET else ".csv"
    folder.mkdir(exist_ok=True)
    names = [f"part-{each:05d}-of-{size:05d}{suffix}" for each in range(size)]
    for other in (each.name for each in folder.glob("part-*") if each.name not in names):
        raise InputError(
            f"{folder} holds {other} of another scoring, which would be read with these. Name a new folder."
        )
    # Whole files spare each rank the reading of all. The numbers of a retrieval's rows count across files, though.
    by_files = len(files) >= size and not model._scorer.numbers_rows
    own = (
        replace(scoring, data=files[len(files) * rank // size : len(files) * (rank + 1) // size])
        if by_files
        else scoring
    )
    with own.opened(slot.cores or max(1, usable_cores() // slot.local_processes), model) as (total, compute):
        numbers = range(total) if by_files else range(total * rank // size, total * (rank + 1) // size)
        yield map(compute, numbers or [total]), folder / names[rank]
