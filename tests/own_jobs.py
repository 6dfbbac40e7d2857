"""Users' models, and the plain PyTorch loop that they are held against."""

import dataclasses
import functools

import torch
from torch import nn
from torch.ao.quantization import MinMaxObserver, MovingAverageMinMaxObserver
from torch.nn import functional
from torch.utils.data import TensorDataset, default_collate

import paceline

ROWS, BATCH, IDS = 202, 20, 40  # The last batch of an epoch has 2 rows: fewer than there are workers.


def data(rows=ROWS, seed=0):
    drawn = {"generator": torch.Generator().manual_seed(seed)}
    pixels, ids = torch.randn(rows, 1, 6, 6, **drawn), torch.randint(IDS, (rows, 4), **drawn)
    return TensorDataset(pixels, ids, (pixels[:, 0, 0, 0] + ids[:, 0] % 2 > 0.5).long())


class Mlp(nn.Module):
    """With tied, frozen, unused and seldom used parameters, and a constant feature table."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.tied, self.head = (nn.Linear(*each) for each in ((41, 8), (8, 8), (8, 8), (8, 2)))
        self.tied.weight = self.second.weight
        self.second.bias.requires_grad_(False)
        self.unused, self.seldom = nn.Linear(2, 2), nn.Parameter(torch.ones(2))
        self.register_buffer("features", torch.randn(IDS, 5))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]), persistent=False)

    def forward(self, pixels, ids):
        hidden = self.first(torch.cat([pixels.flatten(1), self.features[ids[:, 0]]], 1)).relu()
        logits, rare = self.head(self.tied(self.second(hidden).relu()).relu()), ids[:, 1] == 7
        return logits + rare[:, None] * self.seldom if rare.any() else logits


class Cnn(nn.Module):
    def __init__(self, between=nn.Identity):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(1, 4, 3), between(), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 2)
        )

    def forward(self, pixels, ids):
        return self.layers(pixels)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.user, self.items = paceline.nn.Embedding(6, std=0.5), paceline.nn.EmbeddingBag(6, std=0.5, padding_idx=3)
        self.left, self.right = nn.Linear(6, 2), nn.Linear(6, 2)

    def forward(self, pixels, ids):
        return self.left(self.user(ids[:, 0]) + self.user(ids[:, 1])) * self.right(self.items(ids[:, 1:]))


def warm_towers():
    """With rows loaded for half of the users, in no order."""
    model, users = TwoTowers(), torch.randperm(IDS // 2)
    model.user.load_state_dict({"ids": users, "rows": (users[:, None] + torch.arange(6)).sin()})
    return model


class All(nn.Module):
    """The three side by side, so that one cluster's start serves them all."""

    def __init__(self):
        super().__init__()
        self.mlp, self.cnn, self.towers = Mlp(), Cnn(), warm_towers()

    def forward(self, pixels, ids):
        return self.mlp(pixels, ids) + self.cnn(pixels, ids) + self.towers(pixels, ids)


def loss(model, batch):
    return functional.cross_entropy(model(*batch[:2]), batch[2])


def in_half(model, batch):
    with torch.autocast("cpu", torch.bfloat16):
        return loss(model, batch)


def accuracy(model, batch):
    return {"accuracy": (model(*batch[:2]).argmax(1) == batch[2]).float().mean()}


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01)


def in_groups(parameters):
    """Momentum and weight decay tell a parameter with no gradient from one whose gradient is zero."""
    tables = [each for name, each in parameters.module.named_parameters() if "user" in name or "items" in name]
    dense = [each for each in parameters if all(each is not table for table in tables)]
    groups = [{"params": dense, "momentum": 0.9, "weight_decay": 0.01}, {"params": tables, "lr": 0.5}]
    return torch.optim.SGD(groups, lr=0.05)


def job(model=All, **changes):
    return dataclasses.replace(paceline.Job(model=model, data=data(), loss=loss, optimizer=sgd), **changes)


def elaborate(model=All):
    schedule = functools.partial(torch.optim.lr_scheduler.StepLR, step_size=3, gamma=0.8)
    return job(model, optimizer=in_groups, schedule=schedule, clip_norm=0.4, test=data(45, 1), metrics=accuracy)


def plain_loop(job, steps=20):
    """Return the parameters after unshuffled steps. Tables become torch's own, with the same first values."""
    torch.set_num_threads(1)  # As in the runs that it is held against, some of them bit for bit.
    torch.manual_seed(0)
    model = job.model()
    tables = {name: each for name, each in model.named_modules() if hasattr(each, "rows")}
    for name, table in tables.items():
        bag, padding = isinstance(table, paceline.nn.EmbeddingBag), table.padding_idx
        first = table.eval()(torch.arange(IDS)[:, None] if bag else torch.arange(IDS))
        kind = nn.EmbeddingBag if bag else nn.Embedding
        model.set_submodule(name, kind.from_pretrained(first.detach(), freeze=False, padding_idx=padding))
    parameters = type("Parameters", (list,), {"module": model})(model.parameters())
    optimizer = job.optimizer(parameters)
    scheduler, clipped = job.schedule and job.schedule(optimizer), 0
    for step in range(steps):
        first = step % -(-ROWS // BATCH) * BATCH
        optimizer.zero_grad()
        job.loss(model, default_collate([job.data[at] for at in range(first, min(first + BATCH, ROWS))])).backward()
        clipped += job.clip_norm is None or nn.utils.clip_grad_norm_(parameters, job.clip_norm) > job.clip_norm
        optimizer.step()
        if scheduler:
            scheduler.step()
    assert clipped
    found = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for name in tables:
        found |= {f"{name}.ids": torch.arange(IDS).numpy(), f"{name}.rows": found.pop(f"{name}.weight")}
    return found


def comparable(arrays):
    """The padding's row is stored but never read."""
    for name in (name for name in arrays if name.endswith("items.rows")):
        arrays[name][3] = 0
    return arrays


class Coupled(torch.optim.Optimizer):
    """Like Prodigy, it sets one rate from all gradients, and keeps it in its groups. It has other state too."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr, "d": 0.1})
        self.steps, self.inner = 0, torch.optim.SGD(self.param_groups[0]["params"], lr=0.01, momentum=0.9)

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.steps += 1
        group = self.param_groups[0]
        learning = [each for each in group["params"] if each.grad is not None]
        group["d"] += sum(each.grad.abs().sum().item() for each in learning) / 10 / self.steps
        self.state["rates"] = [*self.state.get("rates", [])[-2:], group["d"]]
        for each in learning:
            last = self.state[each].setdefault("last", [])
            last[:] = [*last[-1:], each.grad.clone()]
            each.sub_(group["lr"] * self.state["rates"][0] * sum(last))


class Eventful(Cnn):
    """It thaws a layer, clamps a weight, observes a range, and has room for an average of the weights."""

    def __init__(self, thaw_at=5):
        super().__init__(lambda: nn.Sequential(MinMaxObserver(), MovingAverageMinMaxObserver(averaging_constant=0.2)))
        self.thaw_at, self.idle = thaw_at, MinMaxObserver()
        self.layers[0].requires_grad_(thaw_at is None)
        self.average = nn.Parameter(self.layers[5].weight.detach().clone(), requires_grad=False)
        self.register_buffer("steps", torch.tensor(0))
        self.register_buffer("mask", torch.tensor([-0.0, -torch.inf]))
        self.register_buffer("large", torch.tensor(2**60 + 1))

    def forward(self, pixels, ids):
        self.steps += 1
        self.mask, self.large = self.mask.clone(), self.large.clone()
        if self.steps == self.thaw_at:
            self.layers[0].requires_grad_(True)
        self.layers[5].weight.data.clamp_(-0.25, 0.25)  # At the first values, it changes nothing.
        return super().forward(pixels, ids)


def averaging(parameters, kind=Coupled):
    optimiser, model = kind(parameters), parameters.module
    optimiser.register_step_post_hook(lambda *_: model.average.data.lerp_(model.layers[5].weight.data, 0.2))
    return optimiser


def eventful(thaw_at=5, **changes):
    return job(functools.partial(Eventful, thaw_at), **{"optimizer": averaging} | changes)
