"""The formats that give sparse rows, and telling them apart."""

from collections import Counter
from collections.abc import Callable
from functools import partial

from paceline.data import buckets, criteo, libsvm, wabbit
from paceline.data.lines import quoted
from paceline.data.records import FileLayout
from paceline.data.sparse import SparseRows
from paceline.errors import InputError

PARSERS: dict[str, Callable[..., SparseRows]] = {
    "libsvm": libsvm.parse,
    "libffm": partial(libsvm.parse, fields=True),
    "vw": wabbit.parse,
    "criteo": buckets.parse,
}
_SHAPES = "libsvm (1 3:0.5), libffm (1 0:3:0.5), Vowpal Wabbit (1 |space name:0.5) or Criteo (40 columns, with tabs)"


class FormatSniffer:
    """Holds every file to one format. With `auto`, that is the first file's."""

    def __init__(self, format: str) -> None:
        self._format = format

    def __call__(self, name: str, head: list[bytes]) -> FileLayout:
        votes = Counter(filter(None, map(_format_of, head)))
        if self._format == "auto":
            if not votes and not any(record.strip() in (b"0", b"1", b"-1", b"+1") for record in head):
                raise InputError(f"{name}, line 1: {quoted(head[0])} is not a row of {_SHAPES}. Convert the file.")
            self._format = max(votes, key=votes.__getitem__, default="libsvm")
        if votes and self._format not in votes:
            raise InputError(
                f"{name}, line 1: the rows look like {votes.most_common(1)[0][0]}, but --format, the first file "
                f"or the model calls for {self._format}. Each format has its own ids, so all must agree."
            )
        if self._format == "criteo":
            return criteo.sniff(name, head)
        return (wabbit.sniff if self._format == "vw" else libsvm.sniff)(self._format, head)


def _format_of(record: bytes) -> str | None:
    fields = record.split(b"\t")
    numbers = b"".join(fields[: criteo.NUMBERS])
    # A column more or less is still Criteo's, whose reader then says what is wrong.
    if len(fields) > criteo.NUMBERS + 1 and b":" not in numbers and b"|" not in numbers:
        return "criteo"
    row = record.partition(b"#")[0]
    if b"|" in row or (b"|" in record and b":" not in row and row.strip()):
        return "vw"
    words = [word for word in row.split()[:4] if b":" in word and word.partition(b":")[0].isdigit()]
    return {1: "libsvm", 2: "libffm"}.get(words[0].count(b":")) if words else None
