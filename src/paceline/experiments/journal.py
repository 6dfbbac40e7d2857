"""The folder of an experiment or a study, with the records of its runs, from which it can resume."""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.experiments.trial import log_of
from paceline.storage import check_format, json_checksum, write_json
from paceline.trainer.folder import RunFolder

FORMAT = 1

Record = dict[str, Any]


class Journal:
    """Keeps one file for each run, written atomically when the run ends."""

    def __init__(self, out: Path) -> None:
        self.out = out.absolute()
        self._records = self.out / "records"

    @classmethod
    @contextmanager
    def opened(cls, out: Path, is_study: bool) -> Iterator["Journal"]:
        journal = cls(out)
        if out.exists() and not journal._records.is_dir() and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"--out {out} holds something else than an experiment. Name a new or empty folder.")
        if any((".seed" in key) == is_study for key in journal.keys()):  # noqa: SIM118
            raise InputError(f"--out {out} holds {'an experiment' if is_study else 'a study'}. Name another folder.")
        with RunFolder(out).claimed():
            journal._records.mkdir(exist_ok=True)
            yield journal

    def run_folder(self, key: str) -> Path:
        return self.out / "runs" / key

    def keys(self) -> set[str]:
        return {path.stem for path in self._records.glob("*.json")}

    def clear(self, key: str) -> None:
        shutil.rmtree(self.run_folder(key), ignore_errors=True)
        log_of(self.run_folder(key)).unlink(missing_ok=True)

    def write(self, key: str, record: Record) -> None:
        write_json(self._records / f"{key}.json", {"format": FORMAT} | record)

    def read(self, key: str) -> Record | None:
        path = self._records / f"{key}.json"
        try:
            record = dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged. Delete it, and that run is repeated.") from None
        check_format(path, record.pop("format", None), FORMAT)
        return record

    def check_unchanged(self, what: str, was: dict[str, Any], now: dict[str, Any]) -> None:
        for name in sorted(name for name in was.keys() | now.keys() if was.get(name) != now.get(name)):
            before, after = (json.dumps(each[name]) if name in each else "left out" for each in (was, now))
            raise InputError(
                f"{self.out} holds {what} whose {name} was {before}, and that is now {after}. Undo the change, or "
                "name a new --out."
            )


def key_of(variant: str, seed: int) -> str:
    """Return a file name. A variant's name may be any text, so one that is not plain gets a checksum."""
    plain = "-".join(re.findall(r"[a-z0-9_]+", variant.lower()))[:60]
    name = plain if plain == variant else f"{plain}-{json_checksum(variant)[:8]}".lstrip("-")
    return f"{name}.seed{seed}"
