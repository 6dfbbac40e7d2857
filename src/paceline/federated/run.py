"""A federated run from start to end: as a simulation, or as the coordinator of real sites."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline import mirrors
from paceline.cluster import running_job
from paceline.cluster.process import described
from paceline.config.catalogue import as_typed
from paceline.config.sources import Given, build_as, write_config
from paceline.errors import InputError, Stopped
from paceline.federated import preparation
from paceline.federated.comparison import run_baselines
from paceline.federated.examples import Examples, LocalData, describe
from paceline.federated.fine_tuning import FineTuner
from paceline.federated.keyring import Keyring
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.privacy.preflight import check_private_model
from paceline.federated.requests import ClientPool
from paceline.federated.round_loop import RoundLoop
from paceline.federated.rows import ClientRows
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import (
    FederatedSetup,
    check_method,
    check_privacy,
    on_machine,
    resolve,
    with_category_inputs,
    with_clients,
)
from paceline.federated.simulation import SimulatedClients, partition
from paceline.federated.site_server import PORT, SiteServer
from paceline.federated.stopping import StopCheck, never_stop, stop_after_grace
from paceline.federated.survey import Survey
from paceline.federated.workers import WorkerPool
from paceline.launch.private_folder import PrivateFolder
from paceline.runs import resuming
from paceline.runs.recording import Recording
from paceline.signals import asked_to_stop
from paceline.storage import write_json
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.resources import ResourceMonitor
from paceline.trainer.trainer import Observer
from paceline.transport.addresses import LOOPBACK, Address
from paceline.transport.message import Message
from paceline.transport.sockets import Listener

_OF_SIMULATIONS = ("data", "workers", "on", "compare", "split", "holdout", "fine_tune")


def federate(given: Given, out: Path, *, resume: bool, observe: Observer, with_sites: bool = False) -> dict[str, Any]:
    for name in _OF_SIMULATIONS if with_sites else ("listen", "keys"):
        if given.get(name):
            raise InputError(
                f"{as_typed(name)} applies only to {'a simulation' if with_sites else '`paceline federate`'}. "
                "Leave it out."
            )
    folder = RunFolder(out.absolute())
    # A coordinator that was stopped while sites were joining has written only its event log.
    was_joining = with_sites and [each.name for each in folder.path.glob("*")] == ["events.jsonl"]
    if resume and not folder.config.is_file() and not was_joining:
        raise InputError(f"{out} holds no run to resume. Check --out, or leave --resume out to start one.")
    if not resume and not was_joining:
        folder.check_unused()
    with ExitStack() as resources:
        resources.enter_context(running_job.running(None))
        resources.enter_context(folder.claimed())
        return FederatedRun(given, folder, resume and not was_joining, observe, resources).run(with_sites)


class FederatedRun:
    def __init__(self, given: Given, folder: RunFolder, resume: bool, observe: Observer, resources: ExitStack) -> None:
        self._folder, self._observe, self._resources = folder, observe, resources
        self._private = resources.enter_context(PrivateFolder.create())
        self._last: Checkpoint | None = None
        self._origin: Checkpoint | None = None  # of --from
        if resume:
            given, self._last = resuming.resumed(given, folder, self._notify)
            given = preparation.with_published_classes(given, self._last)
        if "from" in given and self._last is None:
            inherited, self._origin = resuming.continued(given, resources.enter_context(mirrors.mirrored()))
            unused = ("lr",) if given.get("optimizer") == "job" else ()
            given = {name: each for name, each in inherited.items() if name not in unused} | given
        settings = build_as(FederatedSettings, given)
        settings = on_machine(replace(settings, workers=settings.workers or int(settings.on == "ray")), given)
        check_privacy(settings, given)
        check_method(settings)
        self._given, self._settings = given, with_category_inputs(settings, given)
        self._recording = Recording(settings, folder, observe)
        self._server: SiteServer | None = None
        self._clients: dict[str, LocalData] = {}  # of a simulation
        self._check: StopCheck = never_stop

    def run(self, with_sites: bool) -> dict[str, Any]:
        descriptions = self._wait_for_sites() if with_sites else self._partition()
        try:
            summary, final = self._train(descriptions)
        except Exception as error:
            if self._server is not None and not isinstance(error, Stopped):  # After a stop, sites wait for --resume.
                # Under privacy, do not pass the error on: it may quote the coordinator's own rows.
                is_open = self._settings.epsilon is None
                cause = described(error) if is_open else {"message": "its own output tells why."}
                with suppress(Stopped):
                    self._server.finish(Message("error", cause), check=self._check)
            raise
        if self._server is not None:
            with suppress(Stopped):  # The run has finished anyway.
                self._server.finish(Message("done", summary), final, self._check)
        return summary

    def _wait_for_sites(self) -> dict[str, dict[str, Any]]:
        keyring = Keyring(self._settings.keys)
        count = self._given.get("clients", len(keyring.names()))
        if not count or (self._last is None and count > len(keyring.names())):
            raise InputError(
                f"{len(keyring.names())} sites have keys in {keyring.path}. Add each with: paceline keys add NAME.pub"
            )
        self._settings = settings = with_clients(self._settings, self._given, count)
        reference = preparation.reference_table(settings, self._last or self._origin, self._private.path)
        address = Address.parse(settings.listen).over(Address(LOOPBACK, PORT))
        listener = Listener(self._resources.enter_context(keyring.network(settings.deadline)), address.endpoint)
        self._server = SiteServer(listener, keyring, settings, reference, self._folder, self._notify)
        self._notify(f"Sites connect to {listener.address.removeprefix('tcp://')}.")
        return {} if self._last is not None else self._server.wait_for_sites(count)

    def _partition(self) -> dict[str, dict[str, Any]]:
        self._settings = settings = replace(self._settings, split=preparation.split_of(self._settings, self._given))
        if settings.fine_tune and not settings.holdout:
            raise InputError("--fine-tune needs rows at each client to measure its gain on. Add --holdout 0.2.")
        self._clients = partition(settings, self._private.path)
        return {
            name: describe(each.train, settings) | {"shares": list(each.held_out)}
            for name, each in self._clients.items()
        }

    def _train(self, descriptions: dict[str, dict[str, Any]]) -> tuple[dict[str, Any], Message]:
        """Return the summary, and the message that hands sites the final model."""
        folder, setup, held_out_rows, ledger = self._folder, *self._prepare(descriptions)
        write_config(folder.config, setup.settings)
        folder.lay_out()
        self._resources.enter_context(folder.logging_as("coordinator", 0))
        folder.record_processes([this_process("coordinator", 0, setup.settings.listen)])
        stopping = self._resources.enter_context(asked_to_stop(setup.settings.stop_timeout))
        self._check = check = stop_after_grace(stopping)
        if self._last is None and self._origin is None and setup.features.get("columns"):
            setup, pool = self._with_pool(setup)
            survey = Survey(setup, pool, ledger, check, self._notify)
            setup = replace(setup, features=survey.learn_columns(with_sites=self._server is not None))
        for text in preparation.column_warnings(setup, self._clients, held_out_rows):
            self._notify(f"Warning: {text}")
        self._notify(preparation.outline(setup))
        setup, pool = self._with_pool(setup)
        held_out, survey = preparation.held_out(setup, held_out_rows), Survey(setup, pool, ledger, check, self._notify)
        loop = RoundLoop(setup, folder, held_out, ledger, survey, self._recording.observe, self._server is not None)
        if self._origin is not None:
            loop.start_from(self._origin)
        trainers = WorkerPool(setup, folder, self._private, self._resources) if setup.settings.workers else pool
        summary = self._recording.of(lambda: self._run_rounds(setup, loop, trainers, held_out, stopping))
        return summary, Message("model", {"round": summary["final_step"]}, loop.values)

    def _prepare(
        self, descriptions: dict[str, dict[str, Any]]
    ) -> tuple[FederatedSetup, dict[str, ClientRows], PrivacyLedger | None]:
        """Make every check that may refuse the run. Only then is the ledger opened."""
        settings, last, spool = self._settings, self._last, self._private.path
        if last is None:
            earlier = self._origin.features if self._origin else None
            setup = resolve(settings, self._given, descriptions, earlier, spool, self._notify)
        else:
            setup = preparation.resumed_setup(settings, descriptions, last, self._notify)
        if last is None or last.progress.step < settings.rounds:
            largest = max((each.train for each in self._clients.values()), key=len, default=None)
            check_private_model(setup, largest, self._notify)
        rows = preparation.held_out_rows(setup, spool)
        preparation.check_splits(setup, preparation.held_out(setup, rows))
        ledger = preparation.open_ledger(setup, self._folder, last is not None, self._notify)
        return replace(setup, plan=ledger.plan if ledger else None), rows, ledger

    def _with_pool(self, setup: FederatedSetup) -> tuple[FederatedSetup, ClientPool]:
        if self._server is not None:
            return self._server.publish(setup), self._server
        return setup, SimulatedClients(setup, [*self._clients.values()], self._folder.path, notify=self._notify)

    def _run_rounds(
        self,
        setup: FederatedSetup,
        loop: RoundLoop,
        pool: ClientPool,
        held_out: dict[str, Examples],
        stopping: Callable[[], bool],
    ) -> dict[str, Any]:
        folder, check = self._folder, self._check
        monitor = self._resources.enter_context(closing(ResourceMonitor(folder, setup.settings.device)))
        monitor.start()
        try:
            summary = loop.run(pool, self._last, stopping, check)
            summary["peak_memory_bytes"] = monitor.peak_memory()
            monitor.close()
            trains = {name: each.train for name, each in self._clients.items()}
            summary["skipped_rows"] = sum(each.skipped for each in trains.values())
            if setup.settings.compare:
                self._notify("Training on the pooled rows, and on each site's alone.")
                summary["compare"] = run_baselines(setup, trains, held_out, summary, self._private.path, check)
            if setup.settings.fine_tune:
                summary["fine_tuned"] = self._fine_tune(setup, loop)
        except Stopped:
            folder.record_event("stop", step=loop.rounds_done)
            raise
        write_json(folder.summary, summary)
        folder.record_event("finish", step=summary["rounds"])
        return summary

    def _fine_tune(self, setup: FederatedSetup, loop: RoundLoop) -> list[dict[str, Any]]:
        tuner, found = FineTuner(setup, setup.settings.fine_tune), []
        clients = SimulatedClients(setup, [*self._clients.values()], self._folder.path).responders
        for client, (name, data) in zip(clients, self._clients.items(), strict=True):
            if "valid" in data.held_out:
                values = client.participant.with_local_buffers(loop.values)
                valid = Examples.of(data.held_out["valid"], setup.features, setup.settings)
                figures = tuner.tuned(client.index, values, client.examples(), valid, self._check)[1]
                found.append({"name": name, "on": "valid", **figures})
        return found

    def _notify(self, text: str) -> None:
        self._observe("notice", {"text": text})
