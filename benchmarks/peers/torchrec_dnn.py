"""The click DNN on TorchRec's fused table: `torchrec_dnn.py ROWS.npz`.

The batches are ready tensors. On a CPU the fused table has no Adam, so it steps by the lighter row-wise Adagrad.
Its rows must be a multiple of 4 wide, so 10 of their 12 values are used. Prints what it timed.
"""

import json
import sys
import time

import numpy as np
import torch
from torch import nn
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad

BATCH, WARM_UP, FIELDS = 1000, 5, [f"C{number}" for number in range(26)]

if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Without it, Adam's decaying state slows later steps.
    rows = {name: torch.from_numpy(array).split(BATCH) for name, array in np.load(sys.argv[1]).items()}
    steps, offsets = sum(len(ids) == BATCH for ids in rows["ids"]), torch.arange(len(FIELDS) * BATCH + 1)
    features = [KeyedJaggedTensor.from_offsets_sync(FIELDS, ids.T.flatten(), offsets) for ids in rows["ids"][:steps]]
    shape = EmbeddingBagConfig(name="table", embedding_dim=12, num_embeddings=1_000_001, feature_names=FIELDS)
    table = FusedEmbeddingBagCollection([shape], RowWiseAdagrad, {"lr": 0.005}, device=torch.device("cpu"))
    layers = nn.Sequential(
        *(nn.Linear(273, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU(), nn.Linear(400, 400), nn.ReLU()),
        nn.Linear(400, 1),
    )
    optimizer = torch.optim.Adam(layers.parameters(), fused=True)
    for number in range(steps):
        if number == WARM_UP:
            began = time.time()
        embeddings = table(features[number]).values().view(BATCH, len(FIELDS), 12)[:, :, :10]
        logits = layers(torch.cat([embeddings.flatten(1), rows["numbers"][number]], 1))
        nn.functional.binary_cross_entropy_with_logits(logits, rows["labels"][number]).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(json.dumps({"rows": (steps - WARM_UP) * BATCH, "began": began, "seconds": time.time() - began}))
