"""What a private site may reveal about its table: the names of its columns and classes, but never a cell."""

from collections.abc import Collection

from paceline.arrays import Array
from paceline.data.dialect import LABEL_NAMES, column_key, is_unnamed
from paceline.data.labels import label_key
from paceline.data.number_format import is_blank, is_number
from paceline.data.tables import LoadedTable
from paceline.errors import InputError
from paceline.federated.settings import FederatedSettings

_LARGEST_LABEL = 20  # Larger numbers may be ages, years or codes.
_PAIRS = (("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"))
STANDARD_LABELS = frozenset(
    [*map(str, range(-1, _LARGEST_LABEL + 1)), "+1", *(word for pair in _PAIRS for word in pair)]
)


def declared(settings: FederatedSettings) -> list[str]:
    return sorted({*map(label_key, settings.classes)})


def public_classes(own: Collection[str], settings: FederatedSettings) -> list[str]:
    """Return the classes to report. A private site names both of a pair, so that a rare label stays hidden."""
    if settings.classes or (settings.epsilon is None and not settings.secure_aggregation):
        return declared(settings) or sorted(own)
    others = [word for pair in _PAIRS if not set(pair).isdisjoint(own) for word in pair]
    return sorted({*own, *others, *["1"] * (set(own) == {"0"})})


def label_rule(settings: FederatedSettings) -> tuple[list[str], str] | None:
    """Return the labels that are public, and what to say of another. That quotes no cell, since it may be passed on."""
    if settings.classes:
        return declared(settings), "is not one of --classes, or of a policy's classes. If it is right, add it there"
    fault = (
        f"is not a whole number up to {_LARGEST_LABEL}, yes or no, or true or false. Under privacy no other cell "
        "leaves a site. If the classes are public, declare them with --classes A,B,...; if this is the wrong "
        "column, name the right one with --label"
    )
    return None if settings.epsilon is None else (list(STANDARD_LABELS), fault)


def check_header(
    table: LoadedTable, kinds: dict[str, str], label: str, labels: Array, settings: FederatedSettings
) -> None:
    """Refuse a header that may be a row of data. A wrong --header, --label or --columns can cause that."""
    dialect = table.file.layout.dialect
    assert dialect is not None
    written = {column_key(name): name for name in dialect.names if not is_unnamed(name)}
    if not dialect.header or table.file.is_arrow or written.keys() <= {*map(column_key, settings.columns)}:
        return
    are_words = [_is_word(written[name]) for name, kind in kinds.items() if kind == "number"]
    if 2 * sum(are_words) > len(are_words):
        return
    name = label_key(written[label])
    could_be_a_label = (
        name in labels or name in declared(settings) or (name in STANDARD_LABELS and name not in LABEL_NAMES)
    )
    if dialect.skipped > 1 or could_be_a_label or not _is_word(name):
        raise InputError(
            f"{table.file.name_line(dialect.skipped)} is taken for the header, but may be a row of data. Under "
            "privacy no cell leaves a site. Declare the names of all its columns with --columns A,B,..."
        )


def _is_word(cell: str) -> bool:
    return not is_blank(cell) and not is_number(cell)
