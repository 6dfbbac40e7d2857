"""`paceline eval` and `paceline predict`."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import click

import paceline
from paceline.cli.options import LOCATION, PATH, as_text, echo, encoded_for, json_option, print_json, setting_flags
from paceline.config import kinds
from paceline.errors import InputError
from paceline.jobs import USERS_CODE
from paceline.storage import Location, replacing, writing_to

base_option = click.option(
    "--base", type=LOCATION, multiple=True, metavar="EXPORT", help="Of a delta, if not beside it. Can be repeated."
)


def model_options(command: Callable[..., Any]) -> Callable[..., Any]:
    choose = click.option("--checkpoint", metavar="epoch:N|step:N|best|last", help="Instead of the final model.")
    return choose(base_option(command))


def _scoring_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        json_option,
        setting_flags(["bad_rows"]),
        click.option("--job", type=PATH, metavar="JOB.py", help="The code of a model of your own."),
        model_options,
        click.argument("data", nargs=-1, required=True),
        click.argument("run", type=LOCATION),
    ):
        command = option(command)
    return command


@click.command("eval", short_help="Measure a model's AUC, log loss and accuracy.")
@_scoring_options
@click.option("--split", metavar="train|valid|test|all", help="Of a graph.  [default: test, or all if it has none]")
@click.option(
    "--negative-rate", type=float, metavar="X", help="The share of negative rows that DATA kept.  [default: the run's]"
)
def evaluate(
    run: Location,
    data: list[str],
    checkpoint: str | None,
    base: tuple[Location, ...],
    job: Path | None,
    bad_rows: str | None,
    split: str | None,
    negative_rate: float | None,
    as_json: bool,
) -> None:
    """Measure the exact AUC, log loss and calibration of RUN's model on labelled DATA, and for a graph the accuracy.

    For a model of your own, give --job. DATA is then a table, a path for the job's `read`, or train, valid or test.
    """
    from paceline.cli.display import figures_lines

    model = _load(run, checkpoint, base, job)
    figures = model.evaluate(
        _as_given(model, data), bad_rows=bad_rows or "error", split=split, negative_rate=negative_rate
    )
    if as_json:
        print_json(figures)
    else:
        echo("\n".join(figures_lines(figures, f"{figures['split'].title()}: " if "split" in figures else "")))


@click.command(short_help="Score new rows.")
@_scoring_options
@click.option("-o", "--output", type=PATH, metavar="FILE", help="Write here instead of to standard output.")
@click.option("--embeddings", is_flag=True, help="For a graph, add each node's embedding.")
@click.option("--pairs", type=PATH, metavar="FILE", help="For a graph's links, score each source and target in it.")
@click.option("--top", type=click.IntRange(1), metavar="K", help="For a graph, list each node's K nearest others.")
def predict(
    run: Location,
    data: list[str],
    checkpoint: str | None,
    base: tuple[Location, ...],
    job: Path | None,
    bad_rows: str | None,
    as_json: bool,
    output: Path | None,
    embeddings: bool,
    pairs: Path | None,
    top: int | None,
) -> None:
    """Write the probability of a click for each row of DATA, one a line, in order.

    RUN may be an export. The label column may be there, blank, or removed. A skipped row gets nan.
    For a graph, write CSV with each node's id, predicted label and probability. For a model of your own, give --job,
    and each line holds what its `predict` returns for a row.
    """
    if output == Path("-"):
        output = None
    if output is not None:
        _check_output(output, run, [*data, str(pairs)] if pairs else data)
    if embeddings + bool(pairs) + bool(top) > 1:
        raise InputError("--embeddings, --pairs and --top each write a table of their own. Give one at a time.")
    model = _load(run, checkpoint, base, job)
    if pairs:
        batches = model._scorer.pair_batches(data, pairs, bad_rows or "error")
    elif model._scorer.predicts_nodes or embeddings or top:
        found = model.nearest_nodes(data, top) if top else model.predict_nodes(data, embeddings=embeddings)
        _predict_nodes(found, output, as_json)
        return
    else:
        batches = model.predict_batches(_as_given(model, data), bad_rows=bad_rows or "error")
    rows, skipped, predictions = 0, 0, list[Any]()
    with _opened(output) as file:
        for batch in batches:
            values = batch.reshape(len(batch), -1).tolist() if batch.ndim > 1 else batch.tolist()
            lines = list(map(_line, values))
            rows, skipped = rows + len(lines), skipped + sum(each.partition(",")[0] == "nan" for each in lines)
            if as_json and output is None:
                predictions += map(_rounded, values)
            else:
                file.write(encoded_for(file, "\n".join(lines) + "\n"))
    if skipped:
        echo(f"Bad rows skipped: {skipped:,} of {rows:,}. Each has nan as its prediction.", err=True)
    if as_json:
        result = {"predictions": predictions} if output is None else {"output": str(output)}
        print_json({"rows": rows - skipped, "skipped_rows": skipped} | result)


def _line(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(_line, value))
    return f"{value:#.9g}" if isinstance(value, float) else as_text(str(value))


def _rounded(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_rounded, value))
    return value if not isinstance(value, float) else float(_line(value)) if math.isfinite(value) else None


def _as_given(model: "paceline.Model", data: list[str]) -> Any:
    """A job that has data sets takes one name or path."""
    if model.job not in USERS_CODE or "columns" in model._scorer.features:
        return data
    if len(data) > 1:
        raise InputError("This job reads one DATA at a time. Name one: a path for its `read`, or train, valid or test.")
    return data[0]


def _predict_nodes(found: dict[str, Any], output: Path | None, as_json: bool) -> None:
    from paceline.cli.nodes import write_csv

    if output is not None or not as_json:
        with _opened(output) as file:
            write_csv(found, file)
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


def _check_output(output: Path, run: Location, data: list[str]) -> None:
    from paceline.data.files import expand

    if output.is_dir() or not output.absolute().parent.is_dir():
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
