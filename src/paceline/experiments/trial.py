"""The fork server for trials: `trial JOB`. It imports once, then forks for each order on its standard input.

Every trial therefore starts quickly and from the same state, and a crash ends only that trial. Orders and events are
lines of JSON. An empty line stops the current trial, and the end of the input stops everything.
"""

import gc
import json
import os
import select
import signal
import sys
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from paceline.arrays import digest
from paceline.cluster.process import described, tell
from paceline.config.sources import read_values
from paceline.errors import PacelineError
from paceline.jobs import job_type
from paceline.machine import keep_freed_memory
from paceline.runs.train import train
from paceline.trainer import checkpoints
from paceline.trainer.folder import RunFolder, is_local

STOP_SECONDS = 10.0


def main() -> NoReturn:
    event_pipe = os.dup(1)
    os.dup2(2, 1)
    keep_freed_memory()
    gc.set_threshold(100_000)  # Imports make many objects and little garbage.
    for name in job_type(sys.argv[1]).imports():
        import_module(name)
    gc.freeze()
    with open(0, "rb", buffering=0) as orders:  # A buffer could hide a line from `select`.
        for line in filter(bytes.strip, orders):
            tell(event_pipe, "exited", {"status": _supervise(json.loads(line), event_pipe)})
    os.killpg(os.getpid(), signal.SIGKILL)  # This process leads a group of its own, which holds whatever is left.
    os._exit(0)


def _supervise(order: dict[str, Any], event_pipe: int) -> int:
    ended, alive = os.pipe()
    if (pid := os.fork()) == 0:
        _run(order, event_pipe)
    os.close(alive)
    if ended not in select.select([0, ended], [], [])[0]:  # The experiment holds the deadline.
        os.kill(pid, signal.SIGINT)
        if not select.select([ended], [], [], STOP_SECONDS)[0]:
            os.kill(pid, signal.SIGKILL)
    os.close(ended)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run(order: dict[str, Any], event_pipe: int) -> NoReturn:
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tell(event_pipe, "began", {})
        out = Path(order["out"])
        out.parent.mkdir(parents=True, exist_ok=True)
        log = os.open(log_of(out), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        for source, target in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, target)
        tell(event_pipe, "done", _train(order, out, event_pipe))
    except Exception as error:
        tell(event_pipe, "error", described(error))
    finally:
        os._exit(0)


def log_of(run: Path) -> Path:
    return run.with_name(f"{run.name}.log")


def _train(order: dict[str, Any], out: Path, event_pipe: int) -> dict[str, Any]:
    killer = _Killer(RunFolder(out), order["kill"])

    def observe(kind: str, details: dict[str, Any]) -> None:
        if kind == "notice":
            print(details["text"], flush=True)
        tell(event_pipe, kind, details)
        if kind == "metrics" and order["validations"] and "round" in details:
            # A round counts as an epoch, and its validation is in its checkpoint.
            tell(event_pipe, "epoch", checkpoints.pick(out, "last").progress.epochs[-1])
        killer.observe(kind, details)

    summary = train(read_values(order["settings"]), out, resume=order["resume"], observe=observe)
    killer.check_it_struck()
    if order["digest"]:
        from paceline.serving.model import load

        arrays = load(out, "last").arrays()
        summary["digest"] = digest(arrays[name] for name in sorted(arrays))
    return summary


class _Killer:
    """Kills the first process of a role once the run has taken a given fraction of its steps."""

    def __init__(self, folder: RunFolder, kill: dict[str, Any] | None) -> None:
        self._folder, self._role, self._share = folder, kill and kill["role"], kill["at"] if kill else 0.0
        self._last_step, self._struck = 0, False

    def observe(self, kind: str, details: dict[str, Any]) -> None:
        self._last_step = details.get("last_step", self._last_step)
        is_due = kind in ("metrics", "epoch") and self._share * self._last_step <= details["step"] < self._last_step
        if self._role and is_due and not self._struck:
            self._strike()

    def _strike(self) -> None:
        pids = [each["pid"] for each in self._folder.processes() if each["role"] == self._role and is_local(each)]
        for pid in [os.getpid()] if self._role == "launcher" else pids[:1]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self._struck = True

    def check_it_struck(self) -> None:
        if self._role and not any(each["event"] == "loss" for each in self._folder.events()):
            raise PacelineError(f"The run ended before its {self._role} was lost. Give more steps, or lower kill_at.")


if __name__ == "__main__":
    main()
