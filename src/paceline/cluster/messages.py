"""Encoding and decoding of schedules, scores and slice reports, for the coordinator and its workers."""

from collections.abc import Iterator

import numpy as np

from paceline.metrics.registry import objective_from
from paceline.metrics.scores import Scores, pooled
from paceline.ps.ledger import Slice
from paceline.trainer.slicing import Schedule
from paceline.trainer.worker import SliceReport
from paceline.transport.message import Message

_OUTPUT = "output/"


def read_schedule(order: Message) -> Schedule:
    first_steps, shares = tuple(order.get("first_steps", list)), tuple(map(tuple, order.get("shares", list)))
    return Schedule(first_steps, shares, order.get("grain", int), order.get("spare", int), order.fields["until"])


def scores_message(scores: Scores) -> Message:
    arrays = {name: array for name, array in vars(scores).items() if isinstance(array, np.ndarray)}
    arrays |= {_OUTPUT + name: array for name, array in (scores.outputs or {}).items()}
    fields = {"objective": scores.objective.described(), "skipped": scores.skipped, "totals": scores.totals}
    return Message("scores", fields, arrays)


def read_scores(message: Message) -> Scores:
    objective = objective_from(message.get("objective", dict))
    logits = message.array("logits", np.float32, *[None] * objective.output_axes)
    labels = message.array("labels", np.float32, len(logits), *[None] * (objective.label_axes - 1))
    weights = message.array("weights", np.float32, len(logits)) if "weights" in message.arrays else None
    groups = message.array("groups", np.uint64, len(logits)) if "groups" in message.arrays else None
    outputs = {name.removeprefix(_OUTPUT): each for name, each in message.arrays.items() if name.startswith(_OUTPUT)}
    skipped, totals = message.get("skipped", int), message.fields.get("totals")
    return Scores(objective, logits, labels, skipped, weights, totals, groups, outputs=outputs or None)


def reports_message(reports: list[SliceReport]) -> Message:
    scores = scores_message(pooled(report.scores for report in reports))
    slices = [
        (
            [*vars(each.piece).values()],
            each.scores.count(),
            each.scores.totals and [each.scores.totals, each.scores.logged, each.scores.skipped],
            each.loss,
            each.costs,
            each.inputs,
            each.steps,
            each.claimed,
        )
        for each in reports
    ]
    return Message("reports", {**scores.fields, "slices": slices}, scores.arrays)


def read_reports(worker: int, message: Message) -> Iterator[SliceReport]:
    scores, first = read_scores(message), 0
    for identity, rows, totals, *rest in message.get("slices", list):
        piece = Slice(*identity)
        own = Scores.of_totals(*totals) if totals else scores.rows(slice(first, first + rows), len(piece) - rows)
        yield SliceReport(worker, piece, own, *rest)
        first += rows
