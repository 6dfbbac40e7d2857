"""The clients of a simulation, which partitions rows that are all on this machine."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from paceline.errors import InputError
from paceline.federated.examples import ClientData, Examples, LocalData
from paceline.federated.models import FederatedModel
from paceline.federated.participant import Participant
from paceline.federated.requests import Request
from paceline.federated.responder import Responder
from paceline.federated.rows import ClientRows, concat_rows, read_files
from paceline.federated.secure.client import Identity
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.splits import held_back, split_rows
from paceline.federated.stopping import StopCheck, never_stop
from paceline.trainer.job_type import Notify
from paceline.transport.message import Message
from paceline.user_job import Job, is_iterable


def partition(settings: FederatedSettings, spool: Path) -> dict[str, LocalData]:
    """Return each client's rows by its name. Without DATA, partition the data set of the user's job."""
    return {name: _with_holdout(each, name, settings) for name, each in _shares(settings, spool).items()}


def _shares(settings: FederatedSettings, spool: Path) -> dict[str, ClientData]:
    if not settings.data:
        labels = _dataset_labels(settings)
        shares = split_rows(settings.split, labels, settings.clients, settings.seed)
        return {f"client {number}": Examples(None, None, indices=own) for number, own in enumerate(shares)}
    files = read_files(settings.data, settings, spool)
    if settings.split == "files":
        names = [Path(each.source).name.partition(".")[0] for each in files]
        names = names if len(set(names)) == len(names) else [each.source for each in files]
        return dict(zip(names, files, strict=True))
    if (whole := concat_rows(files)).labels is None:
        raise InputError(f"{whole.source} has no file of labels beside it. Add that.")
    shares = split_rows(settings.split, whole.labels, settings.clients, settings.seed, whole.groups)
    return {  # The first client stands for the files in the count of bad rows.
        f"client {number}": replace(whole.take(own), is_skipped=whole.is_skipped[: 0 if number else None])
        for number, own in enumerate(shares)
    }


def _with_holdout(data: ClientData, name: str, settings: FederatedSettings) -> LocalData:
    if not settings.holdout:
        return LocalData(data, {})
    if not isinstance(data, ClientRows):
        raise InputError("--holdout needs DATA. With the job's own data, give the job a valid.")
    is_held = held_back(settings.holdout, len(data), data.groups, settings.seed, name)
    valid = replace(data.take(np.flatnonzero(is_held)), is_skipped=data.is_skipped[:0])
    return LocalData(data.take(np.flatnonzero(~is_held)), {"valid": valid} if len(valid) else {})


class SimulatedClients:
    """A `ClientPool` whose clients are in this process. `notify` hears what each finds of its own rows."""

    def __init__(
        self, setup: FederatedSetup, clients: list[LocalData], folder: Path, worker: int = 0, notify: Notify = print
    ) -> None:
        model, names = FederatedModel(setup.settings, setup.features, worker), setup.features["names"]

        def responder(index: int) -> Responder:
            identity = Identity(index, len(clients), Ed25519PrivateKey.generate())
            return Responder(
                setup, model, clients[index], identity, folder / "clients",
                lambda text: notify(f"Warning: at {names[index]}, {text}"),
            )  # fmt: skip

        self.responders = [*map(responder, range(len(clients)))]
        # Clients share one PyTorch module and one random generator, so only the compiled path can use threads.
        self._threads = setup.settings.threads if Participant.is_fused(model, setup.plan) else 1

    def replies(self, tasks: dict[int, Message], check: StopCheck = never_stop) -> Iterator[tuple[int, Message]]:
        def reply(client: int) -> tuple[int, Message]:
            check()
            return client, self.responders[client].reply(tasks[client], check)

        if self._threads == 1 or all(each.kind not in ("task", "inbox") for each in tasks.values()):
            yield from map(reply, tasks)
            return
        with ThreadPoolExecutor(self._threads, "client") as threads:
            yield from threads.map(reply, tasks)

    def collect(self, request: Request, check: StopCheck) -> None:
        for client, reply in self.replies({each: request.task_for(each) for each in request.clients}, check):
            request.add_reply(client, reply)


def indexed_data(job: Job) -> Any:
    if job.data is None or is_iterable(job.data):
        raise InputError("A client reads its rows by their indices. Give the job a map-style data set, or name DATA.")
    return job.data


def _dataset_labels(settings: FederatedSettings) -> Any:
    if not settings.has_own_model:
        raise InputError("No training data was given. Name it: paceline train federated DATA --out RUN.")
    from paceline.models.pytorch.user_code import load_job, user_code

    data = indexed_data(load_job(settings.model))
    if settings.split == "files" or settings.group:
        raise InputError("--split files and --group need DATA. The job's own data set has neither files nor columns.")
    with user_code():
        count = len(data)
        return np.zeros(count) if settings.split == "iid" else np.array([int(data[n][-1]) for n in range(count)])
