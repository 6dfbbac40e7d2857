"""A two-tower recommender on synthetic ratings, as a paceline job.

paceline train examples/two_towers.py --workers 2 --epochs 3 --batch 256 --out towers
paceline check examples/two_towers.py --workers 2
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import paceline

USERS, ITEMS = 500, 300


def ratings(count: int, seed: int) -> TensorDataset:
    """Users and items have hidden tastes, and ids far too large for an ordinary embedding."""
    tastes = torch.randn(USERS + ITEMS, 3, generator=torch.Generator().manual_seed(0))
    drawn = torch.Generator().manual_seed(seed)
    users, items = torch.randint(USERS, (count,), generator=drawn), torch.randint(ITEMS, (count,), generator=drawn)
    liked = (tastes[users] * tastes[USERS + items]).sum(1) > 0
    return TensorDataset(users * 10**15, items * 10**15, liked.float())


class TwoTowers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user = nn.Sequential(paceline.nn.Embedding(16), nn.Linear(16, 8))
        self.item = nn.Sequential(paceline.nn.Embedding(16), nn.Linear(16, 8))

    def forward(self, users: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return (self.user(users) * self.item(items)).sum(1)


def loss(model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
    users, items, liked = batch
    return nn.functional.binary_cross_entropy_with_logits(model(users, items), liked)


def metrics(model: nn.Module, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    users, items, liked = batch
    return {"accuracy": ((model(users, items) > 0) == liked).float().mean()}


job = paceline.Job(
    model=TwoTowers,
    data=ratings(40_000, seed=1),
    test=ratings(4000, seed=2),
    loss=loss,
    metrics=metrics,
    optimizer=lambda parameters: torch.optim.Adam(parameters, lr=0.01),
    clip_norm=1.0,
)
