"""Embeddings that start from a table of the user's own: ids in one column, and vectors in the others."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from paceline.arrays import Floats, Ids
from paceline.data import reading
from paceline.data.column_choice import describe_columns
from paceline.data.columns import Columns
from paceline.data.delimited import TableParser
from paceline.data.dialect import is_unnamed, matched
from paceline.data.formats import FormatSniffer
from paceline.data.headers import listed, resolved_name
from paceline.data.options import UnlabelledOptions
from paceline.data.records import index_records
from paceline.data.samples import sample_columns
from paceline.data.sparse import SparseRows
from paceline.errors import BadRow, InputError
from paceline.models.rows.fields import TABLE
from paceline.models.rows.settings import EmbeddingSettings
from paceline.ps.layout import Part
from paceline.temporary import scratch_folder
from paceline.trainer.job_type import Features
from paceline.trainer.plan import BatchPlan, RowDataset

_PAGE_ROWS = 8192


class _VectorFile:
    """Its ids are in the column that is named like the model's, or else in the first."""

    def __init__(self, dataset: RowDataset, column: str, path: str) -> None:
        dialect = dataset.records.files[0].layout.dialect
        if dialect is None or not len(dataset):
            raise InputError(f"--pretrained {path} has no rows. Give a table with an id and a vector in each row.")
        names = [name for name in dialect.names if name and not is_unnamed(name)]
        self._dataset, self.path, self._key = dataset, path, names[max(0, matched([column], names)[0])]
        self._in_order = [name for name in names if name != self._key]
        kinds = UnlabelledOptions(format="table", categories=(self._key,), numbers=(*self._in_order,))
        sample = sample_columns(dataset.records, dataset.sample(1), names)
        self._columns = replace(describe_columns(kinds, path, sample, len(dataset), (), lambda _: None), edges=None)
        self.width = self._columns.width

    def pages(self, model: Columns, column: str) -> Iterator[tuple[Ids, Floats]]:
        """Yield the ids as the model's column has them, and their vectors."""
        verbatim = [self._key] * (column in model.verbatim)
        columns = replace(self._columns, keys={self._key: model.key_of(column)}, verbatim=verbatim)
        parse, plan = TableParser(columns, buckets=False, blanks=True), BatchPlan(self._dataset, _PAGE_ROWS)
        numbers = columns.number_names()
        order = sorted(range(self.width), key=lambda at: (self._in_order.index(numbers[at][0]), at))
        for step in range(plan.steps_per_epoch):
            lines = plan.read(plan.whole(step))
            try:
                rows = parse(self._dataset.records, lines, need_labels=False, skip_bad=False)
            except BadRow as error:
                raise InputError(f"--pretrained {error.fault}") from None
            assert rows.numbers is not None
            for row in np.flatnonzero(~(np.abs(rows.numbers) < 1e30).all(axis=1))[:1]:
                place = self._dataset.records.locate(int(lines.spans[row, 2]))
                raise InputError(f"--pretrained {place}: the vector is blank or infinite. Remove the row.")
            yield rows.ids, rows.numbers[:, order].astype(np.float32)


@contextmanager
def _opened(given: str) -> Iterator[_VectorFile]:
    column, _, path = given.partition(":")
    with scratch_folder() as spool:
        records = index_records([path], FormatSniffer(UnlabelledOptions(format="table")), spool)
        yield _VectorFile(RowDataset(records, 0, records.count), column, path)


def _column_of(given: str, features: Features) -> tuple[Columns, str]:
    columns = reading.columns_of(features)
    assert columns is not None
    if (name := resolved_name(given.partition(":")[0], columns.hashed)) not in columns.hashed:
        raise InputError(
            f"--pretrained names {name!r}, but the columns with embeddings are {listed(columns.hashed, 40)}. "
            "If it holds ids, add --categories."
        )
    return columns, name


def width(settings: EmbeddingSettings) -> int:
    with _opened(settings.pretrained[0]) as file:
        return file.width


def fresh(settings: EmbeddingSettings, features: Features, started: Collection[str]) -> dict[str, str]:
    """Return each column's COLUMN:FILE, unless it has `started` from one, as when each day's command is the same."""
    named = {_column_of(given, features)[1]: given for given in settings.pretrained}
    return {name: given for name, given in named.items() if name not in started}


def check(settings: EmbeddingSettings, features: Features, sample: SparseRows, files: dict[str, str]) -> Iterator[str]:
    """Refuse a file that cannot serve, and yield a line on how much of its column each one covers."""
    for given in files.values():
        columns, name = _column_of(given, features)
        with _opened(given) as file:
            if file.width != settings.embedding_dim:
                raise InputError(
                    f"--pretrained {file.path} has vectors of {file.width} numbers, but the embeddings have "
                    f"{settings.embedding_dim}. All must have one length, which is --embedding-dim."
                )
            ids = np.concatenate([ids for ids, _ in file.pages(columns, name)])
        if repeated := len(ids) - len(np.unique(ids)):
            raise InputError(f"--pretrained {file.path} repeats {repeated:,} ids. Give each id one row.")
        are_known = np.isin(sample.ids[sample.fields == columns.hashed.index(name)], ids)
        if not are_known.any():
            raise InputError(
                f"--pretrained {file.path} has none of the sampled values of {name}. Write its ids as they are."
            )
        yield f"Pretrained: {len(ids):,} vectors for {name}, which cover {are_known.mean():.0%} of its sampled values."


def parts(
    settings: EmbeddingSettings, features: Features, table_width: int, earlier: Features | None
) -> Iterator[Part]:
    learned = earlier and reading.columns_of(earlier)
    for name, given in fresh(settings, features, (earlier or {}).get("pretrained", ())).items():
        columns = _column_of(given, features)[0]
        if learned and columns.key_of(name) in map(learned.key_of, learned.hashed):
            raise InputError(f"--pretrained would replace what {name} has learned. With --from, it takes a new column.")
        with _opened(given) as file:
            for ids, vectors in file.pages(*_column_of(given, features)):
                yield Part({}, {TABLE: (ids, np.pad(vectors, ((0, 0), (0, table_width - file.width)))[:, None])})
