"""Scoring the nodes of a graph, which need not be the one that was trained on."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph.importing import open_graph
from paceline.data.graph.store import SPLITS, Graph
from paceline.errors import InputError, warn_of_data
from paceline.metrics import evaluation
from paceline.metrics.objectives import MULTICLASS
from paceline.models.graph.features import Features
from paceline.models.graph.inference import infer
from paceline.models.graph.model import GraphModel, check_same_features
from paceline.models.graph.settings import GraphSettings
from paceline.serving.scorer import Data, Scorer, paths_of
from paceline.serving.stored import StoredModel
from paceline.temporary import scratch_folder
from paceline.trainer.health import check_finite


class GraphScorer(Scorer):
    predicts_nodes = True

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self._settings = self.settings.as_type(GraphSettings)
        self._model = GraphModel(self._settings, self.features)

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        yield self.predict_nodes(data, embeddings=False)["prediction"]

    def predict_nodes(self, data: Data, embeddings: bool) -> dict[str, Array]:
        with self._opened(data, need_labels=False) as graph:
            logits, hidden = self._infer(graph, np.arange(graph.count))
            nodes = np.array(graph.ids, object)
        classes, chances = self._model.classes, MULTICLASS.predictions(logits)
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in classes)
        found = {"node": nodes, "prediction": np.array(classes, np.int64 if whole else str)[chances.argmax(axis=1)]}
        found["probability"] = chances[:, self.features["positive"]] if len(classes) == 2 else chances.max(axis=1)
        return found | ({"embedding": hidden} if embeddings else {})

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        return self.evaluate_split(data, None)

    def evaluate_split(self, data: Data, split: str | None) -> dict[str, Any]:
        if split not in (None, "all", *SPLITS):
            raise InputError(f"The split is {split!r}, but must be {', '.join(SPLITS)} or all.")
        with self._opened(data, need_labels=True) as graph:
            split = split or ("test" if len(graph.nodes_in("test")) else "all")
            nodes = np.flatnonzero(graph.labels >= 0) if split == "all" else graph.nodes_in(split)
            if not len(nodes):
                where = "" if split == "all" else f" in the split {split}"
                raise InputError(f"{paths_of(data)[0]} has no labelled node{where}. Label some, or use predict.")
            scores = self._model.scores(self._infer(graph, nodes)[0], self._model.labels_of(graph)[nodes])
            return evaluation.evaluate([scores]) | {"split": split}

    @contextmanager
    def _opened(self, data: Data, need_labels: bool) -> Iterator[Graph]:
        with scratch_folder() as spool:
            graph = open_graph(paths_of(data), spool, self._settings, warn_of_data, self.features["feature_names"])
            check_same_features(graph, self.features, need_labels)
            yield self._model.arranged(graph)

    def _infer(self, graph: Graph, nodes: Indices) -> tuple[Floats, Floats]:
        found = infer(
            graph, Features.whole(graph, self._model.form), self._model.network(self._tensors, training=False), nodes
        )
        check_finite(found[0], self.step)
        return found
