"""The formats of rows, telling them apart, and each one's parser."""

import os
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

from paceline.data import libsvm, wabbit
from paceline.data.dialect import Dialect, Row
from paceline.data.headers import TableSniffer
from paceline.data.lines import Lines
from paceline.data.normalising import CELL_MARK
from paceline.data.records import Records
from paceline.data.sparse import SparseRows
from paceline.data.text_files import FileLayout
from paceline.errors import InputError


class Parser(Protocol):
    def __call__(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> SparseRows: ...


class SparseFormat(NamedTuple):
    parse: Callable[..., SparseRows]  # A `Parser`, which may also be given a `target`.
    sniff: Callable[[str, list[bytes]], FileLayout]
    shape: re.Pattern[bytes]  # How a row starts.
    example: bytes


_LABEL, _NEXT = rb"\s*([^\s:|]+\s+)?(qid:\S+\s+)?", rb"[^\s:,;|]*(\s*$|\s+(#|[0-9]+:))"
_WABBIT = rb"[ \t]*([-+.0-9eE]+[ \t]+){0,3}('\S* *|[^\s,;|]*)\|"
# A table's parser depends on its columns, and is `delimited.TableParser`.
SPARSE_FORMATS = {
    "libsvm": SparseFormat(libsvm.parse, libsvm.sniff, re.compile(_LABEL + rb"[0-9]+:" + _NEXT), b"0 1:1"),
    "libffm": SparseFormat(
        partial(libsvm.parse, fields=True), libsvm.sniff, re.compile(_LABEL + rb"[0-9]+:[0-9]+:" + _NEXT), b"0 1:1:1"
    ),
    "vw": SparseFormat(wabbit.parse, wabbit.sniff, re.compile(_WABBIT), b"1 | a"),
}
_HEADER = re.compile(rb'\s*"?[^-+0-9#\s|\'][^:]*|[^:]*\|[^\s|:]+\|[^\s|:]+\|[^\s:]*')
_SIDECARS = {
    ".weight": "every row weighs 1. To weigh rows, write them for Vowpal Wabbit, or as a table with --weight",
    ".init": "no row starts from a score of its own",
    ".base_margin": "no row starts from a score of its own",
}


class FormatSniffer(TableSniffer):
    """Holds every file to one format. With `auto`, that is the first file's."""

    def of_columns(self, name: str, dialect: Dialect, rows: list[Row]) -> FileLayout:
        if self.format in SPARSE_FORMATS:
            raise self._another_format(name, "a table")
        return super().of_columns(name, dialect, rows)

    def _another_format(self, place: str, looks: str) -> InputError:
        return InputError(
            f"{place}: the rows look like {looks}, but --format, the first file or the model calls for {self.format}. "
            "Each format has its own ids, so all must agree."
        )

    def __call__(self, name: str, head: list[bytes]) -> FileLayout:
        records = [line for line in head if line.strip()][:200]
        rows = [record for record in records if not record.lstrip().startswith(b"#")]
        if rows and rows[0].startswith((b'{"', b"[{")):
            raise InputError(f"{name} is JSON, which only `paceline serve` reads. Save it as CSV or Parquet.")
        votes = Counter(map(_looks_like, rows))
        bare = sum(row.strip() in (b"0", b"1", b"-1", b"+1") for row in rows)  # A label with no features.
        looks = max(SPARSE_FORMATS, key=votes.__getitem__)
        is_sparse = 2 * (votes[looks] + bare) >= len(rows) and not (rows and _is_table(rows))
        if self.format == "auto" and is_sparse:
            self.format = looks
        if self.format in SPARSE_FORMATS:
            differs = not votes[self.format] and bare < len(rows) and (is_sparse or b":" not in b"".join(rows))
        else:
            differs = is_sparse and votes[looks] > 0 and looks != "vw" and not re.search(rb"[\t,;]", rows[0])
        if differs:
            raise self._another_format(f"{name}, line 1", looks if is_sparse else "a table")
        if self.format in SPARSE_FORMATS:
            layout = SPARSE_FORMATS[self.format].sniff(self.format, records)
            warnings = [f"{name}: {text}" for text in (*layout.warnings, *_sidecar_warnings(name))]
            return replace(layout, warnings=(*warnings,))
        return super().__call__(name, head)


def _sidecar_warnings(name: str) -> list[str]:
    """XGBoost and LightGBM read these files without being told to."""
    return [
        f"{os.path.basename(name)}{ending} lies beside it, and is not read, so {loss}."
        for ending, loss in _SIDECARS.items()
        if os.path.isfile(name + ending)
    ]


def _looks_like(row: bytes) -> str:
    return next((name for name, format in SPARSE_FORMATS.items() if format.shape.match(row)), "")


def _is_table(rows: list[bytes]) -> bool:
    """A table's cells may look like sparse features. It has a header, or tabs as regular as no sparse rows have."""
    if CELL_MARK.encode() in rows[-1]:  # It was Parquet.
        return True
    if b" |" in rows[0] or b"\t|" in rows[0]:
        return False
    regular = any(0 < rows[0].count(each) == rows[-1].count(each) for each in b"\t,;|")
    tabbed = (
        b":" not in rows[0] and b"\t" in rows[0].partition(b"|")[0] and len({row.count(b"\t") for row in rows}) == 1
    )
    return tabbed or (regular and bool(_HEADER.fullmatch(rows[0][:1000])))
