"""Scoring the nodes and links of a graph, which need not be the one that was trained on."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.config.sources import read_values
from paceline.data.graph.edges import EdgeTable
from paceline.data.graph.importing import open_graph
from paceline.data.graph.in_memory import written
from paceline.data.graph.store import SPLITS, Graph
from paceline.data.memory_tables import table_names
from paceline.errors import InputError, warn_of_data
from paceline.metrics import evaluation
from paceline.models.graph import nearest
from paceline.models.graph.features import Features
from paceline.models.graph.inference import Inference
from paceline.models.graph.learner import task_on
from paceline.models.graph.link_task import link_figures
from paceline.models.graph.model import GraphModel
from paceline.models.graph.node_task import predictions
from paceline.models.graph.pairs import pair_scores
from paceline.models.graph.sample import TABLE
from paceline.models.graph.settings import GraphSettings
from paceline.serving.lookup import Lookup
from paceline.serving.scorer import Data, Scorer, paths_of
from paceline.serving.stored import StoredModel
from paceline.temporary import scratch_folder
from paceline.trainer.health import check_finite


class GraphScorer(Scorer):
    predicts_nodes = True

    def __init__(self, stored: StoredModel) -> None:
        super().__init__(stored)
        self._settings = self.settings.as_type(GraphSettings)
        self.model, self._has_code = GraphModel(self._settings, self.features), not self._settings.has_own_layers
        self._tables = {name: stored.table(name, each.dim) for name, each in self.model.spec.tables.items()}
        self._lookups = {name: Lookup(self._tables[name], each) for name, each in self.model.spec.tables.items()}
        self.of_links = self.model.decoder.own_values(self._tensors) if self.model.decoder else {}

    def use_job(self, job: object) -> None:
        if not self._settings.has_own_layers:
            super().use_job(job)
        if not isinstance(job, str | os.PathLike):
            raise InputError("The job of a graph model is the path of its MODEL.py. Give that.")
        self.model.code, self._has_code = os.fspath(job), True

    def predict_batches(self, data: Data, bad_rows: str) -> Iterator[Array]:
        if self.model.is_link:
            raise InputError("A model of links has no label for a node. Use predict_pairs, or predict_nodes.")
        yield self.predict_nodes(data, embeddings=False)["prediction"]

    def predict_nodes(self, data: Data, embeddings: bool) -> dict[str, Array]:
        with self.opened(data) as graph:
            outputs, hidden = self.outputs(graph)
            found = nearest.named(graph, np.arange(graph.count), "node", "type")
        found |= {} if self.model.is_link else predictions(self.features, outputs)
        return found | ({"embedding": hidden} if embeddings or self.model.is_link else {})

    def pair_batches(self, data: Data, pairs: Data, bad_rows: str) -> Iterator[Array]:
        if not self.model.is_link:
            raise InputError("This model predicts the labels of nodes. To score pairs, train with --task link.")
        skip_bad = read_values({"bad_rows": bad_rows})["bad_rows"] == "skip"
        with self.opened(data) as graph, table_names() as tables:
            types, embeddings = graph.about.get("node_types", []), self.outputs(graph)[1]
            for path in map(Path, paths_of(pairs, tables)):
                table = EdgeTable([path], tables.folder, self._settings, types)
                yield from pair_scores(table, graph, self.model, self.of_links, embeddings, skip_bad)

    def nearest_nodes(self, data: Data, top: int) -> dict[str, Array]:
        if isinstance(top, bool) or not isinstance(top, int | np.integer) or top < 1:
            raise InputError(f"top is {top!r}, but must be a whole number of at least 1.")
        with self.opened(data) as graph:
            return nearest.nearest_nodes(graph, self.model, self.of_links, self.outputs(graph)[1], int(top))

    def evaluate(self, data: Data, bad_rows: str, negative_rate: float) -> dict[str, Any]:
        return self.evaluate_split(data, None)

    def evaluate_split(self, data: Data, split: str | None) -> dict[str, Any]:
        is_link = self.model.is_link  # Its training links carry messages, and so would give themselves away.
        if split not in (None, *(splits := SPLITS[1:] if is_link else (*SPLITS, "all"))):
            raise InputError(f"The split is {split!r}, but must be {', '.join(splits[:-1])} or {splits[-1]}.")
        with self.opened(data, predicting=False) as graph:
            task = task_on(graph, self.model)
            if is_link and split is None and not (task.count("test") or task.count("valid")):
                raise _no_held_out_link(graph, "held-out link")
            split = split or ("test" if task.count("test") else "valid" if is_link else "all")
            if not task.count(split):
                where, source = "" if split == "all" else f" in the split {split}", graph.about["source"]
                if is_link:
                    raise _no_held_out_link(graph, f"link{where}")
                raise InputError(f"{source} has no labelled node{where}. Label some, or use predict.")
            rows = np.arange(task.count(split))
            scores = task.scores(self._tensors, lambda nodes: self._exact(graph, nodes)[0], split, rows)
        figures = evaluation.evaluate([scores]) | (link_figures([scores.outputs]) if scores.outputs else {})
        return figures | {"split": split}

    def arrays(self) -> dict[str, Array]:
        arrays = super().arrays()
        for name, table in self._tables.items():
            arrays |= {f"{name}.ids": table.copy("ids"), f"{name}.rows": table.copy("rows")}
        return arrays

    @contextmanager
    def opened(self, data: Any, predicting: bool = True) -> Iterator[Graph]:
        if not self._has_code:  # A stored model never chooses code to run.
            raise InputError(f"This model has layers of your own. Give --job {Path(self._settings.model).name}.")
        with scratch_folder() as spool:
            paths = paths_of(written(data, spool).get("data", data))
            graph = open_graph(paths, spool, self._settings, warn_of_data, self.features, predicting=predicting)
            yield self.model.arranged(graph)

    def inference(self) -> Inference:
        return self.model.inference(self._tensors, lambda ids: self._lookups[TABLE].read(ids))

    def outputs(self, graph: Graph, features: Features | None = None) -> tuple[Floats, Floats]:
        """Return every node's outputs, and its embedding."""
        return self.with_embeddings(self._exact(graph, np.arange(graph.count), features))

    def with_embeddings(self, found: tuple[Floats, Floats]) -> tuple[Floats, Floats]:
        """A model of links embeds a node by its last layer, and one of labels by the layer before."""
        return found if self.model.decoder is None else (found[0], self.model.decoder.embeddings(found[0]))

    def _exact(self, graph: Graph, nodes: Indices, features: Features | None = None) -> tuple[Floats, Floats]:
        found = self.inference().exact(graph, features or Features.whole(graph, self.model.form), nodes)
        check_finite(found[0], self.step)
        return found


def _no_held_out_link(graph: Graph, what: str) -> InputError:
    remedy = "Mark some in the edges' split column."
    if not graph.about["marks_links"]:
        remedy = "Mark links that the model has not seen in a column named split, or train with a larger --link-split."
    return InputError(f"{graph.about['source']} has no {what}. {remedy}")
