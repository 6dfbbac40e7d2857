"""Privacy accounting with dp-accounting, for repeated steps of a Gaussian mechanism on a Poisson sample.

The library's defaults apply: neighbouring data sets differ by one unit added or removed, and rounding is pessimistic.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from paceline.errors import InputError

_LARGEST_FOR_PLD = 64.0  # Above this epsilon the PLD accountant is too slow, so the looser RDP one is used.
_LEAST_NOISE, _MOST_NOISE = 0.01, 1e7


@contextmanager
def _quiet() -> Iterator[None]:
    """Silence dp-accounting. It warns of each RDP order that it skips, which would configure the root logger."""
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)


@dataclass(frozen=True)
class PrivacyPlan:
    """`noise_multiplier` is the total that is accounted. An adaptive bound's count and the updates share it.

    `rounds` includes the `question_rounds`, by topic. A question is answered by the very mechanism of training, on
    counts in place of gradients, so an accountant need not tell the two apart.
    """

    unit: str
    epsilon_budget: float
    delta: float
    rounds: int
    steps_per_round: int
    sampling_rate: float
    noise_multiplier: float
    count_noise: float  # 0 for a fixed bound
    accountant: str
    discretisation: float
    question_rounds: dict[str, int] = field(default_factory=dict, hash=False)

    @property
    def update_multiplier(self) -> float:
        taken = (2 * self.count_noise) ** -2 if self.count_noise else 0
        return float((self.noise_multiplier**-2 - taken) ** -0.5)

    def steps_of(self, topic: str) -> int:
        return self.question_rounds.get(topic, 0) * self.steps_per_round

    @_quiet()
    def epsilon_after(self, rounds: int) -> float:
        steps = rounds * self.steps_per_round
        # Reuse the cached distribution of one step. Without sampling, the accountant composes exactly instead.
        if self.accountant == "pld" and steps and self.sampling_rate < 1:
            return float(_one_step(self).self_compose(steps).get_epsilon_for_delta(self.delta))
        event = _event(self.sampling_rate, self.noise_multiplier, steps)
        return float(_accountant(self.accountant, self.discretisation).compose(event).get_epsilon(self.delta))


@_quiet()
def plan(
    unit: str,
    budget: tuple[float, float],
    rounds: int,
    steps: int,
    rate: float,
    adaptive: tuple[float, float | None] | None,
) -> PrivacyPlan:
    """Return the plan with the least noise that keeps the `budget` of (epsilon, delta).

    For an adaptive bound, `adaptive` is the expected sample size and the count noise, if the user gave one.
    """
    import dp_accounting

    epsilon, delta = budget
    accountant, interval = "pld" if epsilon <= _LARGEST_FOR_PLD else "rdp", epsilon / 4000

    def cost(kind: str, noise: float) -> float:
        return float(_accountant(kind, interval).compose(_event(rate, noise, rounds * steps)).get_epsilon(delta))

    def least(kind: str, low: float, high: float) -> float:
        return float(
            dp_accounting.calibrate_dp_mechanism(
                lambda: _accountant(kind, interval), lambda noise: _event(rate, noise, rounds * steps), epsilon, delta,
                dp_accounting.ExplicitBracketInterval(low, high), tol=low / 500,
            )
        )  # fmt: skip

    # RDP has no order above 1,024, so it cannot show a small epsilon at a small delta, whatever the noise.
    noise, ends = _MOST_NOISE, [cost("rdp", each) for each in (_MOST_NOISE, _LEAST_NOISE)]
    if ends[1] < epsilon:
        raise InputError(f"With these rounds and this delta, --epsilon must be at most {ends[1]:.4g}. Lower it.")
    if ends[0] < epsilon:
        noise = least("rdp", _LEAST_NOISE, _MOST_NOISE)
    if accountant == "pld" and cost("pld", high := 1.02 * noise) < epsilon:
        while cost("pld", low := 0.6 * high) < epsilon and low > _LEAST_NOISE:
            high = low
        noise = least("pld", low, high) if low > _LEAST_NOISE else high
    elif ends[0] < epsilon:
        accountant = "rdp"
    else:
        raise InputError(f"With these rounds and this delta, --epsilon must be at least {ends[0]:.3g}. Raise it.")
    count_noise = 0.0
    if adaptive is not None and (count_noise := adaptive[1] or max(adaptive[0] / 20, noise)) <= 0.505 * noise:
        raise InputError(
            f"count_noise is {count_noise:g}, but with the noise multiplier {noise:.3g} the count alone would spend "
            f"the whole budget. It must be above {0.505 * noise:.3g}; leave it out for {noise:.3g}."
        )
    return PrivacyPlan(unit, epsilon, delta, rounds, steps, rate, noise, count_noise, accountant, interval)


def _event(rate: float, noise: float, steps: int) -> Any:
    import dp_accounting

    step = dp_accounting.GaussianDpEvent(noise)
    sampled = dp_accounting.PoissonSampledDpEvent(rate, step) if rate < 1 else step
    return dp_accounting.SelfComposedDpEvent(sampled, steps) if steps else dp_accounting.NoOpDpEvent()


def _accountant(kind: str, interval: float) -> Any:
    from dp_accounting import pld, rdp

    return pld.PLDAccountant(value_discretization_interval=interval) if kind == "pld" else rdp.RdpAccountant()


@lru_cache(4)
def _one_step(plan: PrivacyPlan) -> Any:
    from dp_accounting.pld import privacy_loss_distribution

    return privacy_loss_distribution.from_gaussian_mechanism(
        plan.noise_multiplier, value_discretization_interval=plan.discretisation, sampling_prob=plan.sampling_rate
    )
