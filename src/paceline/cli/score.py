"""`paceline eval` and `paceline predict`."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO, Any

import click

import paceline
from paceline.cli.options import LOCATION, PATH, echo, json_option, print_json, setting_flags
from paceline.config import kinds
from paceline.errors import InputError
from paceline.jobs import USERS_CODE
from paceline.storage import Location, replacing, writing_to

base_option = click.option(
    "--base",
    type=LOCATION,
    multiple=True,
    metavar="EXPORT",
    help="An export that a delta builds on, if it is not in the same parent folder. Can be repeated.",
)


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    choose = click.option(
        "--checkpoint", metavar="epoch:N|step:N|best|last", help="Use this checkpoint instead of the run's final model."
    )
    return choose(base_option(command))


def _scoring_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        json_option,
        setting_flags(["bad_rows"], "ctr"),
        click.option("--job", type=PATH, metavar="JOB.py", help="The file that defines the model, if it is your own."),
        model_options,
        click.argument("data", nargs=-1, required=True),
        click.argument("run", type=LOCATION),
    ):
        command = option(command)
    return command


@click.command(
    "eval",
    short_help="Measure a model's quality on labelled data.",
    epilog="Example: paceline eval run test.csv --by country",
)
@_scoring_options
@click.option(
    "--split",
    metavar="train|valid|test|all",
    help="Which nodes or links of a graph to evaluate.  [default: test, or all if there is no test split]",
)
@click.option(
    "--negative-rate",
    type=float,
    metavar="X",
    help="If DATA's negative rows were sampled, the share that was kept.  [default: as in training]",
)
@click.option("--by", metavar="COLUMN", help="Also give the metrics for each value of this column.")
def evaluate(
    run: Location,
    data: list[str],
    checkpoint: str | None,
    base: tuple[Location, ...],
    job: Path | None,
    bad_rows: str | None,
    split: str | None,
    negative_rate: float | None,
    by: str | None,
    as_json: bool,
) -> None:
    """Measure the quality of RUN's model on labelled DATA. RUN may be a run or an export.

    The metrics suit the task: for example AUC, log loss and calibration for clicks, or accuracy for classes.

    For a model of your own, give --job. DATA is then a table, a path for the job's `read` function, or one of the
    words train, valid and test.
    """
    from paceline.cli.display import figures_lines

    model = _load(run, checkpoint, base, job)
    figures = model.evaluate(
        _as_given(model, data), bad_rows=bad_rows or "error", split=split, negative_rate=negative_rate, by=by
    )
    if as_json:
        print_json(figures)
    else:
        echo("\n".join(figures_lines(figures, f"{figures['split'].title()}: " if "split" in figures else "")))
        for value, own in figures.get("by", {}).items():
            echo("\n".join(figures_lines(own, f"{by}={value or '(blank)'}: ")))


@click.command(short_help="Score new rows.", epilog="Example: paceline predict run new.csv --keep id -o scores.csv")
@_scoring_options
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="FILE",
    help="Write to this file instead of printing. A name that ends with .parquet gets Parquet.",
)
@click.option("--keep", metavar="A,B,...", help="Columns of DATA to write before the predictions.")
@click.option("--probabilities", is_flag=True, help="For a label of several classes, add each one's probability.")
@click.option(
    "--top",
    type=click.IntRange(1),
    metavar="K",
    help="List the K best items for each query, or the K nearest nodes for each node.",
)
@click.option(
    "--items",
    multiple=True,
    metavar="FILE",
    help="For retrieval, the items to choose from.  [default: the items that the run saved]",
)
@click.option("--embeddings", is_flag=True, help="Write each query's vector, or add each node's embedding.")
@click.option("--pairs", type=PATH, metavar="FILE", help="For link prediction, score the pairs of nodes in this file.")
@click.option("--workers", type=click.IntRange(1, 1024), metavar="N", help="Score with this many processes.")
@click.option(
    "--on",
    type=click.Choice(["local", "ray", "env"]),
    default="local",
    help="Where the processes run: on this machine, on Ray, or as the tasks of a launcher such as Slurm.",
)
def predict(
    run: Location,
    data: list[str],
    checkpoint: str | None,
    base: tuple[Location, ...],
    job: Path | None,
    bad_rows: str | None,
    as_json: bool,
    output: Path | None,
    keep: str | None,
    probabilities: bool,
    top: int | None,
    items: tuple[str, ...],
    embeddings: bool,
    pairs: Path | None,
    workers: int | None,
    on: str,
) -> None:
    """Write one line for each row of DATA, in order, with its prediction: a probability, a number or a class.

    RUN may be a run or an export. DATA needs no label column. A row that is skipped gets nan. With several labels or
    with --keep, the output is CSV with a header.

    A retrieval model lists each query's best items. A graph model writes CSV with each node's id and its prediction.
    For a model of your own, give --job. Each line then holds what the job's `predict` function returns for the row.
    """
    from paceline.cli import predictions
    from paceline.serving.scorer import Piece, Wanted

    if output == Path("-"):
        output = None
    if output is not None:
        _check_output(output, run, [*data, *items, *[str(pairs)] * bool(pairs)], is_folder=on == "env")
    if embeddings + bool(pairs) + bool(top) > 1:
        raise InputError("--embeddings, --pairs and --top each write a table of their own. Give one at a time.")
    kept = (*dict.fromkeys(filter(None, map(str.strip, (keep or "").split(",")))),)
    wanted = Wanted(bad_rows or "error", kept, probabilities, top, kinds.paths(items), embeddings)
    form = predictions.JSON if as_json and output is None else predictions.TEXT
    form = predictions.PARQUET if output is not None and output.suffix.lower() == ".parquet" else form
    model, is_spread = _load(run, checkpoint, base, job), bool(workers) or on != "local"
    if (pairs or model._scorer.predicts_nodes) and (kept or probabilities or items or is_spread):
        raise InputError("--keep, --probabilities, --items, --workers and --on do not apply to a graph.")
    if model._scorer.predicts_nodes and not pairs:
        found = model.nearest_nodes(data, top) if top else model.predict_nodes(data, embeddings=embeddings)
        _predict_nodes(found, output, as_json)
        return
    writer, encode = predictions.PredictionWriter(form), partial(predictions.encoded, form)
    with ExitStack() as held:
        if is_spread:
            from paceline.cli.spreading import Scoring, spread

            scoring = Scoring(str(run), checkpoint, [*map(str, base)], kinds.paths(data), wanted, form)
            pieces, output = held.enter_context(spread(scoring, model, on, workers, output))
        elif pairs:
            batches = model._scorer.pair_batches(data, pairs, wanted.bad_rows)
            pieces = (encode(Piece.of({"score": each})) for each in batches)
        else:
            pieces = map(encode, model._scorer.predict_pieces(_as_given(model, data), wanted))
        with _opened(output) as file:
            writer.write(pieces, file)
    if writer.guarded:
        echo(f"Warning: {writer.guarded:,} cells look like formulas, and have a ' before them.", err=True)
    if writer.skipped:
        instead = "Each has no items." if top else "Each has nan as its prediction."
        echo(f"Bad rows skipped: {writer.skipped:,} of {writer.rows:,}. {instead}", err=True)
    if as_json:
        result = {"predictions": writer.predictions} if output is None else {"output": str(output)}
        print_json({"rows": writer.rows - writer.skipped, "skipped_rows": writer.skipped} | result)


@click.command(short_help="Show which features a model relies on.")
@_scoring_options
@click.option(
    "--rows", type=click.IntRange(1), default=20_000, metavar="N", help="Use a sample of about this many rows."
)
@click.option(
    "--top",
    type=click.IntRange(1, 10_000),
    default=20,
    metavar="K",
    help="For a linear model, list this many of the largest weights.",
)
def explain(
    run: Location,
    data: list[str],
    checkpoint: str | None,
    base: tuple[Location, ...],
    job: Path | None,
    bad_rows: str | None,
    as_json: bool,
    rows: int,
    top: int,
) -> None:
    """Measure how much the loss on labelled DATA rises when each feature is shuffled among the rows.

    For a linear model, also name the largest weights among the features of those rows.
    """
    from paceline.cli.display import explanation_lines

    found = _load(run, checkpoint, base, job).explain(data, rows=rows, top=top, bad_rows=bad_rows or "error")
    if as_json:
        print_json(found)
    else:
        echo("\n".join(explanation_lines(found)))


def _as_given(model: "paceline.Model", data: list[str]) -> Any:
    """A job that has data sets takes one name or path."""
    if model.job not in USERS_CODE or "columns" in model._scorer.features:
        return data
    if len(data) > 1:
        raise InputError("This job reads one DATA at a time. Name one: a path for its `read`, or train, valid or test.")
    return data[0]


def _predict_nodes(found: dict[str, Any], output: Path | None, as_json: bool) -> None:
    from paceline.cli.nodes import write_nodes

    if output is not None or not as_json:
        with _opened(output) as file:
            write_nodes(found, file, as_parquet=output is not None and output.suffix.lower() == ".parquet")
    if as_json:
        result = {name: each.tolist() for name, each in found.items()} if output is None else {"output": str(output)}
        print_json({"rows": len(found["node"]), "skipped_rows": 0} | result)


def _load(run: Location, checkpoint: str | None, base: tuple[Location, ...], job: Path | None) -> "paceline.Model":
    from paceline.mirrors import mirrored

    with mirrored() as mirrors:
        model = paceline.load(folder := mirrors.of_model(run), checkpoint, base=base, job=job)
        warn_if_unfinished(folder, checkpoint, model.step)
    return model


def warn_if_unfinished(run: Path, checkpoint: str | None, step: int) -> None:
    if checkpoint is None and (run / "config.toml").exists() and not (run / "summary.json").exists():
        echo(f"Warning: {run} has not finished. This is its model after step {step:,}.", err=True)


def _check_output(output: Path, run: Location, data: list[str], is_folder: bool) -> None:
    from paceline.data.files import expand

    if (output.is_dir() and not is_folder) or not output.absolute().parent.is_dir():
        raise InputError(f"Cannot write -o {output}. Name a file in a folder that exists.")
    if output.resolve().is_relative_to(Path(run, "checkpoints").resolve()):
        raise InputError(f"-o {output} lies among the run's checkpoints. Name another file.")
    if output.is_file() and any(os.path.exists(file) and output.samefile(file) for file in expand(kinds.paths(data))):
        raise InputError(f"-o {output} is also an input, and would be overwritten. Name another file.")


@contextmanager
def _opened(output: Path | None) -> Iterator[IO[bytes]]:
    """A reader that has seen enough, as `head` has, is no failure."""
    try:
        with writing_to(output or "standard output"), _sink(output) as file:
            yield file
            file.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it once more as it ends.
        raise click.exceptions.Exit from None


def _sink(output: Path | None) -> AbstractContextManager[IO[bytes]]:
    if output is None:
        return nullcontext(sys.stdout.buffer)
    # A pipe or a device must be written to, not replaced.
    if output.exists() and (not output.is_file() or output.absolute().is_relative_to("/dev/stdout")):
        return output.open("ab")
    return replacing(output.resolve())
