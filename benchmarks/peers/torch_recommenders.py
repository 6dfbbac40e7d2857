"""DIN, two towers and a small tower as plain PyTorch loops: `torch_recommenders.py NAME ROWS.npz BATCH`.

The rows are already tensors, and the table has sparse gradients and Adagrad. Prints what it timed.
"""

import json
import sys
import time
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

WARM_UP = 5


def mlp(*widths):
    layers = [each for pair in pairwise(widths) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class Tower(nn.Module):
    """The MODEL.py of the benchmark."""

    def __init__(self, fields, dim, numbers, outputs):
        super().__init__()
        self.layers = mlp(fields * dim + numbers, 256, 128, outputs)

    def forward(self, embeddings, numbers):
        return self.layers(torch.cat([embeddings.flatten(1), numbers], 1))


def model(shape):
    return Tower(*shape, shape.outputs)


def tower(table, rows):
    network = Tower(rows["ids"].shape[1] + 1, table.embedding_dim, 0, 1)

    def loss(ids, history, labels):
        history = functional.embedding_bag(history, table.weight, mode="mean", sparse=True)
        logits = network(torch.cat([table(ids), history[:, None]], 1), labels.new_empty((len(labels), 0)))
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels)

    return network, loss


def din(table, rows):
    dim, length = table.embedding_dim, rows["history"].shape[1]
    attention, deep = mlp(3 * dim + 1, 32, 1), mlp((rows["ids"].shape[1] + 3) * dim, 400, 400, 400, 1)
    recency = 1 / torch.arange(length, 0, -1)[None, :, None]

    def loss(ids, history, labels):
        fields, items = table(ids), table(history)
        target = fields[:, 1:2].expand_as(items)
        scores = attention(torch.cat([items, target, items * target, recency.expand(len(ids), -1, -1)], 2))
        sums, mean = (scores * items).sum(1) / length**0.5, (items * recency).sum(1) / recency.sum()
        logits = deep(torch.cat([fields.flatten(1), mean, sums, sums * fields[:, 1]], 1))
        return functional.binary_cross_entropy_with_logits(logits[:, 0], labels)

    return nn.ModuleList([attention, deep]), loss


def towers(table, rows):
    query, item = nn.Linear(2 * table.embedding_dim, 64), nn.Linear(2 * table.embedding_dim, 64)
    shares = (torch.bincount(rows["ids"][:, 1], minlength=table.num_embeddings) / len(rows["ids"])).log()

    def loss(ids, history, labels):
        history = functional.embedding_bag(history, table.weight, mode="mean", sparse=True)
        queries = functional.normalize(query(torch.cat([table(ids[:, 0]), history], 1)))
        items = functional.normalize(item(table(ids[:, 1:3]).flatten(1)))
        return functional.cross_entropy((queries * 10) @ items.T - shares[ids[:, 1]], torch.arange(len(ids)))

    return nn.ModuleList([query, item]), loss


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    name, batch = sys.argv[1], int(sys.argv[3])
    rows = {key: torch.from_numpy(array) for key, array in np.load(sys.argv[2]).items()}
    table = nn.Embedding(
        int(max(rows["ids"].max(), rows["history"].max())) + 1, 64 if name == "towers" else 10, sparse=True
    )
    nn.init.normal_(table.weight, std=0.01)
    network, loss = {"din": din, "towers": towers, "tower": tower}[name](table, rows)
    optimizers = [torch.optim.Adagrad(table.parameters(), 0.05), torch.optim.Adam(network.parameters(), fused=True)]
    steps = len(rows["ids"]) // batch
    for number in range(steps):
        if number == WARM_UP:
            began = time.time()
        loss(*(rows[key][number * batch :][:batch] for key in ("ids", "history", "labels"))).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print(json.dumps({"rows": (steps - WARM_UP) * batch, "began": began, "seconds": time.time() - began}))
