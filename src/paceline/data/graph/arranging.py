"""From the edges as they are listed to those that a model sees, and to the links that it predicts.

That means adding the reverse edges, numbering types and relations as the model does, and holding out links.
"""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from paceline.arrays import Array, Ids
from paceline.data.graph.array_files import ArrayFile
from paceline.data.graph.options import GraphOptions
from paceline.data.graph.sorting import edge_records, fields_of, sorted_edges, stored_edges, write_edges, write_offsets
from paceline.data.graph.store import ABOUT, ARRANGED, SPLITS, Graph
from paceline.errors import InputError
from paceline.kernels.jit import compiled
from paceline.kernels.keyed import unit

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 20_000

Relation = list[str]  # a type of source, a type of edge and a type of target


def arrange(graph: Graph, settings: GraphOptions, model: dict[str, Any] | None, hold_out: bool) -> None:
    """Write the graph's `arranged` folder, if it needs one. `model` is a trained one's features.

    Without `hold_out`, only the links that the files themselves mark as valid or test are held out.
    """
    is_link, both_ways = settings.task == "link", settings.both_ways
    if not (is_link or both_ways or graph.types is not None):
        return
    (folder := graph.folder / ARRANGED).mkdir()
    about: dict[str, Any] = {}
    if graph.types is not None:
        about = _numbering(graph, both_ways, model)
        numbers = [*map(about["node_types"].index, graph.about["node_types"])]
        np.save(folder / "types.npy", np.array(numbers, np.int16)[graph.types])
    if is_link:
        about["predicted"] = model["predicted"] if model else _predicted(graph, about.get("relations"), settings)
        about["link_split"] = model["link_split"] if model else _shares(graph, settings)
        about["marks_links"] = graph.array("edge_splits") is not None
        if getattr(settings, "holdout", 0) not in (0, about["link_split"][0]):
            raise InputError("A model keeps the held-out links that it began with. Leave --holdout out.")
    shares = about["link_split"] if is_link and hold_out else (0.0, 0.0)
    edges = sorted_edges(_mirrored(graph, about, both_ways, shares), folder)
    if is_link:
        links = [ArrayFile(folder / f"links-{split}.npy", np.int32, 3) for split in SPLITS]
        edges = (_without_held_out(each, links, about, both_ways) for each in edges)
    write_offsets(write_edges(edges, folder), graph.count, folder)
    (folder / ABOUT).write_text(json.dumps(about))


def shown(relation: Relation) -> str:
    return ":".join(relation)


def _numbering(graph: Graph, both_ways: bool, model: dict[str, Any] | None) -> dict[str, Any]:
    """Types and relations are in order of name, so that the order of the files' rows does not matter."""
    types, listed = graph.about["node_types"], graph.about["relations"]
    relations = sorted(map(list, {*map(tuple, listed), *(tuple(each[::-1]) for each in listed if both_ways)}))
    if model is None:
        return {"node_types": sorted(types), "relations": relations}
    unknown = [f"type of node {name!r}" for name in types if name not in model["node_types"]]
    unknown += [f"relation {shown(each)}" for each in listed if each not in model["relations"]]
    if unknown:
        raise InputError(
            f"{graph.about['source']} has the {unknown[0]}, but the model knows only "
            f"{', '.join(map(shown, model['relations'][:20]))}. Leave it out, or train from scratch."
        )
    return {name: model[name] for name in ("node_types", "relations")}


def _predicted(graph: Graph, relations: list[Relation] | None, settings: GraphOptions) -> list[int]:
    """Of two relations that are each other's reverse, the one that is listed first stands for both."""
    if relations is None:
        return [0]
    listed, wanted = graph.about["relations"], settings.link_types
    for name in (name for name in wanted if not any(name in (each[1], shown(each)) for each in listed)):
        raise InputError(
            f"--link-types names {name!r}, but the graph's relations are {', '.join(map(shown, listed[:20]))}."
        )
    chosen = [each for each in listed if not wanted or each[1] in wanted or shown(each) in wanted]
    kept = [each for at, each in enumerate(chosen) if not (settings.both_ways and each[::-1] in chosen[:at])]
    return sorted(map(relations.index, kept))


def _shares(graph: Graph, settings: GraphOptions) -> list[float]:
    holdout = getattr(settings, "holdout", 0.0)  # It is a setting of training, and not of reading.
    if graph.array("edge_splits") is not None:
        if settings.link_split or holdout:
            raise InputError("The edges' own splits choose the held-out links. Leave --link-split and --holdout out.")
        return [0.0, 0.0]
    usual = min(_HELD_OUT_SHARE, _MOST_HELD_OUT / max(1, graph.about["edges"]))
    return [*settings.link_split] or [holdout or usual, usual]


def _mirrored(graph: Graph, about: dict[str, Any], both_ways: bool, shares: tuple[float, ...]) -> Iterator[Array]:
    """Yield the listed edges and their reverses. One-way links get these only to find the held-out pairs."""
    is_link, relations = "predicted" in about, about.get("relations", [])
    numbers = np.array([*map(relations.index, graph.about.get("relations", ()))], np.int16)
    reverses = np.array([relations.index(each[::-1] if both_ways else each) for each in relations], np.int16)
    is_predicted = np.isin(np.arange(max(1, len(relations))), about.get("predicted", ()))
    is_predicted[reverses[is_predicted[: len(reverses)]]] = True
    for edges in stored_edges(graph.folder, graph.offsets):
        fields = fields_of(edges)
        if "relation" in fields:
            fields["relation"] = numbers[fields["relation"]]
        splits = fields.pop("split", None)
        if is_link:
            assert graph.keys is not None
            if splits is None:
                splits = _drawn_splits(graph.keys[fields["source"]], graph.keys[fields["target"]], *shares)
            is_row = is_predicted[fields.get("relation", 0)] & (fields["source"] != fields["target"])
            fields["split"] = np.where(is_row, splits, -1)
        is_flagged = ("weight" in fields and both_ways) or (is_link and not both_ways)
        yield edge_records(**fields, mirrored=np.zeros(len(edges), bool) if is_flagged else None)
        if both_ways or is_link:
            fields |= {"source": fields["target"], "target": fields["source"]}
            fields |= {"relation": reverses[fields["relation"]]} if "relation" in fields else {}
            yield edge_records(**fields, mirrored=np.ones(len(edges), bool) if is_flagged else None)


@compiled
def _drawn_splits(ones: Ids, others: Ids, valid: float, test: float) -> Array:
    """A link's split follows from its ends' ids alone, so it is the same under any seed, and in any later file."""
    splits = np.empty(len(ones), np.int8)
    for at in range(len(ones)):
        drawn = unit(ones[at] + others[at], 0)
        splits[at] = 1 if drawn < valid else 2 if 1 - drawn < test else 0
    return splits


def _without_held_out(edges: Array, links: list[ArrayFile], about: dict[str, Any], both_ways: bool) -> Array:
    """Append the links to their splits' files. Return the edges between the pairs that have no held-out link."""
    fields = fields_of(edges)
    sources, targets, splits = fields["source"], fields["target"], fields.pop("split")
    relations, of_pair = fields.get("relation", np.zeros(len(edges), np.int16)), splits
    if "relation" in fields:
        pairs = np.unique(targets.astype(np.int64) << 32 | sources, return_inverse=True)[1]
        np.maximum.at(latest := np.full(len(edges), -1, np.int8), pairs, splits)
        of_pair = latest[pairs]
    is_there = np.ones(len(edges), bool) if both_ways else ~fields["mirrored"]
    is_row = is_there & (splits == of_pair) & np.isin(relations, about["predicted"])
    if both_ways:  # A link within one type is there twice, in the same relation.
        within = np.array([each[0] == each[2] for each in about.get("relations", ["-" * 3])], bool)
        is_row &= ~within[relations] | (sources < targets)
    for number, file in enumerate(links):
        rows = is_row & (splits == number)
        file.append(np.stack([sources[rows], targets[rows], relations[rows]], axis=1))
    kept: Array = edge_records(**fields)[is_there & (of_pair <= 0)]
    return kept
