"""What a GPU gets ahead of a graph step, from the thread that samples."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from paceline.arrays import Indices
from paceline.data.graph import matrix
from paceline.data.graph.sampling import Block
from paceline.gpu import free_bytes, upload
from paceline.models.graph.features import Features
from paceline.models.graph.layers import on_device
from paceline.models.graph.sample import NodeInputs, Sample

_MOST_OF_FREE = 0.4  # The rest is for the steps, and for a second worker on the same GPU.


class DeviceFeatures(Features):
    """Dense features with a copy on the GPU. A sample then sends only its nodes' numbers, and any rows it fetched."""

    def __init__(self, features: Features, device: str) -> None:
        vars(self).update(vars(features))
        self._device, self._copy = device, torch.empty(self.held.shape, device=device)
        for span in matrix.chunks(*self.held.shape):
            self._copy[span] = upload(matrix.widened(self.held[span]), device)

    def rows(self, nodes: Indices, counts: Counter[str]) -> Any:
        return self._gathered(*self._locate(nodes, counts))

    def joined(self, nodes: Indices, offsets: Indices, neighbours: Indices, counts: Counter[str]) -> Any:
        places, fetched = self._locate(np.concatenate([nodes, neighbours]), counts)
        starts = upload(offsets[:-1], self._device)
        if len(fetched):
            rows = self._gathered(places, fetched)
            own, among = rows[: len(nodes)], torch.arange(len(nodes), len(places), device=self._device)
        else:
            rows, sent = self._copy, upload(places, self._device)
            own, among = rows.index_select(0, sent[: len(nodes)]), sent[len(nodes) :]
        return torch.cat([functional.embedding_bag(among, rows, starts, mode="mean"), own], 1)

    def _gathered(self, places: Indices, fetched: Any) -> Tensor:
        held = len(self._copy)
        rows = self._copy.index_select(0, upload(np.minimum(places, held - 1), self._device))
        if len(fetched):
            elsewhere = np.flatnonzero(places >= held)
            sources = upload(places[elsewhere] - held, self._device)
            rows[upload(elsewhere, self._device)] = upload(matrix.widened(fetched), self._device)[sources]
        return rows


def copied_if_they_fit(features: Features, device: str) -> Features:
    held = features.held
    fits = not matrix.is_sparse(held) and 0 < 4 * held.size <= _MOST_OF_FREE * free_bytes(device)
    return DeviceFeatures(features, device) if fits else features


def sent_ahead(sample: Sample, device: str, with_blocks: bool) -> Sample:
    """Only plain GraphSAGE takes its blocks on the GPU. Other layers first work on them in main memory."""
    blocks: list[Any] = sample.blocks
    if with_blocks:
        blocks = [
            block and Block._make(each if each is None else upload(each, device) for each in block) for block in blocks
        ]
    is_ready = isinstance(sample.inputs, np.ndarray) or (with_blocks and not isinstance(sample.inputs, NodeInputs))
    return replace(sample, inputs=on_device(sample.inputs, device) if is_ready else sample.inputs, blocks=blocks)
