"""A script with a loop of its own, for the tests of launchers: `loop_script.py KIND FOLDER [FAULT ...]`.

A fault is RANK:STEP:WHERE:WHAT, and strikes once. Every worker that gets past the loop saves what it holds.
"""

import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

import paceline

ROWS, BATCH, EPOCHS = 61, 12, 3  # An epoch ends with one row.


class Training:
    """The same body serves a plain loop and paceline's."""

    def __init__(self, kind):
        torch.manual_seed(0)
        self.kind, self.data = kind, torch.randn(ROWS, 2, 5, 3)
        norm = nn.GroupNorm(1, 6) if kind == "parts" else nn.SyncBatchNorm(6)
        self.model = nn.ModuleDict({"net": nn.Sequential(nn.Conv1d(5, 6, 1), norm, nn.Tanh(), nn.Conv1d(6, 5, 1))})
        self.model["critic"] = nn.Sequential(nn.Flatten(), nn.Linear(15, 1))
        learning = self.model.values() if kind == "gan" else [self.model]
        self.optimizers = [torch.optim.SGD(each.parameters(), lr=0.1, momentum=0.9) for each in learning]
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizers[0], [4, 9], 0.5)
        self.average, self.counts = AveragedModel(self.model["net"][0]), {"before": 0, "after": torch.zeros(())}

    def body(self, batch, step, at=lambda _: None):
        self.counts["before"] += 1
        at("forward")
        made, critic = self.model["net"](batch[:, 0]), self.model["critic"]
        at("step")
        if self.kind == "gan":
            step((functional.softplus(critic(made.detach())) - critic(batch[:, 1]).tanh()).mean(), self.optimizers[1])
            critic[1].weight.data.clamp_(-0.2, 0.2)
            at("between")
            step(functional.softplus(-critic(made)).mean(), self.optimizers[0])
        else:
            scores = paceline.gather(made.flatten(1)) @ paceline.gather(batch[:, 1].flatten(1)).T
            step(
                functional.cross_entropy(scores, torch.arange(len(scores))) + critic(made).square().mean(),
                self.optimizers[0],
            )
        at("after")
        self.schedule.step()
        self.average.update_parameters(self.model["net"][0])
        self.counts["after"] += self.counts["before"]

    def held(self):
        named = {"average": self.average.module.weight.detach(), "after": self.counts["after"]}
        return self.model.state_dict() | named | {"lr": torch.tensor(self.optimizers[0].param_groups[0]["lr"])}

    def plainly(self, steps=EPOCHS * 6):
        def step(loss, optimizer):
            loss.backward()
            optimizer.step()
            self.model.zero_grad()

        for batch in (self.data.split(BATCH) * EPOCHS)[:steps]:
            self.body(batch, step)
        return self.held()

    def loop(self, out, **options):
        options = {"batch": BATCH, "epochs": EPOCHS, "shuffle": False, "out": out} | options
        options |= {"micro_batch": 2} if self.kind == "parts" and "exact" not in options else {}
        state = [self.average, self.counts]
        return paceline.Loop(self.model, self.optimizers, self.data, schedule=self.schedule, state=state, **options)


def strike(folder, faults, step, where):
    """Return whether to leave the loop."""
    for fault in faults:
        *when, what = fault.split(":")
        rank = os.environ.get("RANK") or os.environ["SLURM_PROCID"]
        if when == [rank, str(step), where] and not (mark := folder / fault).exists():
            mark.touch()
            if what == "raise":
                raise KeyError("a fault of the script")
            if what == "break":
                return True
            os.kill(os.getpid(), getattr(signal, f"SIG{what}"))
    return False


def main(kind, folder, *faults):
    training, folder = Training(kind), Path(folder)
    with training.loop(folder / "run") as loop:
        for batch in loop:
            number = loop.steps + 1
            training.body(batch, loop.step, lambda where, number=number: strike(folder, faults, number, where))
            if strike(folder, faults, number, "end"):
                break
    torch.save(training.held(), folder / f"rank-{loop.rank}-{os.getpid()}.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
