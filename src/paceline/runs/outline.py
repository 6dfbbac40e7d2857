"""What a run is about to do, in the lines that are printed at its start."""

from paceline.runs.cluster_gain import too_small
from paceline.trainer.job_type import step_job
from paceline.trainer.setup import Setup
from paceline.trainer.streams import ENDLESS

_PRINTED_RATES = (
    "lr",
    "embedding_lr",
    "alpha",
    "beta",
    "l1",
    "l2",
    "dropout",
    "input_dropout",
    "weight_decay",
    "embedding_l2",
)


def outline(setup: Setup) -> list[str]:
    given, applying = setup.settings, setup.settings.stored()
    sizes = {split: len(data) for split, data in setup.datasets.items()} | {"train": setup.plan().rows}
    own = step_job(given).outline(setup)
    learning = [*own.model, setup.features.get("optimizer", applying.get("optimizer", ""))]
    learning += [f"{name} {applying[name]:g}" for name in _PRINTED_RATES if applying.get(name)]
    learning += own.remarks
    length = (
        f"steps {given.steps}" if given.steps is not None else "one pass" if setup.stream else f"epochs {given.epochs}"
    )
    learning += [f"batch {given.batch}", length]
    learning += [f"seed {given.seed}", *[f"exact in grains of {given.grain}"] * given.exact, *{given.sync} - {"sync"}]
    learning += [f"patience {given.patience}"] * bool(given.patience)
    running = [f"workers {given.workers}, servers {given.servers}" if given.workers else "one process"]
    running += [*[f"all-reduce ({given.collective})"] * given.allreduce, f"threads {given.threads}", given.device]
    running += own.running
    running += [f"standbys {given.standby}"] * bool(given.standby) + ["replicas 2"] * (given.replicas > 1)
    running += ["balanced"] * (given.balance and given.workers > 1) + [*{given.compress} - {"none"}]
    running += [f"emulated slowdown {':'.join(f'{each:g}' for each in given.slowdown)}"] if given.slowdown else []
    counts = {
        split: f"{rows:,} {split}" if rows < ENDLESS else f"an iterable {split} set" for split, rows in sizes.items()
    }
    rows = ", ".join((counts | ({"train": "a stream"} if setup.stream else {})).values())
    return [
        f"Rows: {rows}" + (f" ({applying['format']})" if "format" in applying else ""),
        f"Learning: {', '.join(learning)}",
        f"Running: {', '.join(running)}",
        *own.lines,
        *filter(None, [too_small(setup)]),
    ]
