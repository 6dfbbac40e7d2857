"""Each job as a plain PyTorch loop on one GPU: `plain_gpu.py WORK DEVICE DATA BATCH`. It prints what it timed.

It is also the job that paceline trains beside it, with `--arg rows=N`.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pyarrow import compute, csv
from torch import nn
from torch.nn import functional

import paceline

TABLE_ROWS, FANOUTS, CLIENTS = 1_000_000, (25, 10), 4


def job(rows: int = 1000, width: int = 2048, noisy: bool = False):
    def model():
        hidden = [layer for inputs in (256, width, width) for layer in (nn.Linear(inputs, width), nn.Tanh())]
        return nn.Sequential(*hidden, nn.Dropout(0.1 * noisy), nn.Linear(width, 10))

    inputs = torch.randn(rows, 256, generator=torch.Generator().manual_seed(0))
    return paceline.Job(
        model=model,
        data=torch.utils.data.TensorDataset(inputs, inputs[:, :10].argmax(1)),
        loss=lambda network, batch: functional.cross_entropy(network(batch[0]), batch[1]),
        optimizer=partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    )


def step(loss, *optimizers):
    loss.backward()
    for each in optimizers:
        each.step()
        each.zero_grad()
    return loss


def module(device, sizes, batch):
    own = job(*map(int, sizes.split(",")))
    optimizer = own.optimizer((network := own.model().to(device)).parameters())
    yield len(own.data)
    for rows in torch.randperm(len(own.data)).split(batch):
        yield step(own.loss(network, [each.to(device) for each in own.data[rows]]), optimizer)


def federated(device, sizes, batch):
    """One round of federated averaging, with everything but the rows on the GPU."""
    own = job(*map(int, sizes.split(",")))
    network, trained = own.model().to(device), []
    start = {name: each.clone() for name, each in network.state_dict().items()}
    torch.optim.SGD(network.parameters())  # The first takes seconds of imports.
    yield len(own.data)
    for client in torch.randperm(len(own.data)).chunk(CLIENTS):
        network.load_state_dict(start)
        optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
        for rows in client.split(batch):
            yield step(own.loss(network, [each.to(device) for each in own.data[rows]]), optimizer)
        trained.append({name: each.clone() for name, each in network.state_dict().items()})
    network.load_state_dict({name: sum(each[name] for each in trained) / CLIENTS for name in start})


def click(device, folder, batch):
    """The files are read by Arrow, on all threads. The table is on the GPU, with a sparse gradient."""
    table = nn.Embedding(TABLE_ROWS, 10, sparse=device.startswith("cuda")).to(device)  # The stand-in has no sparse.
    widths = [(273, 400), (400, 400), (400, 400)]
    layers = nn.Sequential(*(each for pair in widths for each in (nn.Linear(*pair), nn.ReLU())), nn.Linear(400, 1))
    of_table = (torch.optim.SparseAdam if table.sparse else torch.optim.SGD)(table.parameters())
    of_layers, files = torch.optim.Adam(layers.to(device).parameters()), sorted(Path(folder).iterdir())
    yield sum(path.read_bytes().count(b"\n") for path in files)
    for path in files:
        types = {f"f{at}": "float" if at < 14 else "string" for at in range(40)}
        options = csv.ReadOptions(autogenerate_column_names=True), csv.ParseOptions(delimiter="\t")
        columns = csv.read_csv(path, *options, csv.ConvertOptions(column_types=types)).combine_chunks().columns
        floats = torch.from_numpy(np.stack([each.fill_null(0).to_numpy() for each in columns[:14]], 1)).to(device)
        codes = [compute.dictionary_encode(each.chunk(0)).indices.to_numpy() for each in columns[14:]]
        ids = (torch.from_numpy(np.stack(codes, 1)).to(device) * 26 + torch.arange(26, device=device)) % TABLE_ROWS
        for rows in torch.randperm(len(ids)).to(device).split(batch):
            logits = layers(torch.cat([table(ids[rows]).flatten(1), floats[rows, 1:].clamp(min=0).log1p()], 1))
            yield step(functional.binary_cross_entropy_with_logits(logits, floats[rows, :1]), of_table, of_layers)


def graph(device, folder, batch, sampler="cpu"):
    """The features are on the GPU. Neighbours are drawn with replacement, which is the cheapest way."""
    sources, targets = (torch.tensor(each.to_numpy()) for each in csv.read_csv(f"{folder}/edges.csv").columns)
    nodes = csv.read_csv(f"{folder}/nodes.csv")
    features, labels = torch.from_numpy(np.load(f"{folder}/features.npy")), torch.tensor(nodes["label"].to_numpy())
    degrees, train = targets.bincount(minlength=len(labels)), np.flatnonzero(nodes["split"].to_numpy() == "train")
    starts, neighbours = degrees.cumsum(0) - degrees, torch.cat([sources[targets.argsort()], sources[:1]])
    degrees, starts, neighbours = (each.to(sampler) for each in (degrees, starts, neighbours))
    layers = nn.ModuleList([nn.Linear(2 * features.shape[1], 128), nn.Linear(256, int(labels.max()) + 1)]).to(device)
    features, labels, optimizer = features.to(device), labels.to(device), torch.optim.Adam(layers.parameters())

    def drawn(of, count):
        turns = torch.rand(len(of), count, device=sampler) * degrees[of, None]
        return neighbours[starts[of, None] + turns.long()]

    yield len(train)
    for seeds in torch.from_numpy(np.random.permutation(train)).to(sampler).split(batch):
        near, places = torch.cat([seeds[:, None], drawn(seeds, FANOUTS[0])], 1).unique(return_inverse=True)
        far, near, places = drawn(near, FANOUTS[1]).to(device), near.to(device), places.to(device)
        hidden = layers[0](torch.cat([functional.embedding_bag(far, features), features[near]], 1))
        hidden = functional.dropout(hidden.relu(), 0.2)
        logits = layers[1](torch.cat([functional.embedding_bag(places[:, 1:], hidden), hidden[places[:, 0]]], 1))
        yield step(functional.cross_entropy(logits, labels[seeds.to(device)]), optimizer)


def graph_on_gpu(device, folder, batch):
    return graph(device, folder, batch, sampler=device)


if __name__ == "__main__":
    work, device, data, batch = sys.argv[1:]
    steps = globals()[work](device, data, int(batch))
    rows, began = next(steps), time.time()
    for loss in steps:  # noqa: B007
        pass
    loss.item()
    print(json.dumps({"rows": rows, "seconds": time.time() - began}))
