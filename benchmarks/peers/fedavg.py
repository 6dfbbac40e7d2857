"""FedAvg in its paper's setting, as a plain loop over clients or in pfl. Arguments: which, folder, rounds, threads."""

import gzip
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

CLIENTS, PER_ROUND, BATCH, RATE = 100, 10, 10, 0.05
which, folder, rounds = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
torch.set_num_threads(int(sys.argv[4]))


def read(pattern, head):
    content = next(folder.glob(pattern)).read_bytes()
    return np.frombuffer(gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content, np.uint8, offset=head)


class Network(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))

    def loss(self, images, labels):
        return nn.functional.cross_entropy(self(images), labels)

    def metrics(self, images, labels):
        from pfl.metrics import Weighted

        return {"loss": Weighted(self.loss(images, labels).item(), 1)}


def plain_loop(shares):
    shared, local = Network(), Network()
    optimizer = torch.optim.SGD(local.parameters(), RATE)
    yield
    for _ in range(rounds):
        total = [torch.zeros_like(each) for each in shared.parameters()]
        for client in torch.randperm(CLIENTS)[:PER_ROUND].tolist():
            local.load_state_dict(shared.state_dict())
            order = torch.randperm(len(shares[client][1]))
            for batch in zip(*(each[order].split(BATCH) for each in shares[client]), strict=True):
                optimizer.zero_grad()
                local.loss(*batch).backward()
                optimizer.step()
            for summed, own in zip(total, local.parameters(), strict=True):
                summed += own.detach()
        for value, summed in zip(shared.parameters(), total, strict=True):
            value.data = summed / PER_ROUND


def in_pfl(shares):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
    from pfl.model.pytorch import PyTorchModel

    network = Network()
    model = PyTorchModel(network, torch.optim.SGD, torch.optim.SGD(network.parameters(), 1.0))
    clients = FederatedDataset.from_slices(dict(enumerate(shares)), get_user_sampler("random", list(range(CLIENTS))))
    yield
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=10**6, train_cohort_size=PER_ROUND, val_cohort_size=0),
        SimulatedBackend(clients, None),
        model,
        NNTrainHyperParams(local_batch_size=BATCH, local_num_epochs=1, local_learning_rate=RATE),
        NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )


images = torch.from_numpy(read("train-images*", 16).reshape(-1, 784) / np.float32(255))
labels = torch.from_numpy(read("train-labels*", 8).astype(np.int64))
shares = [list(each) for each in zip(images.chunk(CLIENTS), labels.chunk(CLIENTS), strict=True)]
training = {"plain": plain_loop, "pfl": in_pfl}[which](shares)
next(training)  # Imports and set-up are not timed.
began = time.time()
next(training, None)
rows = rounds * PER_ROUND * len(labels) // CLIENTS
print(json.dumps({"rows": rows, "seconds": time.time() - began, "began": began}))
