"""Synthetic work for paceline and for PyTorch's own tools.

It is a job for `paceline train`, with `--arg work=NAME`. As a script, it runs one rank of a peer, or a paceline loop,
and prints what it timed. The peers slice ready tensors, which is faster than a DataLoader.
"""

import argparse
import json
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paceline

WIDTH, TOKENS = 512, 64
BATCHES = {"mlp": 512, "uneven": 2048, "language": 8, "slow items": 32}
ROWS = {"mlp": 250_000, "uneven": 160_000, "language": 8 * 14, "slow items": 32 * 48}
LOADERS, ITEM_SECONDS = 16, 0.05


def mlp():
    hidden = [layer for inputs in (256, WIDTH, WIDTH) for layer in (nn.Linear(inputs, WIDTH), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 10))


def language_model():
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()


def row_loss(network, batch):
    return nn.functional.cross_entropy(network(batch[0]), batch[1])


def token_mean(network, batch):
    return network(input_ids=batch[0], attention_mask=batch[1] >= 0, labels=batch[1]).loss


class SlowItems(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        time.sleep(ITEM_SECONDS)
        return self.rows[index]


def job(work: str = "mlp"):
    torch.manual_seed(0)
    rows = ROWS[work]
    if work == "language":
        tokens = torch.randint(50_000, (rows, TOKENS))
        labels = tokens.masked_fill(torch.arange(TOKENS) >= torch.randint(TOKENS // 2, TOKENS + 1, (rows, 1)), -100)
        return paceline.Job(
            model=language_model,
            data=TensorDataset(tokens, labels),
            loss=lambda network, batch: paceline.token_loss(token_mean(network, batch), batch[1][:, 1:]),
            optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=5e-5),
        )
    data = TensorDataset(torch.randn(rows, 256), torch.randint(10, (rows,)))
    loading = {"data": SlowItems(data), "num_workers": LOADERS} if work == "slow items" else {"data": data}
    return paceline.Job(model=mlp, loss=row_loss, optimizer=torch.optim.Adam, **loading)


def as_peer(work, rank, workers, meeting):
    own = job(work)
    network, loss = own.model(), token_mean if work == "language" else row_loss
    if workers > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=workers)
        network = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True)
    optimizer, order = own.optimizer(network.parameters()), torch.randperm(len(own.data)).split(BATCHES[work])
    batches = (own.data[batch.chunk(workers)[rank]] for batch in order)
    began = time.time()
    for batch in DataLoader(own.data, BATCHES[work], True, num_workers=LOADERS) if own.num_workers else batches:
        optimizer.zero_grad()
        loss(network, batch).backward()
        optimizer.step()
    print(json.dumps({"rows": len(own.data) / workers, "began": began, "seconds": time.time() - began}))


def as_loop(work, out):
    own = job(work)
    network = own.model()
    with paceline.Loop(network, own.optimizer(network.parameters()), own.data, batch=BATCHES[work], out=out) as loop:
        for batch in loop:
            loop.step(own.loss(network, batch))
    if loop.rank == 0:
        print(json.dumps(loop.summary))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=BATCHES)
    parser.add_argument("--peer", nargs=3, metavar=("RANK", "WORKERS", "MEETING_FILE"))
    parser.add_argument("--loop", metavar="OUT")
    options = parser.parse_args()
    if options.loop:
        as_loop(options.work, options.loop)
    else:
        as_peer(options.work, *map(int, options.peer[:2]), options.peer[2])
