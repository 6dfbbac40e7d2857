"""The graph job on an executor: who owns which nodes, and what the step loop does with a slice of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from paceline.arrays import Array, Floats, Indices
from paceline.data.graph import matrix, saved
from paceline.data.graph.partition import check_limits, most_read, partition
from paceline.data.graph.sampling import expected_reads
from paceline.data.graph.store import Graph
from paceline.embedding.rules import Adam
from paceline.metrics.objectives import MULTICLASS
from paceline.metrics.scores import Scores
from paceline.models.graph import sage
from paceline.models.graph.exchange import FeatureExchange
from paceline.models.graph.features import Features
from paceline.models.graph.inference import infer, sampled_logits
from paceline.models.graph.model import GraphModel
from paceline.models.graph.sage import Sample, StepRandomness
from paceline.models.graph.settings import PARTITIONERS, GraphSettings
from paceline.models.layers import mlp
from paceline.ps.layout import Layout, Part
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import RuleOptimiser
from paceline.ps.shard import Shard
from paceline.ps.step_blocks import TakeStepBlock
from paceline.ps.store import LocalStore, Store
from paceline.trainer.batch import Batch
from paceline.trainer.compute import ComputePool, rule_optimiser
from paceline.trainer.health import check_finite
from paceline.trainer.items import IndexedDataset, IndexedPlan
from paceline.trainer.setup import Setup
from paceline.transport.message import Message
from paceline.transport.sockets import Listener

_NODES_PER_THREAD, _MOST_SAMPLERS = 64, 4
_STAND_IN_BYTES = 8 << 20
_VALIDATION_NODES = 1024


def graph_of(items: IndexedDataset) -> Graph:
    return Graph(Path(items.source).parent)


def _maps_all_features(settings: GraphSettings, graph: Graph) -> bool:
    """Workers on one machine read one mapped file, which costs no copy and no fetch, unless told how to hold parts."""
    is_one_machine = settings.on == "local" and settings.shared_memory and not settings.slowdown
    is_left_open = settings.partition == "capacity" and settings.cache is None and not settings.memory
    is_as_stored = graph.about["parts"] == 1 and not (settings.normalize or settings.half_features)
    return is_one_machine and is_left_open and is_as_stored


class GraphTraining:
    """A `Training`, and `PartitionedTraining`. Servers never open the graph."""

    counts_nonzero = False
    take_step_block: TakeStepBlock | None = None

    def __init__(self, setup: Setup, device: str) -> None:
        self.setup, self.settings = setup, setup.settings.as_type(GraphSettings)
        self.model = GraphModel(self.settings, setup.features, device)
        self.spec = self.model.spec
        self.owners: Array | None = None

    @cached_property
    def graph(self) -> Graph:
        return self.model.arranged(graph_of(self.items("train")))

    def items(self, split: str) -> IndexedDataset:
        items = self.setup.datasets[split]
        assert isinstance(items, IndexedDataset)
        return items

    def initial_parts(self) -> Iterator[Part]:
        values = mlp.initial_values(self.setup.settings.seed, self.spec.dense, divisor=3)  # within 1 / sqrt(inputs)
        yield Part({(name, 0): array.reshape(1, -1) for name, array in values.items()}, {})

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> RuleOptimiser:
        return rule_optimiser(layout, index, self.model.device if in_worker else "cpu")

    def learner(self, alone: bool) -> "GraphLearner":
        return GraphLearner(self)

    def digests(self) -> dict[str, str]:
        return {}

    def diagnose(self, piece: Slice) -> list[str]:
        return []

    def partition(self, measure: Callable[[], Sequence[float]]) -> tuple[Message, dict[str, Any]]:
        settings, graph = self.settings, self.graph
        sizes, given = graph.row_bytes(settings.half_features), settings.shares or settings.speeds
        is_its_own = settings.uses_own_parts(graph.about["parts"])
        if is_its_own or settings.partition not in PARTITIONERS:
            self.owners, report = saved.read_owners(
                Path(graph.about["source"] if is_its_own else settings.partition), graph
            )
            check_limits(self.owners, sizes, settings.memory)
            report |= {"method": "saved", "speeds": list(given or report["speeds"]), "feature_bytes": int(sizes.sum())}
        else:
            unequal = settings.partition == "capacity" and settings.workers > 1
            speeds = (given or measure()) if unequal else [1.0] * settings.workers
            self.owners, report = partition(graph, settings.partition, speeds, sizes, settings.memory, settings.seed)
            report["measured"] = unequal and not given
        return Message("occupy", arrays={"owners": self.owners}), report | {"emulated": bool(settings.slowdown)}


@dataclass(frozen=True)
class GraphBatch(Batch):
    samples: dict[int, Sample]  # for each thread's or grain's rows, by the first
    counts: Counter[str]


class GraphLearner:
    """A `Learner`, and `PartitionedLearner`."""

    step_block = 1

    def __init__(self, training: GraphTraining) -> None:
        self._training, self._settings = training, training.settings
        self._graph, self._model, plan = training.graph, training.model, training.setup.plan()
        assert isinstance(plan, IndexedPlan)
        self._plan, self._nodes, self._labels = plan, self._graph.nodes_in("train"), self._model.labels_of(self._graph)
        weights = training.setup.features["class_weights"]
        self._weights = None if weights is None else np.array(weights, np.float32)
        self._grain = self._settings.grain if self._settings.exact else None
        self._compute = ComputePool(self._model.spec, self._settings.threads, _NODES_PER_THREAD, self._model.device)
        self.parsers = min(self._settings.threads, _MOST_SAMPLERS)
        self._rehearsals = self._own_bytes = 0
        self._exchange: FeatureExchange | None = None
        self._is_placed = False
        self._copying = Lock()
        self._on_gpu: Features | None = None

    @cached_property
    def _features(self) -> Features:
        """All of them, unless `meet` has put a part in their place."""
        return Features.whole(self._graph, self._model.form)

    def close(self) -> None:
        self._compute.close()

    def warm_up(self) -> None:
        self._throwaway_step(min(8, self._plan.size(0)), lambda store: store)

    def rehearse(self, store_around: Callable[[Store], Store]) -> None:
        self._throwaway_step(-(-self._plan.size(0) // self._settings.workers), store_around)

    def occupy(self, order: Message, worker: int, listener: Listener) -> None:
        if self._is_placed:
            return
        settings, graph = self._settings, self._graph
        self._training.owners = owners = order.array("owners", np.int16, graph.count).copy()
        sizes, others = graph.row_bytes(settings.half_features), np.flatnonzero(owners != worker)
        self._own_bytes, self._is_placed = int(sizes.sum() - sizes[others].sum()), True
        vars(self).pop("_stand_ins", None)
        if _maps_all_features(settings, graph):
            return
        room = settings.cache_room(worker, self._own_bytes, int(sizes.sum()))
        seeds = self._nodes[owners[self._nodes] == worker] if self._own_bytes else self._nodes
        cached = others[most_read(expected_reads(graph, seeds, settings.fanouts)[others], sizes[others], room)]
        self._exchange = FeatureExchange(graph, self._model.form, owners, worker, cached, listener)

    def meet(self, peers: Mapping[int, str], generation: int) -> dict[str, int]:
        if self._exchange is None:
            return {"feature_bytes": self._own_bytes, "cache_bytes": 0}
        self._exchange.meet(peers, generation)
        if "_features" not in vars(self):
            self._features = self._exchange.filled()
        return {"feature_bytes": self._own_bytes, "cache_bytes": matrix.nbytes(self._features.held) - self._own_bytes}

    def read(self, piece: Slice) -> tuple[int, Indices]:
        """A batch is lined up by owner, so that slices by speed are mostly the workers' own nodes."""
        owners, nodes = self._training.owners, self._nodes[self._plan.indices(self._plan.whole(piece.step))]
        if owners is not None and not self._settings.exact:  # A grain must be the same nodes on every cluster.
            nodes = nodes[owners[nodes].argsort(kind="stable")]
        return piece.step, nodes[piece.start : piece.stop]

    def parse(self, read: tuple[int, Indices], features: Features | None = None) -> GraphBatch:
        (step, seeds), settings, counts = read, self._settings, Counter[str]()
        noise, positions = (
            StepRandomness(settings.seed, step, settings.dropout, settings.input_dropout),
            np.arange(len(seeds)),
        )
        samples = {
            rows.start: self._for_training(features, seeds[rows], noise, counts)
            for rows in self._compute.pieces(positions, self._grain)
        }
        labels = self._labels[seeds]
        weights = None if self._weights is None else self._weights[labels]
        return GraphBatch(positions, labels.astype(np.float32), {}, samples, counts, weights=weights)

    def inputs(self, batch: GraphBatch) -> list[Array]:
        pieces = self._compute.pieces(batch.positions, self._grain)
        return [
            batch.labels,
            np.concatenate([batch.samples[rows.start].nodes[: rows.stop - rows.start] for rows in pieces]),
        ]

    def learn(self, store: Store, piece: Slice, batch: GraphBatch) -> Scores:
        network = _Classifier(self._model.network(store.receive().dense, training=True))
        logits = np.empty((len(batch), len(self._model.classes)), np.float32)
        for name, sums in self._compute.gradients(network, batch, self._grain, logits):
            store.push(name, sums)
        check_finite(logits, piece.step)
        store.commit(len(batch))
        for name, count in batch.counts.items():
            store.costs[name] += count
        return Scores(MULTICLASS, logits, batch.labels, 0, batch.weights)

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        items, owners = self._training.items(split), self._training.owners
        nodes = self._graph.nodes_in(Path(items.source).name)[items.first : items.stop]
        nodes = nodes if owners is None else nodes[owners[nodes] % workers == worker]
        store.request(Slice(step, 0, 0, 0), {})
        network = self._model.network(store.receive().dense, training=False)
        sampled = split == "valid" and self._settings.validation == "sampled"
        size = _VALIDATION_NODES if sampled else max(1, len(nodes))
        features, noise = self._features, StepRandomness(self._settings.seed, split)

        def score(seeds: Indices) -> Scores:
            if sampled:
                logits = sampled_logits(network, self._draw(features, seeds, noise, Counter()))
            else:
                logits = infer(self._graph, features, network, seeds)[0]
            check_finite(logits, step)
            return self._model.scores(logits, self._labels[seeds])

        yield from self._compute.map(score, [nodes[start : start + size] for start in range(0, len(nodes), size)])

    def _for_training(
        self, features: Features | None, seeds: Indices, noise: StepRandomness, counts: Counter[str]
    ) -> Sample:
        if (device := self._model.device) == "cpu":
            return self._draw(features or self._features, seeds, noise, counts)
        from paceline.models.graph.on_gpu import copied_if_they_fit, sent_ahead

        with self._copying:
            if features is None and self._on_gpu is None and not noise.input_dropout:  # That acts in main memory.
                self._on_gpu = copied_if_they_fit(self._features, device)
        sample = self._draw(features or self._on_gpu or self._features, seeds, noise, counts)
        return sent_ahead(sample, device, self._settings.aggregator != "lstm")

    def _draw(self, features: Features, seeds: Indices, noise: StepRandomness, counts: Counter[str]) -> Sample:
        may_join = self._settings.aggregator == "mean"
        return Sample.draw(self._graph, features, seeds, self._settings.fanouts, noise, may_join, counts)

    @cached_property
    def _stand_ins(self) -> tuple[Features, LocalStore]:
        """Before it has a part, a worker lets a few real rows stand for all features, since those may not fit."""
        graph, shard = self._graph, Shard(Layout(replace(self._model.spec, rule=Adam(lr=0)), 1), 0)
        rows = graph.part(next(filter(graph.has_part, range(graph.about["parts"])), 0))
        count = min(rows.shape[0], max(1, _STAND_IN_BYTES * graph.count // (4 * max(1, graph.about["values"]))))
        rows = self._model.form.apply(rows[:count] if count else matrix.zeros(1, graph.width, graph.about["sparse"]))
        for part in self._training.initial_parts():
            shard.load(part)
        return Features(rows, (np.arange(graph.count) % rows.shape[0]).astype(np.int32)), LocalStore(shard)

    def _throwaway_step(self, rows: int, store_around: Callable[[Store], Store]) -> None:
        features, local = self._stand_ins
        piece, store = Slice(self._rehearsals, 0, rows, rows), store_around(local)
        seeds = self._nodes.take(np.arange(rows) + rows * piece.step, mode="wrap")
        store.request(piece, {})
        self.learn(store, piece, self.parse((piece.step, seeds), features))
        self._rehearsals += 1


class _Classifier:
    """A `Differentiable`: the network under a weighted cross-entropy."""

    def __init__(self, network: sage.Sage) -> None:
        self._network = network

    def gradients(self, batch: GraphBatch, rows: slice, logits: Floats) -> Iterator[tuple[str, Floats]]:
        def loss_gradient(found: Floats) -> Floats:
            logits[rows] = found
            return MULTICLASS.gradient(found, batch.labels[rows], batch.every_weight()[rows])

        yield from self._network.gradients(batch.samples[rows.start], loss_gradient)
