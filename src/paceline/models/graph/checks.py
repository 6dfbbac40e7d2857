"""What the graph job refuses, and what it warns of, before it starts."""

from pathlib import Path

import numpy as np

from paceline.data.graph import saved
from paceline.data.graph.partition import missing_metis
from paceline.data.graph.store import Graph
from paceline.errors import InputError
from paceline.models.graph.node_task import label_task
from paceline.models.graph.settings import FIGURES, PARTITIONERS, GraphSettings
from paceline.trainer.job_type import Features, Notify

_UNSCALED = 100


def check_settings(settings: GraphSettings, graph: Graph, stored: Features | None) -> None:
    computing, is_link = max(1, settings.workers), settings.task == "link"
    if len(settings.memory) not in (0, 1, computing):
        raise InputError(f"--memory has {len(settings.memory)} values for {computing} workers. Give one for each.")
    if settings.memory and not settings.workers:
        raise InputError("--memory applies only to a cluster. Add --workers, or leave it out.")
    if len(settings.hidden) not in (1, hidden := len(settings.fanouts) - (not is_link)):
        raise InputError(
            f"--hidden has {len(settings.hidden)} widths, but {len(settings.fanouts)} fanouts make {hidden} hidden "
            "layers. Give one width for all, or one for each."
        )
    if settings.model == "gat" and any(width % settings.heads for width in settings.hidden):
        raise InputError(f"{settings.heads} heads must divide each width of --hidden. Change one of the two.")
    task = "link" if is_link else label_task(stored or graph.about)
    if settings.best_by not in FIGURES[task]:
        raise InputError(f"--best-by is {settings.best_by}, but the metrics of {task} are {', '.join(FIGURES[task])}.")
    if settings.class_weights != "none" and task != "multiclass":
        raise InputError(f"--class-weights does not apply to {task}. Leave it out.")
    if graph.about.get("featureless") == graph.count and not settings.embedding_dim:
        raise InputError(
            f"{graph.about['source']} has no features, so its nodes need embeddings. Raise --embedding-dim."
        )
    _check_partition(settings, graph)


def check_graph(settings: GraphSettings, graph: Graph, notify: Notify) -> None:
    if _cuts_graph(settings, graph) and (warning := missing_metis(settings.partition, settings.workers)):
        notify(warning)
    if not settings.both_ways and _is_one_way(graph):
        notify(
            "Edges are listed one way, so messages pass only from source to target. If they are mutual, add "
            "--symmetric."
        )
    # Only a model or a partition of the first release leaves features so large.
    largest = max(map(abs, graph.about["mean"] + graph.about["spread"]), default=0)
    if not settings.normalize and largest > _UNSCALED:
        notify(
            f"Warning: a feature is typically about {largest:,.0f}, which a network learns badly from. Add --normalize."
        )


def _cuts_graph(settings: GraphSettings, graph: Graph) -> bool:
    is_its_own = settings.uses_own_parts(graph.about["parts"])
    return settings.workers > 1 and settings.partition in PARTITIONERS and not is_its_own


def _check_partition(settings: GraphSettings, graph: Graph) -> None:
    if settings.speeds and settings.partition in ("equal", "random"):
        raise InputError(f"--speeds does not apply to --partition {settings.partition}, whose parts are equal.")
    if settings.partition not in PARTITIONERS:
        parts = len(saved.read_owners(Path(settings.partition), graph)[1]["parts"])
        if settings.workers and parts != settings.workers:
            raise InputError(
                f"{settings.partition} has {parts} parts for {settings.workers} workers. Give --workers {parts}, or "
                "leave --partition out."
            )


def _is_one_way(graph: Graph) -> bool:
    """Judge by some edges spread over the graph."""
    edges = np.unique(np.linspace(0, len(graph.neighbours) - 1, min(200, len(graph.neighbours))).astype(np.int64))
    pairs = zip(graph.neighbours[edges].tolist(), graph.targets_of(edges).tolist(), strict=True)
    back = [
        end in graph.neighbours[graph.offsets[start] : graph.offsets[start + 1]] for start, end in pairs if start != end
    ]
    return bool(back) and not any(back)
