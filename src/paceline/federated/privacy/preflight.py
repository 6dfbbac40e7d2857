"""Before a private run of a user's model, seeing that privacy leaves it something to learn."""

from contextlib import suppress

import numpy as np

from paceline.errors import UserCodeError
from paceline.federated.cohort import Holding, examples_of
from paceline.federated.examples import Examples
from paceline.federated.models import FederatedModel
from paceline.federated.rows import width_of
from paceline.federated.setup import FederatedSetup, Notify

_MADE_UP_ROWS = 32


def try_model(study: FederatedSetup, holding: Holding | None, notify: Notify) -> None:
    """A coordinator holds no rows. It makes some up, so that it refuses a loss too, and does not wait for its sites."""
    settings, features = study.settings, study.features
    if settings.privacy_unit is None or not settings.model.endswith(".py"):
        return
    from paceline.federated.privacy.probe import probe
    from paceline.models.pytorch.source import job_from

    if holding is not None:
        examples = examples_of(holding, features)
    elif "columns" in features:
        inputs = 2 * np.random.default_rng(0).random((_MADE_UP_ROWS, width_of(features)), np.float32)
        examples = Examples(inputs, np.arange(_MADE_UP_ROWS) % len(features["classes"]))
    else:
        examples = Examples(None, None, places=np.arange(len(job_from(settings.model).data)))
    with suppress(*[UserCodeError] * (holding is None)):  # The model may need rows like the sites'.
        for text in probe(
            FederatedModel(settings, features).module.local(examples, 0), len(examples), settings.privacy_unit
        ):
            notify(f"Warning: {text}")
