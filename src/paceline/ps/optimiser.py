"""How a shard steps its parameters once a step's gradients are summed."""

from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from paceline.arrays import Array, Floats, Indices, on_host
from paceline.kernels.jit import compiled
from paceline.ps.layout import Layout, Part

_ONLY_ROW = np.zeros(1, np.int64)


class Optimiser(Protocol):
    """One shard's dense tensors with their state, and the arithmetic for its tables' rows."""

    @property
    def nbytes(self) -> int: ...

    def values(self) -> dict[str, Array]:
        """Return flat views of what a worker needs for a step. The next step changes them."""

    def sketch(self) -> dict[str, Array]:
        """Return the sum and the absolute sum of each tensor that a user's code might change in one worker alone."""

    def numbers(self) -> dict[str, float]:
        """Return the numbers in the groups of a user's own kind of optimiser, for `paceline check`."""

    def averages(self) -> dict[str, Array]:
        """Return, flat, the averages that take the place of these tensors' values in scoring."""
        return {}

    def figures(self) -> dict[str, Any]:
        """Return what the last step has to add to the run's metrics, such as its rate."""
        return {}

    def validated(self, step: int, figure: float) -> None:
        """Hear how the model after this step did in validation. It may be told more than once."""
        return None

    def skip_step(self, step: int) -> None:
        """End a step that changes no parameter."""
        return None

    def states(self, table: str) -> int: ...

    def step_table(self, table: str, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None: ...

    def step_dense(self, sums: Mapping[str, Array], scale: float, clipped: float, step: int) -> None:
        """End a step. A gradient is `sums * scale * clipped`, and a tensor without one is left alone.

        A buffer's change is `sums * scale`.
        """

    def parts(self) -> Iterator[Part]: ...

    def load(self, part: Part) -> None: ...


class RuleOptimiser(Optimiser):
    """Steps everything by the model's one rule. A dense range is one long row."""

    def __init__(self, layout: Layout, server: int, stateful: bool = True) -> None:
        assert layout.spec.rule is not None
        self._rule, self._ranges = layout.spec.rule, layout.ranges[server]
        self._decays = layout.spec.decays
        self._table_rule, self._average = layout.spec.table_rule or self._rule, layout.spec.average * stateful
        self._states, self._table_states = (each.states * stateful for each in (self._rule, self._table_rule))
        self.blocks = {
            name: np.zeros((1, 1 + self._states + bool(self._average), span.stop - span.start), np.float32)
            for name, span in self._ranges.items()
        }

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self.blocks.values())

    def values(self) -> dict[str, Array]:
        return {name: block[0, 0] for name, block in self.blocks.items()}

    def averages(self) -> dict[str, Array]:
        return {name: block[0, -1] for name, block in self.blocks.items() if self._average}

    def sketch(self) -> dict[str, Array]:
        return {}

    def numbers(self) -> dict[str, float]:
        return {}

    def states(self, table: str) -> int:
        return self._table_states

    def step_table(self, table: str, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None:
        self._table_rule.apply(rows, slots, sums, scale, step)

    def step_dense(self, sums: Mapping[str, Array], scale: float, clipped: float, step: int) -> None:
        for name, total in sums.items():
            block, gradient, factor = self.blocks[name], on_host(total).reshape(1, -1), scale * clipped
            if decay := np.float32(self._decays.get(name, 0)):
                gradient, factor = gradient.astype(np.float32) * np.float32(factor) + decay * block[:, 0], 1.0
            self._rule.apply(block, _ONLY_ROW, gradient, factor, step)
            if self._average:
                _follow(block[0, -1], block[0, 0], np.float32(self._average_gain(step)))

    def _average_gain(self, step: int) -> float:
        """The average spans about the last quarter of the steps, up to its limit, so first values soon leave it."""
        return max(1 / self._average, 4 / (step + 3))

    def parts(self) -> Iterator[Part]:
        if self.blocks:
            yield Part({(name, self._ranges[name].start): block[0] for name, block in self.blocks.items()}, {})

    def load(self, part: Part) -> None:
        """Load the dense ranges of a part. Optimiser state that only one side has is skipped."""
        for (name, offset), block in part.dense.items():
            start, own = offset - self._ranges[name].start, self.blocks[name][0]
            own[: len(block), start : start + block.shape[1]] = block[: len(own)]
            if self._average and len(block) == 1:  # First values are their own average.
                own[-1, start : start + block.shape[1]] = block[0]


@compiled
def _follow(average: Floats, values: Floats, gain: np.float32) -> None:
    for at in range(len(values)):
        average[at] += (values[at] - average[at]) * gain
