"""The script's own optimisers, behind the shard that each worker holds."""

from collections.abc import Iterator, Mapping
from typing import Any

from paceline.arrays import Array, Floats, Indices
from paceline.errors import InputError
from paceline.models.loop.objects import LoopObjects
from paceline.models.pytorch.features import having
from paceline.models.pytorch.forward_writes import ForwardWrites
from paceline.models.pytorch.optimiser import gradients_of, sketch_of
from paceline.models.pytorch.outlines import SAVEABLE, Outlines, Unsaveable
from paceline.models.pytorch.step_figures import rate_of, squared_norm
from paceline.models.pytorch.tensors import to_array
from paceline.ps.layout import CONSTANT, OPTIMISER, VALUE, ModelSpec, Part
from paceline.ps.optimiser import Optimiser
from paceline.trainer.job_type import Features


class LoopOptimiser(Optimiser):
    """It cannot be made anew, so it is never empty: each state that is loaded replaces all of the one before."""

    def __init__(self, objects: LoopObjects, features: Features, spec: ModelSpec) -> None:
        self._objects, self._features, self._buffers = objects, features, set(spec.buffers)
        self._writes, self._outlines = ForwardWrites(objects, features, spec), Outlines(objects, "loop.")
        self._learned = set(spec.dense).difference(having(features, "infinite"))
        self._figures: dict[str, Any] = {}

    @property
    def nbytes(self) -> int:
        states = (
            state for each in self._objects.optimisers for state in each.state.values() if isinstance(state, dict)
        )
        held = [*self._objects.parameters.values(), *(each for state in states for each in state.values())]
        return sum(getattr(each, "nbytes", 0) for each in held)

    def values(self) -> dict[str, Array]:
        return {}

    def sketch(self) -> dict[str, Array]:
        saved = {holder for _, holder in self._features["state_dict"].values()}
        return sketch_of({name: self._objects.tensor(name) for name in saved})

    def numbers(self) -> dict[str, float]:
        return {}

    def figures(self) -> dict[str, Any]:
        return self._figures

    def validated(self, step: int, figure: float) -> None:
        if step > self._objects.validated_at:
            self._objects.validated_at = step
            for scheduler in self._objects.plateaus:
                scheduler.step(figure)

    def skip_step(self, step: int) -> None:
        self._figures = {"step": step, "lr": rate_of(self._objects.chosen[0])}

    def states(self, table: str) -> int:
        raise AssertionError("a loop has no tables")

    def step_table(self, table: str, rows: Floats, slots: Indices, sums: Array, scale: float, step: int) -> None:
        raise AssertionError("a loop has no tables")

    def step_dense(self, sums: Mapping[str, Array], scale: float, clipped: float, step: int) -> None:
        objects = self._objects
        gradients = gradients_of(objects, self._writes, self._buffers, sums, scale, clipped)
        self._figures = {"step": step, "lr": rate_of(objects.chosen[0]), "squares": squared_norm(gradients.values())}
        for optimiser in objects.chosen:
            is_sparse = type(optimiser).__name__ == "SparseAdam"
            held = [each for group in optimiser.param_groups for each in group["params"] if each in gradients]
            for parameter in held:
                parameter.grad = gradients[parameter].to_sparse(1) if is_sparse else gradients[parameter]
            if not type(optimiser).__module__.startswith("torch.optim."):
                objects.seed("optimiser", step)  # A random optimiser must draw alike in every process.
            optimiser.step()
            for parameter in held:
                parameter.grad = None

    def parts(self) -> Iterator[Part]:
        objects, arrays = self._objects, list[Array]()
        try:
            outline = {"state": self._outlines.encoded(objects.whole_state(), arrays)}
        except Unsaveable as error:
            raise InputError(
                f"The loop's optimizer, schedule or state holds a {error}, which cannot be saved. {SAVEABLE}"
            ) from None
        # A checkpoint is refused if any VALUE is not finite.
        slots = {name: VALUE if name in self._learned else CONSTANT for name in self._features["tensors"]}
        tensors = {(name, slot): to_array(objects.tensor(name)) for name, slot in slots.items()}
        return Part.bounded(tensors | self._outlines.slots(outline, arrays))

    def load(self, part: Part) -> None:
        for (name, slot), array in part.whole.items():
            if name != OPTIMISER:
                self._objects.assign(name, array)
            elif collected := self._outlines.collect(slot, array):
                self._objects.load_whole_state(self._outlines.decoded(collected[0]["state"], collected[1]))
