"""The coordinator's questions to its clients: of their columns before the first round, and of the model's figures."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from paceline.arrays import Array
from paceline.data.headers import listed
from paceline.errors import PacelineError
from paceline.federated import column_checks
from paceline.federated.answers import MOST_KEYS, counts_as_arrays, counts_in, unscaled_places
from paceline.federated.column_statistics import Counts, PooledSums, learned_features
from paceline.federated.encoding import number_names
from paceline.federated.models import FederatedModel
from paceline.federated.privacy import questions, ranges
from paceline.federated.privacy.ledger import PrivacyLedger
from paceline.federated.requests import ClientPool, Poll
from paceline.federated.secure import fixed_point, sketch
from paceline.federated.secure.rounds import run_sum
from paceline.federated.setup import FederatedSetup
from paceline.federated.shared_figures import FigureSums
from paceline.federated.stopping import StopCheck
from paceline.federated.strategies import Tensors
from paceline.trainer.job_type import Notify
from paceline.transport.message import BadMessage, Message


class Unanswered(PacelineError):
    """Too few clients have answered a question."""


@dataclass
class Total:
    """The sum of some `clients`' answers. `each` has them one by one, unless they were added securely."""

    sums: Array
    counts: Counts
    clients: list[int]
    each: dict[int, Array] = field(default_factory=dict)
    noise: float = 0.0  # The deviation of the noise on each of the sums.


class Survey:
    def __init__(
        self, setup: FederatedSetup, pool: ClientPool, ledger: PrivacyLedger | None, check: StopCheck, notify: Notify
    ) -> None:
        self._setup, self._pool, self._ledger, self._check, self._notify = setup, pool, ledger, check, notify
        self._clients = [client for client, rows in enumerate(setup.features["rows"]) if rows]
        self._has_warned = False

    def learn_columns(self, with_sites: bool) -> dict[str, Any]:
        """Return the features with all that the privacy mode lets the coordinator learn of the columns."""
        if self._setup.plan is not None:
            return self._with_private_scaling()
        features, settings = self._setup.features, self._setup.settings
        first = self._ask("sums", PooledSums.length(features))
        sums = PooledSums.of(first.sums, features, len(first.clients))
        second = self._ask("spreads", 5 * len(sums.means), {"means": sums.means}, min(sums.most_keys, MOST_KEYS))
        learned = learned_features(features, settings, sums, second.sums, second.counts)
        for text in column_checks.pooled_collisions(second.counts, learned, settings) if with_sites else ():
            self._notify(f"Warning: {text}")
        if len(second.clients) > 1 and (with_sites or settings.split == "files"):
            self._review(second, with_sites)
        return learned

    def figures(self, model: FederatedModel, values: Tensors, split: str) -> dict[str, Any] | None:
        """Return the model's figures on the rows of the clients that share them, or None if too few answer."""
        sums, clients = FigureSums(model, self._setup.plan is not None), self._setup.features["sharing"][split]
        try:
            total = self._ask("figures", sums.length, values, clients=clients, split=split)
        except Unanswered as fault:
            if not self._has_warned:
                self._notify(f"Warning: there are no metrics on the sites' {split} rows. {fault}")
            self._has_warned = True
            return None
        return sums.figures(total.sums, total.noise) | {"sites": len(total.clients)}

    def _review(self, pooled: Total, with_sites: bool) -> None:
        """Let each client compare itself with the rest. A real site's own words stay there, so sum them up here."""
        features, magnitudes = self._setup.features, pooled.sums.reshape(5, -1)[2:]
        names, arrays = column_checks.checked_names(features), counts_as_arrays(pooled.counts)
        flags = self._ask("review", len(names), arrays | {"magnitudes": magnitudes})
        for place in np.flatnonzero(flags.sums).tolist() if with_sites else ():
            sites = listed([features["names"][client] for client, own in flags.each.items() if own[place]])
            what = "unit" if place < magnitudes.shape[1] else "spelling"
            self._notify(
                f"Warning: the {what} of {names[place]!r} seems to differ at "
                f"{sites or f'{flags.sums[place]:.0f} of the sites'}. The output there tells how."
            )

    def _with_private_scaling(self) -> dict[str, Any]:
        features, plan = self._setup.features, self._setup.plan
        names, scaling = [number_names(features)[place] for place in unscaled_places(features)], {}
        if names and plan is not None and plan.steps_of("octaves"):
            histograms = self._ask("octaves", len(names) * ranges.BINS)
            limits = ranges.ranges_of(histograms.sums, histograms.noise)
            moments = self._ask("ranges", 3 * len(names), {"ranges": limits})
            scales = zip(names, ranges.scales_of(moments.sums, moments.noise, limits), strict=True)
            scaling = {name: each for name, each in scales if each}
        if unknown := [name for name in names if name not in scaling]:
            self._notify(
                f"Warning: the noise hides the range of {listed(unknown)}, which cannot be standardised. The model may "
                "learn better with publicly known values: give --scaling FILE, with the header column,mean,deviation."
            )
        return features | {"scaling": features["scaling"] | scaling}

    def _ask(
        self, topic: str, length: int, arrays: Mapping[str, Array] = {}, capacity: int = 0,
        clients: list[int] | None = None, **fields: str,
    ) -> Total:  # fmt: skip
        """`capacity` is the most keys that the answers' counts may have together."""
        attempt, plan, clients = time.time_ns(), self._setup.plan, self._clients if clients is None else clients
        if self._ledger is not None:
            if not self._ledger.has_room(rounds := self._ledger.plan.question_rounds[topic]):
                raise Unanswered("The privacy budget is spent. A new run, with a new --out, has a budget of its own.")
            self._ledger.spend(attempt, rounds)
        question = Message("question", {"attempt": attempt, "topic": topic, "capacity": capacity, **fields}, arrays)
        add = self._add_securely if self._setup.settings.secure_aggregation else self._add
        total = add(question, length, clients)
        if plan is not None and plan.unit == "client":
            if total.each:
                draws = questions.draws(plan, topic, len(total.each))
                total.sums = draws @ np.array([*total.each.values()])
            total.sums, total.each = questions.with_noise(plan, topic, total.sums), {}
        if plan is not None:
            total.noise = questions.noise_of(plan, topic) * math.sqrt(
                1 if plan.unit == "client" else len(total.clients)
            )
        return total

    def _add(self, question: Message, length: int, clients: list[int]) -> Total:
        each, counts = dict[int, Array](), Counter[int]()

        def accept(client: int, answer: Message) -> None:
            sums, own = answer.array("sums", np.float64, length), counts_in(answer)
            if not (np.abs(sums) < 1e100).all():
                raise BadMessage
            each[client] = sums
            counts.update(own)

        self._pool.collect(poll := Poll(question, clients, "answer", accept), self._check)
        self._check_answers(question, poll.faults(), "" if each else "no site has answered")
        # Exact sums do not depend on the order of arrival, and are those of secure aggregation.
        sums = np.array([*map(math.fsum, np.array([*each.values()]).T.tolist())])
        return Total(sums, dict(sorted(counts.items())), sorted(each), dict(sorted(each.items())))

    def _add_securely(self, question: Message, length: int, clients: list[int]) -> Total:
        words, capacity = fixed_point.WIDE_WORDS * length, question.get("capacity", int)
        size = words + (sketch.length(capacity) if capacity else 0)
        secure = run_sum(self._setup, self._pool, question, clients, size, self._check)
        self._check_answers(question, secure.faults, secure.failure)
        assert secure.total is not None
        counts = sketch.decode(secure.total[words:]) if capacity else {}
        if capacity and not counts:
            self._notify("Warning: the categories have too many values to list, so all are hashed, and some collide.")
        return Total(fixed_point.decode_wide(secure.total[:words]), dict(sorted(counts.items())), secure.survivors)

    def _check_answers(self, question: Message, faults: list[tuple[int, str]], failure: str) -> None:
        said = [f"The answer of {self._setup.features['names'][client]} is {why}" for client, why in faults]
        is_of_columns = question.fields["topic"] != "figures"
        if failure:
            remedy = " No round has begun. Start the sites, and add --resume." * is_of_columns
            raise Unanswered(f"{failure.capitalize()}.{''.join(f' {text}.' for text in said[:1])}{remedy}")
        for text in said if is_of_columns else ():
            self._notify(f"Warning: {text}, so the columns' statistics leave its rows out.")
