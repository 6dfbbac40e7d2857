"""The `--help` of `train` and `check`: one job's options in groups, or the list of jobs."""

from collections.abc import Mapping
from typing import NamedTuple

import click

from paceline.config.catalogue import built_in_settings
from paceline.config.options import SettingInfo, flag_name
from paceline.config.schema import Settings
from paceline.config.topics import by_topic
from paceline.jobs import NAMED, USERS_OWN, installed, settings_class

Rows = list[tuple[str, str]]


class JobSummary(NamedTuple):
    word: str  # as it is typed after the command
    data: str
    purpose: str
    example: str


JOBS = {
    "ctr": JobSummary(
        "ctr",
        "DATA...",
        "A neural network that predicts clicks, classes or numbers from the rows of a table.",
        "ctr clicks.csv --label clicked --model deepfm --holdout 0.1",
    ),
    "linear": JobSummary(
        "linear",
        "DATA...",
        "A sparse linear model, such as logistic regression trained with FTRL.",
        "linear train.libsvm --test test.libsvm --l1 1",
    ),
    "retrieval": JobSummary(
        "retrieval",
        "DATA...",
        "A two-tower model that finds the best items for a query.",
        "retrieval views.csv --query user --item item,genre --holdout 0.1",
    ),
    "graph": JobSummary(
        "graph",
        "GRAPH",
        "A graph neural network that predicts the labels of nodes, or links.",
        "graph edges.csv --task link",
    ),
    "federated": JobSummary(
        "federated",
        "DATA...",
        "One model for several sites that cannot pool their rows, simulated on this machine.",
        "federated sites/ --label disease --test test.csv --compare",
    ),
    USERS_OWN: JobSummary(
        "JOB.py",
        "[DATA...]",
        "Your own PyTorch model, from a file that defines a paceline.Job.",
        "job.py --workers 2 --epochs 3 --batch 256",
    ),
}


def default_text(info: SettingInfo) -> str:
    """Return a setting's default as a user would type it, or nothing if it has none."""
    if info.automatic:
        return "automatic"
    if isinstance(info.default, bool):
        return "on" if info.default else "off"
    if isinstance(info.default, tuple):
        return ",".join(map(str, info.default))
    return "" if info.default is None else str(info.default)


def described(info: SettingInfo) -> str:
    default = default_text(info)
    return f"{info.help}  [default: {default}]" if default else info.help


def flag_text(name: str, info: SettingInfo) -> str:
    flag = flag_name(name)
    return f"{flag} {info.flag}" if info.flag else f"{flag} / --no-{flag[2:]}"


def job_named(word: object) -> str | None:
    if not isinstance(word, str):
        return None
    return USERS_OWN if word.endswith(".py") else word if word in NAMED or word in installed() else None


def write_help(ctx: click.Context, formatter: click.HelpFormatter, job: str | None, own: Rows) -> None:
    """Write the help for a job, or for none. `own` has the command's options that are not settings."""
    summary = JOBS.get(job or "") or JobSummary(job or "JOB", "[DATA...]", "", "")
    formatter.write_usage(ctx.command_path, f"{summary.word} {summary.data} [OPTIONS]")
    ctx.command.format_help_text(ctx, formatter)
    if job is None:
        with formatter.section("Jobs"):
            others = [(name, "A job from another installed package.") for name in installed()]
            formatter.write_dl([(each.word, each.purpose) for each in JOBS.values()] + others)
    elif summary.purpose:
        with formatter.section("Job"):
            formatter.write_text(summary.purpose)
    if example := (JOBS["ctr"] if job is None else summary).example:
        with formatter.section("Example"):
            # Not wrapped, so that it can be copied.
            out = " --out run" * any(each.name == "out" and each.required for each in ctx.command.params)
            formatter.write(f"  {ctx.command_path} {example}{out}\n")
    settings = _common_settings() if job is None else settings_class(job).declared()
    _write_options(formatter, settings, own)
    formatter.write_paragraph()
    if job is None:
        formatter.write_text(f"Each job has more options. To see them: {ctx.command_path} JOB --help")
    else:
        flagless = [name for name, info in settings.items() if info.flag is None]
        rare = ", ".join(sorted(set(flagless) - {"job", "data", "source"}))
        formatter.write_text(f"These rarer settings have no flag. Give them as --set NAME=VALUE: {rare}.")


def _write_options(formatter: click.HelpFormatter, settings: Mapping[str, SettingInfo], own: Rows) -> None:
    flagged = {name: info for name, info in settings.items() if info.flag is not None}
    groups = {"Run": list(own)}
    for topic, names in by_topic(flagged).items():
        groups.setdefault(topic, []).extend(
            (flag_text(each, flagged[each]), described(flagged[each])) for each in names
        )
    for topic, rows in groups.items():
        with formatter.section(topic):
            formatter.write_dl(rows, col_max=24)


def _common_settings() -> dict[str, SettingInfo]:
    """Return the settings that every job takes, but for those that mean something else to each."""
    found = {}
    for name, by_job in built_in_settings().items():
        if by_job.keys() >= JOBS.keys() and (name in Settings.declared() or len({*by_job.values()}) == 1):
            found[name] = Settings.declared().get(name, by_job[USERS_OWN])
    return found
