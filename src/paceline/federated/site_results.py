"""What a site keeps in its --out when a study ends: the final model, and perhaps one fine-tuned on its own rows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.numpy

from paceline.federated.examples import Examples
from paceline.federated.fine_tuning import FineTuner
from paceline.federated.models import FederatedModel, state_of
from paceline.federated.responder import Responder
from paceline.federated.setup import FederatedSetup
from paceline.federated.strategies import Tensors
from paceline.serving import exporting
from paceline.serving.stored import StoredModel
from paceline.storage import replacing
from paceline.trainer.job_type import Notify
from paceline.transport.message import Message

_FINE_TUNED = "fine-tuned"


def keep_model(
    setup: FederatedSetup,
    responder: Responder,
    final: Message,
    held_out: dict[str, Examples],
    folder: Path,
    notify: Notify,
) -> dict[str, Any]:
    """Save the models, and return their figures on this site's rows."""
    model, step = FederatedModel(setup.settings, setup.features), final.get("round", int)
    values = responder.participant.with_local_buffers(dict(final.arrays))
    with replacing(folder / "model.safetensors") as file:
        about = {"format": "1", "features": json.dumps(setup.features)}
        file.write(safetensors.numpy.save(state_of(values, setup.features), about))
    _export(setup, {name: values[name] for name in final.arrays}, step, folder)
    job = f" --job {setup.settings.model}" * setup.settings.has_own_model
    how = f" Score rows with: paceline predict {folder} FILE{job}" * ("columns" in setup.features)
    notify(f"The final model is in {folder}.{how}")
    found: dict[str, Any] = {"site_test": model.evaluate(values, held_out["test"]) if "test" in held_out else None}
    shutil.rmtree(folder / _FINE_TUNED / "model", ignore_errors=True)  # It would be of an earlier final model.
    if epochs := setup.settings.fine_tune:
        split = max(held_out, key=lambda each: each == "test")
        tuned, figures = FineTuner(setup, epochs).tuned(responder.index, values, responder.examples(), held_out[split])
        _export(setup, {name: tuned[name] for name in final.arrays}, step, folder / _FINE_TUNED)
        notify(f"The fine-tuned model is in {folder / _FINE_TUNED}. No privacy budget covers it, so keep it here.")
        found["fine_tuned"] = [{"name": setup.features["names"][responder.index], "on": split, **figures}]
    return found


def _export(setup: FederatedSetup, values: Tensors, step: int, folder: Path) -> None:
    """A folder that holds one export opens as that model."""
    exporting.export(
        StoredModel(replace(setup.settings, device="cpu"), setup.features, step, values, {}), folder / "model"
    )
