"""One client and one server: ids a second beside a Ray actor, and a table's memory. Run it on an idle machine."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from harness import HERE, peer_python, print_ratio, run

import paceline

IDS, DIM, STORED, CALLS = 10_000, 10, 1_000_000, 1000


def scattered(first, stop):
    return np.arange(first, stop, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)


def speeds():
    rng, gradients = np.random.default_rng(0), np.ones((IDS, DIM), np.float32)
    batches = [scattered(0, STORED)[rng.choice(STORED, IDS, replace=False)] for _ in range(100)]
    with paceline.start(servers=1) as cluster, paceline.connect(cluster.address) as client:
        table = client.table("w", DIM, optimizer=paceline.optim.Adam())
        for first in range(0, STORED, IDS):
            table.push(scattered(first, first + IDS), gradients)
        table.pull(batches[0])
        found = {}
        for name, call in (("pull", table.pull), ("push", lambda ids: table.push(ids, gradients))):
            start = time.perf_counter()
            for number in range(CALLS):
                call(batches[number % len(batches)])
            found[name] = CALLS * IDS / (time.perf_counter() - start)
    return found


def memory(rule, dim):
    """Print the server's growth, resident now and at its peak, over the ids, values and state that it holds."""
    with paceline.start(servers=1) as cluster, paceline.connect(cluster.address) as client:
        status = Path(f"/proc/{cluster.processes[1]['pid']}/status")

        def resident(field):
            return 1024 * int(status.read_text().split(f"{field}:")[1].split()[0])

        gradients = np.ones((IDS, dim), np.float32)
        client.table("warm", dim, optimizer=rule).push(scattered(0, IDS), gradients)
        table, before = client.table("w", dim, optimizer=rule), resident("VmRSS")
        for stop in range(IDS, 10_000_001, IDS):
            table.push(scattered(stop - IDS, stop), gradients)
            if stop in (1_000_000, 10_000_000):
                held = stop * (8 + 4 * dim * (1 + rule.states))
                now, peak = ((resident(field) - before) / held for field in ("VmRSS", "VmHWM"))
                print(
                    f"{type(rule).__name__}, dim {dim}, {stop:,} rows: {now:.2f}, at its peak {peak:.2f} (target 1.5)"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    results, ray = {}, peer_python("ray", "ray==2.61.0", "numpy")
    for _ in range(parser.parse_args().rounds):
        theirs = run("unshare", "--net", "--map-root-user", ray, HERE / "peers/ray_server.py", IDS, DIM, STORED, CALLS)
        for name, speed in (speeds() | {f"ray {name}": speed for name, speed in theirs.items()}).items():
            results.setdefault(name, []).append(speed)
    for name, each in results.items():
        print(f"{name}: {statistics.median(each) / 1e6:.2f} million synthetic ids a second")
    for name in ("pull", "push"):
        print_ratio(results, name, f"ray {name}")
    for rule, dim in ((paceline.optim.Adam(), 10), (paceline.optim.FTRL(), 1)):
        memory(rule, dim)


if __name__ == "__main__":
    main()
