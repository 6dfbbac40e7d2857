"""A user's own loop on synthetic rows, with a schedule to roll back. `chaos.py` runs it."""

import argparse

import torch

import paceline

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", required=True)
torch.manual_seed(0)
inputs = torch.randn(20_000, 16)
data = torch.utils.data.TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=100, gamma=0.99)

with paceline.Loop(model, optimizer, data, batch=256, schedule=schedule, out=parser.parse_args().out) as loop:
    for rows, targets in loop:
        loop.step(torch.nn.functional.mse_loss(model(rows), targets))
