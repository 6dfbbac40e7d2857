"""Publishing a stream's checkpoints as exports, for `serve` to swap in."""

import re
import shutil
from collections.abc import Callable
from pathlib import Path

from paceline.errors import InputError, describe_os_error
from paceline.serving import exporting
from paceline.serving.exports import Export
from paceline.serving.stored import StoredModel
from paceline.trainer.checkpoints import Checkpoint

_DELTAS = 20  # Then comes a full export, so that a server which starts late has few to apply.
_NAME = re.compile(r"([0-9]{8,})-step-[0-9]+")


class Publisher:
    """It starts with a full export. Those before the last but one are removed, since no server still loads them."""

    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self._folder, self._warn = folder, warn
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create --publish {describe_os_error(error)} Name another folder.") from None
        self._last: tuple[StoredModel, Export] | None = None
        self._number = self._last_full = max(self._numbered(), default=0)
        self._is_first, self._has_failed = True, False

    def publish(self, checkpoint: Checkpoint) -> Path | None:
        """Return the new export, or None if the model has failed, and must not be served."""
        stored = StoredModel.of(checkpoint)
        if stored.failure:
            if not self._has_failed:
                self._warn(f"Warning: the model after step {stored.step:,} is not published. {stored.failure}")
            self._has_failed = True
            return None
        self._number, self._has_failed = self._number + 1, False
        last = self._last if self._number - self._last_full <= _DELTAS else None
        out = self._folder / f"{self._number:08d}-step-{stored.step}"
        exporting.export_after(stored, out, last and (lambda: last))
        if last is None:
            for number, path in self._numbered().items() if not self._is_first else ():
                if number < self._last_full:
                    shutil.rmtree(path.rename(path.with_name(f".{path.name}")), ignore_errors=True)
            self._last_full, self._is_first = self._number, False
        self._last = stored, Export.open(out)
        return out

    def _numbered(self) -> dict[int, Path]:
        return {int(found[1]): each for each in self._folder.iterdir() if (found := _NAME.fullmatch(each.name))}
