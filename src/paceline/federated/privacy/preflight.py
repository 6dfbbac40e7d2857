"""Checking before a private run that a user's model can still learn under privacy."""

from contextlib import suppress

import numpy as np

from paceline.errors import UserCodeError
from paceline.federated.encoding import is_regression, width_of
from paceline.federated.examples import ClientData, Examples, examples_of
from paceline.federated.models import FederatedModel
from paceline.federated.setup import FederatedSetup
from paceline.trainer.job_type import Notify

_SYNTHETIC_ROWS = 32


def check_private_model(setup: FederatedSetup, data: ClientData | None, notify: Notify) -> None:
    """Probe the model. A coordinator has no rows, so it uses synthetic ones to refuse a bad loss early."""
    settings, features = setup.settings, setup.features
    if settings.privacy_unit is None or not settings.has_own_model:
        return
    from paceline.federated.privacy.probe import probe
    from paceline.models.pytorch.user_code import load_job

    if data is not None:
        examples = examples_of(data, features, settings)
    elif "columns" in features:
        inputs = 2 * np.random.default_rng(0).random((_SYNTHETIC_ROWS, width_of(features)), np.float32)
        labels = inputs[:, 0] if is_regression(features) else np.arange(_SYNTHETIC_ROWS) % len(features["classes"])
        examples = Examples(inputs, labels)
    else:
        examples = Examples(None, None, indices=np.arange(len(load_job(settings.model).data)))
    with suppress(*[UserCodeError] * (data is None)):  # The model may need rows like the sites'.
        trainer = FederatedModel(settings, features).module.trainer(examples, 0)
        for text in probe(trainer, len(examples), settings.privacy_unit):
            notify(f"Warning: {text}")
