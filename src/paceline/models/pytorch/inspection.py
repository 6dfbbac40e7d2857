"""Inspecting a model before training: which tensors learn, change or stay constant, and what is unsupported."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.arrays import digest
from paceline.errors import InputError
from paceline.models.pytorch.built import BuiltModel, needs_an_argument
from paceline.models.pytorch.eager_optimisers import is_standard
from paceline.models.pytorch.forking import in_fork_or_here
from paceline.models.pytorch.sync_batch_norm import synchronised_layers
from paceline.models.pytorch.table_rules import table_rule
from paceline.models.pytorch.tensors import arrays_in, to_array
from paceline.models.pytorch.user_code import part_name

_SINGLE_TYPES = {torch.float32, torch.bfloat16}  # Their gradients are summed in float32.
_MOST_EXTREMES = 1 << 22  # The limit on a running extreme's size times the batch size.


def inspect_model(built: BuiltModel, example: Callable[[], Any], batch: int) -> dict[str, Any]:
    """Return the model's features. `example` returns some rows, to see which buffers a forward pass changes."""
    optimiser, scheduler = built.make_optimiser(0)
    features = describe_model(built, [optimiser])
    moving = in_fork_or_here(partial(_moving_buffers, built, example(), batch)) if built.buffer_names else {}
    for name, traits in moving.items():
        features["tensors"][name] |= {"role": "moving", "left_out": False} | dict.fromkeys(traits, True)
    later = {"callbacks": bool(built.job.callbacks), "plateau": bool(scheduler) and needs_an_argument(scheduler.step)}
    return (
        features
        | {name: True for name, has in later.items() if has}
        | {
            "custom_optimizer": not is_standard(optimiser),
            "custom_schedule": bool(scheduler) and not type(scheduler).__module__.startswith("torch.optim."),
            "optimizer_has_eval": callable(getattr(optimiser, "eval", None)),
        }
        | ({"plateau_mode": getattr(scheduler, "mode", None)} if later["plateau"] else {})
    )


def describe_model(built: BuiltModel, optimisers: Sequence[torch.optim.Optimizer]) -> dict[str, Any]:
    """Return the features that show without running the model. All its buffers count as constants."""
    _refuse_unsupported(built, optimisers)
    stepped = {id(each) for optimiser in optimisers for group in optimiser.param_groups for each in group["params"]}
    learned = [name for name, each in built.parameters.items() if each.requires_grad and id(each) in stepped]
    types = {built.parameters[name].dtype for name in learned} or {torch.float32}
    if types != {torch.float64} and not types <= _SINGLE_TYPES:
        raise InputError(
            f"The model learns in {' and '.join(sorted(map(str, types)))}, but must learn in float32 and bfloat16, or "
            "all in float64. For float16, keep float32 parameters and use torch.autocast in the loss."
        )
    for table in built.tables.values():
        table._loaded()
    rules = {name: table_rule(name, table, optimisers[0]) for name, table in built.tables.items()}
    if not learned and not any(rules.values()):
        raise InputError("The optimizer holds no parameter that requires a gradient, so nothing would learn.")
    summable = types if types == {torch.float64} else _SINGLE_TYPES
    tensors = {
        name: _describe_tensor(built.tensor(name), id(built.tensor(name)) in stepped, summable)
        for name in [*built.parameters, *built.buffer_names]
    }
    return {
        "tensors": tensors,
        "tables": {name: asdict(table._spec) for name, table in built.tables.items()},
        "normalises_batches": "batch normalisation" in slice_dependent_layers(built),
        "frozen_tables": [name for name, rule in rules.items() if rule is None],
        "state_dict": _state_names(built),
        "double": types == {torch.float64},
        "clip_norm": None if built.job.clip_norm is None else float(built.job.clip_norm),
        "optimizer": " and ".join(type(each).__name__ for each in optimisers),
    }


def slice_dependent_layers(built: BuiltModel) -> dict[str, list[str]]:
    """Return the layers whose result depends on how a batch is cut."""
    synchronised = synchronised_layers(built.module)
    found = {
        "batch normalisation": [each for each in batch_norms(built.module) if each not in synchronised],
        "dropout": [],
    }
    for name, each in built.module.named_modules():
        rate = each.p if isinstance(each, nn.modules.dropout._DropoutNd) else getattr(each, "dropout", 0)
        if each.training and isinstance(rate, float | int) and rate > 0:
            found["dropout"].append(name)
    return {kind: names for kind, names in found.items() if names}


def batch_norms(module: nn.Module) -> list[str]:
    """Return the layers that compute statistics of the batch. A layer in eval mode uses its stored ones instead."""
    return [
        name
        for name, each in module.named_modules()
        if isinstance(each, nn.modules.batchnorm._BatchNorm) and (each.training or each.running_mean is None)
    ]


def attribute_digests(built: BuiltModel) -> dict[str, str]:
    """Return a digest of each module attribute that is neither a parameter nor a buffer."""
    standard = vars(torch.nn.Module()).keys() | {"_spec", "_flat_weights", "_flat_weight_refs"}
    derived = ("weight", "_orig")  # weight_norm and similar hooks recompute these from parameters.
    return {
        f"{name}.{key}".lstrip("."): digest(arrays_in(value))
        for name, module in built.module.named_modules()
        for key, value in vars(module).items()
        if key not in standard and not (key.endswith(derived) and module._forward_pre_hooks)
    }


def _refuse_unsupported(built: BuiltModel, optimisers: Sequence[torch.optim.Optimizer]) -> None:
    for optimiser in (each for each in optimisers if needs_an_argument(each.step)):
        raise InputError(
            f"{type(optimiser).__name__} computes the loss several times within a step, but a step here has one "
            "summed gradient. Use an optimiser that needs no closure, such as SGD or Adam."
        )
    own = set(map(id, built.module.parameters()))
    if any(
        id(each) not in own for optimiser in optimisers for group in optimiser.param_groups for each in group["params"]
    ):
        raise InputError(
            "The optimizer holds a tensor of another model. Build it from this model's parameters, or put all the "
            "modules that learn in one torch.nn.ModuleDict."
        )
    for name, each in built.module.named_modules():
        if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm is not None:
            raise InputError(
                f"{part_name(name)} has max_norm, which changes its weights outside the optimiser. "
                "Normalise its output."
            )


def _describe_tensor(tensor: Tensor, is_held: bool, types: set[torch.dtype]) -> dict[str, Any]:
    """Describe a tensor; see `features.having`. False traits are left out, to keep manifests small."""
    frozen = is_held and not tensor.requires_grad
    traits = {"frozen": frozen, "thawable": frozen and tensor.dtype in types and tensor.layout == torch.strided}
    traits["infinite"] = _is_infinite(tensor)
    layout = {} if tensor.layout == torch.strided else {"layout": str(tensor.layout).removeprefix("torch.")}
    return {
        "role": "learned" if is_held and tensor.requires_grad else "constant",
        "shape": list(tensor.shape),
        "dtype": str(tensor.dtype)[6:],
        "left_out": tensor.requires_grad and not is_held,
        **layout,
    } | {trait: True for trait, has in traits.items() if has}


def _is_infinite(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.isfinite().all()


def _moving_buffers(built: BuiltModel, rows: Any, batch: int) -> dict[str, list[str]]:
    """Return the traits of each buffer that a forward pass changes."""
    before = {name: built.tensor(name).clone() for name in built.buffer_names}
    versions = built.versions(before)
    with torch.no_grad():
        built.loss(rows)
        moving, written = {}, built.versions(before)
        for name, was in before.items():
            if (now := built.tensor(name)).shape != was.shape:
                raise reshaped_buffer_error(name)
            if written[name] != versions[name] or to_array(now).tobytes() != to_array(was).tobytes():
                moving[name] = ["infinite"] * _is_infinite(now)
                if _is_infinite(was) and was.numel() * batch <= _MOST_EXTREMES:
                    moving[name] += ["lowest"] * bool(was.isposinf().all()) + ["highest"] * bool(was.isneginf().all())
                now.copy_(was)
    _state_names(built)  # The pass may have registered a buffer, which no checkpoint would hold.
    return moving


def reshaped_buffer_error(name: str) -> InputError:
    return InputError(
        f"The buffer {name} changes its shape. Give it its final shape when the model is made. If the first batch "
        "sets the shape, as in quantisation-aware training, run one batch through the model inside the job's `model`."
    )


def _state_names(built: BuiltModel) -> dict[str, list[str]]:
    """Return, for each name in the state_dict, what holds it: ["tensor", name], or ["ids" | "rows", table]."""
    holders = {id(built.tensor(name)): ["tensor", name] for name in [*built.parameters, *built.buffer_names]}
    for name, table in built.tables.items():
        holders |= {id(table.ids): ["ids", name], id(table.rows): ["rows", name]}
    state = built.module.state_dict(keep_vars=True)
    if unknown := [name for name, value in state.items() if id(value) not in holders]:
        raise InputError(f"The state_dict's {unknown[0]} is neither a parameter nor a buffer. Register it as one.")
    return {name: holders[id(value)] for name, value in state.items()}
