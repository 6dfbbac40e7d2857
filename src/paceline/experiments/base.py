"""The base job that an experiment or a tuning study varies, and its data, which is synthetic by default."""

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from paceline.config import kinds
from paceline.config.schema import Settings
from paceline.config.sources import Given, build
from paceline.data.files import expand
from paceline.errors import InputError, describe_os_error
from paceline.experiments.toml_tables import TomlTable
from paceline.jobs import USERS_OWN, settings_class
from paceline.models.rows.settings import RowSettings
from paceline.trainer.job_type import Notify

# Writes (job, folder, rows, seed, files).
Generate = Callable[[str, Path, int, int, int | None], object]

_ROWS, _HOLDOUT, _SAMPLED_BYTES = 10_000, 0.1, 1 << 20
_SPLITS = {"data": "train", "valid": "valid", "test": "test"}
_A_WEEK = 7 * 86_400.0


class ExperimentProgress(Protocol):
    def begin(self, name: str, done: int, total: int) -> None: ...

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        """Receive an event from the current run's trainer."""


@dataclass(frozen=True)
class ExperimentRequest:
    """The command line's arguments."""

    file: Path
    out: Path
    quick: bool
    settings: Given  # They win over the file's [base].
    generate: Generate
    notify: Notify


@dataclass(frozen=True)
class BaseJob:
    title: str
    description: str
    settings: Given
    synthetic: dict[str, int]  # The rows to generate, by the setting that names them. Empty with the user's data.
    time_limit: float  # for each run, in seconds

    @classmethod
    def read(
        cls, sheet: TomlTable, request: ExperimentRequest, *, needs_data: bool = True, tunes: bool = False
    ) -> "BaseJob":
        settings = _merged(sheet.table("base").settings(), request.settings)
        if "source" in settings:
            settings.setdefault("job", USERS_OWN)
        job, wanted = settings.setdefault("job", Settings.job), sheet.table("synthetic")
        rows = wanted.take("rows", kinds.whole(1), _ROWS)
        held_out = wanted.take("held_out_rows", kinds.whole(1), max(1, rows // 10))
        wanted.close()
        synthetic = {}
        if "data" in settings:
            settings = _with_splits(settings, request.notify)
        elif needs_data and job != USERS_OWN and not settings.get("model", "").endswith(".py"):
            if settings.keys() & {"valid", "test"}:
                raise InputError("Held-out rows were given, but none to train on. Add --data.")
            synthetic = {"data": rows} | ({} if job == "graph" else {"test": held_out})
            synthetic |= {"valid": held_out} if job == "federated" and tunes else {}
            settings |= {
                name: kinds.paths(request.out / f"synthetic/{_SPLITS[name]}-{synthetic[name]}") for name in synthetic
            }
        return cls(
            sheet.take("title", kinds.text, request.file.stem),
            " ".join(sheet.take("description", kinds.text, "").split()),
            settings,
            synthetic,
            sheet.take("time_limit", kinds.positive, _A_WEEK),
        )

    def write_synthetic(self, request: ExperimentRequest) -> None:
        for name, rows in self.synthetic.items():
            if not (folder := Path(self.settings[name][0])).is_dir():
                request.notify(f"Generating {rows:,} synthetic {_SPLITS[name]} rows. For your own, give --data.")
                shutil.rmtree(draft := folder.with_name(f".{folder.name}.partial"), ignore_errors=True)
                request.generate(
                    self.settings["job"],
                    draft,
                    rows,
                    list(_SPLITS).index(name),
                    None if self.settings["job"] == "graph" else 1,
                )
                draft.rename(folder)

    def identity(self, settings: Given) -> dict[str, Any]:
        """Return the settings that a run's result depends on, in JSON's types. Checksums stand for files."""
        known: dict[str, Any] = {
            name: list(each) if isinstance(each, tuple) else each for name, each in settings.items()
        }
        own_model = ["model"] if settings.get("model", "").endswith(".py") else []
        for name in settings.keys() & {*_SPLITS, "source", "scaling", *own_model}:
            if name in self.synthetic and settings[name] == self.settings[name]:
                known[name] = f"{self.synthetic[name]} synthetic rows"
            else:
                known[name] = _fingerprint(expand(map(kinds.path, kinds.paths(settings[name]))))
        return known


def with_holdout(settings: Given, notify: Notify) -> Given:
    reads_rows = issubclass(settings_class(settings["job"]), RowSettings)
    if not (reads_rows or (settings["job"] == USERS_OWN and "data" in settings)) or settings.keys() & {
        "valid",
        "holdout",
    }:
        return settings
    notify(f"The last {_HOLDOUT:.0%} of the training rows are held out for validation.")
    return settings | {"holdout": _HOLDOUT}


def checked(settings: Given, place: str) -> Settings:
    try:
        return build(settings)
    except InputError as error:
        raise InputError(f"{place}{error}") from None


def _merged(filed: Given, typed: Given) -> Given:
    """Override the file's settings with the command line's.

    New training data also drops the file's validation and test data. For a federated job, `epochs` means `rounds`.
    """
    replaced = {*_SPLITS} if "data" in typed else set()
    replaced |= ({"steps"} if "epochs" in typed else set()) | ({"holdout"} if "valid" in typed else set())
    if (filed | typed).get("job") == "federated":
        typed = {"rounds" if name == "epochs" else name: value for name, value in typed.items()}
    return {name: value for name, value in filed.items() if name not in replaced} | typed


def _with_splits(settings: Given, notify: Notify) -> Given:
    """If the data folder holds `train` beside `valid` or `test`, use each as that split."""
    data, found = settings["data"], {}
    expand(data)
    if len(data) == 1 and os.path.isdir(data[0]) and "test" in settings_class(settings["job"]).declared():
        entries = sorted(Path(data[0]).iterdir())
        for name, stem in _SPLITS.items():
            if paths := tuple(str(each) for each in entries if each.name.partition(".")[0] == stem):
                found[name] = paths
    if "data" not in found or len(found) == 1:
        return settings
    settings = found | settings | {"data": found["data"]}
    notify("; ".join(f"{_SPLITS[name].title()} rows: {', '.join(settings[name])}" for name in found))
    return settings


def _fingerprint(files: list[str]) -> str:
    """Return a checksum of each file's size, start and end, so that large files are not read whole."""
    hashed = hashlib.sha256()
    for name in files:
        if not os.path.isfile(name):
            raise InputError(f"{name} can be read only once, and every run needs it. Save it as a file.")
        try:
            with open(name, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                hashed.update(b"%d:" % size + file.read(_SAMPLED_BYTES))
                file.seek(max(0, size - _SAMPLED_BYTES))
                hashed.update(file.read())
        except OSError as error:
            raise InputError(f"Cannot read {describe_os_error(error)} Check its permissions.") from None
    return f"files with checksum {hashed.hexdigest()[:16]}"
