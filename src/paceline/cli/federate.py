"""`paceline federate` and `paceline privacy`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click

from paceline.cli.options import (
    PATH,
    config_option,
    echo,
    given_flags,
    json_option,
    print_json,
    set_option,
    setting_flags,
)
from paceline.config.sources import build_as, gather
from paceline.errors import InputError
from paceline.federated.settings import FederatedSettings

_SIMULATED = ("workers", "on", "compare", "split", "holdout", "fine_tune")
_OF_A_SITE = [
    "rename",
    "ignore",
    "lacks",
    "bad_rows",
    "missing",
    "separator",
    "header",
    "decimal",
    "encoding",
    "columns",
]
_say = partial(echo, err=True)


@click.group()
def federate() -> None:
    """Train across real sites, whose rows never leave them."""


@federate.command(short_help="Wait for the sites, and run the rounds.")
@click.option(
    "--out",
    required=True,
    type=PATH,
    metavar="RUN",
    help="The run's folder. It must be new or empty, unless you resume.",
)
@click.option("--resume", is_flag=True, help="Continue from the last round in --out.")
@click.option("--auto-resume", is_flag=True, help="Resume if --out holds a run, and otherwise start it.")
@config_option
@set_option()
@setting_flags([name for name in FederatedSettings.declared() if name not in _SIMULATED], "federated")
@json_option
def coordinator(
    out: Path, resume: bool, auto_resume: bool, config: Path | None, assignments: list[str], as_json: bool, **flags: Any
) -> None:
    """Wait for every site that has a key, or for --clients of them, and run the rounds.

    --listen is 127.0.0.1:7745 by default.
    """
    from paceline.cli.display import Display
    from paceline.federated import run as federated_run
    from paceline.trainer.folder import RunFolder

    given = gather(given_flags(flags) | {"job": "federated"}, assignments, config)
    resume = resume or (auto_resume and RunFolder(out).config.is_file())
    with Display() as display:
        _show(federated_run.federate(given, out, resume=resume, observe=display.observe, with_sites=True), as_json)


@federate.command(short_help="Take part, with this site's rows.")
@click.argument("address", metavar="HOST[:PORT]")
@click.argument("data", nargs=-1)
@click.option(
    "--keys",
    "key",
    required=True,
    type=PATH,
    envvar="PACELINE_KEYS",
    metavar="FILE",
    help="The file with this site's private key.",
)
@click.option("--roster", type=PATH, metavar="FILE", help="The public keys of the coordinator and the other sites.")
@click.option("--policy", type=PATH, metavar="POLICY.toml", help="The limits on what a study may ask of this site.")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    help="The folder for this site's logs, privacy ledger, state and model.  [default: NAME-site]",
)
@click.option(
    "--model", metavar="JOB.py", help="The file that defines the study's model, if that is not a built-in one."
)
@click.option(
    "--epsilon", metavar="X", help="Take part only if the study's epsilon for each row or group is at most this."
)
@click.option("--delta", metavar="X", help="With --epsilon, the largest delta to accept.  [default: 1e-5]")
@click.option(
    "--test",
    multiple=True,
    metavar="DATA",
    help="Test the final model on these rows. The result stays here, unless you give --share-figures.",
)
@click.option(
    "--valid",
    multiple=True,
    metavar="DATA",
    help="With --share-figures, the validation rows that help to choose the best round.",
)
@click.option(
    "--share-figures",
    is_flag=True,
    help="Combine this site's validation and test metrics with those of the other sites.",
)
@click.option(
    "--patience", "start_timeout", metavar="SECONDS", help="How long to wait for the coordinator.  [default: 300]"
)
@setting_flags(["fine_tune", "classes", *_OF_A_SITE, "threads", "device"], "federated")
@json_option
def site(
    address: str,
    key: Path,
    roster: Path | None,
    policy: Path | None,
    out: Path | None,
    share_figures: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Connect to the coordinator, and train on DATA until the run ends. After a stop, run the same command again."""
    from paceline.federated.site import run_site

    options = gather(given_flags(flags) | {"job": "federated"})
    with redirect_stdout(sys.stderr if as_json else sys.stdout):  # A user's code may print.
        summary = run_site(
            address, key, options, out, _say, policy_file=policy, roster_file=roster, shares_figures=share_figures
        )
    _show(summary, as_json)


@click.group()
def privacy() -> None:
    """Plan a privacy budget, or check what a run has spent."""


@privacy.command(short_help="Show the noise that a budget needs.")
@setting_flags(
    ["epsilon", "delta", "privacy_unit", "rounds", "clients", "per_round", "clip", "batch", "local_epochs"], "federated"
)
@click.option(
    "--units", "--rows", type=click.FloatRange(1), metavar="N", help="The mean number of rows or groups at a site."
)
@click.option(
    "--ranges",
    is_flag=True,
    help="Include the cost of estimating the columns' ranges, which a run without --scaling pays.",
)
@click.option("--share-figures", is_flag=True, help="Include the cost of the metrics that sites share.")
@set_option("Give any setting, such as count_noise")
@json_option
def plan(
    units: float | None, ranges: bool, share_figures: bool, assignments: list[str], as_json: bool, **flags: Any
) -> None:
    """Show the noise for a budget, and what the guarantee assumes."""
    from paceline.federated import setup
    from paceline.federated.privacy import ledger

    given = {"job": "federated", "privacy_unit": "row" if units else "client", "group": "any"} | gather(
        given_flags(flags), assignments
    )
    if not {"epsilon", "delta"} <= given.keys():
        raise InputError("A plan needs a budget. Give --epsilon and --delta, such as 3 and 1e-6.")
    if (unit := given["privacy_unit"]) != "client" and units is None:
        raise InputError(f"The noise depends on how many {unit}s a site has. Give their mean count with --units N.")
    settings = build_as(FederatedSettings, given)
    setup.check_privacy(settings, given)
    settings = replace(
        settings, clip=given.get("clip", setup.private_clip(settings)), batch=settings.batch or setup.TABLE_BATCH
    )
    settings = replace(settings, per_round=min(settings.per_round or settings.clients, settings.clients))
    found = setup.plan_privacy(settings, units or 0, _say, ranges, share_figures)
    assumptions = ledger.ASSUMPTIONS[found.unit]
    if as_json:
        print_json(asdict(found) | {"update_noise_multiplier": found.update_multiplier, "assumptions": assumptions})
    else:
        echo("\n".join([setup.plan_text(found), *assumptions]))


@privacy.command(short_help="Recompute a run's epsilon.")
@click.argument("run", type=PATH)
@json_option
def verify(run: Path, as_json: bool) -> int:
    """Recompute epsilon from RUN's privacy.json, or a site's, and hold it against the budget."""
    from paceline.federated.privacy import ledger

    found = ledger.verify(run)
    for text in found["warnings"]:
        _say(f"Warning: {text}")
    if as_json:
        print_json(found)
    else:
        spent = "Epsilon {recomputed_epsilon:.4f} of {epsilon_budget:g}, at delta {delta:g}, for each {unit}, "
        spent += "after {rounds_spent} rounds."
        holds = "The record's numbers are right, but see the warning." if found["warnings"] else "The record holds."
        echo("\n".join([spent.format(**found), *(found["problems"] or [holds]), *found["assumptions"]]))
    return 0 if found["verified"] else 1


def _show(summary: dict[str, Any], as_json: bool) -> None:
    from paceline.cli.display import figures_lines, summary_lines

    if as_json:
        print_json(summary)
    else:
        own = figures_lines(summary["site_test"], "This site's test: ") if summary.get("site_test") else []
        echo("\n".join(summary_lines(summary) + own))
