"""A model of your own on a table's columns. paceline reads the files, and keeps the embeddings in bounded tables.

paceline data generate ctr --rows 100000 --out clicks
paceline train table_model.py clicks --holdout 0.1 --batch 256 --min-count 2 --max-ids 100000 --out run
paceline predict run clicks --job table_model.py
"""

import torch
from torch import nn

import paceline


class Network(nn.Module):
    def __init__(self, columns, dim):
        super().__init__()
        self.columns = columns
        # Ids differ between columns, so one table serves all the categories.
        self.categories, self.lists = paceline.nn.Embedding(dim, std=0.01), paceline.nn.EmbeddingBag(dim, std=0.01)
        inputs = dim * (len(columns.categories) + len(columns.lists)) + len(columns.numbers)
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, batch):
        inputs = [batch[name].unsqueeze(1) for name in self.columns.numbers]
        inputs += [self.lists(batch[name].ids, batch[name].offsets) for name in self.columns.lists]
        if self.columns.categories:  # One lookup for all of them costs one request to the servers.
            inputs.append(self.categories(torch.stack([batch[name] for name in self.columns.categories], 1)).flatten(1))
        return self.layers(torch.cat(inputs, 1)).squeeze(1)


def job(lr: float = 0.003, dim: int = 8):
    return paceline.Job(
        model=lambda columns: Network(columns, dim),
        loss=lambda model, batch: nn.functional.binary_cross_entropy_with_logits(
            model(batch), batch[model.columns.label]
        ),
        optimizer=lambda parameters: torch.optim.Adam(parameters, lr=lr),
        predict=lambda model, batch: model(batch).sigmoid(),
        metrics=["auc"],
    )
