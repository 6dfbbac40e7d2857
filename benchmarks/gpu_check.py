"""Test and time every CUDA path on synthetic data, and write one report. It needs no network.

With no GPU it runs on the tests' stand-in, with little data. That tests the code around CUDA, and times nothing of use.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import torch
from harness import CORES, HERE, PACELINE, generate, keep_splits, processor

import paceline
from paceline.trainer.devices import count_gpus

GPUS = count_gpus()
DEVICE = "cuda:0" if GPUS else "standin:0"
PEER = HERE / "peers" / "plain_gpu.py"
SECONDS = 570 if GPUS else 1300
ROUNDING, BFLOAT16 = 1e-3, 0.1  # As shares of the distance that the model has come.

NCCL = """
import socket, sys, torch
from paceline.transport.sockets import Network
from paceline.transport.torch_group import TorchGroup
with Network("token", 60) as network:
    for _ in range(2):
        listening = socket.create_server(("127.0.0.1", 0))
        group = TorchGroup(listening.getsockname(), listening, "127.0.0.1", (0, 1), sys.argv[1], network, 0)
        group.start_sum(values := torch.ones(1000, device=sys.argv[1]))()
        assert values.sum().item() == 1000
        group.close()
print("{}")
"""

LOOP = """
import sys, paceline, torch
from plain_gpu import job
own, (device, out, rate) = job(640, 64), sys.argv[1:]
torch.manual_seed(0)
network = own.model().to(device)
optimizer = own.optimizer(network.parameters(), lr=float(rate))
with paceline.Loop(network, optimizer, own.data, batch=64, out=out) as loop:
    for batch in loop:
        loop.step(own.loss(network, batch))
print("{}")
"""


class Failed(Exception):
    pass


class Runner:
    def __init__(self, scratch):
        self.scratch, self._numbers, self._deadline = scratch, count(), time.monotonic() + SECONDS
        paths = [HERE / "peers", *([] if GPUS else [HERE.parent / "tests" / "stand_in"]), os.environ.get("PYTHONPATH")]
        self._environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}

    def folder(self):
        return self.scratch / f"run-{next(self._numbers)}"

    def run(self, *command, meanwhile=lambda process: None):
        """Return the JSON on the command's last line."""
        with tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                [*map(str, command)], stdout=subprocess.PIPE, stderr=errors, env=self._environment, process_group=0
            )
            try:
                meanwhile(process)
                output = process.communicate(timeout=self.left())[0]
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                process.communicate()
                raise Failed("the time ran out") from None
            errors.seek(0)
            if process.returncode:
                raise Failed(errors.read()[-3000:])
        return json.loads(output.splitlines()[-1])

    def left(self):
        return max(0.0, self._deadline - time.monotonic())

    def train(self, *options, out=None, **more):
        return self.run(*PACELINE, "train", *options, "--json", "--out", out or self.folder(), **more)

    def model(self, *options, out=None, **more):
        self.train(*options, "--threads", 1, out=(out := out or self.folder()), **more)
        return paceline.load(out, "last").arrays()


def within(limit, found, expected, start):
    """Compare two models, by a share of how far the `expected` one has come from its `start`."""
    distances = []
    if any(not np.array_equal(found[name], each) for name, each in expected.items() if name.endswith(".ids")):
        raise Failed("the tables hold other ids")
    for other in (found, start):
        floats = (name for name, each in expected.items() if each.dtype.kind == "f" and other[name].shape == each.shape)
        distances.append(sum(np.square(other[name] - expected[name], dtype=np.float64).sum() for name in floats) ** 0.5)
    if not (share := distances[0] / distances[1]) <= limit:
        raise Failed(f"it is off by {share:.1e} of the distance that it has come, and may be by {limit:g}")
    return f"off by {share:.1e} of the distance that it has come"


def same_bits(found, expected):
    if differing := [name for name, each in expected.items() if found[name].tobytes() != each.tobytes()]:
        raise Failed(f"the bits differ in {', '.join(differing)}")
    return "the same bits"


def kill_a_worker(run, left, process):
    """Kill one of the job's own workers, once the first steps have been reported."""
    while not ((metrics := run / "metrics.jsonl").exists() and metrics.stat().st_size):
        if process.poll() is not None or not left():
            return
        time.sleep(0.005)
    members = json.loads((run / "cluster.json").read_text())["processes"]
    os.kill(next(each["pid"] for each in members if each["role"] == "worker"), signal.SIGKILL)


def survives(runner, job):
    one, out = runner.model(*job, "--exact", "--device", "cuda"), runner.folder()
    cluster = ["--exact", "--device", "cuda", "--workers", 2]
    two = runner.model(*job, *cluster, out=out, meanwhile=partial(kill_a_worker, out, runner.left))
    if '"event": "loss"' not in (out / "events.jsonl").read_text():
        raise Failed("the job ended before its worker was killed")
    return same_bits(two, one)


def checks(runner, pool):
    """Yield each check's name, and the function that makes it."""
    rows, graph = generate("ctr", runner.folder(), 2000), generate("graph", runner.folder(), 1500)
    sites, sgd = generate("federated", runner.folder(), 1200), ["--optimizer", "sgd", "--epochs", 1]
    click = ["ctr", rows, "--hidden", "64,32", "--batch", 200, "--dropout", 0.1]
    sage = ["graph", graph, "--hidden", 32, "--batch", 100, "--fanouts", "5,3"]
    own = [PEER, "--arg", "rows=640", "--arg", "width=64", "--batch", 64]
    clients = ["federated", sites, "--model", "mlp", "--rounds", 2]
    # Each with its further variants. SGD, since Adam would blow a rounding error up to a whole step.
    mixed, bf16 = ["--workers", 2, "--device", "cuda:0,cpu"], ["--device", "cuda", "--precision", "bf16"]
    for name, job, variants in [
        ("ctr, DeepFM", [*click, *sgd, "--model", "deepfm"], [mixed, bf16]),
        ("graph, mean", [*sage, *sgd], [mixed, bf16]),
        ("graph, LSTM", [*sage, *sgd, "--aggregator", "lstm"], []),
        ("a user's model", own, [mixed]),
        ("federated", clients, [bf16]),
    ]:
        unmoved = ["--steps", 1] if job is own else ["--lr", 1e-12]
        cpu = [pool.submit(runner.model, *job, "--device", "cpu", *more) for more in ([], unmoved)]
        for variant in (["--device", "cuda"], *variants):

            def compare(options=(*job, *variant), cpu=cpu, limit=BFLOAT16 if variant is bf16 else ROUNDING):
                return within(limit, runner.model(*options), *(each.result() for each in cpu))

            yield f"{name}, `{' '.join(map(str, variant))}`, against the CPU", compare

    def loop(device, rate):
        runner.run(sys.executable, "-c", LOOP, device, out := runner.folder(), rate)
        return paceline.load(out).arrays()

    yield (
        "a user's loop, against the CPU",
        lambda: within(ROUNDING, loop(DEVICE, 0.05), loop("cpu", 0.05), loop("cpu", 0)),
    )
    longer, grains = ["--epochs", 30 if GPUS else 3], ["--set", "grain=32"]
    for name, job in [
        ("ctr, DCN", [*click, "--model", "dcn", *longer, *grains]),
        ("graph, maxpool", [*sage, "--aggregator", "maxpool", *longer, *grains]),
        ("a user's model with dropout", [*own, "--arg", "noisy=true", *longer, *grains]),
        (
            "federated, with dropout",
            ["federated", "--model", job_file(runner), "--clients", 4, "--rounds", longer[1] + 5],
        ),
    ]:
        yield f"{name}, `--exact`: two workers and a kill, against one process", partial(survives, runner, job)
    yield (
        "NCCL: form a group, sum, abort, and form another",
        lambda: runner.run(sys.executable, "-c", NCCL, DEVICE) or "done",
    )


def job_file(runner, rows=640, width=64, noisy=True):
    (path := runner.folder().with_suffix(".py")).write_text(
        f"import plain_gpu\njob = plain_gpu.job({rows}, {width}, {noisy})\n"
    )
    return path


def timings(runner):
    """Yield each job's name, its options, and its peers: a name, the arguments and the floor of the ratio."""
    clicks, nodes, rows, width = (4_000_000, 1_000_000, 1_000_000, 4096) if GPUS else (20_000, 3000, 5000, 64)
    click, graph = generate("ctr", runner.folder(), clicks), generate("graph", runner.folder(), nodes)
    keep_splits(graph, valid="train", test="train")
    sage = ["graph", graph, "--hidden", 128, "--fanouts", "25,10", "--batch", 1024, "--dropout", 0.2, "--epochs", 1]
    own = [PEER, "--arg", f"rows={rows}", "--arg", f"width={width}", "--batch", 4096]
    clients = ["federated", "--model", job_file(runner, rows // 5, width, False), "--clients", 4, "--rounds", 1]
    yield "a user's MLP", own, [("a plain loop", ["module", DEVICE, f"{rows},{width}", 4096], 1.0)]
    yield (
        "ctr, from files",
        ["ctr", click, "--batch", 8192, "--epochs", 1],
        [("a plain loop that reads with Arrow", ["click", DEVICE, click, 8192], 1.5)],
    )
    yield (
        "GraphSAGE",
        sage,
        [
            ("a plain loop that samples on the CPU", ["graph", DEVICE, graph, 1024], 2.0),
            ("a plain loop that samples on the GPU", ["graph_on_gpu", DEVICE, graph, 1024], None),
        ],
    )
    yield (
        "a federated round",
        [*clients, "--batch", 512],
        [("a plain loop", ["federated", DEVICE, f"{rows // 5},{width}", 512], None)],
    )


def timed(runner, job, peers):
    """Yield a line of the report for each peer, and whether it falls short."""
    summary = runner.train(*job, "--device", "cuda")
    ours = summary["rows"] / summary["seconds"]
    for name, arguments, floor in peers:
        found = runner.run(sys.executable, PEER, *arguments)
        ratio = ours / (theirs := found["rows"] / found["seconds"])
        is_short = bool(GPUS and floor and ratio < floor)
        verdict = f"{floor}: {'**missed**' if is_short else 'met' if GPUS else 'not judged'}" if floor else ""
        yield f"{ours:,.0f} | {name} | {theirs:,.0f} | {ratio:.2f} | {verdict}", is_short


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.md"))
    out, began, failed = parser.parse_args().out, time.monotonic(), {}
    where = f"{GPUS} of {torch.cuda.get_device_name()}" if GPUS else "a stand-in that computes on the CPU"
    lines = ["# GPU check", "", f"paceline {paceline.__version__} and PyTorch {torch.__version__}, on {where}."]
    lines += [f"The processor is {processor()}, with {len(CORES)} cores. All data is synthetic."]
    if not GPUS:
        lines += ["", "**The CUDA path is still untested**: there is no GPU here, and the speeds say nothing of one."]
    if GPUS < 2:
        lines += ["", "With fewer than two GPUs, workers share one and sum through gloo. NCCL has only one rank."]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(max(2, len(CORES) // 3)) as pool:
        runner = Runner(Path(scratch))
        lines += ["", "| Check | Result |", "|---|---|"]
        for name, result in [(name, pool.submit(check)) for name, check in checks(runner, pool)]:
            if error := result.exception():
                failed[name] = error
            lines.append(f"| {name} | {'**failed**' if error else result.result()} |")
            print(lines[-1], flush=True)
        lines += ["", "| Job | Rows a second | Peer | Its rows a second | Ratio | Floor |", "|---" * 6 + "|"]
        for name, job, peers in timings(runner) if runner.left() else ():
            try:
                for line, is_short in timed(runner, job, peers):
                    failed |= {f"The speed of {name}": "It is below its floor."} if is_short else {}
                    lines.append(f"| {name} | {line} |")
                    print(lines[-1], flush=True)
            except Failed as error:
                failed[f"The timing of {name}"] = error
    lines += [line for name, error in failed.items() for line in ("", f"## {name}", "", "```text", str(error), "```")]
    out.write_text("\n".join([*lines, "", f"The check took {time.monotonic() - began:.0f} seconds.", ""]))
    print(json.dumps({"report": str(out), "failed": list(failed)}))
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
