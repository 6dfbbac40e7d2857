"""Link prediction on PyTorch Geometric's LinkNeighborLoader, with layer trimming: GRAPH FRACTION FANOUTS.

It learns as paceline does: both ends of 1,024 links are told apart from 256 nodes that the whole batch shares. It does
not hide the batch's links from the messages, which the loader cannot do, and which would only cost it more.
"""

import json
import sys
import time

import numpy as np
import torch
import torch_geometric
from torch.nn import functional
from torch_geometric.data import Data
from torch_geometric.loader import LinkNeighborLoader
from torch_geometric.nn import GraphSAGE
from torch_geometric.sampler import NegativeSampling

graph, fraction, fanouts = sys.argv[1], float(sys.argv[2]), [*map(int, sys.argv[3].split(","))]
assert torch_geometric.typing.WITH_PYG_LIB, "without pyg-lib the sampler is not the fast one"
torch.set_num_threads(1)
edges = torch.from_numpy(np.loadtxt(f"{graph}/edges.csv", np.int64, delimiter=",", skiprows=1).T.copy())
data = Data(torch.from_numpy(np.load(f"{graph}/features.npy")), edges)
links = edges[:, edges[0] < edges[1]]
links = links[:, torch.randperm(links.shape[1])[: round(fraction * links.shape[1])]]
negatives = NegativeSampling("binary", amount=128 / 1024)  # 128 pairs are 256 nodes.
loader = LinkNeighborLoader(
    data, fanouts, edge_label_index=links, neg_sampling=negatives, batch_size=1024, shuffle=True
)
model = GraphSAGE(data.num_features, 128, len(fanouts), 128)
optimiser = torch.optim.Adam(model.parameters(), 0.005)

began = time.time()
for batch in loader:
    trimming = {"num_sampled_nodes_per_hop": batch.num_sampled_nodes}
    outputs = model(batch.x, batch.edge_index, **trimming, num_sampled_edges_per_hop=batch.num_sampled_edges)
    ends = functional.normalize(outputs[batch.edge_label_index], dim=2) / 0.1**0.5
    (sources, targets), pool = ends[:, batch.edge_label > 0], ends[:, batch.edge_label == 0].flatten(0, 1)
    true = (sources * targets).sum(1, keepdim=True)
    loss = sum(-torch.cat([true, each @ pool.T], 1).log_softmax(1)[:, 0].mean() / 2 for each in (sources, targets))
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
print(json.dumps({"rows": links.shape[1], "began": began, "seconds": time.time() - began, "loss": loss.item()}))
