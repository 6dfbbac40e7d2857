"""A run's figures as TensorBoard's event files."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.metrics.evaluation import flat_figures

_NOT_CHARTED = ("step", "round", "epoch", "seconds", "applied", "skipped_rows")


class TensorBoardWriter:
    """Writes a run's metrics as an event file, which it creates at the first write."""

    def __init__(self, folder: Path) -> None:
        try:
            from tensorboard.compat.proto.event_pb2 import Event
            from tensorboard.summary.writer.event_file_writer import EventFileWriter
        except ImportError:
            raise InputError(
                "--tensorboard needs TensorBoard. In paceline's source folder, run: pip install -e '.[tensorboard]'"
            ) from None
        self._folder, self._event_type, self._writer_type = folder, Event, EventFileWriter
        self._writer: Any = None
        self._line_step = -1

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        if kind == "start":  # TensorBoard then forgets the steps that are to be taken again.
            self._write(details["step"] + 1, session_log={"status": "START"})
        elif kind == "metrics" and details["step"] != self._line_step:
            self._line_step = details["step"]
            self.add("round" if "round" in details else "train", details["step"], details)
        elif kind in ("epoch", "validation"):
            self.add("valid", details["step"], details["valid"])

    def add(self, split: str, step: int, figures: Mapping[str, Any] | None) -> None:
        values = [
            {"tag": f"{split}/{name}", "simple_value": value}
            for name, value in flat_figures(figures or {}).items()
            if isinstance(value, int | float) and name not in _NOT_CHARTED
        ]
        if values:
            self._write(step, summary={"value": values})

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()

    def _write(self, step: int, **what: Any) -> None:
        self._writer = self._writer or self._writer_type(str(self._folder), flush_secs=2)
        self._writer.add_event(self._event_type(wall_time=time.time(), step=step, **what))
