"""The graph job: GraphSAGE for node classification. Its rows are the training nodes."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from paceline.data.graph import saved
from paceline.data.graph.importing import describe, open_graph
from paceline.data.graph.partition import missing_metis
from paceline.data.graph.store import SPLITS, Graph
from paceline.errors import InputError
from paceline.models.graph.learner import GraphTraining, graph_of
from paceline.models.graph.model import GraphModel, check_same_features
from paceline.models.graph.settings import PARTITIONERS, GraphSettings
from paceline.trainer.devices import resolved_devices
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features, Notify, Outline, StepJob
from paceline.trainer.plan import cut_for_holdout
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.serving.scorer import Scorer
    from paceline.serving.stored import StoredModel

_RATES = {"adagrad": 5.0, "sgd": 20.0}  # times Adam's
_FEW_LABELS, _MANY_LABELS, _LARGE_BATCH_LABELS = 2000, 50_000, 150_000
_RARE = 0.1  # Beside the commonest class, all others are so few that accuracy says little.
_EXACT_VALIDATION_EDGES = 2_000_000
_UNSCALED, _LISTED_CLASSES = 100, 10


class GraphJob(StepJob[GraphSettings]):
    settings = GraphSettings
    goal_metric, metrics = "accuracy", ("auc", "logloss", "accuracy")
    reading, validation_source = "sampling", "the graph a valid split"
    fetches_features = True

    def on_machine(self, settings: GraphSettings, notify: Notify) -> GraphSettings:
        device = "cpu" if (settings.device, settings.kernel) == ("auto", "native") else resolved_devices(settings)
        needs_torch = settings.aggregator != "mean" or settings.precision == "bf16" or "cpu" not in device
        if needs_torch and settings.kernel == "native":
            raise InputError("kernel=native computes only the mean aggregator, in fp32 on the CPU. Leave it out.")
        return replace(
            settings, device=device, kernel="torch" if needs_torch or settings.kernel == "torch" else "native"
        )

    def open_datasets(self, settings: GraphSettings, spool: Path, notify: Notify) -> dict[str, IndexedDataset]:
        if not settings.data:
            raise InputError("No graph was given. Name its folder: paceline train graph DATA --out RUN.")
        graph = open_graph(settings.data, spool, settings, notify)
        for line in describe(graph):
            notify(line)
        fingerprint = graph.about["digest"] + graph.about["feature_digest"]
        sizes = {split: len(graph.nodes_in(split)) for split in SPLITS}
        datasets = {
            split: IndexedDataset(str(graph.folder / split), 0, size, fingerprint)
            for split, size in sizes.items()
            if size
        }
        if "train" not in datasets:
            raise InputError(f"{settings.data[0]} has no node with both a label and the split train. Mark some.")
        if settings.holdout and "valid" in datasets:
            raise InputError(
                "The graph's valid split and --holdout both choose the validation nodes. Leave --holdout out."
            )
        if settings.holdout:
            cut, train = cut_for_holdout(sizes["train"], settings.holdout), datasets["train"]
            datasets |= {"train": replace(train, stop=cut), "valid": replace(train, first=cut)}
        return datasets

    def defaults(
        self, settings: GraphSettings, train: IndexedDataset, rows: int, features: Features | None
    ) -> dict[str, Any]:
        """Few labels need many passes and much regularisation, most of all of what lets a node be learned by heart."""
        graph, counts = graph_of(train), _class_counts(train)
        if rows < _FEW_LABELS:
            found = {"hidden": (64,), "batch": 64, "epochs": 30, "lr": 0.007, "dropout": 0.5, "weight_decay": 5e-3}
        elif rows < _MANY_LABELS:
            found = {"hidden": (128,), "batch": 512, "epochs": 10, "lr": 0.01, "dropout": 0.5, "weight_decay": 1e-5}
        else:
            batch = 1024 if rows < _LARGE_BATCH_LABELS else 2048
            found = {"hidden": (128,), "batch": batch, "epochs": 5, "lr": 0.003, "dropout": 0.2, "weight_decay": 0.0}
        rare = 1 - counts.max() / counts.sum() <= _RARE or settings.class_weights != "none"
        return found | {
            "lr": found["lr"] * _RATES.get(settings.optimizer, 1.0),  # type: ignore[operator]
            "input_dropout": 0.5 if graph.about["sparse"] and rows < _MANY_LABELS else 0.0,
            "self_decay": 10.0 if rows < _FEW_LABELS else 1.0,
            "best_by": "auc" if rare else "accuracy",
            "validation": "sampled" if len(graph.neighbours) > _EXACT_VALIDATION_EDGES else "exact",
        }

    def validate(
        self, settings: GraphSettings, datasets: dict[str, IndexedDataset], stored: Features | None, notify: Notify
    ) -> dict[str, Any]:
        graph, layers = graph_of(datasets["train"]), len(settings.fanouts)
        about, computing = graph.about, max(1, settings.workers)
        if len(settings.memory) not in (0, 1, computing):
            raise InputError(f"--memory has {len(settings.memory)} values for {computing} workers. Give one for each.")
        if settings.memory and not settings.workers:
            raise InputError("--memory applies only to a cluster. Add --workers, or leave it out.")
        if len(settings.hidden) not in (1, layers - 1):
            raise InputError(
                f"--hidden has {len(settings.hidden)} widths, but {layers} fanouts make {layers - 1} hidden layers. "
                "Give one width for all, or one for each."
            )
        if stored is None and len(about["classes"]) < 2:
            raise InputError(
                f"Every label in {settings.data[0]} is {about['classes'][0]!r}. It takes two classes to learn."
            )
        features = stored or {name: about[name] for name in ("classes", "width", "sparse", "feature_names")} | {
            name: about[name] if settings.normalize else [] for name in ("mean", "spread")
        }
        if stored is None and settings.aggregator == "lstm":
            features["neighbours_by_id"] = True
        check_same_features(graph, features, need_labels=True)
        _check_partition(settings, graph)
        if _cuts_graph(settings, graph) and (warning := missing_metis(settings.partition, settings.workers)):
            notify(warning)
        if not settings.symmetric and _is_one_way(graph):
            notify(
                "Edges are listed one way, and a node hears only their sources. If they are mutual, add --symmetric."
            )
        if (
            not settings.normalize
            and (largest := max(map(abs, about["mean"] + about["spread"]), default=0)) > _UNSCALED
        ):
            notify(
                f"Warning: a feature is typically about {largest:,.0f}, which a network learns badly from. "
                "Add --normalize."
            )
        classes, counts = features["classes"], np.zeros(len(features["classes"]), np.int64)
        counts[[classes.index(name) for name in about["classes"]]] = _class_counts(datasets["train"])
        features = {"positive": _positive(classes, counts)} | features
        weights = _class_weights(settings.class_weights, counts, classes)
        listed = [
            f"{name:.30} ({counts[number]:,}" + (f", weight {weights[number]:.3g})" if weights else ")")
            for number, name in enumerate(classes[:_LISTED_CLASSES])
        ]
        scored = f"; probabilities are of {classes[features['positive']]}" if len(classes) == 2 else ""
        notify(f"Classes in training: {', '.join(listed)}{', ...' * (len(classes) > len(listed))}{scored}")
        return features | {"class_weights": weights}

    def row_seconds(self, setup: Setup) -> float:
        """A seed costs about as much as the nodes that are drawn for it."""
        graph = graph_of(cast(IndexedDataset, setup.datasets["train"]))
        degree = max(1.0, len(graph.neighbours) / graph.count)
        drawn = math.prod(
            degree if fanout < 0 else min(fanout, degree) for fanout in setup.settings.as_type(GraphSettings).fanouts
        )
        return (
            2e-7 * min(drawn, graph.count) * (1 if setup.settings.as_type(GraphSettings).aggregator == "mean" else 20)
            + 5e-6
        )

    def may_balance(self, settings: GraphSettings) -> bool:
        return settings.partition not in ("equal", "random")

    def outline(self, setup: Setup) -> Outline:
        given = setup.settings.as_type(GraphSettings)
        remarks = [f"{given.aggregator} aggregator", f"best epoch by {given.best_by}"]
        remarks += [name for name in ("normalize", "half_features") if getattr(given, name)]
        remarks += [f"{name} {','.join(map(str, getattr(given, name)))}" for name in ("hidden", "fanouts")]
        return Outline(remarks=remarks, running=[f"{given.kernel} kernel"])

    def training(self, setup: Setup, device: str) -> GraphTraining:
        return GraphTraining(setup, device)

    def scorer(self, stored: "StoredModel") -> "Scorer":
        from paceline.models.graph.scorer import GraphScorer

        return GraphScorer(stored)

    def dense_shapes(self, settings: GraphSettings, features: Features) -> dict[str, tuple[int, ...]]:
        return dict(GraphModel(settings, features).spec.dense)

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        from paceline.data.graph.synthetic import write_graph

        if format or files:
            raise InputError("A graph is always nodes.csv, edges.csv and features.npy. Leave --format and --files out.")
        return write_graph(out, rows, seed)


def _positive(classes: list[str], counts: Any) -> int:
    """Of two classes, the one whose probability is written: the larger number, yes or true, or else the rarer."""
    is_ordered = classes[-1].lower() in ("yes", "true") or classes[-1].replace(".", "").lstrip("+-").isdecimal()
    return int(is_ordered or counts[-1] <= counts[0])


def _class_counts(train: IndexedDataset) -> Any:
    graph = graph_of(train)
    return np.bincount(graph.labels[graph.nodes_in("train")[: train.stop]], minlength=len(graph.about["classes"]))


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
    pairs = zip(
        graph.neighbours[edges].tolist(), (graph.offsets.searchsorted(edges, "right") - 1).tolist(), strict=True
    )
    back = [
        end in graph.neighbours[graph.offsets[start] : graph.offsets[start + 1]] for start, end in pairs if start != end
    ]
    return bool(back) and not any(back)
