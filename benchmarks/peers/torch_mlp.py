"""An MLP on synthetic rows: a job for paceline and, run as `torch_mlp.py RANK WORKERS MEETING_FILE`, a plain loop.

With more than one worker, the loop is DistributedDataParallel's. It slices ready tensors, which is
faster than a DataLoader. Prints what it timed.
"""

import json
import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset

import paceline

ROWS, BATCH, WIDTH = 200_000, 512, 512
DATA = TensorDataset(torch.randn(ROWS, 256), torch.randint(10, (ROWS,)))


def model():
    hidden = [layer for inputs in (256, WIDTH, WIDTH) for layer in (nn.Linear(inputs, WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 10))


def loss(network, batch):
    return nn.functional.cross_entropy(network(batch[0]), batch[1])


job = paceline.Job(model=model, data=DATA, loss=loss, optimizer=torch.optim.Adam)

if __name__ == "__main__":
    rank, workers, network = int(sys.argv[1]), int(sys.argv[2]), model()
    if workers > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[3]}", rank=rank, world_size=workers)
        network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer, began = torch.optim.Adam(network.parameters()), time.time()
    for batch in torch.randperm(ROWS, generator=torch.Generator().manual_seed(0)).split(BATCH):
        optimizer.zero_grad()
        loss(network, DATA[batch.chunk(workers)[rank]]).backward()
        optimizer.step()
    print(json.dumps({"rows": ROWS / workers, "began": began, "seconds": time.time() - began}))
