"""The baselines of --compare: a model trained on the pooled rows, and one trained on each site's rows alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.federated.examples import ClientData, Examples, LocalData, examples_of
from paceline.federated.models import FederatedModel
from paceline.federated.rounds import GlobalModel
from paceline.federated.rows import ClientRows, concat_rows
from paceline.federated.setup import FederatedSetup
from paceline.federated.simulation import SimulatedClients
from paceline.federated.stopping import StopCheck


def run_baselines(
    setup: FederatedSetup,
    client_rows: dict[str, ClientData],
    held_out: dict[str, Examples],
    summary: dict[str, Any],
    scratch: Path,
    check: StopCheck,
) -> dict[str, Any]:
    split, every = list(held_out)[-1], list(client_rows.values())
    files = [each for each in every if isinstance(each, ClientRows)]
    pooled = (
        concat_rows(files, may_lack=True) if files else Examples(None, None, indices=np.arange(sum(map(len, every))))
    )

    def alone(name: str, data: ClientData) -> dict[str, Any] | None:
        named = replace(setup, features=setup.features | {"names": [f"{name} alone"]})
        examples = examples_of(data, setup.features, setup.settings)
        return _train_alone(named, examples, held_out[split], scratch, check) if len(data) else None

    sites = [{"name": name, "rows": len(each), "alone": alone(name, each)} for name, each in client_rows.items()]
    return {
        "on": split,
        "federated": summary[split],
        "pooled": alone("the pooled rows", pooled),
        "sites": sites,
        "private": False,
    }


def _train_alone(
    setup: FederatedSetup, examples: Examples, held_out: Examples, scratch: Path, check: StopCheck
) -> dict[str, Any]:
    """Train one client for as many epochs as a federated client takes, with no clipping or noise, and score it."""
    rounds = max(1, round(setup.settings.rounds * setup.settings.per_round / setup.settings.clients))
    plain: dict[str, Any] = {"strategy": "fedavg", "clip": "none", "compress": "none", "buffers": "average"}
    plain |= {"sampling": "fixed", "secure_aggregation": False, "server_momentum": 0.0, "average_weights": False}
    settings = replace(setup.settings, clients=1, per_round=1, quorum=1, epsilon=None, **plain)
    model = FederatedModel(settings, setup.features)
    pool = SimulatedClients(FederatedSetup(settings, setup.features, None), [LocalData(examples, {})], scratch)
    state = GlobalModel(settings, model.initial_values(), model.buffers, [len(examples)], None)
    for number in range(1, rounds + 1):
        pool.collect(current := state.begin(number, number), check)
        state.finish(current)
    return model.evaluate(state.values, held_out)
