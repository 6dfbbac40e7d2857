"""What `--help` shows for each job."""

import re
import shlex

import pytest
from click.testing import CliRunner

from paceline.cli.job_help import JOBS
from paceline.cli.main import paceline
from paceline.cli.options import requested
from paceline.config.catalogue import built_in_settings
from paceline.config.options import flag_name
from paceline.config.sources import build
from paceline.config.topics import LISTED
from paceline.jobs import NAMED, USERS_OWN, settings_class

NOT_SETTINGS = {"--out", "--resume", "--auto-resume", "--config", "--set", "--json"}


def help_of(*words):
    result = CliRunner().invoke(paceline, [*words, "--help"], prog_name="paceline", catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def flags_in(text):
    # Click names the help option once, as "-h, --help" or "--help", by whichever test parses the command first.
    return re.findall(r"(?m)^  (?!--help\b)(--[\w-]+)", text)


def flags_of(job):
    return {flag_name(name) for name, info in settings_class(job).declared().items() if info.flag is not None}


@pytest.mark.parametrize("job", [*NAMED, USERS_OWN])
def test_a_jobs_help_has_each_of_its_flags_once_and_no_other(job):
    text = help_of("train", JOBS[job].word)
    assert sorted(flags_in(text)) == sorted(flags_of(job) | NOT_SETTINGS)
    assert {"Example", "Run", "Data", "Training", "Cluster"} <= set(re.findall(r"(?m)^(\w+):$", text))
    assert "keep_checkpoints" in text


@pytest.mark.parametrize("job", [*NAMED, USERS_OWN])
def test_a_jobs_example_has_valid_settings(job):
    words = shlex.split(re.search(r"Example:\n(.*)", help_of("train", JOBS[job].word))[1])
    given = paceline.commands["train"].make_context("train", words[2:]).params
    flags = {name: value for name, value in given.items() if name in built_in_settings()}
    assert build(requested(flags, [], None)).job == job


def test_help_with_no_job_lists_the_jobs_and_what_they_all_take():
    text = help_of("train")
    assert all(f"\n  {each.word} " in text for each in JOBS.values())
    assert {"--workers", "--batch"} <= set(flags_in(text)) - NOT_SETTINGS <= set.intersection(*map(flags_of, JOBS))
    assert help_of("train", "mistyped") == text


def test_the_job_is_told_from_an_options_value():
    assert help_of("train", "--out", "graph", "--model", "mine.py", "ctr", "linear") == help_of("train", "ctr")


def test_check_has_the_same_help_without_the_options_of_a_runs_folder():
    assert set(flags_in(help_of("check", "graph"))) == flags_of("graph") | {"--config", "--set", "--json"}


def test_the_topics_name_only_settings_that_exist():
    assert LISTED.keys() <= built_in_settings().keys()
