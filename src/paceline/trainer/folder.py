"""A run's folder: its claim, its logs, and the files that scripts watch."""

import json
import logging
import os
import socket
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from paceline import mirrors
from paceline.errors import InputError, describe_os_error
from paceline.machine import pid_namespace
from paceline.storage import replacing, write_json, writing_to
from paceline.temporary import DRAFT_SUFFIX, try_lock

FORMAT = 1
INCOMING = ".incoming"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.toml"
        self.summary = self.path / "summary.json"
        self.curves = self.path / "curves.json"
        self.report = self.path / "report.html"
        self.ticket = self.path / ".ticket"  # While a cluster runs: the address that admits a further member.
        self.incoming = self.path / INCOMING  # What a stream has read from a pipe, until a checkpoint has learned it.
        self._metrics = self.path / "metrics.jsonl"

    def check_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out {self.path} is a file. Name a folder that is new or empty.")
        # Neither is a run: a draft that a kill has left, and what the root of a new volume holds.
        names = os.listdir(self.path) if self.path.exists() else []
        if any(name != "lost+found" and not name.endswith(DRAFT_SUFFIX) for name in names):
            is_run = self.config.is_file()
            remedy = "Add --resume to go on with it, or name a new folder." if is_run else "Name a new folder."
            raise InputError(f"--out {self.path} is not empty. {remedy}")

    @contextmanager
    def claimed(self, patience_s: float = 0.0) -> Iterator[int]:
        """Hold the folder against other jobs, until every holder of the yielded descriptor has ended."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"Cannot create --out {describe_os_error(error)} Name another folder.") from None
        try:
            deadline = time.monotonic() + patience_s
            while not try_lock(descriptor):
                if time.monotonic() >= deadline:
                    raise InputError(f"{self.path} is in use by a running job. Stop it, or name another --out.")
                time.sleep(0.05)
            yield descriptor
        finally:
            os.close(descriptor)

    def lay_out(self) -> None:
        for name in ("logs", "checkpoints"):
            (self.path / name).mkdir(exist_ok=True)
        self._metrics.touch()
        mirrors.claim(self.path)

    def read_summary(self) -> dict[str, Any] | None:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(self.summary.read_bytes()))
        return None

    def log_file(self, role: str, index: int) -> Path:
        return self.path / "logs" / f"{role}{index}.log"

    @contextmanager
    def logging_as(self, role: str, index: int) -> Iterator[None]:
        self.log_file(role, index).parent.mkdir(parents=True, exist_ok=True)  # A machine may have a folder of its own.
        handler = logging.FileHandler(self.log_file(role, index), encoding="utf-8", errors="backslashreplace")
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger = logging.getLogger("paceline")
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        try:
            logger.info("%s %d started as process %d", role, index, os.getpid())
            yield
        finally:
            logger.removeHandler(handler)
            handler.close()

    def record_processes(self, processes: list[dict[str, Any]]) -> None:
        write_json(self.path / "cluster.json", {"processes": processes})

    def processes(self) -> list[dict[str, Any]]:
        return list(json.loads((self.path / "cluster.json").read_bytes())["processes"])

    def record_event(self, event: str, **details: Any) -> None:
        _append(self.path / "events.jsonl", {"time": time.time(), "event": event} | details)

    def events(self) -> list[dict[str, Any]]:
        return list(_whole_lines(self.path / "events.jsonl"))

    def record_curves(self, curves: dict[str, dict[str, Any] | None]) -> None:
        """Keep each split's ROC and calibration points, which would clutter the summary."""
        if found := {split: each for split, each in curves.items() if each}:
            write_json(self.curves, found)
        else:
            self.curves.unlink(missing_ok=True)

    def record_timeline(self, **details: Any) -> None:
        _append(self.path / "timeline.jsonl", {"time": round(time.time(), 3)} | details)

    def timeline(self) -> list[dict[str, Any]]:
        return list(_whole_lines(self.path / "timeline.jsonl"))

    def metrics(self) -> Iterator[dict[str, Any]]:
        return _whole_lines(self._metrics)

    def last_metrics(self) -> dict[str, Any] | None:
        return next(iter(deque(self.metrics(), 1)), None)

    def record_metrics(self, line: dict[str, Any]) -> None:
        _append(self._metrics, line)

    def forget_metrics_after(self, step: int) -> None:
        """Drop the lines of steps that are about to be taken again, and any line cut short by a crash."""
        with replacing(self._metrics) as new:
            kept = (line for line in self.metrics() if line.get("step", step + 1) <= step)
            new.writelines(json.dumps(line).encode() + b"\n" for line in kept)


def this_process(role: str, index: int, address: str | None) -> dict[str, Any]:
    return {
        "role": role,
        "index": index,
        "pid": os.getpid(),
        "host": socket.gethostname(),
        "pid_namespace": pid_namespace(),
        "address": address,
    }


def is_local(process: Mapping[str, Any]) -> bool:
    """Return whether a listed process's id can be looked up or signalled from here."""
    if "pid_namespace" not in process:  # The first release recorded only the host.
        return process.get("host") == socket.gethostname()
    return bool(process["pid_namespace"] == pid_namespace())


def _whole_lines(path: Path) -> Iterator[dict[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError, TypeError):
                yield dict(json.loads(line if line.endswith(b"\n") else b""))


def _append(path: Path, line: dict[str, Any]) -> None:
    with writing_to(path), path.open("a") as file:
        file.write(json.dumps(line, allow_nan=False) + "\n")
