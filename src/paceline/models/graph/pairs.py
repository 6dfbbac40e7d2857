"""Scoring pairs of nodes that a user names."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from paceline.arrays import Floats
from paceline.data.graph.arranging import shown
from paceline.data.graph.edges import EdgeTable
from paceline.data.graph.store import Graph
from paceline.errors import InputError
from paceline.models.graph.model import GraphModel

_PAIRS_AT_ONCE = 8192  # Their embeddings stay in the cache.


def pair_scores(
    table: EdgeTable, graph: Graph, model: GraphModel, values: Mapping[str, Floats], embeddings: Floats, skip_bad: bool
) -> Iterator[Floats]:
    """Yield the rows' scores in order. With `skip_bad`, a pair that cannot be scored gets NaN."""
    assert model.decoder is not None
    remedy = "Mend the row, or pass --bad-rows skip to give such rows nan."
    for rows in table.table.pieces(table.keys):
        is_named = graph.types is not None and table.kind is not None
        names, codes = table.names(rows) if is_named else ([None], np.zeros(len(rows.lines), np.int64))
        likely = [[likely_type(model, name, end) for name in names] for end in (0, 1)]
        ends = np.stack(
            [table.nodes(rows, end, graph.index, (likely[end] * all(likely[end]), codes)) for end in (0, 1)]
        )
        is_good, relations = (ends >= 0).all(axis=0), np.zeros(len(rows.lines), np.int64)
        if not (skip_bad or is_good.all()):
            key = table.ends[int(ends[0, is_good.argmin()] >= 0)]
            rows.refuse(ends.min(axis=0) < 0, key, f"{{}} is no node of the graph. {remedy}")
        if graph.types is not None:
            kinds, which = np.unique(np.vstack([graph.types[ends], codes]), return_inverse=True, axis=1)
            for number, (source, target, name) in enumerate(kinds.T.tolist()):
                own = is_good & (which.reshape(-1) == number)
                try:
                    relations[own], is_reversed = relation_for(model, source, target, names[name])
                except InputError as error:
                    rows.refuse(own & (not skip_bad), table.ends[0], str(error))
                    is_good &= ~own
                else:
                    ends[:, own] = ends[::-1, own] if is_reversed else ends[:, own]
        scores = np.empty(len(relations), np.float32)
        for first in range(0, len(scores), _PAIRS_AT_ONCE):
            span = slice(first, first + _PAIRS_AT_ONCE)
            sources, targets = embeddings[ends[:, span]]
            scores[span] = model.decoder.scores(values, sources, targets, relations[span])
        yield np.where(is_good, scores, np.float32("nan"))


def likely_type(model: GraphModel, name: Any, end: int) -> str:
    """Return the type at one end of the predicted relations of this name, or of all, if they agree on it."""
    relations = model.features.get("relations")
    predicted = [relations[number] for number in model.features["predicted"]] if relations else []
    types = {each[2 * end] for each in predicted if name in (None, each[1], shown(each))}
    return str(types.pop()) if len(types) == 1 else ""


def relation_for(model: GraphModel, source: int, target: int, name: Any) -> tuple[int, bool]:
    """Return the predicted relation of a pair of these types, and whether the pair names its target first."""
    types = model.features["node_types"]
    predicted = [model.features["relations"][number] for number in model.features["predicted"]]
    for is_reversed, ends in enumerate([(source, target), (target, source)][: 1 + model.settings.both_ways]):
        found = [
            number
            for number, each in enumerate(predicted)
            if each[::2] == [types[end] for end in ends] and name in (None, each[1], shown(each))
        ]
        if len(found) > 1:
            raise InputError(f"the pair may be {' or '.join(predicted[each][1] for each in found)}. Give its type.")
        if found:
            return found[0], bool(is_reversed)
    asked = shown([types[source], name or "any", types[target]])
    raise InputError(f"the pair is {asked}, but the model predicts only {', '.join(map(shown, predicted[:20]))}.")
