"""Training from start to end: in this process, or on a cluster that it launches."""

import logging
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from paceline.cluster.private import PrivateFolder
from paceline.errors import InputError
from paceline.jobs import kind_of
from paceline.runs import inherit
from paceline.runs.prepare import prepare
from paceline.settings.sources import Given, write_config
from paceline.training.driver import Driver, Observer
from paceline.training.folder import RunFolder, this_process
from paceline.training.setup import Setup
from paceline.training.team import LocalTeam


def train(given: Given, out: Path, *, resume: bool, observe: Observer) -> dict[str, Any]:
    """Return the run's summary. A new run's folder is made only once its settings and data have passed."""

    def notify(text: str) -> None:
        observe("notice", {"text": text})

    folder, last = RunFolder(out.absolute()), None
    with ExitStack() as held:
        if resume:
            if not folder.config.is_file():
                raise InputError(f"{out} holds no run to resume. Check --out, or leave --resume out to start one.")
            claim = held.enter_context(folder.claimed())
            given, last = inherit.resumed(given, folder)
        else:
            folder.check_unused()
        origin = last
        if last is None and "from" in given:
            given, origin = inherit.continued(given)
        private = held.enter_context(PrivateFolder.create())
        setup = prepare(given, folder.path, private.path, origin, last is not None, notify)
        if last is not None:
            inherit.check_resumable(setup, last)
            done = last.progress.step
            finished = f"The run has taken all its {done} steps already; raise --epochs or --steps for more."
            notify(finished if done == setup.last_step() else f"Resuming after step {done}.")
        elif resume:
            notify("The run has no checkpoint yet, so it starts over.")
        else:
            claim = held.enter_context(folder.claimed())
            folder.check_unused()  # Another job may have come and gone while the data was read.
        write_config(folder.config, setup.settings)
        folder.lay_out()
        for line in _describe(setup):
            notify(line)
        if not setup.settings.workers:
            return _train_here(setup, observe)
        from paceline.cluster.launcher import launch

        return launch(setup, private, claim, observe)


def _train_here(setup: Setup, observe: Observer) -> dict[str, Any]:
    folder, job = RunFolder(setup.folder), kind_of(setup.settings).create(setup.settings, setup.features)
    with folder.logging_as("worker", 0):
        folder.record_processes([this_process("worker", 0, None)])
        try:
            with closing(LocalTeam(setup, job)) as team:
                return Driver(setup, job, team, observe).run()
        except Exception as error:
            logging.getLogger("paceline").error("%s", error)
            raise


def _describe(setup: Setup) -> list[str]:
    given, plan = setup.settings, setup.plan()
    sizes = {split: len(data) for split, data in setup.datasets.items()} | {"train": plan.rows}
    length = f"epochs {given.epochs}" if given.steps is None else f"steps {given.steps}"
    place = f"workers {given.workers}, servers {given.servers}" if given.workers else "one process"
    applying = given.stored()
    rates = ", ".join(f"{name} {applying[name]:g}" for name in ("lr", "alpha", "beta", "l1", "l2") if name in applying)
    dense = f", {given.precision}, {given.kernel} kernel" if "kernel" in applying else ""
    return [
        "Rows: " + ", ".join(f"{rows:,} {split}" for split, rows in sizes.items()) + f" ({given.format})",
        f"Learning: {given.optimizer}, {rates}, batch {given.batch}, {length}, seed {given.seed}"
        + (f", exact in grains of {given.grain}" if given.exact else "")
        + (f", {given.sync}" if given.sync != "sync" else ""),
        f"Running: {place}, threads {given.threads}, {given.device}{dense}",
    ]
