"""The messages between the coordinator and its workers."""

import numpy as np

from paceline.ps.ledger import Slice
from paceline.training.metrics import Scores
from paceline.training.shares import Schedule
from paceline.training.worker import Report
from paceline.wire.message import Message


def train_order(generation: int, first: int, stop: int, schedule: Schedule) -> Message:
    return Message("train", {"generation": generation, "first": first, "stop": stop} | vars(schedule))


def read_train_order(order: Message) -> tuple[int, int, Schedule]:
    shares = tuple(map(tuple, order.get("shares", list)))
    schedule = Schedule(tuple(order.get("first_steps", list)), shares, order.get("grain", int))
    return order.get("first", int), order.get("stop", int), schedule


def scores_message(scores: Scores) -> Message:
    return Message("scores", {"skipped": scores.skipped}, {"both": np.stack([scores.logits, scores.labels])})


def read_scores(message: Message) -> Scores:
    logits, labels = message.array("both", np.float32, 2, None)
    return Scores(logits, labels, message.get("skipped", int))


def report_message(report: Report) -> Message:
    scores = scores_message(report.scores)
    fields = {**scores.fields, **vars(report.piece), "loss": report.loss, "costs": report.costs}
    return Message("report", fields, scores.arrays)


def read_report(worker: int, message: Message) -> Report:
    loss, costs = message.get("loss", float), message.get("costs", dict)
    return Report(worker, Slice.named_in(message), read_scores(message), loss, costs)
