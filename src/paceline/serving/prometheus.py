"""What a server tells Prometheus. No label holds anything that a client or a file chose."""

import os
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, multiprocess, values

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_REQUESTS = tuple(2**power for power in range(11))


class ServerMetrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)
        self.requests = Counter("paceline_requests", "Requests to /predict.", ["status"], registry=own)
        self.rows = Counter("paceline_rows", "Rows answered.", registry=own)
        self.seconds = Histogram("paceline_request_seconds", "Time to answer.", buckets=_SECONDS, registry=own)
        self.batch_requests = Histogram(
            "paceline_batch_requests", "Requests scored together.", buckets=_REQUESTS, registry=own
        )
        self.waiting = Gauge(
            "paceline_waiting_requests",
            "Requests being read, queued or scored.",
            registry=own,
            multiprocess_mode="livesum",
        )
        self.connections = Gauge("paceline_connections", "Open connections.", registry=own, multiprocess_mode="livesum")
        self.dropped = Counter("paceline_dropped_connections", "Connections cut off.", ["reason"], registry=own)
        self.swaps = Counter("paceline_swaps", "Attempts to load a new export.", ["outcome"], registry=own)
        self.loaded_at = Gauge(
            "paceline_model_loaded_seconds", "When the model was loaded.", registry=own, multiprocess_mode="max"
        )
        for outcome in ("done", "failed"):
            self.swaps.labels(outcome)


def shared_metrics(folder: Path) -> ServerMetrics:
    """Return metrics that add up those of every process that names this folder."""
    os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(folder)
    values.ValueClass = values.get_value_class()  # type: ignore[no-untyped-call]  # It was chosen on import.
    gauges = ServerMetrics()
    gauges.registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(gauges.registry)  # type: ignore[no-untyped-call]
    return gauges


def forget_process(pid: int) -> None:
    """Leave an ended process's gauges out. Its counters still count."""
    multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
