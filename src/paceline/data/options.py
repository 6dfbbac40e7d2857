"""The settings that say how files are read."""

from collections.abc import Sequence
from typing import ClassVar

from paceline.config import kinds
from paceline.config.kinds import list_of, one_of, switch, whole
from paceline.config.options import FREE, MODEL, RUN, Options, options_class, setting

SPARSE_FORMAT_NAMES = ("libsvm", "libffm", "vw")
FORMATS = (*SPARSE_FORMAT_NAMES, "criteo", "table")  # A table has named columns: CSV, TSV or Parquet.
KIND_OPTIONS = ("numbers", "categories", "lists", "weighted", "times")
OF_COLUMNS = ("label", "positive", "weight", "group", "ignore", *KIND_OPTIONS, "missing", "columns")
OF_ROW_JOBS = frozenset({"weighted", "times", "missing", "bucket_values", "reading_version"})


# fmt: off
@options_class
class ReadOptions(Options):
    has_label: ClassVar[bool] = True

    data: tuple[str, ...] = setting((), kinds.paths, FREE, "Training files, folders or globs.")
    valid: tuple[str, ...] = setting(
        (), kinds.paths, FREE, "Validation files, which choose the best epoch. Can be repeated.", flag="DATA",
        derived_from=("holdout",))
    test: tuple[str, ...] = setting(
        (), kinds.paths, FREE, "Test files, on which the final model is evaluated. Can be repeated.", flag="DATA")
    format: str = setting(
        "auto", kinds.format_name(FORMATS), MODEL,
        "The format of the files: table (CSV, TSV or Parquet), criteo, libsvm, libffm or vw.", flag="NAME",
        derived_from=("data",))

    label: str | None = setting(
        None, kinds.column_names, MODEL,
        "The column to predict. By default it is one with a name like label, target or click. ctr and linear accept "
        "several, separated by commas.", flag="COLUMN")
    positive: str | None = setting(
        None, kinds.label_value, MODEL, "The label value that counts as positive, if paceline cannot tell.",
        flag="VALUE")
    weight: str | None = setting(None, kinds.text, MODEL, "The column that holds each row's weight.", flag="COLUMN")
    group: str | None = setting(
        None, kinds.text, RUN, "The column that names a row's group, such as its user or patient.", flag="COLUMN")
    ignore: tuple[str, ...] = setting((), list_of(kinds.text), MODEL, "Columns to leave out.", flag="A,B,...")
    numbers: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "Columns to read as numbers, whatever they look like.", flag="A,B,...")
    categories: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "Columns to read as categories.", flag="A,B,...")
    lists: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "Columns that hold a list of categories in each cell.", flag="A,B,...")
    weighted: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "List columns whose items are written as name:weight.", flag="A,B,...")
    times: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL, "Columns of dates or times, in ISO 8601 or as Unix timestamps.", flag="A,B,...")
    missing: tuple[str, ...] = setting(
        (), list_of(kinds.any_text), MODEL,
        "The texts that mean a missing value, instead of NA, null and the like. With '', only an empty cell does.",
        flag="A,B,...")
    bucket_values: bool = setting(
        False, switch, MODEL,
        "In sparse formats, put values beyond ±1 into buckets. It is on by default if many values are beyond ±1,000.",
        flag="on|off", automatic=True, derived_from=("data",))
    reading_version: int = setting(
        2, whole(1, 2), MODEL, "The version of the rules by which rows are read. The first release's is 1.", earlier=1)
    list_separator: str | None = setting(
        None, kinds.character, MODEL, "The character between a list's items, if it is not detected.")
    columns: tuple[str, ...] = setting(
        (), list_of(kinds.text), MODEL,
        "The column names for files that have no header. By default they are those of the first file.", flag="A,B,...")
    separator: str | None = setting(
        None, kinds.character, FREE, "The character between cells, if it is not detected.", flag="CHARACTER",
        inherited=True)
    header: bool | None = setting(
        None, switch, FREE, "Whether the first line holds the column names, if that is not detected.", flag="on|off",
        inherited=True)
    decimal: str = setting(
        "auto", one_of("auto", "point", "comma"), FREE, "The decimal mark, where a table leaves it unclear.",
        flag="point|comma", inherited=True)
    encoding: str | None = setting(
        None, kinds.encoding, FREE, "The encoding of files that are not Unicode. By default it is Windows-1252.",
        flag="NAME", inherited=True)
# fmt: on

    def label_names(self, columns: Sequence[str]) -> list[str]:
        """Return the labels as they were typed. A job that takes several parts them at the commas."""
        return [self.label] if self.label else []

    def tasks(self) -> str:
        """Return what is predicted of the labels, as --task gives it."""
        return "binary"

    def named_features(self) -> list[str]:
        """Return the columns that the options make features."""
        named = [name for option in KIND_OPTIONS for name in getattr(self, option)]
        return named + [name for each in self.sequences() for name in each.split(":", 1)]

    def sequences(self) -> Sequence[str]:
        """Return each list whose items are another column's values, as LIST:COLUMN."""
        return ()

    def why_inapplicable(self, name: str) -> str | None:
        if name in OF_COLUMNS and self.format in SPARSE_FORMAT_NAMES:
            return f"applies to a table's columns, and {self.format} has none"
        if name == "bucket_values" and self.format in ("table", "criteo"):
            return "applies to sparse rows, and a table's numbers always get buckets"
        return super().why_inapplicable(name)


@options_class
class UnlabelledOptions(ReadOptions):
    """For a table in which no column is to be taken as the label."""

    has_label = False
