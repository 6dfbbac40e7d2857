"""What a graph holds, in the lines that are printed at the start."""

import numpy as np

from paceline.data.graph.arranging import shown
from paceline.data.graph.array_files import piece_of, spans_of
from paceline.data.graph.store import SPLITS, Graph

_LISTED = 12


def describe(graph: Graph) -> list[str]:
    about, edges = graph.about, len(graph.neighbours)
    notes = [f"{about['edges']:,} as listed"] * (edges != about["edges"]) + ["weighted"] * (graph.weights is not None)
    noted = f" ({', '.join(notes)})" if notes else ""
    features = f"{graph.width:,} {'sparse' if about['sparse'] else 'dense'} feature{'s' * (graph.width != 1)}"
    if (featureless := about.get("featureless", 0)) == graph.count:
        features = "no features"
    elif featureless:
        features += f", which {featureless:,} nodes lack"
    if "predicted" in about:
        labels, sizes = "", [f"{len(graph.links_in(split)):,} {split}" for split in SPLITS]
    else:
        is_regression = about.get("labels", {}).get("task") == "regression"
        labels = ", numbers as labels" if is_regression else f", {len(about['classes']):,} classes"
        sizes = [f"{len(graph.nodes_in(split)):,} {split}" for split in SPLITS]
    return [
        f"Graph: {graph.count:,} nodes, {edges:,} edges{noted}, "
        f"mean degree {edges / graph.count:.1f}; {features}{labels}",
        *_types(graph),
        *_columns(graph),
        f"{'Links' if 'predicted' in about else 'Splits'}: {', '.join(sizes)}",
        f"Found: {about['dangling']:,} dangling edges, {about['duplicates']:,} duplicate edges, "
        f"{_isolated(graph.listed):,} isolated nodes",
    ]


def _isolated(graph: Graph) -> int:
    reached = np.diff(graph.offsets) > 0
    for span in spans_of(len(graph.neighbours)):
        reached[piece_of(graph.folder / "neighbours.npy", span)] = True
    return graph.count - int(reached.sum())


def _types(graph: Graph) -> list[str]:
    if graph.types is None:
        return []
    names, predicted = graph.about["node_types"], graph.about.get("predicted", ())
    counts = np.bincount(graph.types, minlength=len(names)).tolist()
    relations = [shown(each) + " (predicted)" * (at in predicted) for at, each in enumerate(graph.about["relations"])]
    types = [f"{name} ({count:,})" for name, count in zip(names, counts, strict=True)]
    return [f"Types of node: {_some(types)}", f"Relations: {_some(relations)}"]


def _columns(graph: Graph) -> list[str]:
    from paceline.data.reading import summary

    encoding = graph.about.get("encoding", {})
    lines = summary(encoding["table"]["reading"])[1:] if encoding.get("table") else []
    if encoding.get("file"):
        lines.append(f"Large features in the file, which are scaled: {_some([*map(str, encoding['file']['columns'])])}")
    return lines


def _some(texts: list[str]) -> str:
    return ", ".join(texts[:_LISTED]) + f" and {len(texts) - _LISTED:,} more" * (len(texts) > _LISTED)
