"""The graph job. Its rows are the training nodes, or the training links."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from paceline.config.sources import read_values
from paceline.data.graph.describing import describe
from paceline.data.graph.importing import open_graph
from paceline.data.graph.store import SPLITS, Graph
from paceline.errors import InputError
from paceline.models.graph.checks import check_graph, check_settings
from paceline.models.graph.defaults import defaults_for
from paceline.models.graph.label_features import label_features
from paceline.models.graph.learner import GraphTraining, graph_of
from paceline.models.graph.model import GraphModel
from paceline.models.graph.settings import FIGURES, GraphSettings
from paceline.trainer.devices import resolved_devices
from paceline.trainer.items import IndexedDataset
from paceline.trainer.job_type import Features, Notify, Outline, StepJob
from paceline.trainer.plan import cut_for_holdout
from paceline.trainer.setup import Setup

if TYPE_CHECKING:
    from paceline.serving.predictor import Predictor
    from paceline.serving.scorer import Scorer
    from paceline.serving.stored import StoredModel

# What a model remembers of its graph's `about`, as far as the graph has it.
_REMEMBERED = ["classes", "labels", "width", "sparse", "feature_names", "encoding", "node_types", "relations"]
_REMEMBERED += ["predicted", "link_split", "marks_links"]


class GraphJob(StepJob[GraphSettings]):
    settings = GraphSettings
    goal_metric, metrics = "accuracy", tuple(dict.fromkeys(name for names in FIGURES.values() for name in names))
    reading, validation_source = "sampling", "the graph a valid split"
    fetches_features = True
    serve_options = ("graph", "job")

    def goal_for(self, task: str | None) -> str:
        return FIGURES[task][0] if task in FIGURES else self.goal_metric

    def from_memory(self, data: Any, folder: Path) -> dict[str, Any]:
        from paceline.data.graph.in_memory import written

        return written(data, folder)

    def on_machine(self, settings: GraphSettings, notify: Notify) -> GraphSettings:
        device = "cpu" if (settings.device, settings.kernel) == ("auto", "native") else resolved_devices(settings)
        needs_torch = not settings.is_plain_sage or settings.precision == "bf16" or "cpu" not in device
        if needs_torch and settings.kernel == "native":
            raise InputError(
                "kernel=native computes only GraphSAGE's mean, with no types, weights or embeddings, in fp32 on the "
                "CPU. Leave it out."
            )
        kernel = "torch" if needs_torch or settings.kernel == "torch" else "native"
        return replace(settings, device=device, kernel=kernel, symmetric=settings.both_ways)

    def open_datasets(self, settings: GraphSettings, spool: Path, notify: Notify) -> dict[str, IndexedDataset]:
        return self.open_datasets_for(None, settings, spool, notify)

    def open_datasets_for(
        self, stored: Features | None, settings: GraphSettings, spool: Path, notify: Notify
    ) -> dict[str, IndexedDataset]:
        if not settings.data:
            raise InputError("No graph was given. Name its folder: paceline train graph DATA --out RUN.")
        graph = open_graph(settings.data, spool, settings, notify, stored)
        for line in describe(graph):
            notify(line)
        about, is_link = graph.about, settings.task == "link"
        # Embeddings and held-out links follow the ids. The first release had neither, nor an encoding.
        fingerprint = (
            about["digest"]
            + about["feature_digest"]
            + about["ids_digest"] * (is_link or "encoding" in (stored or about))
        )
        sizes = {split: len(graph.links_in(split) if is_link else graph.nodes_in(split)) for split in SPLITS}
        datasets = {
            split: IndexedDataset(str(graph.folder / split), 0, size, fingerprint)
            for split, size in sizes.items()
            if size
        }
        if "train" not in datasets:
            raise _nothing_to_learn(graph, is_link)
        if settings.holdout and not is_link:
            if "valid" in datasets:
                raise InputError(
                    "The graph's valid split and --holdout both choose the validation nodes. Leave --holdout out."
                )
            cut, train = cut_for_holdout(sizes["train"], settings.holdout), datasets["train"]
            datasets |= {"train": replace(train, stop=cut), "valid": replace(train, first=cut)}
        if datasets.keys() == {"train"} and not is_link:
            notify("Every labelled node is trained on, so none can measure the model. To keep some, add --holdout 0.1.")
        return datasets

    def describe(
        self, settings: GraphSettings, train: IndexedDataset, stored: Features | None, notify: Notify
    ) -> tuple[GraphSettings, Features | None]:
        """A saved partition brings the options that read it, with which the model will read other graphs."""
        if stored is None:
            settings = replace(
                settings, **read_values({"job": settings.job} | graph_of(train).about.get("options", {}))
            )
            settings.check()
        return settings, stored

    def defaults(
        self, settings: GraphSettings, train: IndexedDataset, rows: int, features: Features | None
    ) -> dict[str, Any]:
        found = defaults_for(settings, graph_of(train), train.stop, rows, features)
        is_plain = settings.is_plain_sage and not found["embedding_dim"]
        return found | ({} if is_plain else {"kernel": "torch"})

    def validate(
        self, settings: GraphSettings, datasets: dict[str, IndexedDataset], stored: Features | None, notify: Notify
    ) -> dict[str, Any]:
        graph = graph_of(datasets["train"])
        check_settings(settings, graph, stored)
        check_graph(settings, graph, notify)
        features = dict(stored or _inputs_of(graph, settings))
        if settings.task != "link":
            features = label_features(settings, graph, datasets["train"].stop, features, stored is None, notify)
        model = GraphModel(settings, features)
        if settings.has_own_layers or (stored is None and not model.is_sage):
            features |= {"shapes": model.shapes_of(model.module), "with_degrees": model.module.with_degrees}
        return features

    def has_tables(self, features: Features) -> bool:
        return bool(features.get("has_embeddings"))

    def row_seconds(self, setup: Setup) -> float:
        """A seed costs about as much as the nodes that are drawn for it. A link has two."""
        graph, settings = graph_of(cast(IndexedDataset, setup.datasets["train"])), setup.settings.as_type(GraphSettings)
        degree = max(1.0, len(graph.neighbours) / graph.count)
        drawn = math.prod(degree if fanout < 0 else min(fanout, degree) for fanout in settings.fanouts)
        slowness = 1 if settings.is_plain_sage else 4 if settings.aggregator == "mean" else 20
        return (2e-7 * min(drawn, graph.count) * slowness + 5e-6) * (1 + (settings.task == "link"))

    def may_balance(self, settings: GraphSettings) -> bool:
        return settings.partition not in ("equal", "random")

    def outline(self, setup: Setup) -> Outline:
        given = setup.settings.as_type(GraphSettings)
        applying, remarks = given.stored(), [f"{given.aggregator} aggregator"] * (given.model == "sage")
        remarks += [f"best epoch by {given.best_by}"] * ("valid" in setup.datasets)
        remarks += [name for name in ("normalize", "half_features") if getattr(given, name)]
        remarks += [f"{name} {','.join(map(str, getattr(given, name)))}" for name in ("hidden", "fanouts")]
        remarks += [f"{name} {applying[name]:g}" for name in ("heads", "negatives", "temperature") if name in applying]
        remarks += [f"embeddings of {given.embedding_dim} for {given.embed} nodes"] * bool(given.embedding_dim)
        kernel = "native" if GraphModel(given, setup.features).is_native(training=True) else "torch"
        return Outline([Path(given.model).name], remarks, [f"{kernel} kernel"])

    def training(self, setup: Setup, device: str) -> GraphTraining:
        return GraphTraining(setup, device)

    def scorer(self, stored: "StoredModel") -> "Scorer":
        from paceline.models.graph.scorer import GraphScorer

        return GraphScorer(stored)

    def predictor(self, stored: "StoredModel") -> "Predictor":
        from paceline.models.graph.predictor import GraphPredictor

        return GraphPredictor(stored)

    def dense_shapes(self, settings: GraphSettings, features: Features) -> dict[str, tuple[int, ...]]:
        return dict(GraphModel(settings, features).spec.dense)

    def write_synthetic(self, out: Path, rows: int, seed: int, files: int | None, format: str | None) -> list[Path]:
        from paceline.data.graph.synthetic import write_graph

        if format or files:
            raise InputError("A graph is always nodes.csv, edges.csv and features.npy. Leave --format and --files out.")
        return write_graph(out, rows, seed)


def _inputs_of(graph: Graph, settings: GraphSettings) -> Features:
    about = graph.about
    features = {name: about[name] for name in _REMEMBERED if name in about}
    features |= {name: about[name] if settings.normalize else [] for name in ("mean", "spread")}
    features |= {"weighted": graph.weights is not None, "has_features": about.get("featureless") != graph.count}
    features |= {"has_embeddings": bool(settings.embedding_dim), "layers_seed": settings.seed}
    return features | ({"neighbours_by_id": True} if settings.aggregator == "lstm" else {})


def _nothing_to_learn(graph: Graph, is_link: bool) -> InputError:
    source = graph.about["source"]
    if is_link:
        return InputError(f"{source} has no link between two nodes to train on. Add some, or hold fewer out.")
    if (graph.labels >= 0).any():
        return InputError(f"{source} has no node with both a label and the split train. Mark some.")
    return InputError(
        f"{source} has no labels. Name their column in nodes.csv with --label, or add --task link, which needs none."
    )
