"""The clients of a simulation, cut from rows that are all on this machine."""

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
from paceline.federated.rows import ClientRows, joined, read_each
from paceline.federated.settings import FederatedSettings
from paceline.federated.setup import FederatedSetup
from paceline.federated.splits import split_rows
from paceline.federated.stopping import Check, go_on
from paceline.transport.message import Message

Holding = ClientRows | Examples  # one client's


def cut_up(settings: FederatedSettings, spool: Path) -> dict[str, Holding]:
    """Return each client's rows, by its name. With no DATA, they are items of the data of the user's job."""
    if not settings.data:
        labels = _jobs_labels(settings)
        shares = split_rows(settings.split, labels, settings.clients, settings.seed)
        return {f"client {number}": Examples(None, None, places=own) for number, own in enumerate(shares)}
    files = read_each(settings.data, settings, spool)
    if (whole := joined(files)).labels is None:
        raise InputError(f"{whole.source} has no file of labels beside it. Add that.")
    if settings.split == "files":
        names = [Path(each.source).name.partition(".")[0] for each in files]
        return dict(
            zip(names if len(set(names)) == len(names) else [each.source for each in files], files, strict=True)
        )
    shares = split_rows(settings.split, whole.labels, settings.clients, settings.seed, whole.groups)
    return {f"client {number}": whole.take(own) for number, own in enumerate(shares)}


def describe(holding: Holding, settings: FederatedSettings) -> dict[str, Any]:
    """Return all that a client tells before the rounds."""
    return (
        holding.describe(settings) if isinstance(holding, ClientRows) else {"rows": len(holding), "units": len(holding)}
    )


def examples_of(holding: Holding, features: dict[str, Any]) -> Examples:
    return Examples.of(holding, features) if isinstance(holding, ClientRows) else holding


class SimulatedClients:
    """A `ClientPool`."""

    def __init__(self, study: FederatedSetup, client_rows: list[Holding], folder: Path) -> None:
        model = FederatedModel(study.settings, study.features)
        self._participants = [
            Participant(model, index, partial(examples_of, each, study.features), study.plan, folder / "clients")
            for index, each in enumerate(client_rows)
        ]
        # A PyTorch model is shared, and draws from one generator.
        self._threads = study.settings.threads if Participant.is_fused(model, study.plan) else 1

    def answers(self, task: Message, clients: list[int], check: Check = go_on) -> Iterator[Message]:
        if self._threads == 1:
            yield from (self._participants[client].answer(task, check) for client in clients)
            return
        with ThreadPoolExecutor(self._threads, "client") as threads:
            yield from threads.map(lambda client: self._participants[client].answer(task, check), clients)

    def collect(self, round: Round, check: Check) -> None:
        for update in self.answers(round.task, round.clients, check):
            round.take(update.get("client", int), update)


def _jobs_labels(settings: FederatedSettings) -> Any:
    if not settings.model.endswith(".py"):
        raise InputError("No training data was given. Name it: paceline train federated DATA --out RUN.")
    from paceline.models.pytorch.source import job_from, user_code

    data = job_from(settings.model).data
    if settings.split == "files" or settings.group:
        raise InputError("--split files and --group need DATA. The job's own data set has neither files nor columns.")
    with user_code():
        return (
            np.zeros(len(data)) if settings.split == "iid" else np.array([int(data[n][-1]) for n in range(len(data))])
        )
