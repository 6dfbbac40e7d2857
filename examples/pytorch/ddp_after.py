"""ddp_before.py with five new lines. It now balances its workers, resumes, and survives the loss of one.

paceline run ddp_after.py --workers 2
"""

import torch
from torch import nn

import paceline

torch.manual_seed(0)
inputs = torch.randn(4800, 20)
data = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1].abs()).long())
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=200)

with paceline.Loop(model, optimizer, data, batch=48, epochs=2, shuffle=False, schedule=schedule, out="run") as loop:
    for rows, labels in loop:
        loop.step(nn.functional.cross_entropy(model(rows), labels))
        schedule.step()

if loop.rank == 0:
    torch.save(model.state_dict(), "model.pt")
