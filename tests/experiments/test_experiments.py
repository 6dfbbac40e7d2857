"""`paceline experiment` on files of a user's own."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
import scipy.stats
from experimenting import given, means, results_in, sheet, toml
from support import COMMAND, DEADLINE_S, OFFLINE, is_running, needs_namespaces, wait_until

from paceline.errors import InputError, PacelineError

SCRIPT = "<script>document.title='run'</script>"
BASE = """
warm_up = false
[base]
job = "ctr"
hidden = 4
epochs = 1
threads = 1
device = "cpu"
"""
COMPARISON = f"""
seeds = 2
metrics = ["auc", "logloss"]
{BASE}
[variants]
plain = {{}}
"{SCRIPT}" = {{ lr = 0.03 }}
"=1+1" = {{ batch = 500 }}
"""


@pytest.fixture(scope="module")
def compared(rows, unseen_rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    given("experiment", toml(folder, COMPARISON), folder / "out", "--data", rows, "--test", unseen_rows)
    return folder / "out"


@pytest.fixture
def again(compared, rows, unseen_rows, tmp_path):
    shutil.copytree(compared, out := tmp_path / "out")
    return lambda file, *options: given("experiment", file, out, "--data", rows, "--test", unseen_rows, *options)


def test_variants_take_turns_and_are_tested_against_the_baseline(compared):
    results = results_in(compared)
    began = {
        (run["variant"], run["seed"]): json.loads((compared / run["run"] / "events.jsonl").open().readline())["time"]
        for run in results["runs"]
    }
    turns = [("plain", 0), (SCRIPT, 0), ("=1+1", 0), (SCRIPT, 1), ("=1+1", 1), ("plain", 1)]
    assert sorted(began, key=began.get) == turns
    aucs = {each["name"]: [] for each in results["variants"]}
    for run in results["runs"]:
        aucs[run["variant"]].append(json.loads((compared / run["run"] / "summary.json").read_text())["test"]["auc"])
    test = results["variants"][1]["metrics"]["auc"]["against_baseline"]
    assert test["p"] == pytest.approx(scipy.stats.ttest_ind(aucs[SCRIPT], aucs["plain"], equal_var=False).pvalue)
    assert (results["format"], results["comparisons"], results["synthetic"]) == (1, 4, False)
    tests = [row for row in sheet(compared / "results.csv") if row["p"]]
    least = min(tests, key=lambda row: float(row["p"]))
    assert float(least["p_corrected"]) == pytest.approx(min(1, 4 * float(least["p"])))


def test_names_stay_text_in_tables(compared):
    for name in ("results.csv", "runs.csv"):
        assert {row["variant"] for row in sheet(compared / name)} == {"plain", SCRIPT, "'=1+1"}
    text = (compared / "results.md").read_text()
    assert "| &lt;script&gt;" in text
    assert "<script" not in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_the_page_shows_names_as_text_and_fits_a_phone(compared):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        page, said = browser.new_page(viewport={"width": 380, "height": 800}), []
        page.on("console", said.append)
        page.goto((compared / "report.html").as_uri())
        assert (said, page.title(), page.locator("script").count()) == ([], "file", 0)
        assert SCRIPT in page.locator("td").all_inner_texts()
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_rerun_repeats_nothing_however_the_file_is_saved(compared, again, tmp_path, encoding):
    (tmp_path / "file.toml").write_text(f"# Zürich\n{COMPARISON}", encoding, newline="\r\n")
    assert again(tmp_path / "file.toml") == results_in(compared)  # Down to the times.


def test_one_seed_claims_no_significance(again, tmp_path, capsys):
    results = again(toml(tmp_path, COMPARISON), "--seeds", 1)
    figure, said = results["variants"][1]["metrics"]["auc"], capsys.readouterr()
    assert (figure["interval"], figure["against_baseline"]["significant"], results["comparisons"]) == (None, None, 0)
    assert "no intervals and no tests" in said.out
    assert "significant" not in said.out
    assert "no longer asked for: 3" in said.err


def test_changed_settings_or_rows_are_refused(again, unseen_rows, tmp_path):
    with pytest.raises(InputError, match=r"'=1\+1' whose batch was 500, and that is now 400"):
        again(toml(tmp_path, COMPARISON.replace("500", "400")))
    with pytest.raises(InputError, match="whose data was"):
        again(toml(tmp_path, COMPARISON), "--data", unseen_rows)


def test_a_failed_run_is_recorded_the_rest_go_on_and_it_alone_is_tried_again(rows, tmp_path):
    text, out = f"seeds = 1\n{BASE}[grid]\nshares = [[1, 2], [1]]", tmp_path / "out"
    with pytest.raises(PacelineError, match="1 of 2 runs failed"):
        given("experiment", toml(tmp_path, text), out, "--data", rows)
    failed, finished = results_in(out)["runs"]
    assert "2 values for 1 workers" in failed["error"]
    assert failed["error"] in (out / "results.md").read_text()
    assert (finished["status"], finished["scored_on"]) == ("finished", "valid")
    with pytest.raises(PacelineError, match="1 of 2 runs failed"):
        given("experiment", toml(tmp_path, f"time_limit = 1e-9\n{text}"), out, "--data", rows)
    assert "Raise time_limit" in results_in(out)["runs"][0]["error"]
    assert results_in(out)["runs"][1] == finished


def test_a_folder_with_train_and_test_is_split(rows, unseen_rows, tmp_path):
    shutil.copytree(rows, tmp_path / "data/train")
    shutil.copy(unseen_rows, tmp_path / "data/test.tsv")
    file = toml(tmp_path, f"seeds = 1\n{BASE.replace('warm_up = false', '')}[variants.only]")
    given("experiment", file, tmp_path / "out", "--data", tmp_path / "data", "--epochs", 2)
    (summary,) = [json.loads(each.read_text()) for each in tmp_path.glob("out/runs/*/summary.json")]
    assert (summary["rows"], summary["test"]["rows"]) == (2 * 1050, 301)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seed = 3\n[variants.a]", "no key 'seed'. Did you mean 'seeds'"),
        ("seeds = 0\n[variants.a]", "seeds is 0, but must be a whole number"),
        ("[variants.a]\nbach = 3", r"\[variants.a\]: There is no setting 'bach'. Did you mean 'batch'"),
        ("[variants.a]\nfanouts = 3", "variant 'a': --fanouts does not apply to ctr"),
        ("[variants.a]\nseed = 3", "same seeds"),
        ("[variants.a]\nkill = 'server'", "no server to kill"),
        ("[variants.a]\ndata = '.'\n[variants.b]", "Only some variants name their data"),
        ("baseline = 'b'\n[variants.a]", "baseline 'b' is no variant"),
        ("metrics = ['speed']\n[variants.a]", "one of seconds"),
        ("[grid]\nbatch = 64", "must be a list"),
        ("[grid]\nbatch = [64, '64']", "lists a value twice"),
        ("[base]\ndata = 'nowhere'\n[variants.a]", "nowhere does not exist"),
        ("[scaling]\nworkers = [2, 4]", "another to check on"),
        ("[ablation.parts]\na = {lr = 1}\nb = {lr = 2}", "Both a and b set lr"),
        ("[search]\nlr = [1, 2]", "paceline tune"),
        ("", r"Give \[variants.NAME\] tables"),
        ("[variants.a]\nbatch = 8\n[grid]\nbatch = [16, 32]", "Both a variant and the grid set batch"),
        ("[base]\nsteps = 3\n[grid]\nepochs = [1, 5]", "epochs has no effect beside steps"),
        ("plots = [{x = 'lr', y = 'auc'}]\n[variants.a]", "No variant sets lr"),
        ("[variants.lr0.1]", "needs quotes"),
        ("[variants", "not valid TOML"),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(tmp_path, text, said):
    with pytest.raises(InputError, match=said):
        given("experiment", toml(tmp_path, text), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_study_does_not_take_an_experiments_folder(compared, tmp_path):
    with pytest.raises(InputError, match="holds an experiment"):
        given("tune", toml(tmp_path, "[search]\nlr = [1, 2]"), compared)


def test_variants_that_are_scored_on_different_rows_say_so(rows, tmp_path):
    text = f"seeds = 1\n{BASE}[grid]\nholdout = [0.1, 0.5]"
    assert (
        "scored on different rows"
        in given("experiment", toml(tmp_path, text), tmp_path / "out", "--data", rows)["description"]
    )


def test_a_folder_of_other_files_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds something else"):
        given("experiment", toml(tmp_path, "[variants.a]"), tmp_path)


@pytest.mark.parametrize("how", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)])
def test_a_stop_leaves_no_process_and_keeps_the_finished_runs(rows, tmp_path, how):
    cluster = "workers = 1\nservers = 1" if how == signal.SIGINT else ""
    file = toml(tmp_path, f"seeds = 1\n{BASE}[variants.short]\n[variants.endless]\nsteps = 1_000_000_000\n{cluster}")
    metrics = tmp_path / "out/runs/endless.seed0/metrics.jsonl"
    arguments = [*COMMAND, "experiment", file, "--data", rows, "--out", tmp_path / "out", "--json"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            wait_until(lambda: process.poll() is not None or (metrics.exists() and metrics.stat().st_size), "it trains")
            family = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, how)
            said = process.communicate(timeout=DEADLINE_S)[0]
        finally:
            process.kill()
    if how == signal.SIGINT:
        assert (process.returncode, json.loads(said)) == (
            130,
            {"error": "Interrupted. The same command goes on, and keeps the runs that have finished."},
        )
    assert len(family) >= 2
    wait_until(lambda: not any(is_running(each.pid) for each in family), "no process is left")
    assert [each.name for each in (tmp_path / "out/records").iterdir()] == ["short.seed0.json"]


@needs_namespaces
@pytest.mark.slow
def test_runs_on_ray_give_the_same_figures(compared, rows, unseen_rows, tmp_path):
    shutil.copytree(compared, out := tmp_path / "out")
    for record in out.glob("records/plain.*.json"):
        record.unlink()
    isolated = ["env", "RAY_ADDRESS=", "unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    job = ["experiment", toml(tmp_path, COMPARISON), "--data", rows, "--test", unseen_rows, "--out", out]
    arguments = [*isolated, *COMMAND, *job, "--on", "ray", "--parallel", "2", "--json"]
    results = json.loads(subprocess.check_output(arguments, timeout=DEADLINE_S))
    assert results["side_by_side"]
    assert means(results, "auc") == pytest.approx(means(results_in(compared), "auc"))
