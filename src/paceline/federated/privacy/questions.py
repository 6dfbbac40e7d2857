"""Answering a question under a privacy budget, by the mechanism of training with counts in place of gradients.

Each step adds the terms of a Poisson sample of the units, each with a norm of at most 1, and Gaussian noise. Only the
steps' sum is released, divided by the times that a unit is expected to be drawn.
"""

import math
from collections.abc import Callable

import numpy as np

from paceline.arrays import Array
from paceline.federated.privacy import noise
from paceline.federated.privacy.accounting import PrivacyPlan

Terms = Callable[[Array], Array]  # Given a weight for each row, it returns the weighted sum of the rows' terms.


def private_terms(plan: PrivacyPlan, topic: str, terms: Terms, rows: int, groups: Array | None) -> Array:
    """Return a client's answer. If the whole client is the unit, the coordinator samples and adds the noise."""
    if plan.unit == "client":
        return terms(np.full(rows, 1 / rows))
    assert groups is not None or plan.unit == "row"
    units = np.arange(rows) if groups is None or plan.unit == "row" else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(units)
    return with_noise(plan, topic, terms((draws(plan, topic, len(sizes)) / sizes)[units]))


def draws(plan: PrivacyPlan, topic: str, units: int) -> Array:
    """Return how often each unit is drawn, as a multiple of what is expected."""
    counts = np.zeros(units)
    for _ in range(plan.steps_of(topic)):
        counts[noise.poisson_sample(units, plan.sampling_rate)] += 1
    return counts / (plan.steps_of(topic) * plan.sampling_rate)


def with_noise(plan: PrivacyPlan, topic: str, total: Array) -> Array:
    return np.asarray(total + noise.gaussian(total.shape, noise_of(plan, topic)))


def noise_of(plan: PrivacyPlan, topic: str) -> float:
    """Return the deviation of the noise on each term of one release."""
    return plan.noise_multiplier / (math.sqrt(plan.steps_of(topic)) * plan.sampling_rate)
