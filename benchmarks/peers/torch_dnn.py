"""The click DNN as a plain PyTorch loop, with a sparse table: `torch_dnn.py ROWS.npz`.

The rows are already tensors. Prints what it timed.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn

BATCH, WARM_UP = 1000, 5

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Without it, Adam's decaying state slows later steps.
    rows = {name: torch.from_numpy(array) for name, array in np.load(sys.argv[1]).items()}
    table = nn.Embedding(1_000_001, 10, sparse=True)
    nn.init.normal_(table.weight, std=0.01)
    layers = nn.Sequential(
        *(nn.Linear(273, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()),
        nn.Linear(400, 1),
    )
    optimizers = [torch.optim.SparseAdam(table.parameters()), torch.optim.Adam(layers.parameters(), fused=True)]
    steps = len(rows["ids"]) // BATCH
    for number in range(steps):
        if number == WARM_UP:
            began = time.time()
        ids, numbers, labels = (rows[name][number * BATCH :][:BATCH] for name in ("ids", "numbers", "labels"))
        logits = layers(torch.cat([table(ids).flatten(1), numbers], 1))
        nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    print(json.dumps({"rows": (steps - WARM_UP) * BATCH, "began": began, "seconds": time.time() - began}))
