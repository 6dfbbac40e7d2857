"""The graph job's automatic settings. They were chosen on the validation splits of several graphs."""

import math
from typing import Any

import numpy as np

from paceline.data.graph.store import Graph
from paceline.models.graph.label_features import class_counts
from paceline.models.graph.node_task import label_task
from paceline.models.graph.settings import FIGURES, GraphSettings
from paceline.trainer.job_type import Features

_RATES = {"adagrad": 5.0, "sgd": 20.0}  # times Adam's
_FEW_LABELS, _MANY_LABELS, _LARGE_BATCH_LABELS = 2000, 50_000, 150_000
_RARE = 0.1  # Beside the commonest class, all others are so few that accuracy says little.
_EXACT_VALIDATION_EDGES = 2_000_000
_MANY_FEATURELESS, _EMBEDDING_DIM = 0.2, 128
_FEW_LINKS = 20_000
# The batch and the epochs for fewer than so many links.
_LINK_LENGTHS = {2000: (128, 30), _FEW_LINKS: (256, 20), 100_000: (512, 8), 1_000_000: (1024, 5), math.inf: (2048, 2)}


def defaults_for(
    settings: GraphSettings, graph: Graph, trained: int, rows: int, stored: Features | None
) -> dict[str, Any]:
    """`rows` are kept of the first `trained` training rows. `stored` are the features of a model to go on with."""
    width = settings.embedding_dim if stored else settings.embedding_dim or _EMBEDDING_DIM * _lacks_features(graph)
    if settings.task == "link":
        found = _for_links(settings, graph, rows, bool(width))
    else:
        found = _for_nodes(graph, rows)
        task = label_task(stored or graph.about)
        found["best_by"] = FIGURES[task][0]
        if task == "multilabel":  # Its loss is a mean over the classes, so each one's gradient is that much smaller.
            found["weight_decay"] /= max(1, len((stored or graph.about)["classes"]))
        if task == "multiclass":
            counts = class_counts(graph, trained)
            if 1 - counts.max() / counts.sum() <= _RARE or settings.class_weights != "none":
                found["best_by"] = "auc"
    # Where nodes have features, an embedding would let a labelled one be learned by heart.
    is_asked_for = settings.embedding_dim and not _lacks_features(graph)
    return found | {
        "lr": found["lr"] * _RATES.get(settings.optimizer, 1.0),
        "embedding_dim": width,
        "embed": "all" if settings.task == "link" or is_asked_for else "featureless",
        "validation": "sampled" if len(graph.neighbours) > _EXACT_VALIDATION_EDGES else "exact",
    }


def _lacks_features(graph: Graph) -> bool:
    """Whether many of the nodes, or of those of one type, have no features."""
    if graph.featureless is None:
        return False
    types = np.zeros(graph.count, np.int16) if graph.types is None else graph.types
    return bool((np.bincount(types, graph.featureless) > _MANY_FEATURELESS * np.bincount(types)).any())


def _for_nodes(graph: Graph, rows: int) -> dict[str, Any]:
    """Few labels need many passes and much regularisation, most of all of what lets a node be learned by heart."""
    found: dict[str, Any]
    if rows < _FEW_LABELS:
        found = {"hidden": (64,), "batch": 64, "epochs": 30, "lr": 0.007, "dropout": 0.5, "weight_decay": 5e-3}
    elif rows < _MANY_LABELS:
        found = {"hidden": (128,), "batch": 512, "epochs": 10, "lr": 0.01, "dropout": 0.5, "weight_decay": 1e-5}
    else:
        batch = 1024 if rows < _LARGE_BATCH_LABELS else 2048
        found = {"hidden": (128,), "batch": batch, "epochs": 5, "lr": 0.003, "dropout": 0.2, "weight_decay": 0.0}
    return found | {
        "input_dropout": 0.5 if graph.about["sparse"] and rows < _MANY_LABELS else 0.0,
        "self_decay": 10.0 if rows < _FEW_LABELS else 1.0,
    }


def _for_links(settings: GraphSettings, graph: Graph, rows: int, has_embeddings: bool) -> dict[str, Any]:
    """One hop tells most about a link, and a second costs several times as much."""
    batch, epochs = next(each for most, each in _LINK_LENGTHS.items() if rows < most)
    is_memorable = graph.about["sparse"] and rows < _FEW_LINKS
    found = {"fanouts": (25,), "hidden": (128,), "batch": batch, "epochs": epochs, "lr": 0.005, "dropout": 0.0}
    found |= {"input_dropout": 0.7 if is_memorable else 0.0, "temperature": 0.1, "best_by": FIGURES["link"][0]}
    if has_embeddings:  # They learn from nothing, and so take longer.
        found |= {"fanouts": (50,), "epochs": epochs * 3 // 2, "lr": 0.003, "input_dropout": 0.3, "temperature": 0.07}
    if has_embeddings and settings.aggregator == "mean":  # GraphSAGE's own term learns a node's links by heart.
        found["model"] = "gcn"
    return found | ({"fanouts": settings.fanouts} if settings.has_own_layers else {})
