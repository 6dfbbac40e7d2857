"""What many workers cost: processor time for a row, the busiest process's share, and bytes sent, on synthetic rows.

Processor time can be measured on fewer cores than workers, where wall time cannot.
"""

import argparse
import json
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from harness import CORES, PACELINE, Timed, generate, processor, run_in_turns, spread

import paceline

BATCH = 4096


def spent(launcher):
    """Return each process's seconds so far, with all its threads'."""
    processes = [psutil.Process(launcher.pid), *psutil.Process(launcher.pid).children(recursive=True)]
    return Counter({(each.name(), each.pid): sum(each.cpu_times()[:2]) for each in processes})


def measured(data, rows, workers, folder):
    """Run one process and the cluster in turns. Return their processes' microseconds for a row, and the summary.

    Each is read after its turns, from the first step to nearly the last, beside the rows in its metrics.
    """
    job, marks = [*PACELINE, "train", "ctr", data, "--batch", BATCH, "--threads", 1, "--json"], {"one": [], "many": []}
    one = Timed([*job, "--out", folder / "one"], CORES[:1])
    many = Timed([*job, "--workers", workers, "--out", folder / "many"], CORES)

    def mark(name):
        with suppress(OSError, IndexError, ValueError, psutil.Error):
            done = json.loads((folder / name / "metrics.jsonl").read_text().splitlines()[-1])["rows"]
            if BATCH < done < 0.97 * rows:
                marks[name].append((done, spent((one if name == "one" else many).process)))

    run_in_turns({"one": (2.0, [one]), "many": (1.5, [many])}, mark)
    costs = [
        {key: 1e6 * seconds / (last - first) for key, seconds in (after - before).items()}
        for (first, before), *_, (last, after) in marks.values()
    ]
    return *costs, json.loads((folder / "many/summary.json").read_text())


def print_traffic(summary, dense_bytes):
    steps, workers = summary["steps"], summary["workers"]
    rows = (summary["gradient_bytes"] - summary["dense_gradient_bytes"]) / steps / len(workers)
    pushed = max(each["gradient_bytes"] for each in workers) / steps
    served = max(each["traffic_bytes"] for each in summary["servers"]) / steps
    print(
        f"  In a step, a worker sends at most {pushed / 1e6:.2f} MB, and a server sends and receives at most "
        f"{served / 1e6:.2f} MB in all. Twice the dense model and a share of the rows is "
        f"{(2 * dense_bytes + rows) / 1e6:.2f} MB."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2_000_000)
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=3)
    given, ratios, shares = parser.parse_args(), [], []
    with tempfile.TemporaryDirectory() as folder:
        data = generate("ctr", Path(folder, "rows"), given.rows)
        for number in range(given.rounds):
            one, many, summary = measured(data, given.rows, given.workers, runs := Path(folder, str(number)))
            ratios.append(sum(many.values()) / sum(one.values()))
            shares.append(100 * max(many.values()) / sum(many.values()))
            roles = Counter()
            for (name, _), cost in many.items():
                roles[name.rstrip("0123456789")] += cost
            listed = ", ".join(f"{role} {cost:.1f}" for role, cost in roles.most_common())
            print(f"  Microseconds a row: one process {sum(one.values()):.1f}; {listed}", flush=True)
            arrays = paceline.load(runs / "many").arrays()
            print_traffic(summary, sum(each.nbytes for name, each in arrays.items() if "embedding" not in name))
    print(f"On {processor()}, {given.workers} workers at batch {BATCH}:")
    print(f"processor time over one process's: {spread(ratios)}; the target is at most 1.25")
    print(f"the busiest process's share, in percent: {spread(shares)}; the target is at most 15")


if __name__ == "__main__":
    main()
