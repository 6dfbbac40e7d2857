"""A client's rows, read from tables or IDX images, and the description of them that it sends to the coordinator."""

import glob
import math
import re
import struct
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.files import expand, unpacked
from paceline.errors import InputError
from paceline.federated.column_types import TEXT_KINDS, kind_of, merged_types
from paceline.federated.privacy import public_columns
from paceline.federated.settings import FederatedSettings
from paceline.federated.table_columns import ClientTableReader

MOST_CLASSES = 1000

_BY_ROW = ("images", "labels", "groups", "weights")


@dataclass(frozen=True)
class ClientRows:
    """Either images, or a table. A table's `cells` are text or numbers, and an empty column has none."""

    images: Array  # Each image's bytes. A table's rows have none.
    labels: Array | None  # as text, or as numbers for regression
    columns: dict[str, str]  # Each column's type.
    source: str
    cells: dict[str, Array] = field(default_factory=dict)
    groups: Array | None = None
    label: str | None = None
    weights: Floats | None = None
    verbatim: tuple[str, ...] = ()  # The columns in which words such as NA are values.
    header: tuple[str, ...] = ()  # The names in the file, before any is renamed or ignored.
    is_skipped: Array = field(default_factory=lambda: np.zeros(0, bool))  # for each row of the file

    def __len__(self) -> int:
        return len(self.images)

    @property
    def skipped(self) -> int:
        return int(self.is_skipped.sum())

    @property
    def shape(self) -> list[int]:
        return [len(self.columns)] if self.columns else list(self.images.shape[1:])

    def column(self, name: str, column_type: str) -> Array:
        """Return a column's cells. One that is empty or absent has blanks of this type."""
        if name in self.cells:
            return self.cells[name]
        kind, _, length = column_type.partition(":")
        shape = (len(self), int(length)) if kind == "vector" else (len(self),)
        return np.full(shape, "", object) if kind in TEXT_KINDS else np.full(shape, np.nan)

    def take(self, indices: Indices) -> "ClientRows":
        by_row = {name: each[indices] for name in _BY_ROW if (each := getattr(self, name)) is not None}
        return replace(self, cells={name: each[indices] for name, each in self.cells.items()}, **by_row)

    def describe(self, settings: FederatedSettings) -> dict[str, Any]:
        """Return the description for the coordinator. It has no statistic of the values."""
        if self.labels is None:
            raise InputError(f"{self.source} has no file of labels beside it. Add that.")
        info: dict[str, Any] = {"rows": len(self), "columns": self.columns, "shape": self.shape, "label": self.label}
        own = [] if settings.task == "regression" else np.unique(self.labels).tolist()
        info["classes"] = public_columns.public_classes(own, settings)[: MOST_CLASSES + 1]
        info["units"] = len(self if self.groups is None or settings.privacy_unit != "group" else np.unique(self.groups))
        return info | ({"verbatim": list(self.verbatim)} if self.verbatim else {})


def read_files(
    patterns: Sequence[str],
    settings: FederatedSettings,
    spool: Path,
    test: bool = False,
    known: dict[str, Any] | None = None,
    allowed: Collection[str] | None = None,
    needs_labels: bool = True,
) -> list[ClientRows]:
    """Return each file's rows. From a folder of images, read the training set, or the test set if `test`.

    `known` and `allowed` are as for `ClientTableReader`.
    """
    files = expand(patterns)
    if images := [file for file in files if re.search(r"images.idx3", Path(file).name)]:
        if settings.group or settings.task == "regression":
            option = "--group" if settings.group else "--task regression"
            raise InputError(f"Images have no columns, so {option} does not apply. Leave it out.")
        held_out = [file for file in images if re.search(r"t10k|test", Path(file).name)]
        wanted = (held_out if test else [file for file in images if file not in held_out]) or images
        return [_read_images(file, spool) for file in wanted]
    return [
        ClientRows(**ClientTableReader(Path(file), settings, spool, known, allowed).read(needs_labels))
        for file in files
    ]


def has_test_images(patterns: Sequence[str]) -> bool:
    names = [Path(file).name for file in expand(patterns) if re.search(r"images.idx3", Path(file).name)]
    return 0 < sum(bool(re.search(r"t10k|test", name)) for name in names) < len(names)


def concat_rows(pieces: Sequence[ClientRows], may_lack: bool = False) -> ClientRows:
    """Join files that have one label and, unless they `may_lack` some, the same columns."""
    first, columns = pieces[0], merged_types((each.source, each.columns) for each in pieces)
    if len(pieces) == 1:
        return first
    for each in pieces:
        for name in [] if may_lack else sorted(columns.keys() - each.columns.keys())[:1]:
            holder = next(other.source for other in pieces if name in other.columns)
            raise InputError(
                f"{holder} has the column {name!r}, and {each.source} does not. Mend whichever is wrong, leave it out "
                "with --ignore, or say with --lacks that it is absent."
            )
        if each.label != first.label:
            raise InputError(
                f"The label is {each.label!r} in {each.source}, and {first.label!r} in {first.source}. "
                "Name it with --label."
            )
        if each.images.shape[1:] != first.images.shape[1:]:
            raise InputError(
                f"A row of {each.source} has the shape {each.shape}, and one of {first.source} {first.shape}. "
                "Make them alike."
            )

    def together(name: str) -> Any:
        arrays = [getattr(each, name) for each in pieces]
        return None if any(each is None for each in arrays) else np.concatenate(arrays)

    filled = {name: each for name, each in columns.items() if kind_of(each) not in ("empty", "ignored")}
    return replace(
        first,
        columns=columns,
        cells={name: np.concatenate([each.column(name, filled[name]) for each in pieces]) for name in filled},
        verbatim=tuple(sorted({name for each in pieces for name in each.verbatim})),
        header=tuple(dict.fromkeys(name for each in pieces for name in each.header)),
        **{name: together(name) for name in (*_BY_ROW, "is_skipped")},
    )


def _read_images(file: str, spool: Path) -> ClientRows:
    label_file = Path(file).with_name(re.sub(r"images(.)idx3", r"labels\1idx1", Path(file).name))
    bare = re.sub(r"(ubyte)\.\w+$", r"\1", label_file.name)  # Only one of the two files may be compressed.
    if not label_file.exists():
        label_file = min(label_file.parent.glob(f"{glob.escape(bare)}*"), default=label_file)
    images = _read_idx(file, spool, 3)
    labels = _read_idx(str(label_file), spool, 1).astype(str) if label_file.exists() else None
    if labels is not None and len(labels) != len(images):
        raise InputError(f"{label_file} has {len(labels):,} labels for {len(images):,} images. Use the matching file.")
    return ClientRows(images, labels, {}, file, label="label")


def _read_idx(file: str, spool: Path, dimensions: int) -> Array:
    content = Path(unpacked(file, spool)).read_bytes()
    head = 4 + 4 * dimensions
    shape = struct.unpack(f">{dimensions}I", content[4:head].ljust(head - 4))
    if content[:4] != bytes([0, 0, 8, dimensions]) or len(content) != head + math.prod(shape):
        raise InputError(f"{file} is cut off, or is not an IDX file of bytes. Copy it again.")
    return np.frombuffer(content, np.uint8, offset=head).reshape(shape)
