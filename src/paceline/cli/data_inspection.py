"""`paceline data inspect`: what training would find in some data, from one pass over all of it."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Ids
from paceline.config.sources import Given, build_as, unchecked
from paceline.data import reading
from paceline.data.columns import Columns
from paceline.data.counting import DistinctCounter
from paceline.data.delimited import TableParser
from paceline.data.dialect import is_unnamed, matched
from paceline.data.files import expand
from paceline.data.formats import FormatSniffer, Parser
from paceline.data.labels import UnclearLabels
from paceline.data.lines import Lines
from paceline.data.numbers import LARGEST
from paceline.data.records import Records, index_records
from paceline.data.sparse import SparseRows, by_field, filled_cells
from paceline.data.targets import BINARY
from paceline.embedding.index import distinct
from paceline.errors import BadRow
from paceline.federated.settings import FederatedSettings
from paceline.models.graph.settings import GraphSettings
from paceline.models.rows.settings import RowSettings
from paceline.temporary import scratch_folder
from paceline.trainer.job_type import Notify
from paceline.trainer.plan import BatchPlan, RowDataset

_BATCH_ROWS, _LISTED_FAULTS, _KEPT_HASHES, _ALL_KEPT_HASHES = 16_384, 10, 1 << 16, 1 << 24
# With the defaults: an id's values, their optimiser's state, the id and its place in the index; and all else.
_BYTES_FOR_ID, _OTHER_BYTES = {"ctr": 2 * 10 * 4 + 16, "linear": 3 * 4 + 16}, 300 << 20
_WINDOW_ROWS, _ARROW_BYTES = 32_768, 100 << 20
_GRAPH_FILES = ("nodes.", "edges.", "edge.csv", "reddit_data")


def inspect(given: Given, typed: list[str], notify: Notify) -> dict[str, Any]:
    """`typed` is DATA and the options as the user wrote them, for the command to run next."""
    settings = build_as(RowSettings, given | {"job": "ctr"})
    names = [Path(file).name.lower() for file in expand(settings.data)]
    with scratch_folder() as spool:
        if any(name.startswith(_GRAPH_FILES) for name in names):
            found, job = _graph(unchecked(given | {"job": "graph"}).as_type(GraphSettings), spool, notify), "graph"
        elif any("idx3" in name for name in names):
            found, job = _images(unchecked(given | {"job": "federated"}).as_type(FederatedSettings), spool), "federated"
        else:
            found, needed = _rows(settings, spool, notify)
            job, typed = "ctr" if found["columns"] or found["format"] == "libffm" else "linear", typed + needed
    return found | {"command": shlex.join(["paceline", "train", job, *typed, "--out", "run"])}


def _graph(settings: GraphSettings, spool: Path, notify: Notify) -> dict[str, Any]:
    from paceline.data.graph.describing import describe
    from paceline.data.graph.importing import open_graph

    graph = open_graph(settings.data, spool, settings, notify)
    held = 4 * graph.about["values"] * (1 + graph.about["sparse"]) + graph.neighbours.nbytes + graph.offsets.nbytes
    return {
        "format": "graph",
        "rows": graph.count,
        "about": describe(graph),
        "memory_bytes": {"graph": held + _OTHER_BYTES},
    }


def _images(settings: FederatedSettings, spool: Path) -> dict[str, Any]:
    from paceline.federated.rows import concat_rows, read_files

    images = concat_rows(read_files(settings.data, settings, spool)).images
    about = [f"Images of {' by '.join(map(str, images.shape[1:]))}"]
    return {
        "format": "idx",
        "rows": len(images),
        "about": about,
        "memory_bytes": {"federated": 5 * images.size + _OTHER_BYTES},
    }


def _rows(settings: RowSettings, spool: Path, notify: Notify) -> tuple[dict[str, Any], list[str]]:
    """Return the findings, and the options that training will need."""
    records = index_records(settings.data, FormatSniffer(settings, reads_narrow=True), spool)
    if not records.count:
        records.require_labels()
    for text in records.warnings:
        notify(f"Warning: {text}")
    for file in [file for file in records.files if file.layout.unlabelled][:1]:
        notify(f"{file.name} has no label column{file.layout.unlabelled}")
    settings, dataset = reading.with_found(settings, records), RowDataset(records, 0, records.count)
    unclear: Sequence[str] = ()
    try:
        features = reading.describe(settings, records, sample := dataset.sample(reading.SAMPLE_BLOCKS), notify)
    except UnclearLabels as error:
        notify(str(error))
        unlabelled = replace(settings, label=None, positive=None, task=BINARY)
        features, unclear = reading.describe(unlabelled, records, sample, notify), error.options
    found = {"format": settings.format, "about": reading.summary(features)[:1], "files": len(records.files)}
    found |= {"label": settings.label} | _counted(settings, features, dataset)
    is_unlabelled = found["label_rate"] is None and not settings.label and settings.format == "table"
    lacking = ["--label", "COLUMN"] * is_unlabelled + [*unclear]
    return found, lacking + ["--bad-rows", "skip"] * bool(found["bad_rows"])


def _counted(settings: RowSettings, features: dict[str, Any], dataset: RowDataset) -> dict[str, Any]:
    values: _TableCounts | _SparseCounts
    if columns := reading.columns_of(features):
        values = _TableCounts(columns, features["dialect"]["names"], dataset.records)
    else:
        values = _SparseCounts(reading.parser_for(settings, features))
    rows, plan = _RowCounts(dataset.records, values.parse), BatchPlan(dataset, _BATCH_ROWS)
    for step in range(plan.steps_per_epoch):
        values.add(rows.add(plan.read(plan.whole(step))))
    found = rows.figures() | values.figures()
    if reading.targets_of(features):  # Only one binary label has a rate.
        found["label_rate"] = None
    # Shuffling holds a window of rows, and Arrow's libraries stay loaded.
    window = min(len(dataset), _WINDOW_ROWS) * int(dataset.records.block_offsets[-1]) // len(dataset)
    other = _OTHER_BYTES + window + _ARROW_BYTES * any(file.is_typed for file in dataset.records.files)
    return found | {"memory_bytes": {job: found["ids"] * size + other for job, size in _BYTES_FOR_ID.items()}}


class _RowCounts:
    """Good rows, bad rows and labels."""

    def __init__(self, records: Records, parse: Parser) -> None:
        self._parse = partial(parse, records, need_labels=not any(file.layout.unlabelled for file in records.files))
        self._rows = self._bad = self._labelled = self._clicks = 0
        self._faults: list[str] = []

    def add(self, lines: Lines) -> SparseRows:
        """Return the good rows."""
        rows = self._parse(lines, skip_bad=True)
        self._rows, self._bad = self._rows + len(rows), self._bad + len(lines) - len(rows)
        self._labelled += int(np.isfinite(rows.labels).sum())
        self._clicks += int((rows.labels == 1).sum())
        for row in np.delete(np.arange(len(lines)), rows.positions)[: _LISTED_FAULTS - len(self._faults)]:
            try:
                self._parse(lines.take(slice(row, row + 1)), skip_bad=False)
            except BadRow as bad:
                self._faults.append(bad.fault)
        return rows

    def figures(self) -> dict[str, Any]:
        rate = self._clicks / self._labelled if self._labelled else None
        return {"rows": self._rows, "bad_rows": self._bad, "bad_lines": self._faults, "label_rate": rate}


class _SparseCounts:
    """The distinct ids of rows that have no columns."""

    def __init__(self, parse: Parser) -> None:
        self.parse, self._counter = parse, DistinctCounter(_KEPT_HASHES)

    def add(self, rows: SparseRows) -> None:
        self._counter.add(distinct(rows.ids)[0])

    def figures(self) -> dict[str, Any]:
        return {"columns": [], "ids": self._counter.count()}


class _TableCounts:
    """Each column's blanks and distinct values. Columns that are no features are counted as if they were categories."""

    def __init__(self, columns: Columns, order: Sequence[str], records: Records) -> None:
        kinds = columns.kinds()
        self._kinds = {name: kinds[name] for name in order if name in kinds and not is_unnamed(name)}
        others = [name for name, kind in self._kinds.items() if kind in ("label", "weight", "group", "ignored")]
        for read in {file.cell_names for file in records.files if file.layout.dialect}:
            others = [name for name, place in zip(others, matched(others, read), strict=True) if place >= 0]
        self._columns = replace(columns, categories=[*columns.categories, *others])
        self.parse: Parser = TableParser(self._columns, buckets=False, blanks=False)
        names = self._columns.features
        self._counters = {name: DistinctCounter(min(_KEPT_HASHES, _ALL_KEPT_HASHES // len(names))) for name in names}
        self._rows, self._filled, self._infinite = 0, Counter[str](), Counter[str]()

    def add(self, rows: SparseRows) -> None:
        assert rows.numbers is not None
        self._rows += len(rows)
        assert rows.seconds is not None
        widths = dict.fromkeys(self._columns.numbers, 1) | dict(sorted(self._columns.vectors.items()))
        numbers = np.split(rows.numbers, np.cumsum([*widths.values()], dtype=np.int64), axis=1)
        times = zip(sorted(self._columns.times), rows.seconds.T[:, :, None], strict=True)
        for name, cells in (*zip(widths, numbers, strict=False), *times):
            known = cells[~np.isnan(cells).all(axis=1)]
            self._count(name, known.view(np.uint64).sum(axis=1, dtype=np.uint64), len(known))
            self._infinite[name] += int((np.abs(known) >= LARGEST).any(axis=1).sum())
        hashed = self._columns.hashed
        for name, ids, filled in zip(hashed, by_field(rows, len(hashed)), filled_cells(rows, len(hashed)), strict=True):
            self._count(name, ids, int(filled))

    def _count(self, name: str, values: Ids, filled: int) -> None:
        self._filled[name] += filled
        self._counters[name].add(distinct(values)[0])

    def figures(self) -> dict[str, Any]:
        columns: list[dict[str, Any]] = [
            {"name": name, "kind": kind} | self._figures_of(name) for name, kind in self._kinds.items()
        ]
        ids = sum(each["distinct"] + (each["missing"] != 0) for each in columns if each["kind"] in ("category", "list"))
        return {"columns": columns, "ids": ids + sum(len(edges) + 2 for edges in self._columns.edges or ())}

    def _figures_of(self, name: str) -> dict[str, Any]:
        if (counter := self._counters.get(name)) is None:  # It is ignored, and not read.
            return {"missing": None, "distinct": None, "estimated": False}
        found = {"missing": 1 - self._filled[name] / self._rows if self._rows else None}
        found |= {"distinct": counter.count(), "estimated": not counter.is_exact}
        return found | ({"infinite": self._infinite[name]} if self._infinite[name] else {})
