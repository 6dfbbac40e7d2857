"""Logistic regression on paceline's client library alone.

Each worker reads one split of the rows and owns one range of the weights. It computes on a local copy of
all the weights, pushes the gradient of its own range, and refreshes the copy, without waiting for either.

With no --address, this starts the servers and every worker itself:

    python examples/logistic_regression.py TRAIN --test TEST --workers 2 --optimizer ftrl

With the address that `paceline cluster start` printed, it is one worker:

    python examples/logistic_regression.py TRAIN --address ADDRESS --worker 0 --workers 2
"""

import argparse
import logging
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import paceline


def features(rows: paceline.SparseRows, size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each feature's row, key and value. Ids are spread over the keys, and the last key is the intercept."""
    every_row = np.arange(len(rows))
    keys = ((rows.ids * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)).astype(np.int64) % (size - 1)
    return (
        np.concatenate([np.repeat(every_row, np.diff(rows.offsets)), every_row]),
        np.concatenate([keys, np.full(len(rows), size - 1)]),
        np.concatenate([rows.values, np.ones(len(rows))]),
    )


def work(given: argparse.Namespace, address: str, worker: int) -> None:
    logging.basicConfig(level=logging.INFO, format=f"worker {worker}: %(message)s", force=True)
    began, updating, batches = time.perf_counter(), 0.0, 0
    ftrl = given.optimizer == "ftrl"
    rule = paceline.optim.FTRL(given.rate or 0.05, l1=given.l1) if ftrl else paceline.optim.SGD(given.rate or 0.1)
    own = range(given.keys * worker // given.workers, given.keys * (worker + 1) // given.workers)
    with paceline.connect(address) as client:
        table = client.table("weights", dim=1, size=given.keys, own=own, optimizer=rule)
        logging.info("%s the weights, and owns %s", "initialised" if table.created else "attached to", own)
        clock = client.clock("rounds", worker=worker, workers=given.workers, staleness=given.staleness)
        weights = table.local_copy()
        earlier = weights.pull_async()
        for _ in range(given.epochs):
            for rows in paceline.read_rows(given.data, split=worker, splits=given.workers, batch=given.batch):
                start = time.perf_counter()
                row, keys, values = features(rows, given.keys)
                logits = np.bincount(row, weights.values[keys, 0] * values)
                errors = (0.5 + 0.5 * np.tanh(logits / 2) - rows.labels) * rows.weights
                gradient = errors[row] * values / (1 if ftrl else len(rows))  # FTRL takes the batch's sum.
                mine = (keys >= own.start) & (keys < own.stop)
                table.push_async(keys[mine], gradient[mine])
                batches += 1
                if batches % given.sync_every == 0:
                    clock.tick()
                    earlier.wait()
                    earlier = weights.pull_async()
                updating += time.perf_counter() - start
    mean_ms, total_s = 1000 * updating / max(1, batches), time.perf_counter() - began
    logging.info("%d batches, mean update time %.2f ms, total time %.1f s", batches, mean_ms, total_s)


def test(data: str, address: str) -> None:
    with paceline.connect(address) as client:
        weights = client.table("weights").pull_all()[1][:, 0]
    loss = right = count = 0
    for rows in paceline.read_rows(data, batch=4096):
        row, keys, values = features(rows, len(weights))
        margins = np.bincount(row, weights[keys] * values) * (2 * rows.labels - 1)
        loss, right, count = loss + np.logaddexp(0, -margins).sum(), right + (margins > 0).sum(), count + len(rows)
    print(f"Test: log loss {loss / count:.4f}, accuracy {right / count:.4f} ({count} rows)")


def count(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", help="libsvm, libffm, Vowpal Wabbit or Criteo rows")
    parser.add_argument("--test", help="rows to score at the end")
    parser.add_argument("--optimizer", choices=["ftrl", "sgd"], default="ftrl")
    parser.add_argument("--rate", type=float, help="FTRL's alpha (0.05), or the rate of gradient descent (0.1)")
    parser.add_argument("--l1", type=float, default=0.0, help="FTRL's L1 penalty")
    parser.add_argument("--keys", type=count, default=1 << 16, help="weights in the table")
    parser.add_argument("--batch", type=count, default=64)
    parser.add_argument("--epochs", type=count, default=2)
    parser.add_argument("--sync-every", type=count, default=2, metavar="N", help="batches between waits")
    parser.add_argument("--staleness", type=int, default=1, help="waits by which a worker may lead the slowest")
    parser.add_argument("--workers", type=count, default=2)
    parser.add_argument("--servers", type=count, default=2)
    parser.add_argument("--address", help="of a running cluster")
    parser.add_argument("--worker", type=int, default=0, help="with --address, which worker this is, from 0")
    given = parser.parse_args()
    if (given.rate is not None and given.rate <= 0) or (given.l1 and given.optimizer != "ftrl"):
        parser.error("--rate must be above 0, and --l1 is for ftrl")
    if not 0 <= given.worker < given.workers:
        parser.error("--worker counts from 0, and must be below --workers")
    next(paceline.read_rows([*given.data, *filter(None, [given.test])]))  # Refuses a missing file, or mixed formats.
    if given.address:
        work(given, given.address, given.worker)
        if given.test:
            test(given.test, given.address)
        return
    with paceline.start(given.servers) as cluster, ProcessPoolExecutor(given.workers, get_context("spawn")) as pool:
        for done in [pool.submit(work, given, cluster.address, worker) for worker in range(given.workers)]:
            done.result()
        if given.test:
            test(given.test, cluster.address)


if __name__ == "__main__":
    try:
        main()
    except paceline.PacelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
