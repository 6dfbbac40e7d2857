"""A CNN whose batch normalisation takes the statistics of the global batch. It finds a bar in synthetic images.

paceline train image_classifier.py --workers 2 --epochs 3 --best-by f1 --out run
paceline eval run test --job image_classifier.py
"""

import torch
from torch import nn

import paceline


def images(count, seed):
    """Return noisy images, each with a bar that lies flat (class 0) or stands upright (class 1)."""
    drawn = {"generator": torch.Generator().manual_seed(seed)}
    pixels, labels = torch.randn(count, 1, 16, 16, **drawn), torch.randint(2, (count,), **drawn)
    pixels[torch.arange(count), 0, torch.randint(16, (count,), **drawn)] += 1.5
    return torch.utils.data.TensorDataset(torch.where(labels.view(-1, 1, 1, 1) == 1, pixels.mT, pixels), labels)


def network(width):
    blocks = [
        layer
        for inputs in (1, width)
        for layer in (nn.Conv2d(inputs, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.SiLU())
    ]
    plain = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2))
    return nn.SyncBatchNorm.convert_sync_batchnorm(plain)


def job(lr: float = 0.1, width: int = 16, rows: int = 2000):
    return paceline.Job(
        model=lambda: network(width),
        data=images(rows, seed=0),
        valid=images(rows // 4, seed=1),
        test=images(rows // 4, seed=2),
        loss=lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=lr, momentum=0.9),
        predict=lambda model, batch: model(batch[0]).softmax(1),
        target=lambda batch: batch[1],
        metrics=["accuracy", "auc", "f1"],
    )
