"""Running trials side by side on Ray. Each trial's processes stay on one node."""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict
from typing import Any

from paceline.experiments.runner import Outcome, Runner, TrialOrder
from paceline.launch.on_ray import ray_launcher
from paceline.launch.private_folder import PrivateFolder

_LOOK_SECONDS = 1.0


def side_by_side(orders: Iterable[TrialOrder], most: int | None) -> Iterator[tuple[TrialOrder, Outcome]]:
    """Yield outcomes as trials end. Each trial reserves a core for each computing thread."""
    with PrivateFolder.create() as private, ray_launcher(private.path):
        import ray

        cores = max(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
        most = most or max(1, int(ray.cluster_resources().get("CPU", 0)))
        task, waiting, running = ray.remote(max_retries=0)(_run), deque(orders), dict[Any, TrialOrder]()
        try:
            while waiting or running:  # Each trial keeps its own deadline.
                while waiting and len(running) < most:
                    order = waiting.popleft()
                    running[task.options(**_needs(order, cores)).remote(asdict(order), list(sys.path))] = order
                for done in ray.wait(list(running), timeout=_LOOK_SECONDS)[0]:
                    try:
                        outcome = Outcome(**ray.get(done))
                    except ray.exceptions.RayError as error:
                        outcome = Outcome(0.0, error=f"Ray lost it: {error}")
                    yield running.pop(done), outcome
        finally:
            for unfinished in running:
                ray.cancel(unfinished, force=True)


def _needs(order: TrialOrder, cores: int) -> dict[str, int]:
    threads = max(1, order.settings.get("workers", 1)) * order.settings.get("threads", 1)
    return {"num_cpus": min(cores, threads), "num_gpus": int("cuda" in order.settings.get("device", ""))}


def _run(order: dict[str, Any], paths: list[str]) -> dict[str, Any]:
    sys.path.extend(path for path in paths if path not in sys.path and os.path.exists(path))
    order["settings"].setdefault("threads", 1)  # It would otherwise take all of the node's cores.
    with closing(Runner()) as runner:
        return asdict(runner.run(TrialOrder(**order)))
