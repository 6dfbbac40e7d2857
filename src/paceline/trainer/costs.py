"""Where each worker's time and traffic went, and what limits the run."""

from collections import defaultdict
from typing import Any

from paceline.config.schema import Settings
from paceline.ps.shard import Staleness
from paceline.trainer.balance import SliceTiming
from paceline.trainer.job_type import step_job
from paceline.trainer.worker import SliceReport

_WARM_UP_STEPS = 3
TIMES = ("reading_seconds", "compute_seconds", "communication_seconds", "wait_seconds")
_TRAFFIC = ("gradient_bytes", "dense_gradient_bytes", "allreduce_bytes", "pull_bytes", "feature_bytes")
_OF_SERVERS = ("ids", "bytes", "busy_seconds", "traffic_bytes")


class CostSummary:
    """It covers the steps that this command takes, and not those before a resume."""

    def __init__(self, settings: Settings, first_step: int) -> None:
        self._settings, self._warm_step = settings, first_step + _WARM_UP_STEPS
        self._workers = [defaultdict[str, float](float) for _ in range(max(1, settings.workers))]
        self.training_seconds, self._took_step_blocks = 0.0, False

    def charge(self, report: SliceReport, index: int) -> None:
        self._workers += [defaultdict(float) for _ in range(len(self._workers), index + 1)]
        totals, self._took_step_blocks = self._workers[index], report.claimed
        totals["rows"] += report.scores.count()
        for name, cost in report.costs.items():
            totals[name] += cost
        if report.piece.step >= self._warm_step:
            totals["warm_seconds"] += report.costs["compute_seconds"]

    def summary(self, seconds: float, recovering_seconds: float = 0.0) -> dict[str, Any]:
        """`seconds` includes the pauses between steps, and the recoveries."""
        warm = any(each["warm_seconds"] for each in self._workers)
        compute = [each["warm_seconds" if warm else "compute_seconds"] for each in self._workers]
        slowdown = list(self._settings.slowdown)
        remark = " The workers' speeds are emulated." * bool(slowdown)
        return {
            "workers": list(map(self._figures, self._workers)),
            **{name: int(sum(each[name] for each in self._workers)) for name in _TRAFFIC},
            "imbalance": max(compute) * len(compute) / sum(compute) - 1 if any(compute) else None,
            "limit": self._limit(seconds, recovering_seconds) + remark if any(compute) else None,
            "emulated": {"slowdown": slowdown} if slowdown else None,
        }

    def _figures(self, totals: dict[str, float]) -> dict[str, Any]:
        figures: dict[str, Any] = {"rows": int(totals["rows"])} | {name: totals[name] for name in TIMES}
        figures["utilisation"] = self._share(totals["compute_seconds"]) if self.training_seconds else None
        figures |= {name: int(totals[name]) for name in ("gradient_bytes", "feature_bytes")}
        if step_job(self._settings).fetches_features:
            remote = totals["cache_hits"] + totals["cache_misses"]
            figures["cache_hit_rate"] = totals["cache_hits"] / remote if remote else None
        return figures

    def _share(self, seconds: float) -> float:
        return min(1.0, seconds / self.training_seconds)

    def _limit(self, seconds: float, recovering_seconds: float) -> str:
        """Split the time by the busiest worker's, and name the largest part that is worth a remedy."""
        settings, workers = self._settings, self._workers
        busy = [self._share(each["compute_seconds"] + each["reading_seconds"]) for each in workers]
        last, mean = busy.index(max(busy)), sum(busy) / len(busy)
        reading, paused = self._share(workers[last]["reading_seconds"]), 1 - self.training_seconds / seconds
        features, gradients = (sum(each[name] for each in workers) for name in ("feature_bytes", "gradient_bytes"))
        if (recovering := min(1.0, recovering_seconds / seconds)) > 0.25:
            return f"Limited by recovering from failures, which took {recovering:.0%} of the time."
        if paused > 0.5:
            return f"Limited by validation and checkpoints, which take {paused:.0%} of the time."
        if self._took_step_blocks and mean < 0.7:
            return f"Limited by the server, which takes every step: the workers parse for {mean:.0%} of the time."
        if settings.workers and 1 - busy[last] > max(0.4, busy[last] - mean):
            # On one machine, compressing takes longer than sending.
            may_compress = settings.on != "local" and settings.compress == "none" and not settings.exact
            remedy = "a larger --batch" + " or --compress" * may_compress
            return (
                f"Limited by communication: even the busiest worker sends or waits {1 - busy[last]:.0%} of the time. "
                f"Try {remedy}."
            )
        if busy[last] - mean > 0.15 * busy[last]:
            remedy = "" if settings.balance or settings.slack is None else " Try --balance on."
            return (
                f"Limited by worker {last}, which is busy {busy[last]:.0%} of the time; the mean is {mean:.0%}.{remedy}"
            )
        if reading > 0.3 * busy[last]:
            what = "fetching features" if features > gradients else step_job(settings).reading
            return f"Limited by {what}, for which worker {last} waits {reading:.0%} of the time."
        return f"Limited by computing, which takes {busy[last] - reading:.0%} of the busiest worker's time."


def server_figures(usage: list[dict[str, Any]]) -> dict[str, Any]:
    seen = [Staleness(*server["staleness"]) for server in usage]
    mean = sum(each.total for each in seen) / max(1, sum(each.slices for each in seen))
    return {
        "servers": [{name: server.get(name) for name in _OF_SERVERS} for server in usage],
        "staleness": {"max": max((each.most for each in seen), default=0), "mean": mean},
    }


def effort_in(report: SliceReport) -> SliceTiming:
    reading, compute, *others = (report.costs.get(name, 0.0) for name in TIMES)
    return SliceTiming(report.worker, len(report.piece), reading + compute, reading + compute + sum(others))
