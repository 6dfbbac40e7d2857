"""Experiments that explain why a user's model gives different results on slices than on the whole batch."""

from typing import Any

import torch

from paceline.arrays import Indices, digest
from paceline.gpu import seed_gpu
from paceline.models.pytorch.built import BuiltModel
from paceline.models.pytorch.inspection import attribute_digests, slice_dependent_layers
from paceline.models.pytorch.item_reader import Reader
from paceline.models.pytorch.preflight import NOT_A_MEAN
from paceline.models.pytorch.tensors import arrays_in, to_device
from paceline.models.pytorch.trials import SlicedBatch, classify_loss
from paceline.models.pytorch.user_code import list_parts, seed_all

_EXACT = "or pass --exact, under which it acts on fixed grains and every cluster gives the same bits"


def diagnose(built: BuiltModel, reader: Reader, indices: Indices) -> list[str]:
    causes, layers, whole = [], slice_dependent_layers(built), reader.read(indices, 0)
    attributes, buffers = attribute_digests(built), {name: built.tensor(name).clone() for name in built.buffer_names}

    written: set[str] = set()

    def loss(rows: Any, seed: int = 0) -> float:
        seed_all(seed)
        seed_gpu(built.device, seed)
        with torch.no_grad():
            value = built.loss(to_device(rows, built.device)).item()
            for name, was in buffers.items():
                if digest(arrays_in(built.tensor(name))) != digest(arrays_in(was)):
                    written.add(name)
                built.tensor(name).copy_(was)
        return value

    first, again, reseeded = loss(whole), loss(whole), loss(whole, 1)
    changed = [name for name, found in attribute_digests(built).items() if found != attributes.get(name)]
    if names := layers.get("batch normalisation"):
        causes.append(
            f"Batch normalisation ({list_parts(names)}) takes its statistics from each worker's slice, not from the "
            f"whole batch. Use SyncBatchNorm, GroupNorm or LayerNorm, {_EXACT}."
        )
    if own := sorted(name for name in written if name.rpartition(".")[0] not in layers.get("batch normalisation", ())):
        causes.append(
            f"Hidden state: the buffer {list_parts(own)} is updated from each worker's slice, and the changes are "
            "averaged, which suits neither a count nor a value that the same pass reads. "
            f"Keep only a running mean, {_EXACT}."
        )
    if changed:
        causes.append(
            f"Hidden state: {list_parts(changed)} changes as the model runs, but is neither a parameter nor a buffer, "
            "so each process has its own and no checkpoint holds it. Do without it, or make it a buffer."
        )
    elif first != again:
        causes.append(
            "Hidden state or unseeded randomness: the same rows and parameters gave two losses. Look for a global, "
            "a counter or a generator of the job's own. Keep state in buffers, and draw from torch's generator."
        )
    if "dropout" in layers or (first == again != reseeded):
        where = f" ({list_parts(layers['dropout'])})" if "dropout" in layers else ""
        causes.append(
            f"Dropout or other randomness{where} draws anew for each worker's slice. The model is as good, but not "
            f"the same. Accept that, {_EXACT}."
        )
    return causes + faults_of_loss(built, reader, indices)


def faults_of_loss(built: BuiltModel, reader: Reader, indices: Indices) -> list[str]:
    form = classify_loss(built, [SlicedBatch.of(reader, indices)])
    return [f"The loss {NOT_A_MEAN[form]}"] if form in NOT_A_MEAN else []
