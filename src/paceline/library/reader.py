"""Sparse rows from text files, for users' own loops."""

import os
from collections.abc import Iterator, Sequence

from paceline.config.sources import read_values
from paceline.data.formats import FormatSniffer
from paceline.data.options import ReadOptions
from paceline.data.reading import SAMPLE_BLOCKS, describe, parser_for, with_found
from paceline.data.records import index_records
from paceline.data.sparse import SparseRows
from paceline.errors import warn_of_data
from paceline.library.definition import whole
from paceline.temporary import scratch_folder
from paceline.trainer.plan import BatchPlan, RowDataset

PathLike = str | os.PathLike[str]


def read_rows(
    data: PathLike | Sequence[PathLike],
    *,
    split: int = 0,
    splits: int = 1,
    batch: int = 128,
    format: str = "auto",
    bad_rows: str = "error",
) -> Iterator[SparseRows]:
    """Yield batches of labelled rows in file order, as `paceline train linear` reads them.

    The rows of all files are cut into `splits` equal ranges, counted from 0. Each row is in one.
    """
    given = read_values(
        {"data": data, "batch": whole("batch", batch, 1), "format": format, "bad_rows": bad_rows}, "read_rows: "
    )
    settings = ReadOptions(format=given["format"])
    splits = whole("splits", splits, 1)
    split = whole("split", split, 0, splits - 1)
    with scratch_folder() as spool:
        records = index_records(given["data"], FormatSniffer(settings), spool)
        records.require_labels()
        own = RowDataset(records, records.count * split // splits, records.count * (split + 1) // splits)
        settings, sample = with_found(settings, records), RowDataset(records, 0, records.count).sample(SAMPLE_BLOCKS)
        parse = parser_for(settings, describe(settings, records, sample, warn_of_data))
        plan = BatchPlan(own, given["batch"])
        for step in range(plan.steps_per_epoch):
            yield parse(records, plan.read(plan.whole(step)), need_labels=True, skip_bad=given["bad_rows"] == "skip")
