"""What the step loop, the servers and the trainer call on a job during training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from paceline.arrays import Array
from paceline.metrics.scores import Scores
from paceline.ps.layout import Layout, ModelSpec, Part
from paceline.ps.ledger import Slice
from paceline.ps.optimiser import Optimiser
from paceline.ps.step_blocks import TakeStepBlock
from paceline.ps.store import Store
from paceline.transport.message import Message
from paceline.transport.sockets import Listener


class Learner(Protocol):
    """The part of a job that runs in a worker."""

    step_block: int  # The most steps that one slice may hold.
    parsers: int  # Threads that work ahead of the step. With 0, each slice is read when it is needed.

    @property
    def read(self) -> Callable[[Slice], Any]: ...

    def parse(self, read: Any, /) -> Any:
        """Return a batch, whose `ids` are the table rows that it is known to need."""

    def inputs(self, batch: Any) -> list[Array]:
        """Return arrays that identify this batch, so that `check` can tell whether two runs read the same rows."""

    def learn(self, store: Store, piece: Slice, batch: Any) -> Scores:
        """Pull the parameters from the store, compute the slice's gradients, push them, and commit."""

    def evaluate(self, store: Store, split: str, step: int, worker: int, workers: int) -> Iterator[Scores]:
        """Score this worker's batches of a split. No row is padded or repeated."""

    def warm_up(self) -> None:
        """Take a step on throwaway state, so that compiling does not delay the first real one."""

    def close(self) -> None: ...


class ReadAhead(Protocol):
    """Makes a worker's batches ready before their steps."""

    depth: int  # How many slices it wants to know of.

    def expect(self, pieces: Iterable[Slice]) -> None:
        """Start on these slices, and forget any others."""

    def take(self, piece: Slice) -> Any:
        """Return any slice's batch, expected or not. An error in reading it is raised only now."""

    def ready(self, piece: Slice) -> Any:
        """Return a slice's batch if it has been read, and otherwise None. It can still be taken."""

    def close(self) -> None: ...


@runtime_checkable
class LoadingLearner(Protocol):
    """A `Learner` that reads ahead by its own means, and not on the worker's threads."""

    def read_ahead(self) -> ReadAhead: ...


@runtime_checkable
class StepBlockLearner(Protocol):
    """A `Learner` whose steps are so cheap that it only parses the rows, and the server takes the steps."""

    def step_blocks(self, first: int, stop: int) -> list[Slice]:
        """Cut these steps into slices of many whole steps, in the same way on every worker."""

    def delegate(self, store: Store, piece: Slice) -> Callable[[], Scores]:
        """Read a step block and send it to the server. Return a function that waits for its scores."""


class Training(Protocol):
    """A job's state in one process, from which that process makes its learner or its optimiser."""

    spec: ModelSpec
    counts_nonzero: bool  # Whether the summary tells how many of the tables' values are not zero.

    take_step_block: TakeStepBlock | None  # How a server takes the steps that a `StepBlockLearner` sends.

    def initial_parts(self) -> Iterator[Part]: ...

    def optimiser(self, layout: Layout, index: int, step: int, in_worker: bool) -> Optimiser:
        """Return an optimiser with no state, for a shard after `step`.

        In a worker, it may update the learner's own tensors in place.
        """

    def learner(self, alone: bool) -> Learner: ...

    def digests(self) -> dict[str, str]:
        """Return digests of what this process built for itself, so that `check` can compare the processes."""

    def diagnose(self, piece: Slice) -> list[str]:
        """Return the reasons why slices of this batch might not add up to the whole, each with its remedy."""


@runtime_checkable
class Measuring(Protocol):
    """A `Training` with metrics of its own over a whole set."""

    def measure(self, outputs: list[dict[str, Array]]) -> dict[str, float | None]:
        """Return the figures, from the `Scores.outputs` of all batches in any order."""


class Reference(Protocol):
    """A plain loop over a job's batches."""

    def step(self, batch: Slice, start: list[Part], pushed: Part) -> tuple[float, Part, Part]:
        """Take a step from these values. Return the loss, what `Shard.gradient` would, and the new values.

        It computes its own gradient, but steps by the run's, `pushed`, since an optimiser may magnify rounding.
        """


@runtime_checkable
class Referenced(Protocol):
    """A `Training` that its user could also have written as a plain loop."""

    def reference(self, origin: list[Part], age: int) -> Reference:
        """`origin` is the state that the run starts from, after `age` earlier steps."""

    def faults_of_loss(self, piece: Slice) -> list[str]:
        """Return why the losses of this batch's slices do not add up to its own, if they do not."""


@runtime_checkable
class PartitionedTraining(Protocol):
    """A `Training` whose workers each hold a part of the data, and fetch the rest from each other."""

    def partition(self, measure: Callable[[], Sequence[float]]) -> tuple[Message, dict[str, Any]]:
        """Return the order that tells the workers their parts, and a report with the `speeds` that these are for."""


@runtime_checkable
class PartitionedLearner(Protocol):
    """The `Learner` of a `PartitionedTraining`."""

    def rehearse(self, store_around: Callable[[Store], Store]) -> None:
        """Compute an equal share of a step on throwaway state, so that its speed can be measured."""

    def occupy(self, order: Message, worker: int, listener: Listener) -> None:
        """Load this worker's part of the data, if it has not yet, and serve it at the listener."""

    def meet(self, peers: Mapping[int, str], generation: int) -> dict[str, int]:
        """Learn where the other workers serve their parts. Return the bytes that this one holds."""
