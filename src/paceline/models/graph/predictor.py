"""Answering requests with a graph model. Every known node is computed once, as the model is loaded."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats
from paceline.errors import InputError
from paceline.models.graph import new_nodes
from paceline.models.graph.features import Features
from paceline.models.graph.new_nodes import NewNode
from paceline.models.graph.node_task import predictions
from paceline.models.graph.pairs import likely_type, relation_for
from paceline.models.graph.requests import NodeReader
from paceline.models.graph.scorer import GraphScorer
from paceline.serving.mapped import Overwritten
from paceline.serving.predictor import PredictRequest, attempt, checked_work
from paceline.serving.stored import StoredModel
from paceline.serving.work import Cost

_OF_PAIR = {"source", "target", "type", "source_type", "target_type"}
_COST = Cost(request=3e-5, text_row=1e-4, record=1e-4)


class GraphPredictor:
    cost = _COST

    def __init__(self, stored: StoredModel) -> None:
        self._scorer = scorer = GraphScorer(stored)
        if not (data := stored.given.get("graph") or stored.settings.stored().get("data")):
            raise InputError("An export holds the model, and not its graph. Name that with --graph DATA.")
        if "job" in stored.given:
            scorer.use_job(stored.given["job"])
        with scorer.opened(data) as graph:  # Its files stay mapped once the folder has gone.
            self._graph, self._features = graph, Features.whole(graph, scorer.model.form)
            self._outputs, self._embeddings = scorer.outputs(graph, self._features)
            self._reader, self._inference = NodeReader(graph, scorer.model), scorer.inference()
            first = {
                "node": graph.ids[0],
                "type": None if graph.types is None else graph.about["node_types"][graph.types[0]],
            }
        width = scorer.features.get("encoding", {}).get("file_width")
        for record in (first, first | {"neighbours": [], "features": [0] * width if width else None}):
            attempt(self._answer, record)  # So that no request waits for the compiler.

    def answer(self, requests: Sequence[PredictRequest]) -> list[Array | Exception]:
        return [
            attempt(lambda each: np.concatenate([np.empty(0, object), *self.pieces(each)]), each) for each in requests
        ]

    def pieces(self, request: PredictRequest) -> Iterator[Array]:
        if isinstance(records := request.content(), bytes):
            raise InputError(
                'A graph model takes JSON records, such as {"node": "a"} or {"source": "a", "target": "b"}.'
            )
        checked_work(request, self.cost)
        for number, record in enumerate(records, 1):
            answers = np.empty(1, object)
            try:
                answers[0] = self._answer(record)
            except Overwritten:
                raise
            except InputError as error:
                if not request.skip_bad:
                    raise InputError(f"row {number}: " + re.sub(r"^row 1[:,] ", "", str(error))) from None
            yield answers

    def _answer(self, record: Any) -> Any:
        if not isinstance(record, dict):
            raise InputError('a record must be an object, such as {"node": "a"}.')
        if record.keys() & {"source", "target"}:
            return self._of_pair(record)
        model, (outputs, embedding) = self._scorer.model, self._computed(self._reader.node(record))
        found = {} if model.is_link else predictions(model.features, outputs)
        found |= {"embedding": embedding} if model.is_link or record.get("embedding") else {}
        return {name: each.tolist()[0] for name, each in found.items()}

    def _of_pair(self, record: dict[str, Any]) -> float:
        model = self._scorer.model
        if model.decoder is None:
            raise InputError("this model predicts the labels of nodes. To score pairs, train with --task link.")
        if record.keys() - _OF_PAIR or not {"source", "target"} <= record.keys():
            raise InputError("a pair has a source and a target, and perhaps a type, a source_type and a target_type.")
        nodes = [
            self._reader.node(record[key], record.get(f"{key}_type"), likely_type(model, record.get("type"), end))
            for end, key in enumerate(("source", "target"))
        ]
        relation, is_reversed = 0, False
        if self._graph.types is not None:
            source, target = map(self._reader.type_of, nodes)
            relation, is_reversed = relation_for(model, source, target, record.get("type"))
        sources, targets = (self._computed(each)[1] for each in nodes[:: -1 if is_reversed else 1])
        return float(model.decoder.scores(self._scorer.of_links, sources, targets, relation)[0])

    def _computed(self, node: int | NewNode) -> tuple[Floats, Floats]:
        """Return one row of outputs, and one of an embedding."""
        if not isinstance(node, NewNode):
            return self._outputs[node : node + 1], self._embeddings[node : node + 1]
        found = new_nodes.outputs_of(node, self._graph, self._features, self._scorer.model, self._inference)
        if not np.isfinite(found[0]).all():
            raise InputError("its features are too large to score. Scale them as in training.")
        return self._scorer.with_embeddings(found)
