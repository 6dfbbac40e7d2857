"""What a model of nodes remembers of its labels: their scale, or the positive class and the classes' weights."""

from typing import Any

import numpy as np

from paceline.data.graph.store import Graph
from paceline.errors import InputError
from paceline.metrics.objectives import Regression
from paceline.models.graph.node_task import check_known_labels, label_task
from paceline.models.graph.settings import GraphSettings
from paceline.trainer.job_type import Features, Notify

_LISTED_CLASSES = 10


def label_features(
    settings: GraphSettings, graph: Graph, trained: int, features: Features, is_new: bool, notify: Notify
) -> Features:
    """Return the features with those added. The first `trained` of the training nodes are learned from."""
    check_known_labels(graph, features)
    task, classes = label_task(features), features["classes"]
    if task != "multiclass":
        values = graph.array("label_values")[graph.labels[graph.nodes_in("train")[:trained]]]
        if task == "regression":
            scale = Regression.fit(values)
            notify(
                f"Regression: labels from {values.min():.4g} to {values.max():.4g}, with the mean {scale.centre:.4g}"
            )
            return {"label_scale": [scale.centre, scale.spread]} | features
        if not classes:
            raise InputError(f"No label in {settings.data[0]} names a class. Write each as a|b.")
        notify(
            f"Multi-label: {len(classes):,} classes, of which a node has {values.sum() / len(values):.2f} on average"
        )
        return features
    if is_new and len(classes) < 2:
        raise InputError(f"Every label in {settings.data[0]} is {classes[0]!r}. It takes two classes to learn.")
    counts = np.zeros(len(classes), np.int64)
    counts[[classes.index(name) for name in graph.about["classes"]]] = class_counts(graph, trained)
    if _are_unalike(class_counts(graph, trained), class_counts(graph, graph.count)):
        notify(
            "Warning: --holdout keeps the last nodes, and their classes are unlike those of the rest. If the table is "
            "sorted by its label, shuffle its rows or add a split column."
        )
    features = {"positive": _positive(classes, counts)} | features
    weights = _class_weights(settings.class_weights, counts, classes)
    listed = [
        f"{name:.30} ({counts[number]:,}" + (f", weight {weights[number]:.3g})" if weights else ")")
        for number, name in enumerate(classes[:_LISTED_CLASSES])
    ]
    scored = f"; probabilities are of {classes[features['positive']]}" if len(classes) == 2 else ""
    notify(f"Classes in training: {', '.join(listed)}{', ...' * (len(classes) > len(listed))}{scored}")
    return features | {"class_weights": weights}


def _are_unalike(trained: Any, every: Any) -> bool:
    """Whether the held-out nodes' classes differ by far more than chance would make them."""
    held = every - trained
    if not held.any():
        return False
    distance = np.abs(held / held.sum() - trained / trained.sum()).sum() / 2
    return bool(distance > 0.2 + (len(held) / held.sum()) ** 0.5)


def _positive(classes: list[str], counts: Any) -> int:
    """Of two classes, the one whose probability is written: the larger number, yes or true, or else the rarer."""
    is_ordered = classes[-1].lower() in ("yes", "true") or classes[-1].replace(".", "").lstrip("+-").isdecimal()
    return int(is_ordered or counts[-1] <= counts[0])


def class_counts(graph: Graph, trained: int) -> Any:
    return np.bincount(graph.labels[graph.nodes_in("train")[:trained]], minlength=len(graph.about["classes"]))


def _class_weights(given: str | tuple[float, ...], counts: Any, classes: list[str]) -> list[float] | None:
    """The training nodes weigh 1 on average, so that the learning rate keeps its meaning."""
    if given == "none":
        return None
    weights = 1 / np.maximum(counts, 1) if given == "balanced" else np.array(given)
    if len(weights) != len(classes):
        raise InputError(
            f"--class-weights has {len(weights)} values for {len(classes)} classes. Give one for each, in this "
            f"order: {', '.join(classes[:20])}."
        )
    return list(map(float, weights * counts.sum() / (weights @ counts)))
