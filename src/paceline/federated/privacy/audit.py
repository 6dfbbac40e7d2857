"""Finding the first release's privacy leaks in an old run. Its ledger cannot show them, but its other files can."""

import json
import math
from pathlib import Path
from typing import Any

import safetensors

from paceline.config.sources import read_config
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.federated.privacy.public_columns import STANDARD_LABELS
from paceline.ps.saved import read_manifest
from paceline.trainer import checkpoints
from paceline.trainer.folder import RunFolder

_EARLIER = "This record has rounds from paceline's first release, in which"
_FEW_CLASSES = 20


def find_leaks(folder: Path, plan: PrivacyPlan, spent: int) -> tuple[list[str], list[str]]:
    """Return the leaks that are certain, and those that are possible."""
    run, problems, possible = RunFolder(folder), list[str](), list[str]()
    settings = read_config(run.config) if run.config.is_file() else {}
    is_own_model = settings.get("model", "JOB.py").endswith(".py")
    if plan.unit == "client" and plan.sampling_rate < 1 and "data" not in settings:
        import dp_accounting

        most = dp_accounting.get_epsilon_gaussian(plan.noise_multiplier / math.sqrt(spent), plan.delta)
        seen = (
            f"{_EARLIER} only the real sites that were drawn got the model. To whoever watched the network, "
            f"epsilon is more than is recorded, and at most {most:.3g}."
        )
        events = {each["event"] for each in run.events()}
        if "join" in events or not is_own_model or settings.keys() & {"listen", "keys"}:
            problems.append(seen)
        elif not events:
            possible.append(f"{seen} A simulation is not affected.")
    if plan.unit != "client" and is_own_model:
        possible.append(
            f"{_EARLIER} a model's own writes to its weights and buffers, such as those of nn.Embedding(max_norm=...), "
            "were not noised. If the model made any, the epsilon does not hold. The built-in models make none."
        )
    features = _features(folder)
    if features.get("columns") and (cells := set(features["classes"]) - STANDARD_LABELS):
        text = f"{_EARLIER} sites told all their labels. {len(cells):,} values of {features['label']!r} were released"
        if len(cells) > max(_FEW_CLASSES, sum(features["rows"]) / 10):
            problems.append(f"{text}, which are so many that they single out rows.")
        else:
            possible.append(f"{text}. The epsilon holds only if those are public.")
    return problems, possible


def _features(folder: Path) -> dict[str, Any]:
    """Return the features stored with a run's last checkpoint, or with a site's final model."""
    if paths := checkpoints.saved(folder):
        return dict(read_manifest(paths[max(paths)])["features"])
    if not (file := folder / "model.safetensors").is_file():
        return {}
    with safetensors.safe_open(file, "numpy") as stored:
        return dict(json.loads(stored.metadata()["features"]))
