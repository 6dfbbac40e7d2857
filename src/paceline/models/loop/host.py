"""Hosting a loop's run: its coordinator is launched here, and its workers are the user's scripts."""

import os
import selectors
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from paceline.cluster.admission import Member
from paceline.cluster.launch_config import LaunchConfig
from paceline.cluster.process import described
from paceline.config.schema import Settings
from paceline.config.sources import Given, read_values
from paceline.errors import PacelineError, for_a_script
from paceline.launch.process_pool import EXIT_SECONDS, failure
from paceline.launch.supervisor import LOOK_SECONDS
from paceline.machine import ONE_LIBRARY_THREAD, usable_cores
from paceline.models.loop.job import Description
from paceline.models.loop.script_link import HOST_VARIABLE, ScriptLink
from paceline.runs.train import train
from paceline.signals import signals_held
from paceline.storage import location
from paceline.temporary import scratch_folder
from paceline.trainer.folder import RunFolder
from paceline.trainer.setup import Setup
from paceline.trainer.trainer import Observer


@dataclass(eq=False)
class Script:
    index: int
    link: ScriptLink
    process: "subprocess.Popen[bytes] | None" = None  # None if it is not a child.
    entered: int = 0  # The loops that it has come to,
    answered: int = 0  # and those of whose end it has been told.
    is_asked: bool = False
    has_joined: bool = False  # In the latest of them.


class Host:
    """A `RemoteLauncher`. A script may have several loops. One that is restarted passes those that are over."""

    def __init__(self, settings: Given, observe: Observer) -> None:
        self._settings, self._observe, self._scripts = settings, observe, list[Script]()
        self._summaries: list[dict[str, Any]] = []
        self._configs: dict[int, LaunchConfig] = {}  # For the scripts that have not yet come to the loop.
        self._last_configs: dict[int, LaunchConfig] = {}
        self._described: dict[str, Any] | None = None
        self._folder: RunFolder | None = None

    def run_next(self) -> dict[str, Any] | None:
        """Run the scripts' next loop, and return its summary. Return None once they have all ended."""
        try:
            with scratch_folder() as scratch:
                if (found := self._await_description(scratch / "first.safetensors")) is None:
                    return None
                given, job = read_values(found["settings"]), Description(**found["description"])
                summary = train(
                    given,
                    location(found["out"]),
                    resume=False,
                    auto_resume=True,
                    observe=self._observe,
                    job=job,
                    placer=self,
                )
        except BaseException as error:
            told = (
                described(for_a_script(error))
                if isinstance(error, Exception)
                else {"message": "Interrupted.", "exit_status": 130}
            )
            for script in self._scripts:
                script.link.send("error", **told)
            raise
        self._summaries.append(summary)
        self._configs.clear()
        self._end_lost()
        self._pump(0)
        return summary

    def start_members(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None:
        self._folder = RunFolder(setup.folder)
        configs = {index: replace(each, spread=True) for (_, index), each in launch_configs.items()}
        self._configs, self._last_configs = self._configs | configs, self._last_configs | configs
        self._pump(0)

    def check(self, gathered: bool) -> None:
        self._pump(0)

    def _end_lost(self) -> None:
        """End the scripts that the coordinator has given up."""

    def _await_description(self, first_state: Path) -> dict[str, Any] | None:
        patience_s, waited_s = self._settings.get("start_timeout", Settings.start_timeout), 0.0
        while self._scripts and self._described is None:
            first = min(self._scripts, key=lambda each: each.index)
            if first.entered > len(self._summaries) and not first.is_asked:
                first.is_asked = True
                first.link.send("describe", settings=self._settings, first_state=str(first_state))
            self._pump(LOOK_SECONDS)
            waited_s += LOOK_SECONDS * any(each.entered > len(self._summaries) for each in self._scripts)
            if waited_s > patience_s:
                raise PacelineError(
                    f"Worker {first.index} has not opened its loop within {patience_s:g} seconds of the first. "
                    "Allow more with --set start_timeout=SECONDS."
                )
        found, self._described = self._described, None
        return found

    def _pump(self, timeout_s: float) -> None:
        with selectors.DefaultSelector() as selector:
            for script in (each for each in self._scripts if each.link.is_open):
                selector.register(script.link, selectors.EVENT_READ)
            selector.select(timeout_s if len(selector.get_map()) == len(self._scripts) else min(timeout_s, 0.01))
        for script in list(self._scripts):
            while heard := script.link.receive(0):
                self._heed(script, *heard)
            if self._has_ended(script):
                continue
            if script.answered < script.entered <= len(self._summaries):
                script.answered = script.entered
                script.link.send("finished", **self._summaries[script.entered - 1])
            elif script.entered > len(self._summaries) and (config := self._configs.pop(script.index, None)):
                fields = {
                    name: each for name, each in asdict(config).items() if name not in ("serialised_job", "setup")
                }
                script.link.send("config", config=fields, index=script.index)

    def _heed(self, script: Script, kind: str, details: dict[str, Any]) -> None:
        if kind == "enter":
            script.entered, script.is_asked, script.has_joined = script.entered + 1, False, False
        elif kind == "description":
            self._described = details
        elif kind == "joined":
            script.has_joined = True
        elif kind == "failed":
            raise failure(f"worker {script.index}", "error", details, "")

    def _has_ended(self, script: Script) -> bool:
        raise NotImplementedError

    def _last_events(self, kind: str) -> list[dict[str, Any]]:
        return [each for each in self._folder.events() if each["event"] == kind] if self._folder else []


class RankHost(Host):
    """The host that rank 0's script starts under torchrun or srun. Only that launcher can start a worker."""

    def __init__(self, link: ScriptLink, observe: Observer) -> None:
        super().__init__({}, observe)
        self._scripts, self._parent, self._lacks_worker = [Script(0, link)], os.getppid(), False

    def start_members(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None:
        if not any(each.life for each in launch_configs.values()):
            super().start_members(launch_configs, setup)
        elif self._last_events("restart")[-1]["replaces"] is None:
            signal.raise_signal(signal.SIGTERM)  # Every worker has been told to stop, so save while they are there.
        else:
            self._lacks_worker = True

    def check(self, gathered: bool) -> None:
        super().check(gathered)
        if not gathered and not self._scripts:
            raise PacelineError("Rank 0 has ended before the first step.")
        if self._lacks_worker and self._folder and all(each["role"] != "worker" for each in self._folder.processes()):
            raise PacelineError("No worker is left. Add --resume to go on from the last checkpoint.")

    def _has_ended(self, script: Script) -> bool:
        if has_ended := not script.link.is_open or os.getppid() != self._parent:
            self._scripts.remove(script)
        return has_ended


class CommandHost(Host):
    """The host that is `paceline run`. It starts the scripts, and starts again any that is lost."""

    def __init__(self, command: Sequence[str], settings: Given, environment: dict[str, str], observe: Observer) -> None:
        workers = settings["workers"]
        super().__init__({"threads": max(1, usable_cores() // workers)} | settings, observe)
        threads = dict.fromkeys(ONE_LIBRARY_THREAD, str(self._settings["threads"]))
        self._command, self._restarts, self._is_running = [sys.executable, *command], 0, False
        self._environment = threads | environment | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(workers))

    def __enter__(self) -> "CommandHost":
        for index in range(self._settings["workers"]):
            self._start(index)
        return self

    def __exit__(self, *_: object) -> None:
        """A script that is in its loop has been told why the job ends, and gets a moment to show its own error."""
        deadline, processes = time.monotonic() + EXIT_SECONDS, [each.process for each in self._scripts if each.process]
        try:
            for script in self._scripts:
                if script.process and script.answered == script.entered:
                    script.process.terminate()
            for process in processes:
                with suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
        finally:
            with signals_held():
                for process in processes:
                    process.kill()
                    process.wait()

    def start_members(self, launch_configs: dict[Member, LaunchConfig], setup: Setup) -> None:
        self._folder, self._is_running = RunFolder(setup.folder), True
        self._end_lost(is_over=False)
        for index in {index for _, index in launch_configs} - {each.index for each in self._scripts}:
            self._start(index)
        super().start_members(launch_configs, setup)

    def _end_lost(self, is_over: bool = True) -> None:
        """One that is frozen would never end by itself. One that has handed over is about to."""
        lost, left = ({each["pid"] for each in self._last_events(kind)} for kind in ("loss", "leave"))
        for script in list(self._scripts):
            assert script.process is not None
            if script.has_joined and script.process.pid in lost | left:
                with suppress(subprocess.TimeoutExpired):
                    script.process.wait(EXIT_SECONDS * (script.process.pid in left))
                script.process.kill()
                self._forget(script)
        self._is_running &= not is_over

    def _start(self, index: int) -> None:
        link, theirs = ScriptLink.pair()
        own = {HOST_VARIABLE: str(theirs.fileno()), "RANK": str(index), "LOCAL_RANK": str(index)}
        with signals_held(), theirs:
            process = subprocess.Popen(self._command, pass_fds=[theirs.fileno()], env=self._environment | own)
            self._scripts.append(Script(index, link, process))

    def _forget(self, script: Script) -> None:
        assert script.process is not None
        script.process.wait()
        script.link.close()
        self._scripts.remove(script)

    def _has_ended(self, script: Script) -> bool:
        assert script.process is not None
        if (status := script.process.poll()) is None:
            return False
        while heard := script.link.receive(0):
            self._heed(script, *heard)
        self._forget(script)
        is_in_loop = script.has_joined and script.entered > len(self._summaries)
        if is_in_loop or not (status or self._is_running):  # The coordinator sees the first, and the second is done.
            return True
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        if (
            status < 0
            and self._is_running
            and self._restarts < self._settings.get("max_restarts", Settings.max_restarts)
        ):
            self._observe("notice", {"text": f"Warning: worker {script.index} {how}. It is started again."})
            self._restarts += 1
            self._configs[script.index] = replace(last := self._last_configs[script.index], life=last.life + 1)
            self._start(script.index)
            return True
        where = " before it had joined the loop" * self._is_running
        raise PacelineError(f"The script of worker {script.index} {how}{where}.")
