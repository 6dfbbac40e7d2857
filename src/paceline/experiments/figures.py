"""The metrics by which runs are compared, taken from each run's summary."""

from statistics import fmean
from typing import Any, NamedTuple

from paceline.config import kinds
from paceline.config.sources import Given
from paceline.metrics.evaluation import flat_figures
from paceline.trainer.costs import TIMES


class Metric(NamedTuple):
    label: str
    form: str = ".4g"
    higher_is_better: bool = False


METRICS = {
    "seconds": Metric("Time, s", ",.2f"),
    "total_seconds": Metric("Time with start and scoring, s", ",.2f"),
    "rows_per_second": Metric("Rows a second", ",.0f", True),
    "auc": Metric("AUC", ".4f", True),
    "accuracy": Metric("Accuracy", ".4f", True),
    "f1": Metric("F1", ".4f", True),
    "mrr": Metric("MRR", ".4f", True),
    "logloss": Metric("Log loss", ".4f"),
    "loss": Metric("Loss"),
    "rmse": Metric("RMSE", ".4f"),
    "mae": Metric("MAE", ".4f"),
    "imbalance": Metric("Imbalance", ".1%"),
    "utilisation": Metric("Utilisation", ".1%", True),
    "communication_share": Metric("Communication share", ".1%"),
    "wait_share": Metric("Waiting share", ".1%"),
    "traffic_mb": Metric("Traffic, MB", ",.1f"),
    "peak_memory_mb": Metric("Peak memory, MB", ",.0f"),
    "feature_memory_mb": Metric("Workers' features, MB", ",.2f"),
    "epsilon": Metric("Epsilon spent", ".2f"),
    "lost_seconds": Metric("Time to recover, s", ",.2f"),
    "replayed_steps": Metric("Steps replayed", ",.0f"),
    "same_model": Metric("Runs with the baseline's bits", ".0%", True),
}
QUALITIES = ("auc", "accuracy", "rmse", "logloss", "loss")

_OF_LISTS = ("recall_at_", "ndcg_at_", "hits_at_")
_BYTES = ("gradient_bytes", "pull_bytes", "feature_bytes")


def about(name: str) -> Metric:
    if name.startswith(_OF_LISTS):
        return Metric(name, ".4f", True)
    label, _, own = name.rpartition(".")
    return METRICS[own]._replace(label=name) if label and own in METRICS else METRICS.get(name, Metric(name))


def is_known(name: str) -> bool:
    return name.rpartition(".")[2] in METRICS or name.startswith(_OF_LISTS)


def is_own_model(settings: Given) -> bool:
    return bool(settings["job"] == "module" or settings.get("model", "").endswith(".py"))


def kind_for(settings: Given, names: tuple[str, ...] = tuple(METRICS)) -> kinds.Kind:
    """Return the parser of a metric's name. A user's own model may use any name, and so may labels and lists."""
    has_own_names = (
        is_own_model(settings) or "query" in settings or "task" in settings or "," in settings.get("label", "")
    )
    return kinds.text if has_own_names else kinds.one_of(*names)


def of_run(summary: dict[str, Any]) -> dict[str, float]:
    """Return a run's metrics. Quality is measured on the test rows, or on the validation rows if there are none."""
    scored, takeovers = summary["test"] or summary["valid"] or {}, summary.get("takeovers", [])
    found = {name: value for name, value in flat_figures(scored).items() if name not in ("rows", "skipped_rows")}
    found |= {name: summary.get(name) for name in ("seconds", "rows_per_second", "imbalance", "epsilon")}
    found |= {
        "traffic_mb": sum(summary.get(name) or 0 for name in _BYTES) / 1e6,
        "lost_seconds": sum(each["seconds"] for each in takeovers),
        "replayed_steps": sum(each["replayed_steps"] for each in takeovers),
    }
    if peak := summary.get("peak_memory_bytes"):
        found["peak_memory_mb"] = peak / 1e6
    if parts := summary.get("partition", {}).get("parts"):
        found["feature_memory_mb"] = sum(each["feature_bytes"] + each.get("cache_bytes", 0) for each in parts) / 1e6
    if total := sum(worker[name] for worker in summary["workers"] for name in TIMES):
        found["utilisation"] = fmean(worker["utilisation"] or 0 for worker in summary["workers"])
        for name in ("communication", "wait"):
            found[f"{name}_share"] = sum(worker[f"{name}_seconds"] for worker in summary["workers"]) / total
    return {name: value for name, value in found.items() if value is not None}


def undefined(summary: dict[str, Any]) -> list[str]:
    """Return the names of the quality metrics that came out as NaN or undefined."""
    return [name for name, value in flat_figures(summary["test"] or summary["valid"] or {}).items() if value is None]


def of_step(summary: dict[str, Any]) -> dict[str, float] | None:
    """Return a mean step's time, and one worker's costs in it. The time skips the first of several epochs."""
    if not (summary["steps"] and summary["workers"]):
        return None
    slices, epochs = summary["steps"] * len(summary["workers"]), summary["epochs"]
    warm_steps = summary["steps"] - (epochs[0]["step"] if epochs[1:] else 0)
    busiest = max((server["busy_seconds"] or 0 for server in summary["servers"]), default=0) / summary["steps"]
    sending = sum(worker["communication_seconds"] for worker in summary["workers"]) / slices
    return {
        "serving_seconds": busiest or sending,
        "seconds": sum(epoch["seconds"] for epoch in epochs[1:] or epochs) / warm_steps,
        "compute_seconds": sum(worker["compute_seconds"] for worker in summary["workers"]) / slices,
        "servers": len(summary["servers"]),
        "allreduce_bytes": summary.get("allreduce_bytes", 0) / slices,
    } | {name: summary[name] / slices for name in _BYTES}
