"""The settings of a user's own model. Its code defines the rest."""

from collections.abc import Mapping
from typing import Any

from paceline.config import kinds
from paceline.config.kinds import switch, whole
from paceline.config.options import FREE, LAUNCH, RUN, options_class, setting
from paceline.data.options import ReadOptions
from paceline.errors import InputError
from paceline.models.rows.settings import FileSettings

OF_FILES = frozenset({*ReadOptions.declared(), "bad_rows"})


# fmt: off
@options_class
class ModuleSettings(FileSettings):
    unused = frozenset({"kernel", "prefetch", "group", "bucket_values"})

    source: str | None = setting(None, kinds.path, FREE, "The file that defines the job.")
    arg: Mapping[str, Any] | None = setting(
        None, kinds.argument, RUN, "Pass an argument to the function `job` in your file. Can be repeated.",
        flag="NAME=VALUE", inherited=True)
    micro_batch: int | None = setting(
        None, whole(1), FREE, "The most rows that a worker computes at once. Lower it to use less memory.", flag="N",
        derived_from=("exact",))
    skip_non_finite: bool = setting(
        False, switch, FREE, "Skip a step whose loss or gradient is not finite, instead of stopping.", flag="")
    best_by: str | None = setting(
        None, kinds.text, RUN, "The validation metric that chooses the final model. By default it is the loss.",
        flag="METRIC", inherited=True)
    check_data: bool = setting(
        True, switch, LAUNCH,
        "Refuse a worker, or a resumed run, whose data differs. If this is off, only the lengths are compared.")
# fmt: on

    @property
    def is_split(self) -> bool:
        """Whether a worker computes its slice in parts: grains, or micro-batches."""
        return self.exact or self.micro_batch is not None

    def check(self) -> None:
        super().check()
        if self.exact and self.micro_batch is not None:
            raise InputError("Under --exact, the grains are the micro-batches. Give --set grain=N, not --micro-batch.")

    def why_inapplicable(self, name: str) -> str | None:
        if name in OF_FILES and name != "reading_version" and not self.data:  # Earlier runs are given that one.
            return "applies only to a job that is given DATA. Otherwise its own code reads the data"
        return super().why_inapplicable(name)
