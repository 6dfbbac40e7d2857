"""From a user's files, or a saved partition, to a `Graph` in a scratch folder."""

import glob
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from paceline.config.options import flag_name
from paceline.data import memory_tables
from paceline.data.files import downloaded
from paceline.data.graph import saved
from paceline.data.graph.arranging import arrange
from paceline.data.graph.node_index import keys_of
from paceline.data.graph.options import OF_CONVERSION, GraphOptions
from paceline.data.graph.store import ABOUT, Graph, linked_stamps
from paceline.errors import InputError
from paceline.object_storage import is_url
from paceline.storage import writing_to


def open_graph(
    data: Sequence[str],
    spool: Path,
    settings: GraphOptions,
    notify: Callable[[str], None],
    model: dict[str, Any] | None = None,
    *,
    predicting: bool = False,
) -> Graph:
    """`model` is the features of a trained one, which say how to read the graph.

    For `predicting`, no labels are read, and paceline holds out no links of its own choice.
    """
    paths = [*dict.fromkeys(path for each in map(str, data) for path in _paths_meant(each, spool))]
    if len({path.parent if path.is_file() else path for path in paths}) != 1:
        pairs = " Give pairs to score with --pairs." * (predicting and settings.task == "link")
        raise InputError(f"A graph is one folder, but {len(paths)} paths were given. Name just that folder.{pairs}")
    source, folder = paths[0], Path(tempfile.mkdtemp(prefix="graph-", dir=spool))

    def warn(text: str) -> None:
        notify(f"Warning: {_without_scratch(text, source)}")

    with writing_to(spool), _naming(source):
        if saved.is_partition(source):
            about = _linked(source, folder, settings, model)
        else:
            from paceline.data.graph.converting import convert  # Roles that get the graph ready-made need no Arrow.

            labelled = settings.task != "link" and not predicting
            about = convert(paths, folder, settings, model, labelled, warn)
            about["options"] = {name: getattr(settings, name) for name in OF_CONVERSION if getattr(settings, name)}
        about |= {"source": _without_scratch(str(source), source), "stamps": linked_stamps(folder)}
        (folder / ABOUT).write_text(json.dumps(about))
        if model is not None:
            _check_same_inputs(Graph(folder), model)
        arrange(Graph(folder), settings, model, hold_out=not predicting)
    graph = Graph(folder)
    if model and not predicting and graph.about.get("marks_links") and not model.get("marks_links", True):
        warn(
            f"{graph.about['source']} marks its own splits, but the model began on a graph that marked none. It has "
            "probably learned any valid or test link that was in that graph, so the metrics hold only if those are new."
        )
    return graph


def _paths_meant(pattern: str, spool: Path) -> list[Path]:
    if is_url(pattern):
        return [downloaded(pattern, spool)]
    return [*map(Path, sorted(glob.glob(pattern)) if not Path(pattern).exists() else [])] or [Path(pattern)]


def _without_scratch(text: str, source: Path) -> str:
    """A graph in memory is read from a scratch folder, which means nothing to its caller."""
    return text.replace(f"{source.parent}/", "") if source.name.endswith(memory_tables.ENDING) else text


@contextmanager
def _naming(source: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        error.args = (_without_scratch(error.args[0], source),)
        raise


def _linked(source: Path, folder: Path, settings: GraphOptions, model: dict[str, Any] | None) -> dict[str, Any]:
    about = saved.link(source, folder)
    if not (folder / "keys.npy").exists():  # The first release saved none.
        np.save(folder / "keys.npy", keys_of(json.loads((folder / "ids.json").read_bytes())))
    # It cannot be read anew, so an option must be one that it was read with.
    for name in OF_CONVERSION if model is None else ():
        if (given := json.loads(json.dumps(getattr(settings, name)))) and given != about.get("options", {}).get(name):
            raise InputError(f"{source} was saved without this {flag_name(name)}. Give it to `paceline partition`.")
    task = about.get("labels", {"task": "multiclass"})["task"]
    if settings.task == "link" and about.get("lists_edge_splits") and not (folder / "edge_splits.npy").exists():
        raise InputError(f"{source} was saved without its edges' splits. Give --task link to `paceline partition`.")
    if settings.task not in ("node", "link", task):
        raise InputError(f"{source} was saved with labels for {task}. Give --task to `paceline partition`.")
    return about


def _check_same_inputs(graph: Graph, model: dict[str, Any]) -> None:
    def shown(about: dict[str, Any]) -> str:
        names = f" ({', '.join(about['feature_names'])!s:.200})" if about["feature_names"] else ""
        return f"{about['width']:,} {'sparse' if about['sparse'] else 'dense'} features{names}"

    def changes(about: dict[str, Any]) -> list[Any]:
        return [about.get("encoding", {}).get(name) for name in ("table", "file")]

    about = graph.about
    renamed = about["feature_names"] and model["feature_names"] and about["feature_names"] != model["feature_names"]
    if renamed or (about["width"], about["sparse"]) != (model["width"], model["sparse"]):
        raise InputError(
            f"{about['source']} has {shown(about)}, but the model was trained on {shown(model)}. Give the same ones."
        )
    kinds = (graph.types is not None, graph.weights is not None), ("node_types" in model, model.get("weighted", False))
    if json.loads(json.dumps(changes(model))) != changes(about) or kinds[0] != kinds[1]:
        raise InputError(
            f"{about['source']} was saved with other types, weights or scaling than the model's. Give the graph's own "
            "files, and not a partition."
        )
