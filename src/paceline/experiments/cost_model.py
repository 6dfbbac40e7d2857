"""The time of a synchronous step on n workers, for a fixed global batch.

    step(n) = compute(n) + serving(n)
    compute(n) = serial + parallel / n + uneven * sqrt(ln(n) / n)
    serving(n) = fixed + handling * n + wire(n)

The third term is the wait for the slowest of n slices: each one's deviation falls as 1 / sqrt(n), and the largest of
n lies about sqrt(ln n) deviations out. `handling` is what each further slice costs a server, or the ring. All is
fitted on one machine, where wire(n) is 0. On a link, wire(n) follows from the bytes that were counted.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
from scipy.optimize import nnls


@dataclass(frozen=True)
class NetworkLink:
    gigabits: float  # a second, each way, at every machine
    latency_ms: float  # one way


@dataclass(frozen=True)
class CostModel:
    serial_seconds: float
    parallel_seconds: float
    uneven_seconds: float
    fixed_seconds: float
    handling_seconds: float
    servers: int  # With none, workers all-reduce.
    pushed_bytes: float  # by one worker, in one step
    pulled_bytes: float
    feature_bytes: float  # fetched by all workers, in one step
    row_bytes: float = 0.0  # further pushes and pulls in a step, which the workers share
    reduced_bytes: float = 0.0  # those of `pushed_bytes` that go round the ring, where there are servers too
    has_server_per_worker: bool = False  # Then each machine has one of each, however many there are.

    @classmethod
    def fit(cls, steps: Mapping[int, Mapping[str, float]]) -> "CostModel":
        """Fit non-negative costs to the mean step times of two or more worker counts."""
        counts, ones = np.array(list(steps), float), np.ones(len(steps))
        names = "seconds", "compute_seconds", "serving_seconds"
        whole, compute, serving = (np.array([each[name] for each in steps.values()]) for name in names)
        serial, parallel = nnls(np.stack([ones, 1 / counts], axis=1), compute)[0].tolist()
        fixed, handling = nnls(np.stack([ones, counts], axis=1), serving)[0].tolist()
        (uneven,) = nnls(np.sqrt(np.log(counts) / counts)[:, None], whole - compute - serving)[0].tolist()
        reduced = fmean(each.get("allreduce_bytes", 0.0) for each in steps.values())
        (pushed, pushed_rows), (pulled, pulled_rows) = (
            nnls(np.stack([ones, 1 / counts], axis=1), np.array([each[name] - less for each in steps.values()]))[
                0
            ].tolist()
            for name, less in (("gradient_bytes", reduced), ("pull_bytes", 0.0))
        )
        most = steps[max(steps)]
        features = most["feature_bytes"] * max(steps)
        traffic = pushed + reduced, pulled, features, pushed_rows + pulled_rows, reduced
        follows = max(steps) > 1 and all(each["servers"] == count for count, each in steps.items())
        return cls(serial, parallel, uneven, fixed, handling, int(most["servers"]), *traffic, follows)

    def compute(self, workers: int) -> float:
        waiting = self.uneven_seconds * math.sqrt(math.log(workers) / workers)
        return self.serial_seconds + self.parallel_seconds / workers + waiting

    def sped_up(self, factor: float) -> "CostModel":
        """Return the model for workers that compute so many times as fast."""
        names = "serial_seconds", "parallel_seconds", "uneven_seconds"
        return replace(self, **{name: getattr(self, name) / factor for name in names})

    def step(self, workers: int, link: NetworkLink | None = None) -> float:
        if link is None:
            return self.compute(workers) + self.fixed_seconds + self.handling_seconds * workers
        fetching = _sending(self.feature_bytes / workers, link)  # It runs ahead of the step, beside the computing.
        hops = 2 if self.servers and not self.reduced_bytes else 2 * (workers - 1)
        return max(self.compute(workers), fetching) + hops * link.latency_ms / 1000 + self.serving(workers, link)

    def serving(self, workers: int, link: NetworkLink) -> float:
        """Return how long a server, or the ring, is busy in a step. Pulls can only follow the pushes."""
        return self.fixed_seconds + self.handling_seconds * workers + self.sending(workers, link)

    def sending(self, workers: int, link: NetworkLink) -> float:
        """Return how long the busiest link carries bytes in a step."""
        reduced, remote = self.reduced_bytes if self.servers else self.pushed_bytes, (workers - 1) / workers
        served = self.pushed_bytes - reduced + self.pulled_bytes + self.row_bytes / workers if self.servers else 0.0
        served *= remote if self.has_server_per_worker else max(1.0, workers / max(1, self.servers))
        return _sending(2 * reduced * remote + served, link)

    def saturation(self, link: NetworkLink, most: int) -> int | None:
        """Return the fewest workers with which a step keeps a server busy for longer than a worker."""
        counts = range(1, most + 1) if self.servers else ()
        return next((count for count in counts if self.serving(count, link) >= self.compute(count)), None)


def _sending(size: float, link: NetworkLink) -> float:
    return 8 * size / (link.gigabits * 1e9)
