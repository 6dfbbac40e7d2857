"""The graph job on an executor: who owns which nodes, and what the step loop does with a slice of them."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np

from paceline.arrays import Array, Floats, Ids, Indices
from paceline.data.graph import matrix, saved
from paceline.data.graph.partition import check_limits, most_read, partition
from paceline.data.graph.sampling import expected_reads
from paceline.data.graph.store import Graph
from paceline.embedding.index import distinct
from paceline.embedding.rules import Adam
from paceline.metrics.scores import NOTHING, Scores
from paceline.models.graph.exchange import FeatureExchange
from paceline.models.graph.features import Features
from paceline.models.graph.link_task import LinkTask, link_figures
from paceline.models.graph.model import GraphModel
from paceline.models.graph.node_task import NodeTask
from paceline.models.graph.sample import TABLE, Sample, StepRandomness
from paceline.models.graph.settings import PARTITIONERS, GraphSettings
from paceline.models.graph.task import GraphTask
from paceline.ps.layout import Layout, Part, Values
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import RuleOptimiser
from paceline.ps.shard import Shard
from paceline.ps.step_blocks import TakeStepBlock
from paceline.ps.store import LocalStore, Store
from paceline.trainer.batch import Batch, Gradient, RowGradients
from paceline.trainer.compute import ComputePool, rule_optimiser
from paceline.trainer.health import check_finite
from paceline.trainer.items import IndexedDataset, IndexedPlan
from paceline.trainer.setup import Setup
from paceline.transport.message import Message
from paceline.transport.sockets import Listener

_NODES_PER_THREAD, _MOST_SAMPLERS = 64, 4
_STAND_IN_BYTES = 8 << 20
_VALIDATION_ROWS = 4096


def graph_of(items: IndexedDataset) -> Graph:
    return Graph(Path(items.source).parent)


def task_on(graph: Graph, model: GraphModel) -> GraphTask:
    return LinkTask(graph, model) if model.is_link else NodeTask(graph, model.features)


def _maps_all_features(settings: GraphSettings, graph: Graph) -> bool:
    """Workers on one machine read one mapped file, which costs no copy and no fetch, unless told how to hold parts."""
    is_one_machine = settings.on == "local" and settings.shared_memory and not settings.slowdown
    is_left_open = settings.partition == "capacity" and settings.cache is None and not settings.memory
    is_as_stored = graph.about["parts"] == 1 and not (settings.normalize or settings.half_features)
    return is_one_machine and is_left_open and is_as_stored


class GraphTraining:
    """A `Training`, `PartitionedTraining` and `Measuring`. Servers never open the graph."""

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
        yield Part({(name, 0): array.reshape(1, -1) for name, array in self.model.initial_values().items()}, {})

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> RuleOptimiser:
        return rule_optimiser(layout, index, self.model.device if in_worker else "cpu")

    def learner(self, alone: bool) -> "GraphLearner":
        return GraphLearner(self)

    def digests(self) -> dict[str, str]:
        return {}

    def measure(self, outputs: list[dict[str, Array]]) -> dict[str, float | None]:
        return link_figures(outputs)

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


class _BatchRows(NamedTuple):
    step: int
    own: Indices  # the slice's rows, among the training ones
    whole: Indices  # those of the global batch


class _Piece(NamedTuple):
    sample: Sample
    of_task: Any  # what the task's loss needs beside the seeds' outputs
    places: Indices | None = None  # of the sample's embeddings, among the batch's ids


@dataclass(frozen=True)
class GraphBatch(Batch):
    rows: Indices
    pieces: dict[int, _Piece]  # for each thread's or grain's rows, by the first
    counts: Counter[str]


class GraphLearner:
    """A `Learner`, and `PartitionedLearner`."""

    step_block = 1

    def __init__(self, training: GraphTraining) -> None:
        self._training, self._settings = training, training.settings
        self._graph, self._model, plan = training.graph, training.model, training.setup.plan()
        assert isinstance(plan, IndexedPlan)
        self._plan, self._task = plan, task_on(self._graph, self._model)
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
        rows = graph.training_rows()
        seeds = np.flatnonzero(rows * (owners == worker) if self._own_bytes else rows)
        cached = others[most_read(expected_reads(graph, seeds, settings.fanouts)[others], sizes[others], room)]
        self._exchange = FeatureExchange(graph, self._model.form, owners, worker, cached, listener)

    def meet(self, peers: Mapping[int, str], generation: int) -> dict[str, int]:
        if self._exchange is None:
            return {"feature_bytes": self._own_bytes, "cache_bytes": 0}
        self._exchange.meet(peers, generation)
        if "_features" not in vars(self):
            self._features = self._exchange.filled()
        return {"feature_bytes": self._own_bytes, "cache_bytes": matrix.nbytes(self._features.held) - self._own_bytes}

    def read(self, piece: Slice) -> _BatchRows:
        """A batch is lined up by owner, so that slices by speed are mostly the workers' own nodes."""
        owners, rows = self._training.owners, self._plan.indices(self._plan.whole(piece.step))
        if owners is not None and not self._settings.exact:  # A grain must be the same rows on every cluster.
            rows = rows[owners[self._task.anchors("train", rows)].argsort(kind="stable")]
        return _BatchRows(piece.step, rows[piece.start : piece.stop], rows)

    def parse(self, read: _BatchRows, features: Features | None = None) -> GraphBatch:
        settings, counts, positions = self._settings, Counter[str](), np.arange(len(read.own))
        noise = StepRandomness(settings.seed, read.step, settings.dropout, settings.input_dropout)
        hidden, pieces, ids = self._task.hidden(read.whole), dict[int, _Piece](), {}
        for rows in self._compute.pieces(positions, self._grain):
            seeds, of_task = self._task.seeds(read.step, read.own[rows])
            pieces[rows.start] = _Piece(self._for_training(features, seeds, noise, counts, hidden), of_task)
        if self._model.spec.tables:
            wanted = [each.sample.inputs.ids for each in pieces.values()]
            ids[TABLE], places = distinct(np.concatenate(wanted))
            own = np.split(places, np.cumsum([*map(len, wanted)])[:-1])
            pieces = {first: pieces[first]._replace(places=each) for first, each in zip(pieces, own, strict=True)}
        return GraphBatch(positions, NOTHING, ids, read.own, pieces, counts)

    def inputs(self, batch: GraphBatch) -> list[Array]:
        return [batch.rows, self._task.anchors("train", batch.rows)]

    def learn(self, store: Store, piece: Slice, batch: GraphBatch) -> Scores:
        network = _UnderLoss(self._model, self._task, store.receive())
        results = np.empty((len(batch), self._task.results), np.float32)
        for name, sums in self._compute.gradients(network, batch, self._grain, results):
            store.push(name, sums)
            if name == TABLE:
                store.commit_tables(len(batch))
        check_finite(results, piece.step)
        store.commit(len(batch))
        for name, count in batch.counts.items():
            store.costs[name] += count
        return self._task.training_scores(batch.rows, results)

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        items, owners, asking = self._training.items(split), self._training.owners, Lock()
        source, rows = Path(items.source).name, np.arange(items.first, items.stop)
        rows = rows if owners is None else rows[owners[self._task.anchors(source, rows)] % workers == worker]

        def pull(ids: Ids) -> Values:
            with asking:
                store.request(Slice(step, 0, 0, 0), dict.fromkeys(self._model.spec.tables, ids))
                return store.receive()

        values = pull(np.empty(0, np.uint64)).dense
        if self._model.spec.tables and self._model.device == "cpu":  # The next pull may take these arrays' memory.
            values = {name: each.copy() for name, each in values.items()}
        inference = self._model.inference(values, lambda ids: pull(ids).rows[TABLE].copy())
        graph, features, noise = self._graph, self._features, StepRandomness(self._settings.seed, split)
        sampled = split == "valid" and self._settings.validation == "sampled"

        def outputs_of(nodes: Indices) -> Floats:
            if sampled:
                outputs = inference.sampled(graph, features, nodes, self._settings.fanouts, noise)
            else:
                outputs = inference.exact(graph, features, nodes)[0]
            check_finite(outputs, step)
            return outputs

        size = _VALIDATION_ROWS if sampled else max(1, len(rows))
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        yield from self._compute.map(partial(self._task.scores, values, outputs_of, source), parts)

    def _for_training(
        self, features: Features | None, seeds: Indices, noise: StepRandomness, counts: Counter[str], hidden: Indices
    ) -> Sample:
        model, drawing = self._model, (seeds, self._settings.fanouts, noise, counts, hidden)
        if model.device == "cpu":
            return model.sampler.draw(self._graph, features or self._features, *drawing)
        from paceline.models.graph.on_gpu import copied_if_they_fit, sent_ahead

        with self._copying:
            if features is None and self._on_gpu is None and not noise.input_dropout:  # That acts in main memory.
                self._on_gpu = copied_if_they_fit(self._features, model.device)
        sample = model.sampler.draw(self._graph, features or self._on_gpu or self._features, *drawing)
        return sent_ahead(sample, model.device, model.is_sage and self._settings.aggregator != "lstm")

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
        taken = (np.arange(rows) + rows * piece.step) % len(self._training.items("train"))
        batch = self.parse(_BatchRows(piece.step, taken, taken), features)
        store.request(piece, batch.ids)
        self.learn(store, piece, batch)
        self._rehearsals += 1


class _UnderLoss:
    """A `Differentiable`: the network under its task's loss."""

    def __init__(self, model: GraphModel, task: GraphTask, values: Values) -> None:
        self._network, self._task, self._values = model.network(values.dense, training=True), task, values
        self._device = model.device

    def gradients(self, batch: GraphBatch, rows: slice, results: Floats) -> Iterator[tuple[str, Gradient]]:
        (sample, of_task, places), own = batch.pieces[rows.start], dict[str, Floats]()

        def loss_gradient(outputs: Floats) -> Floats:
            results[rows], grads, of_own = self._task.gradient(self._values.dense, outputs, of_task)
            own.update(of_own)
            return grads

        sample = sample if places is None else sample.with_rows(self._values.rows[TABLE].take(places, axis=0))
        for name, gradient in self._network.gradients(sample, loss_gradient):
            yield name, RowGradients(self._for_summing(places), gradient) if name == TABLE else gradient
        yield from ((name, self._for_summing(gradient)) for name, gradient in own.items())

    def _for_summing(self, array: Any) -> Any:
        if self._device == "cpu":
            return array
        from paceline.gpu import upload

        return upload(array, self._device)
