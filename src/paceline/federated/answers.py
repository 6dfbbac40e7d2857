"""A client's answers to the coordinator's questions. Each answer is one term of a sum over the clients."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from paceline.arrays import Array, Indices
from paceline.federated import column_checks
from paceline.federated.column_statistics import Counts, LocalStatistics
from paceline.federated.encoding import number_names, numbers_of
from paceline.federated.examples import Examples, LocalData
from paceline.federated.models import FederatedModel
from paceline.federated.privacy import ranges
from paceline.federated.privacy.questions import private_terms
from paceline.federated.requests import withheld
from paceline.federated.rows import ClientRows
from paceline.federated.secure import fixed_point, sketch
from paceline.federated.setup import FederatedSetup
from paceline.federated.shared_figures import FigureSums
from paceline.federated.strategies import Tensors
from paceline.trainer.job_type import Notify
from paceline.transport.message import BadMessage, Message

MOST_KEYS = 1 << 22

_OPEN_TOPICS, _PRIVATE_TOPICS = ("sums", "spreads", "review", "figures"), ("octaves", "ranges", "figures")


class Answers:
    """It measures only the held-out rows in `data`, so a site that keeps its figures to itself passes none."""

    def __init__(
        self,
        setup: FederatedSetup,
        model: FederatedModel,
        data: LocalData,
        own_values: Callable[[Tensors], Tensors],
        notify: Notify,
    ) -> None:
        self._setup, self._model, self._data, self._own_values, self._notify = setup, model, data, own_values, notify
        self._held_out: dict[str, Examples] = {}

    def refusal(self, question: Message) -> Message | None:
        """Return the reply to a question that this client does not answer."""
        topic, plan = question.get("topic", str), self._setup.plan
        is_planned = topic in _OPEN_TOPICS if plan is None else topic in _PRIVATE_TOPICS and plan.steps_of(topic) > 0
        if not is_planned or not isinstance(self._data.train, ClientRows):
            return withheld(question, "the study has no such question")
        if topic == "figures" and question.get("split", str) not in self._data.held_out:
            return withheld(question, "it does not share those metrics")
        return None

    def answer(self, question: Message) -> Message:
        topic, counts = question.get("topic", str), Counts()
        if topic == "figures":
            sums = self._figures(question)
        elif topic in _PRIVATE_TOPICS:
            sums = self._ranges(topic, question)
        elif topic == "sums":
            sums = self._statistics.sums()
        elif topic == "spreads":
            means = question.array("means", np.float64, len(number_names(self._setup.features)))
            sums, counts = self._statistics.spreads(means), self._statistics.counts()
        else:
            sums = self._review(question)
        fields = {"attempt": question.get("attempt", int), "topic": topic}
        return Message(
            "answer", fields, {"sums": sums.astype(np.float64)} | (counts_as_arrays(counts) if counts else {})
        )

    @cached_property
    def _statistics(self) -> LocalStatistics:
        assert isinstance(self._data.train, ClientRows)
        return LocalStatistics(self._data.train, self._setup.features, self._setup.settings)

    def _review(self, question: Message) -> Array:
        features = self._setup.features
        magnitudes = question.array("magnitudes", np.float64, 3, len(number_names(features)))
        found = column_checks.differences(self._statistics, features, magnitudes, counts_in(question))
        for text in found.values():
            self._notify(text)
        return np.array([name in found for name in column_checks.checked_names(features)])

    def _ranges(self, topic: str, question: Message) -> Array:
        setup, rows = self._setup, self._data.train
        assert isinstance(rows, ClientRows) and setup.plan is not None  # noqa: PT018
        numbers = numbers_of(rows, setup.features, setup.settings)[:, unscaled_places(setup.features)]
        terms: Callable[[Array], Array] = partial(ranges.octave_terms, numbers)
        if topic == "ranges":
            limits = question.array("ranges", np.float64, numbers.shape[1], 2)
            terms = partial(ranges.moment_terms, numbers, ranges=limits)
        return private_terms(setup.plan, topic, terms, len(rows), rows.groups)

    def _figures(self, question: Message) -> Array:
        setup, split = self._setup, question.get("split", str)
        if split not in self._held_out:
            self._held_out[split] = Examples.of(self._data.held_out[split], setup.features, setup.settings)
        examples = self._held_out[split]
        assert examples.inputs is not None
        with np.errstate(all="ignore"):  # The model may have diverged.
            logits = self._model.logits(self._own_values(dict(question.arrays)), examples.inputs)
            terms = partial(FigureSums(self._model, setup.plan is not None).terms, logits, examples)
            if setup.plan is None:
                return terms(np.ones(len(examples)))
            return private_terms(setup.plan, "figures", terms, len(examples), examples.groups)


def unscaled_places(features: dict[str, Any]) -> list[int]:
    return [place for place, name in enumerate(number_names(features)) if name not in features["scaling"]]


def counts_as_arrays(counts: Counts) -> dict[str, Array]:
    return {"hashes": np.array([*counts], np.uint64), "counts": np.array([*counts.values()], np.int64)}


def counts_in(message: Message) -> Counts:
    if "hashes" not in message.arrays:
        return {}
    keys = message.array("hashes", np.uint64, None)
    return dict(zip(keys.tolist(), message.array("counts", np.int64, len(keys)).tolist(), strict=True))


def as_vector(answer: Message, question: Message) -> Indices:
    """Return an answer as the integers of a secure sum. Its counts go into a sketch of the question's capacity."""
    if not 0 <= (capacity := question.get("capacity", int)) <= MOST_KEYS:
        raise BadMessage("the question's capacity is out of range")
    counted = [sketch.encode(counts_in(answer), capacity)] if capacity else []
    return np.concatenate([fixed_point.encode_wide(answer.arrays["sums"]), *counted])
