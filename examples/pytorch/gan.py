"""A GAN that learns a ring of synthetic points, with two optimisers and an average of the generator.

paceline run gan.py --workers 2
"""

import argparse

import torch
from torch import nn
from torch.nn.functional import softplus

import paceline


class Ring(torch.utils.data.Dataset):
    """The noise comes with each item. paceline seeds that by its index, so it does not depend on who reads it."""

    def __len__(self):
        return 6400

    def __getitem__(self, index):
        angle = torch.tensor(float(index))
        return torch.stack([angle.cos(), angle.sin()]), torch.randn(4)


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs))


parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--out", default="run")
options = parser.parse_args()

torch.manual_seed(0)
generator, critic = network(4, 2), network(2, 1)
of_generator, of_critic = (torch.optim.Adam(each.parameters(), 3e-3, (0.5, 0.99), 1e-6) for each in (generator, critic))
average = torch.optim.swa_utils.AveragedModel(generator, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.98))

models, optimizers = {"generator": generator, "critic": critic}, [of_generator, of_critic]
with paceline.Loop(models, optimizers, Ring(), batch=64, steps=options.steps, state=[average], out=options.out) as loop:
    for real, noise in loop:
        fake = generator(noise)
        critic_loss = (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean()
        loop.step(critic_loss, optimizer=of_critic)
        loop.step(softplus(-critic(fake)).mean(), optimizer=of_generator)
        average.update_parameters(generator)
        paceline.log(critic_loss=critic_loss)

if loop.rank == 0:
    print(f"The ring's radius is 1. The generated points' is {average(torch.randn(1000, 4)).norm(dim=1).mean():.2f}.")
    torch.save(average.module.state_dict(), "generator.pt")
