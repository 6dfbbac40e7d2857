"""A model of rows of sparse features: how it parses them, its PyTorch module, and its parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from paceline.arrays import Array, Floats, Indices
from paceline.data.formats import Parser
from paceline.data.lines import Lines
from paceline.data.reading import every_target
from paceline.data.records import Records
from paceline.data.sparse import SparseRows
from paceline.embedding.limited import rows_holding
from paceline.kernels.keyed import key_for
from paceline.models.layers.dropout import Dropout
from paceline.models.rows.axes import NamedAxis
from paceline.models.rows.settings import RowSettings
from paceline.models.rows.targets import objective_of
from paceline.ps.layout import ModelSpec, Part, Values
from paceline.ps.ledger import Slice
from paceline.ps.shard import Shard
from paceline.trainer.batch import Batch, RowNetwork
from paceline.transport.message import Message

if TYPE_CHECKING:
    from torch import nn

    from paceline.models.rows.autograd import ModelDefinition


@dataclass(frozen=True)
class FeatureBatch(Batch):
    """Rows of any number of features, each an id of the model's one table and a value."""

    offsets: Indices  # of each row's features
    places: Array  # of each feature's id, among the distinct ids
    values: Floats
    sent: dict[int, Any] = field(default_factory=dict, kw_only=True)  # What a GPU has of each piece, by its first row.

    def sightings(self) -> dict[str, Array]:
        """Return how many of the rows hold each id. Only --min-count asks."""
        return {name: rows_holding(self.offsets, self.places, len(ids)) for name, ids in self.ids.items()}


class RowModel(ABC):
    """A job's parser and model. By default, its PyTorch `module` is computed under autograd.

    A subclass with compiled kernels overrides `network`, and then never imports PyTorch.
    """

    spec: ModelSpec
    parser: Parser
    rows_per_thread = 256  # Work is not split over threads below this many rows each.
    counts_nonzero = False  # Whether the summary tells how many of the table's values are not zero.
    has_own_layers = False  # Whether the module is a user's, which may have constant buffers and dropout.
    dropout = table_l2 = 0.0

    def __init__(self, settings: RowSettings, features: dict[str, Any], device: str) -> None:
        self.settings, self.features, self.device, self.targets = settings, features, device, every_target(features)
        self.objective = objective_of(self.targets, settings.label_weights)
        self.outputs = sum(each.outputs for each in self.targets)
        self.logits_shape = (self.outputs,) if self.objective.output_axes > 1 else ()  # of one row's

    @property
    def precision(self) -> str:
        return "fp32"

    @abstractmethod
    def module(self) -> "nn.Module":
        """Return a module that maps `autograd.Inputs` to the objective's logits."""

    @abstractmethod
    def batch_of(self, rows: SparseRows) -> FeatureBatch:
        """Return the batch of what its `parser` has read."""

    @abstractmethod
    def axes(self) -> dict[str, tuple[NamedAxis | None, ...]]:
        """Return what lies along each tensor's axes, where that is the features or the labels. A table has one."""

    def parse(self, records: Records, lines: Lines, *, need_labels: bool, skip_bad: bool) -> FeatureBatch:
        return self.batch_of(self.parser(records, lines, need_labels=need_labels, skip_bad=skip_bad))

    def check_adaptation(self, earlier: "RowModel") -> None:
        """Refuse --from if `axes` would not keep what the earlier model has learned."""
        return None

    @property
    def input_features(self) -> dict[str, Any]:
        """Return the features as far as scoring reads them."""
        return self.features

    def input_sizes(self) -> tuple[int, int]:
        """Return how many fields and numbers the module is given."""
        return 1, 0

    def crossed_fields(self) -> list[list[int]]:
        return []

    def scoring_module(self) -> "nn.Module":
        return self.definition.module

    def stored_network(self, dense: Mapping[str, Floats]) -> Any:
        """Return an ONNX model from the fields' embeddings and the numbers, if that takes the module's place."""
        return None

    def initial_rows(self, earlier: dict[str, Any] | None = None) -> Iterator[Part]:
        """Yield the table's rows that do not start from their first values, but for those of an `earlier` model."""
        return iter(())

    def initial_values(self) -> dict[str, Floats]:
        return self.definition.initial_values()

    def network(self, values: Values, piece: Slice | None = None) -> RowNetwork:
        """Return the model that learns from this slice or, given none, the one that scores."""
        return self.definition.at(values, piece)

    def dropout_for(self, piece: Slice | None, positions: Indices) -> Dropout | None:
        """Return the dropout for these rows of a slice. Scoring has none."""
        if piece is None or not (self.dropout or self.has_own_layers):
            return None
        return Dropout(self.dropout, key_for(self.settings.seed, "dropout", piece.step), piece.start + positions)

    @cached_property
    def definition(self) -> "ModelDefinition":
        from paceline.models.rows.autograd import ModelDefinition

        return ModelDefinition(self)


@runtime_checkable
class StepBlockModel(Protocol):
    """A model whose steps are so light that one process takes many of them in one compiled call."""

    def parse_steps(self, records: Records, lines: Lines, batch: int, *, skip_bad: bool) -> FeatureBatch: ...

    def take_steps(self, shard: Shard, steps: Any) -> Floats:
        """Step the shard's parameters, and return the logits that the rows had before their steps."""

    def steps_to_arrays(self, steps: Any) -> dict[str, Array]: ...

    def steps_from_message(self, message: Message) -> FeatureBatch:
        """Refuse arrays that compiled code could not safely follow."""
