"""What a run is about to do, in the lines that are printed at its start."""

from paceline.embedding.limited import Limits
from paceline.runs.cluster_gain import too_small
from paceline.trainer.setup import Setup

_PRINTED_RATES = ("lr", "alpha", "beta", "l1", "l2", "dropout", "input_dropout", "weight_decay", "embedding_l2")


def outline(setup: Setup) -> list[str]:
    given, applying = setup.settings, setup.settings.stored()
    sizes = {split: len(data) for split, data in setup.datasets.items()} | {"train": setup.plan().rows}
    learning = [setup.features.get("optimizer", given.optimizer)]
    learning += [f"{name} {applying[name]:g}" for name in _PRINTED_RATES if name in applying]
    if given.job == "ctr":
        learning = [given.model, *(each for each in learning if each not in ("dropout 0", "embedding_l2 0"))]
    if given.job == "graph":
        learning += [f"{given.aggregator} aggregator", f"best epoch by {given.best_by}"]
        learning += [name for name in ("normalize", "half_features") if applying[name]]
        learning += [f"{name} {','.join(map(str, applying[name]))}" for name in ("hidden", "fanouts")]
    learning += [f"batch {given.batch}", f"epochs {given.epochs}" if given.steps is None else f"steps {given.steps}"]
    learning += [f"seed {given.seed}", *[f"exact in grains of {given.grain}"] * given.exact, *{given.sync} - {"sync"}]
    learning += [f"patience {given.patience}"] * bool(given.patience)
    learning += [f"scores corrected for a negative rate of {given.negative_rate:g}"] * (given.negative_rate < 1)
    running = [f"workers {given.workers}, servers {given.servers}" if given.workers else "one process"]
    running += [*[f"all-reduce ({given.collective})"] * given.allreduce, f"threads {given.threads}", given.device]
    running += [given.precision, f"{given.kernel} kernel"] if "kernel" in applying else []
    running += [f"standbys {given.standby}"] * bool(given.standby) + ["replicas 2"] * (given.replicas > 1)
    running += ["balanced"] * (given.balance and given.workers > 1) + [*{given.compress} - {"none"}]
    running += [f"emulated slowdown {':'.join(f'{each:g}' for each in given.slowdown)}"] if given.slowdown else []
    rows = ", ".join(f"{rows:,} {split}" for split, rows in sizes.items())
    return [
        f"Rows: {rows}" + (f" ({given.format})" if "format" in applying else ""),
        f"Learning: {', '.join(learning)}",
        f"Running: {', '.join(running)}",
        *Limits(given.min_count, given.max_ids, given.max_age).described(),
        *filter(None, [too_small(setup)]),
    ]
