"""A federated job's model as a PyTorch module."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from paceline.arrays import Array, Floats, Indices, on_host
from paceline.errors import InputError, PacelineError
from paceline.federated.encoding import is_regression, outputs_of, width_of
from paceline.federated.examples import Examples
from paceline.federated.local_training import LocalTrainer, Loss, Read, default_loss
from paceline.federated.settings import FederatedSettings
from paceline.federated.snapshot import ModuleSnapshot, overwrite
from paceline.federated.stopping import StopCheck, never_stop
from paceline.federated.strategies import Tensors
from paceline.federated.updates import has_changed
from paceline.gpu import seed_gpu, upload
from paceline.metrics import evaluation
from paceline.metrics.objectives import Supervised
from paceline.metrics.scores import Scores
from paceline.models.layers.modules import MLP, in_precision
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.eager_optimisers import is_standard
from paceline.models.pytorch.inspection import batch_norms, reshaped_buffer_error
from paceline.models.pytorch.item_reader import ItemReader
from paceline.models.pytorch.tensors import to_array, to_device
from paceline.models.pytorch.user_code import load_job, part_name, seed_all, user_code
from paceline.trainer.devices import taken
from paceline.user_job import whole_set_metrics

_SCORED_ITEMS = 256


@dataclass(frozen=True)
class ModelSize:
    """The argument of a job's `model`, if it takes one."""

    inputs: int
    outputs: int


class _Layers(nn.Module):
    def __init__(self, shapes: dict[str, tuple[int, ...]]) -> None:
        super().__init__()
        weights = [shape for shape in shapes.values() if len(shape) == 2]
        self.layers = MLP([weights[0][1], *(outputs for outputs, _ in weights)])

    def forward(self, values: Tensor) -> Tensor:
        logits: Tensor = self.layers(values.flatten(1))
        return logits


def _cnn(shape: list[int], classes: int) -> nn.Module:
    """Return the CNN of the FedAvg paper."""
    height, width = shape
    blocks = [
        each for sizes in ((1, 32), (32, 64)) for each in (nn.Conv2d(*sizes, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    ]
    return nn.Sequential(
        *blocks, nn.Flatten(), nn.Linear(64 * (height // 4) * (width // 4), 512), nn.ReLU(), nn.Linear(512, classes)
    )


def _loss_of(objective: Supervised) -> Loss:
    def loss(module: nn.Module, batch: list[Tensor]) -> Tensor:
        inputs, labels, *weights = batch
        outputs = module(inputs) if objective.output_axes == 2 else module(inputs)[:, 0]
        total, count = objective.loss(outputs.float(), labels, weights[0] if weights else torch.ones_like(labels))
        return total / count

    return loss


def _freeze_unoptimised(module: nn.Module, optimiser: torch.optim.Optimizer) -> None:
    """Freeze the parameters that the optimiser lacks. One that has none is a placeholder, and freezes nothing."""
    stepped = {id(each) for group in optimiser.param_groups for each in group["params"]}
    if any(id(each) in stepped for each in module.parameters()):
        for each in module.parameters():
            each.requires_grad = each.requires_grad and id(each) in stepped


def _is_sgd(optimiser: torch.optim.Optimizer, settings: FederatedSettings) -> bool:
    """Whether it takes the very steps that the settings ask for."""
    wanted = {"lr": settings.lr, "momentum": settings.momentum, "weight_decay": 0, "nesterov": False}
    return type(optimiser) is torch.optim.SGD and all(
        group[name] == value for group in optimiser.param_groups for name, value in wanted.items()
    )


def _flags_of(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if isinstance(each, int | None) and name != "training"}


def _as_array(tensor: Tensor) -> Array:
    """Return a copy, since a tensor shared with numpy cannot be resized. bfloat16 widens to float32 exactly."""
    return to_array(tensor.detach().to(torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype, copy=True))


class FederatedModule:
    def __init__(
        self,
        settings: FederatedSettings,
        features: dict[str, Any],
        shapes: dict[str, tuple[int, ...]] | None,
        objective: Supervised,
        worker: int = 0,
    ) -> None:
        torch.set_num_threads(1 if settings.exact else settings.threads)
        self._settings, self._built, self._objective = settings, None, objective
        self._is_regression = is_regression(features)
        self._device = torch.device(taken(settings.device, worker, settings.exact))
        self._image = None if features.get("columns", True) else (1, *features["shape"])
        self._optimiser: torch.optim.Optimizer | None = None
        seed_all(settings.seed)
        if settings.has_own_model:
            size = ModelSize(width_of(features), outputs_of(features)) if "columns" in features else None
            self._built = BuiltModel(load_job(settings.model), settings.seed, str(self._device), size)
            if self._built.tables:
                raise InputError("A federated model cannot have paceline's tables. Use torch.nn.Embedding.")
            self.net = self._built.module
            with suppress(*[PacelineError] * (settings.optimizer == "sgd")):  # Under SGD it is never stepped.
                self._optimiser = self._built.make_optimiser(0)[0]
                _freeze_unoptimised(self.net, self._optimiser)
        else:
            net = _Layers(shapes) if shapes else _cnn(features["shape"], len(features["classes"]))
            self.net = net.to(self._device)
        # A tied tensor appears once. `_names` maps each of its state_dict names to that one.
        tensors, state = dict(self.net.named_parameters()) | dict(self.net.named_buffers()), self._state()
        holders = {id(each): name for name, each in tensors.items()}
        self._names = {name: holders[id(each)] for name, each in state.items() if id(each) in holders}
        learned = {name for name, each in self.net.named_parameters() if each.requires_grad}
        self._shared = learned | set(self._names.values())
        # Frozen parameters count as buffers, so that no optimiser or noise moves them.
        self.buffers = [name for name in tensors if name in self._shared and name not in learned]
        self._shapes = {
            name: each.shape for name, each in tensors.items() if name in self._shared or not each.is_complex()
        }
        # The initial values of non-persistent buffers. Each client keeps its own, and never sends them.
        self.unshared = {name: _as_array(tensors[name]) for name in self._shapes.keys() - self._shared}
        self._flags = {name: _flags_of(self._owner(name)) for name in self.unshared}
        # Simulated clients share this module. Under privacy it is restored between them.
        self._as_built = ModuleSnapshot(self.net) if self._built and settings.epsilon is not None else None

    def state_dict_features(self) -> dict[str, Any]:
        """Return the features from which a state_dict is made without the user's code."""
        layouts = {name: str(each.layout).removeprefix("torch.") for name, each in self._tensors().items()}
        sparse = {name: layouts[holder] for name, holder in self._names.items() if layouts[holder] != "strided"}
        return {"state_dict": self._names} | ({"sparse": sparse} if sparse else {})

    def validate(self) -> list[str]:
        """Raise if the model cannot be trained or saved. Otherwise return notices for the user."""
        for name in [name for name in self._state() if name not in self._names][:1]:
            raise InputError(f"The state_dict's {name} is neither a parameter nor a buffer. Register it as one.")
        learned = {name: each for name, each in self.net.named_parameters() if each.requires_grad}
        if not learned:
            raise InputError("The job's model has no parameter that requires a gradient, so nothing would learn.")
        for name in [name for name, each in learned.items() if each.is_complex()][:1]:
            raise InputError(f"The parameter {name} is complex. Hold it as real numbers, with torch.view_as_real.")
        for name in [name for name, each in learned.items() if not each.isfinite().all()][:1]:
            raise InputError(f"The parameter {name} is not finite. If it is a mask, register it as a buffer.")
        return [*self._unused_parts_of_job(), *self._parts_in_eval_mode()]

    def _unused_parts_of_job(self) -> Iterator[str]:
        assert self._built is not None
        optimiser, settings = self._optimiser if self._settings.optimizer == "sgd" else None, self._settings
        if optimiser is not None and not is_standard(optimiser):
            yield (
                f"Warning: clients take plain SGD steps, so the step of the job's {type(optimiser).__name__} "
                "and its hooks never run. Whatever they maintain, such as an average of the weights, will be saved "
                "with its initial values. To use it, add --optimizer job."
            )
        elif optimiser is not None and not _is_sgd(optimiser, settings):
            yield (
                f"Clients take SGD steps at --lr {settings.lr:g}, and not those of the job's "
                f"{type(optimiser).__name__}. To use it, add --optimizer job."
            )
        job = self._built.job
        if unused := [name for name in ("schedule", "clip_norm") if getattr(job, name) is not None]:
            yield f"Warning: federated training does not use the job's {' or '.join(unused)}. See --lr and --clip."
        unused = [name for name in ("sample_weights", "lengths", "average") if getattr(job, name) is not None]
        unused += [name for name in ("drop_last", "callbacks", "loggers") if getattr(job, name)]
        if unused := unused + ["metrics, which must be a function here"] * bool(whole_set_metrics(job)):
            yield f"Warning: federated training does not use the job's {' or '.join(unused)}."

    def _parts_in_eval_mode(self) -> Iterator[str]:
        parts = {name: each for name, each in self.net.named_modules() if not each.training}
        outermost = [name for name in parts if name.rpartition(".")[0] not in parts]
        learns = any(each.requires_grad for name in outermost for each in parts[name].parameters())
        if names := ", ".join(map(part_name, outermost[:8])):
            yield (
                f"{'Warning: these' if learns else 'These'} parts of the model stay in eval mode, with no dropout and "
                f"with their stored batch statistics: {names}. To change that, call .train() on them."
            )

    def seed(self, seed: int) -> None:
        seed_all(seed)
        seed_gpu(self._device, seed)

    def batch_norms(self) -> list[str]:
        return batch_norms(self.net)

    def values(self) -> Tensors:
        """Return the parameters and buffers as arrays, without running the user's code."""
        return {name: _as_array(each) for name, each in self._tensors().items()}

    def load(self, values: Tensors) -> None:
        if self._as_built is not None:
            self._as_built.restore()
        for name, each in self._tensors().items():
            array = values[name] if name in self._shared else values.get(name, self.unshared[name])
            if name in self.unshared and has_changed(_as_array(each), array):
                vars(self._owner(name)).update(self._flags[name])  # Reset its flags, so that a cache is filled again.
            value = torch.from_numpy(np.array(array)).to(each.dtype)
            overwrite(each, value if each.layout == torch.strided else value.to_sparse(layout=each.layout))

    def trainer(
        self, examples: Examples, epoch: int, check: StopCheck = never_stop, correction: Tensors | None = None
    ) -> LocalTrainer:
        settings, built = self._settings, self._built
        self.net.train() if built is None else built.set_training(True)
        is_plain = examples.weights is None and not self._is_regression
        own: Loss = default_loss if is_plain else _loss_of(self._objective)

        def loss(module: nn.Module, batch: Any) -> Tensor:
            with in_precision(self._device, settings.precision):
                return own(module, batch) if built is None else built.loss(batch)

        def own_optimiser() -> torch.optim.Optimizer:
            assert built is not None
            optimiser = built.make_optimiser(0)[0]
            _freeze_unoptimised(self.net, optimiser)
            return optimiser

        return LocalTrainer(
            self.net,
            loss,
            self._reader(examples, epoch),
            settings.batch,
            settings.lr,
            settings.momentum,
            settings.proximal if settings.strategy == "fedprox" else 0.0,
            mixes_rows=built is not None and examples.inputs is None and built.job.collate is not None,
            check=check,
            own_optimiser=own_optimiser if settings.optimizer == "job" else None,
            correction={name: upload(each, self._device) for name, each in (correction or {}).items()},
        )

    def scorer(self, values: Tensors) -> Callable[[Floats], Floats]:
        self.load(values)
        self.net.eval()

        def logits(inputs: Floats) -> Floats:
            with torch.no_grad(), user_code():
                found = self.net(self._shaped(inputs)).reshape(len(inputs), -1).float()
            is_whole = found.shape[1] > 1 or self._is_regression
            return on_host(found if is_whole else torch.cat([torch.zeros_like(found), found], 1))

        return logits

    def evaluation(self, values: Tensors, examples: Examples) -> evaluation.Evaluation:
        """Score the examples with the job's own loss and metrics."""
        assert self._built is not None
        self.load(values)
        self.net.eval()
        read, parts = self._reader(examples, 0), []
        for rows in np.array_split(np.arange(len(examples)), -(-len(examples) // _SCORED_ITEMS)):
            with torch.no_grad():
                means = {"loss": self._built.loss(batch := read(rows)).item()} | self._built.metrics(batch)
            parts.append(
                Scores.of_totals({name: mean * len(rows) for name, mean in means.items()} | {"rows": len(rows)})
            )
        return evaluation.Evaluation(parts)

    def _owner(self, name: str) -> nn.Module:
        return self.net.get_submodule(name.rpartition(".")[0])

    def _state(self) -> dict[str, Any]:
        with user_code():
            return self.net.state_dict(keep_vars=True)

    def _tensors(self) -> dict[str, Tensor]:
        """Look the tensors up again, since a module may replace them. Skip unshared ones that changed shape."""
        now = dict[str, Tensor](self.net.named_parameters(remove_duplicate=False))
        now |= self.net.named_buffers(remove_duplicate=False)
        same = {name: now[name] for name, shape in self._shapes.items() if name in now and now[name].shape == shape}
        for name in sorted(self._shared - same.keys())[:1]:
            raise reshaped_buffer_error(name)
        return same

    def _shaped(self, inputs: Floats) -> Tensor:
        tensor = upload(inputs, self._device)
        return tensor if self._image is None else tensor.view(len(inputs), *self._image)

    def _reader(self, examples: Examples, epoch: int) -> Read:
        inputs, labels, indices = examples.inputs, examples.labels, examples.indices
        if inputs is not None and labels is not None:
            more: list[Any] = [labels] if examples.weights is None else [labels, examples.weights]
            return lambda rows: [
                self._shaped(inputs[rows]),
                *(upload(each[rows], self._device) for each in more),
            ]
        assert self._built is not None
        reader = ItemReader(self._built.job, examples.source, self._settings.seed)

        def read(rows: Indices) -> Any:
            return to_device(reader.read(rows if indices is None else indices[rows], epoch), self._device)

        return read
