"""Which columns of a table of nodes are features."""

import re
from collections.abc import Sequence
from pathlib import Path

from paceline.data.dialect import column_key, find_dialect, is_unnamed
from paceline.data.headers import listed, resolved_name
from paceline.data.numbers import BLANKS
from paceline.data.options import GraphOptions
from paceline.data.tables import open_head
from paceline.data.text_files import FileLayout
from paceline.errors import InputError

_ROLES = ("node", "label", "split")
_ANY_NUMBER = re.compile(r"[-+]?[0-9.,'\s]+(e[-+]?[0-9]+)?")  # with any country's marks


def feature_columns(file: Path, spool: Path, settings: GraphOptions, remarks: list[str], training: bool) -> list[str]:
    """Return all but those ignored, and those whose first rows hold only text. Text among numbers stays a fault."""
    names, rows = _head(file, spool, settings)
    ignored = {resolved_name(typed, names) for typed in settings.ignore}
    if training and names and (unknown := sorted(ignored - set(names))):
        raise InputError(f"{file} has no column {unknown[0]!r} for --ignore. Its columns are {listed(names, 40)}.")
    features, texts = list[str](), list[str]()
    for place, name in enumerate(names):
        if not (is_unnamed(name) or name in ignored or column_key(name) in _ROLES):
            cells = {row[place].strip().lower() for row in rows if place < len(row)}.difference(BLANKS)
            (texts if cells and not any(map(_ANY_NUMBER.fullmatch, cells)) else features).append(name)
    if texts and training:
        remarks.append(
            f"Columns of text are no features, and are left out: {listed(texts)}. To use one, turn it into numbers."
        )
    return list(map(column_key, features))


def _head(file: Path, spool: Path, settings: GraphOptions) -> tuple[Sequence[str], list[list[str]]]:
    names, rows = list[str](), list[list[str]]()

    def sniff(name: str, head: list[bytes]) -> FileLayout:
        dialect, found = find_dialect(name, head, settings, ["node"])
        names.extend(dialect.names)
        rows.extend(map(list, found))
        return FileLayout()

    open_head(file, sniff, settings, spool)
    return names, rows
