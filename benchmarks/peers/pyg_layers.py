"""A MODEL.py's layers on PyTorch Geometric's NeighborLoader, with layer trimming: GRAPH FRACTION MODEL.py."""

import json
import runpy
import sys
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch_geometric
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.utils import trim_to_layer

graph, fraction, file = sys.argv[1], float(sys.argv[2]), sys.argv[3]
assert torch_geometric.typing.WITH_PYG_LIB, "without pyg-lib the sampler is not the fast one"
torch.set_num_threads(1)
nodes = np.loadtxt(f"{graph}/nodes.csv", str, delimiter=",", skiprows=1)
edges = torch.from_numpy(np.loadtxt(f"{graph}/edges.csv", np.int64, delimiter=",", skiprows=1).T.copy())
data = Data(torch.from_numpy(np.load(f"{graph}/features.npy")), edges, y=torch.from_numpy(nodes[:, 1].astype(np.int64)))
train = torch.from_numpy(np.flatnonzero(nodes[:, 2] == "train"))
train = train[torch.randperm(len(train))[: round(fraction * len(train))]]
loader = NeighborLoader(data, [25, 10], input_nodes=train, batch_size=1024, shuffle=True)
shape = SimpleNamespace(inputs=data.num_features, hidden=128, outputs=int(data.y.max()) + 1)
layers = torch.nn.ModuleList(runpy.run_path(file)["model"](shape))
optimiser = torch.optim.Adam(layers.parameters(), 0.003)

began = time.time()
for batch in loader:
    x, index = batch.x, batch.edge_index
    for number, layer in enumerate(layers):
        x, index, _ = trim_to_layer(number, batch.num_sampled_nodes, batch.num_sampled_edges, x, index)
        x = layer(functional.dropout(x.relu(), 0.2) if number else x, index)
    loss = functional.cross_entropy(x[: batch.batch_size], batch.y[: batch.batch_size])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(json.dumps({"rows": len(train), "began": began, "seconds": time.time() - began, "loss": loss.item()}))
