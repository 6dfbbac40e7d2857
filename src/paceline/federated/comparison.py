"""What --compare sets beside a federated model: one trained on the pooled rows, and one on each site's alone."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from paceline.federated.cohort import Holding, SimulatedClients, examples_of
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.rounds import GlobalModel
from paceline.federated.rows import ClientRows, joined
from paceline.federated.setup import FederatedSetup
from paceline.federated.stopping import Check


def compared(
    settled: FederatedSetup,
    client_rows: dict[str, Holding],
    held_out: dict[str, Examples],
    summary: dict[str, Any],
    scratch: Path,
    check: Check,
) -> dict[str, Any]:
    split, every = list(held_out)[-1], list(client_rows.values())
    files = [each for each in every if isinstance(each, ClientRows)]
    pooled = joined(files) if files else Examples(None, None, places=np.arange(sum(map(len, every))))

    def alone(name: str, holding: Holding) -> dict[str, Any] | None:
        study = replace(settled, features=settled.features | {"names": [f"{name} alone"]})
        examples = examples_of(holding, settled.features)
        return _trained_alone(study, examples, held_out[split], scratch, check) if len(holding) else None

    sites = [{"name": name, "rows": len(each), "alone": alone(name, each)} for name, each in client_rows.items()]
    return {
        "on": split,
        "federated": summary[split],
        "pooled": alone("the pooled rows", pooled),
        "sites": sites,
        "private": False,
    }


def _trained_alone(
    study: FederatedSetup, examples: Examples, held_out: Examples, scratch: Path, check: Check
) -> dict[str, Any]:
    """Return the figures of one client by itself, after as many passes as a client takes, with no clipping or noise."""
    rounds = max(1, round(study.settings.rounds * study.settings.per_round / study.settings.clients))
    plain = {
        "strategy": "fedavg",
        "clip": "none",
        "compress": "none",
        "buffers": "average",
        "sampling": "fixed",
        "epsilon": None,
    }
    settings = replace(study.settings, clients=1, per_round=1, quorum=1, **plain)  # type: ignore[arg-type]
    model, cohort = (
        FederatedModel(settings, study.features),
        SimulatedClients(FederatedSetup(settings, study.features, None), [examples], scratch),
    )
    state = GlobalModel(settings, model.initial_values(), model.buffers, [len(examples)], None)
    for number in range(1, rounds + 1):
        cohort.collect(taken := state.begin(number, number), check)
        state.finish(taken)
    return model.evaluate(state.values, held_out)
