"""What a server tells Prometheus. No label holds anything that a client or a file chose."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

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
        self.waiting = Gauge("paceline_waiting_requests", "Requests being read, queued or scored.", registry=own)
        self.swaps = Counter("paceline_swaps", "Attempts to load a new export.", ["outcome"], registry=own)
        self.loaded_at = Gauge("paceline_model_loaded_seconds", "When the model was loaded.", registry=own)
        for outcome in ("done", "failed"):
            self.swaps.labels(outcome)
