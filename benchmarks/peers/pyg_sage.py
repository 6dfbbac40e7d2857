"""GraphSAGE on PyTorch Geometric's NeighborLoader, with layer trimming: GRAPH FRACTION THREADS."""

import json
import sys
import time

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

graph, fraction, threads = sys.argv[1], float(sys.argv[2]), int(sys.argv[3])
assert torch_geometric.typing.WITH_PYG_LIB, "without pyg-lib the sampler is not the fast one"
torch.set_num_threads(threads)
nodes = np.loadtxt(f"{graph}/nodes.csv", str, delimiter=",", skiprows=1)
edges = torch.from_numpy(np.loadtxt(f"{graph}/edges.csv", np.int64, delimiter=",", skiprows=1).T.copy())
data = Data(torch.from_numpy(np.load(f"{graph}/features.npy")), edges, y=torch.from_numpy(nodes[:, 1].astype(np.int64)))
train = torch.from_numpy(np.flatnonzero(nodes[:, 2] == "train"))
train = train[torch.randperm(len(train))[: round(fraction * len(train))]]
loader = NeighborLoader(data, [25, 10], input_nodes=train, batch_size=1024, shuffle=True)
model = GraphSAGE(data.num_features, 128, 2, int(data.y.max()) + 1, dropout=0.2)
optimiser = torch.optim.Adam(model.parameters(), 0.003)

began = time.time()
for batch in loader:
    trimming = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
    logits = model(batch.x, batch.edge_index, **trimming, num_sampled_edges_per_hop=batch.num_sampled_edges)
    loss = torch.nn.functional.cross_entropy(logits[: batch.batch_size], batch.y[: batch.batch_size])
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(json.dumps({"rows": len(train), "began": began, "seconds": time.time() - began, "loss": loss.item()}))
