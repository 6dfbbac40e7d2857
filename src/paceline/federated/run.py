"""A federated run from start to end: as a simulation, as the coordinator of real sites, or as one site."""

from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from paceline.cluster import running_job
from paceline.cluster.process import described
from paceline.config.catalogue import as_typed
from paceline.config.sources import Given, build_as, write_config
from paceline.data.files import expand
from paceline.errors import InputError, Stopped
from paceline.federated.comparison import run_baselines
from paceline.federated.examples import Examples
from paceline.federated.keyring import Keyring, SiteKey
from paceline.federated.models import FederatedModel
from paceline.federated.privacy import ledger, public_columns
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.privacy.preflight import check_private_model
from paceline.federated.round_loop import ClientPool, RoundLoop
from paceline.federated.rows import concat_rows, has_test_images, read_files, width_of
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup, check_privacy, on_machine, plan_privacy, plan_text, resolve
from paceline.federated.simulation import SimulatedClients, describe, partition
from paceline.federated.site import Site, shapes_of
from paceline.federated.site_server import SiteServer
from paceline.federated.stopping import StopCheck, never_stop, stop_after_grace
from paceline.federated.workers import WorkerPool
from paceline.launch.private_folder import PrivateFolder
from paceline.runs import resuming
from paceline.runs.recording import Recording
from paceline.signals import asked_to_stop
from paceline.storage import write_json
from paceline.temporary import scratch_folder
from paceline.trainer.checkpoints import Checkpoint
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.job_type import Notify
from paceline.trainer.resources import ResourceMonitor
from paceline.trainer.trainer import Observer
from paceline.transport.addresses import LOOPBACK, Address
from paceline.transport.message import Message
from paceline.transport.sockets import Listener

PORT = 7745


def federate(given: Given, out: Path, *, resume: bool, observe: Observer, with_sites: bool = False) -> dict[str, Any]:
    def notify(text: str) -> None:
        observe("notice", {"text": text})

    folder, last = RunFolder(out.absolute()), None
    for name in ("data", "workers", "on", "compare", "split") if with_sites else ("listen", "keys"):
        if given.get(name):
            raise InputError(
                f"{as_typed(name)} applies only to {'a simulation' if with_sites else '`paceline federate`'}. "
                "Leave it out."
            )
    with ExitStack() as resources:
        resources.enter_context(running_job.running(None))
        private = resources.enter_context(PrivateFolder.create())
        # A coordinator that was stopped while sites were joining has written only its event log.
        was_joining = with_sites and [each.name for each in folder.path.glob("*")] == ["events.jsonl"]
        if resume and not folder.config.is_file() and not was_joining:
            raise InputError(f"{out} holds no run to resume. Check --out, or leave --resume out to start one.")
        if not resume and not was_joining:
            folder.check_unused()
        resources.enter_context(folder.claimed())
        if resume and not was_joining:
            given, last = resuming.resumed(given, folder, notify)
            given = _with_classes(given, last)
        settings = build_as(FederatedSettings, given)
        settings = on_machine(replace(settings, workers=settings.workers or int(settings.on == "ray")), given)
        check_privacy(settings, given)
        recording, site_server, client_rows = Recording(settings, folder, observe), None, {}
        if with_sites:
            site_server, descriptions = _wait_for_sites(settings, given, folder, last, resources, private.path, notify)
        else:
            settings = replace(settings, split=_split(settings, given))
            client_rows = partition(settings, private.path)
            descriptions = {name: describe(each, settings) for name, each in client_rows.items()}
        check: StopCheck = never_stop
        try:
            setup = _make_setup(settings, given, descriptions, last, private.path, notify)
            if last is None or last.progress.step < settings.rounds:
                check_private_model(setup, max(client_rows.values(), key=len, default=None), notify)
            held_out = _held_out(setup, private.path)
            if settings.compare and not held_out:
                raise InputError("--compare needs rows to compare on. Add --test DATA.")
            account = _open_ledger(setup, folder, last is not None, notify)
            setup = replace(setup, plan=account.plan if account else None)
            round_loop = RoundLoop(setup, folder, held_out, account, recording.observe, with_sites)
            write_config(folder.config, setup.settings)
            folder.lay_out()
            resources.enter_context(folder.logging_as("coordinator", 0))
            folder.record_processes([this_process("coordinator", 0, settings.listen)])
            notify(_describe(setup))
            pool: ClientPool
            if site_server is not None:
                site_server.setup, pool = setup, site_server
            elif settings.workers:
                pool = WorkerPool(setup, folder, private, resources)
            else:
                pool = SimulatedClients(setup, [*client_rows.values()], folder.path)
            monitor = resources.enter_context(closing(ResourceMonitor(folder, settings.device)))
            check = stop_after_grace(stopping := resources.enter_context(asked_to_stop(settings.stop_timeout)))

            def run() -> dict[str, Any]:
                monitor.start()
                try:
                    summary = round_loop.run(pool, last, stopping, check)
                    summary["peak_memory_bytes"] = monitor.peak_memory()
                    monitor.close()
                    if settings.compare:
                        notify("Training on the pooled rows, and on each site's alone.")
                        summary["compare"] = run_baselines(setup, client_rows, held_out, summary, private.path, check)
                except Stopped:
                    folder.record_event("stop", step=round_loop.rounds_done)
                    raise
                write_json(folder.summary, summary)
                folder.record_event("finish", step=summary["rounds"])
                return summary

            summary = recording.of(run)
        except Exception as error:
            if site_server is not None and not isinstance(error, Stopped):  # After a stop, sites wait for --resume.
                # Under privacy, do not pass the error on: it may quote the coordinator's own rows.
                cause = described(error) if settings.epsilon is None else {"message": "its own output tells why."}
                with suppress(Stopped):
                    site_server.finish(Message("error", cause), check)
            raise
        if site_server is not None:
            with suppress(Stopped):  # The run has finished anyway.
                site_server.finish(Message("done", summary, round_loop.values), check)
        return summary


def run_site(address: str, key_file: Path, options: Given, out: Path | None, notify: Notify) -> dict[str, Any]:
    """Run a site until training ends. `out` keeps its ledger and its client state across restarts."""
    key, endpoint = SiteKey.read(key_file), Address.parse(address).over(Address(LOOPBACK, PORT)).endpoint
    folder = RunFolder((out or key_file.with_name(f"{key.name}-site")).absolute())
    with (
        running_job.running(None),
        scratch_folder() as spool,
        folder.claimed(),
        folder.logging_as("site", 0),
        key.network(FederatedSettings.timeout) as network,
    ):
        return Site(endpoint, key, network, options, folder.path, spool, notify).run()


def _with_classes(given: Given, last: Checkpoint | None) -> Given:
    """Fill in --classes for a private run of the first release, which has published its classes already."""
    if last is None or "epsilon" not in given or "classes" in given or not last.features.get("columns"):
        return given
    classes = tuple(last.features["classes"])
    return given if public_columns.STANDARD_LABELS.issuperset(classes) else given | {"classes": classes}


def _split(settings: FederatedSettings, given: Given) -> str:
    files = len(expand(settings.data)) if settings.data and not has_test_images(settings.data) else 1
    how = given.get("split", "files" if files > 1 and "clients" not in given else "iid")
    if how == "files" and given.get("clients", files) != files:
        raise InputError(
            f"--split files makes a client of each of the {files} files, but --clients is {settings.clients}. "
            "Leave it out."
        )
    return str(how)


def _wait_for_sites(
    settings: FederatedSettings,
    given: Given,
    folder: RunFolder,
    last: Checkpoint | None,
    resources: ExitStack,
    spool: Path,
    notify: Notify,
) -> tuple[SiteServer, dict[str, dict[str, Any]]]:
    keyring = Keyring(settings.keys)
    if not (count := given.get("clients", len(keyring.names()))) or (last is None and count > len(keyring.names())):
        raise InputError(
            f"{len(keyring.names())} sites have keys in {keyring.path}. "
            "Give each one with: paceline keys new --site NAME"
        )
    address = Address.parse(settings.listen).over(Address(LOOPBACK, PORT))
    listener = Listener(resources.enter_context(keyring.network(settings.deadline)), address.endpoint)
    site_server = SiteServer(listener, keyring, settings, shapes_of(settings), folder, notify)
    notify(f"Sites connect to {listener.address.removeprefix('tcp://')}.")
    return site_server, {} if last is not None else site_server.wait_for_sites(count, _own_columns(settings, spool))


def _own_columns(settings: FederatedSettings, spool: Path) -> dict[str, Any] | None:
    if not (patterns := settings.valid or settings.test):
        return None
    ungrouped = replace(
        settings, group=None, weight=None, ignore=(*settings.ignore, settings.group or "", settings.weight or "")
    )
    rows = concat_rows(
        read_files(patterns, replace(ungrouped, epsilon=None), spool, test=True)
    )  # These rows are never sent.
    return {"columns": dict.fromkeys(rows.columns, "empty"), "shape": rows.inputs.shape[1:]}


def _make_setup(
    settings: FederatedSettings,
    given: Given,
    descriptions: dict[str, Any],
    last: Checkpoint | None,
    spool: Path,
    notify: Notify,
) -> FederatedSetup:
    if last is None:
        return resolve(settings, given, descriptions, spool, notify)
    if descriptions and [each["rows"] for each in descriptions.values()] != last.features["rows"]:
        raise InputError("The clients' rows are not those that the run was started with. Give the same files.")
    if settings.rounds < last.progress.step:
        raise InputError(
            f"The run is already at round {last.progress.step}, past the {settings.rounds} asked for. Raise --rounds."
        )
    done, features = last.progress.step, last.features
    finished = f"The run has taken all its {done} rounds already."
    notify(finished if done == settings.rounds else f"Resuming after round {done}.")
    if settings.model.endswith(".py") and "state_dict" not in features:  # It is from the first release.
        features = features | FederatedModel(settings, features).module.state_dict_features()
    return FederatedSetup(settings, features, None)


def _held_out(setup: FederatedSetup, spool: Path) -> dict[str, Examples]:
    settings, features, found = setup.settings, setup.features, {}
    test = settings.test or (settings.data if settings.data and has_test_images(settings.data) else ())
    for split, patterns in (("valid", settings.valid), ("test", test)):
        if patterns and "columns" not in features:
            raise InputError(f"--{split} needs DATA. With the job's own data, give the job a {split}.")
        if patterns:
            found[split] = Examples.of(
                concat_rows(read_files(patterns, settings, spool, test=True, known=features)), features
            )
        elif "columns" not in features:
            from paceline.models.pytorch.user_code import load_job

            if (items := getattr(load_job(settings.model), split)) is not None:
                found[split] = Examples(None, None, source=split, indices=np.arange(len(items)))
    return {split: examples for split, examples in found.items() if len(examples)}


def _open_ledger(setup: FederatedSetup, folder: RunFolder, has_released: bool, notify: Notify) -> PrivacyLedger | None:
    """Open or create the privacy ledger. A run that starts over keeps what it has already spent."""
    settings, exists = setup.settings, (folder.path / ledger.NAME).exists()
    if settings.epsilon is None and not exists:
        return None
    if has_released or exists:
        account = PrivacyLedger.open(folder.path)
        if (account.plan.epsilon_budget, account.plan.unit) != (settings.epsilon, settings.privacy_unit):
            raise InputError(
                f"{folder.path} has spent from another budget. Give the same --epsilon and --privacy-unit."
            )
    else:
        units = [each for each in setup.features["units"] if each]
        account = PrivacyLedger(folder.path, plan_privacy(settings, sum(units) / len(units), notify))
        account.write()
    notify(plan_text(account.plan))
    for text in chain(*account.leaks()):
        notify(f"Warning: {text}")
    return account


def _describe(setup: FederatedSetup) -> str:
    given, rows = setup.settings, setup.features["rows"]
    label = ""
    with suppress(KeyError):
        texts = [name for name, kind in setup.features["columns"].items() if kind == "category"]
        label = f"; classes of {setup.features['label']!r}: {', '.join(setup.features['classes'][:12])}"
        label += f"\nInputs: {width_of(setup.features):,}" + f"; categories: {', '.join(texts[:12])}" * bool(texts)
    return (
        f"Clients: {given.clients:,}, with {min(rows):,} to {max(rows):,} rows; {given.per_round:,} a round{label}\n"
        f"Learning: {Path(given.model).name}, {given.strategy}, rounds {given.rounds}, "
        f"local epochs {given.local_epochs}, batch {given.batch}, lr {given.lr:g}, clip {given.clip}, seed {given.seed}"
    )
