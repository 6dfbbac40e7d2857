"""The clients of a simulation, which partitions rows that are all on this machine."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from paceline.errors import InputError
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.participant import Participant
from paceline.federated.rounds import Round
from paceline.federated.rows import ClientRows, concat_rows, read_files
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.splits import split_rows
from paceline.federated.stopping import StopCheck, never_stop
from paceline.transport.message import Message
from paceline.user_job import Job, is_iterable

ClientData = ClientRows | Examples


def partition(settings: FederatedSettings, spool: Path) -> dict[str, ClientData]:
    """Return each client's rows by its name. Without DATA, partition the data set of the user's job."""
    if not settings.data:
        labels = _dataset_labels(settings)
        shares = split_rows(settings.split, labels, settings.clients, settings.seed)
        return {f"client {number}": Examples(None, None, indices=own) for number, own in enumerate(shares)}
    files = read_files(settings.data, settings, spool)
    if (whole := concat_rows(files)).labels is None:
        raise InputError(f"{whole.source} has no file of labels beside it. Add that.")
    if settings.split == "files":
        names = [Path(each.source).name.partition(".")[0] for each in files]
        names = names if len(set(names)) == len(names) else [each.source for each in files]
        return dict(zip(names, files, strict=True))
    shares = split_rows(settings.split, whole.labels, settings.clients, settings.seed, whole.groups)
    return {f"client {number}": whole.take(own) for number, own in enumerate(shares)}


def describe(data: ClientData, settings: FederatedSettings) -> dict[str, Any]:
    """Return what a client reports about its data before the first round."""
    return data.describe(settings) if isinstance(data, ClientRows) else {"rows": len(data), "units": len(data)}


def examples_of(data: ClientData, features: dict[str, Any]) -> Examples:
    return Examples.of(data, features) if isinstance(data, ClientRows) else data


class SimulatedClients:
    """A `ClientPool` that trains its clients in this process."""

    def __init__(self, setup: FederatedSetup, client_rows: list[ClientData], folder: Path, worker: int = 0) -> None:
        model = FederatedModel(setup.settings, setup.features, worker)
        self._participants = [
            Participant(model, index, partial(examples_of, each, setup.features), setup.plan, folder / "clients")
            for index, each in enumerate(client_rows)
        ]
        # Clients share one PyTorch module and one random generator, so only the compiled path can use threads.
        self._threads = setup.settings.threads if Participant.is_fused(model, setup.plan) else 1

    def train_clients(self, task: Message, clients: list[int], check: StopCheck = never_stop) -> Iterator[Message]:
        if self._threads == 1:
            yield from (self._participants[client].train_round(task, check) for client in clients)
            return
        with ThreadPoolExecutor(self._threads, "client") as threads:
            yield from threads.map(lambda client: self._participants[client].train_round(task, check), clients)

    def collect(self, round: Round, check: StopCheck) -> None:
        for update in self.train_clients(round.task, round.clients, check):
            round.add_update(update.get("client", int), update)


def indexed_data(job: Job) -> Any:
    if job.data is None or is_iterable(job.data):
        raise InputError("A client reads its rows by their indices. Give the job a map-style data set, or name DATA.")
    return job.data


def _dataset_labels(settings: FederatedSettings) -> Any:
    if not settings.model.endswith(".py"):
        raise InputError("No training data was given. Name it: paceline train federated DATA --out RUN.")
    from paceline.models.pytorch.user_code import load_job, user_code

    data = indexed_data(load_job(settings.model))
    if settings.split == "files" or settings.group:
        raise InputError("--split files and --group need DATA. The job's own data set has neither files nor columns.")
    with user_code():
        count = len(data)
        return np.zeros(count) if settings.split == "iid" else np.array([int(data[n][-1]) for n in range(count)])
