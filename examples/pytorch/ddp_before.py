"""A script for DistributedDataParallel, on synthetic rows. ddp_after.py is the same for paceline.

torchrun --nproc-per-node 2 ddp_before.py
"""

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

torch.manual_seed(0)
inputs = torch.randn(4800, 20)
data = torch.utils.data.TensorDataset(inputs, (inputs[:, 0] > inputs[:, 1].abs()).long())
model = nn.Sequential(nn.Linear(20, 64), nn.Tanh(), nn.Linear(64, 2))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=200)

torch.distributed.init_process_group("gloo")
parallel = nn.parallel.DistributedDataParallel(model)
sampler = DistributedSampler(data, shuffle=False)
for _ in range(2):
    for rows, labels in DataLoader(data, 48 // torch.distributed.get_world_size(), sampler=sampler):
        nn.functional.cross_entropy(parallel(rows), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

if torch.distributed.get_rank() == 0:
    torch.save(model.state_dict(), "model.pt")
