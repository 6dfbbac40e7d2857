import json
import math
import shutil
import sys
import threading
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from running import Running
from support import DEADLINE_S, OFFLINE, command, json_lines, train, write

from paceline.errors import InputError, PacelineError
from paceline.reports import svg
from paceline.reports.axes import Axis
from paceline.reports.charts import colours_of
from paceline.reports.page import (
    BarChart,
    Bars,
    Headline,
    HtmlPage,
    LineChart,
    Marker,
    Notice,
    PageTable,
    Section,
    Series,
)
from paceline.reports.run import Run
from paceline.reports.sections import page_of
from paceline.trainer.folder import RunFolder, this_process
from paceline.trainer.resources import ResourceMonitor

CHROMIUM = shutil.which("chromium")
MARKUP = "\"'><script>alert(1)</script><img src=x onerror=alert(2)> $x^$"


def charts(*runs):
    return {chart.title: chart for chart in page_of([Run.read(run) for run in runs]).charts()}


def drawn(chart):
    return {series.name: series for series in chart.series}


def marked_up():
    lines = LineChart(MARKUP, [Series(MARKUP, [1, 2], [1, 2], dots=True)], MARKUP, MARKUP, MARKUP, [Marker(1, MARKUP)])
    bars = BarChart(MARKUP, [MARKUP], [Bars(MARKUP, [1]), Bars("_b", [-2], [(-3, -1)])], MARKUP, MARKUP)
    tables = [PageTable([MARKUP], [[MARKUP]], MARKUP, folded) for folded in (False, True)]
    return HtmlPage(
        MARKUP, [Section(MARKUP, [MARKUP, Headline(*[MARKUP] * 3), Notice(MARKUP), lines, bars, *tables])], MARKUP
    )


@pytest.fixture(scope="module")
def named(rows, unseen_rows, tmp_path_factory):
    """Two runs, whose names and settings look like markup and like a formula."""
    folder = tmp_path_factory.mktemp("named")
    for name, batch in (("<script>", 100), ("=1+1", 50)):
        test = shutil.copy(unseen_rows, folder / f"{name}.tsv")
        train(rows, folder / name, test=test, holdout=0.2, epochs=2, batch=batch, tensorboard=batch == 100)
    return folder / "<script>", folder / "=1+1"


@pytest.fixture(scope="module")
def disturbed(rows, tmp_path_factory):
    """A run that has lost a worker and was then stopped, and its report from while it ran."""
    run = tmp_path_factory.mktemp("disturbed") / "run"
    job = [
        "ctr",
        rows,
        "--hidden",
        8,
        "--batch",
        100,
        "--holdout",
        0.1,
        "--workers",
        2,
        "--servers",
        1,
        "--sync",
        "ssp:2",
    ]
    with Running(run, *job, "--set", "keep_epochs=2") as running:
        running.goes_on()
        running.lose("worker", 1)
        running.goes_on()
        running.until(lambda: {"Speed", "Shares"} <= charts(run).keys(), "it has a course to show")
        live = Run.read(run)
        running.stop()
    return run, live


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    table = write(folder / "rows.csv", ["x,label", *(f"{n % 7},{n % 7 // 4}" for n in range(200))])
    budget = {"epsilon": 100, "delta": 1e-3, "privacy_unit": "client"}
    train(table, folder / "run", base={"job": "federated", "clients": 20, "rounds": 3}, test=table, **budget)
    return folder / "run"


def test_a_finished_run_has_a_report_of_its_own_figures(named):
    summary, found = json.loads((named[0] / "summary.json").read_text()), charts(named[0])
    assert f"<strong>{summary['test']['auc']:.4f}</strong>" in (named[0] / "report.html").read_text()
    valid = drawn(found["AUC"])["valid"]
    assert list(zip(valid.x, valid.y, strict=True)) == [(e["step"], e["valid"]["auc"]) for e in summary["epochs"]]
    assert [len(each.x) for each in found["Calibration"].series] == [10, 10, 2]
    assert drawn(found["Where the time went"])["computing"].values == [summary["workers"][0]["compute_seconds"]]
    assert summary["peak_memory_bytes"] > summary["servers"][0]["bytes"]
    assert "roc" not in json.dumps(summary)


def test_the_command_overlays_runs_and_saves_their_charts(named, tmp_path):
    result = json.loads(command("report", *named, "--png", "--json", cwd=tmp_path).stdout)
    assert result["output"] == "report.html"
    assert (tmp_path / "report-charts/roc.png").read_bytes().startswith(b"\x89PNG")
    assert len(result["charts"]) == len(charts(*named))
    assert {"<script>, valid", "=1+1, valid"} <= drawn(charts(*named)["Loss"]).keys()
    (differing,) = next(each.blocks for each in page_of(list(map(Run.read, named))).sections if "differ" in each.title)
    assert [row[0] for row in differing.rows] == ["batch", "tensorboard", "test"]
    assert differing.rows[0] == ["batch", "100", "50"]


def test_runs_of_one_name_are_told_apart_by_their_folders(named, tmp_path):
    copies = [shutil.copytree(named[0], tmp_path / name / "run") for name in "ab"]
    command("report", *copies, "-o", tmp_path / "both.html")
    assert "a/run, b/run" in (tmp_path / "both.html").read_text()


def test_what_is_no_run_or_no_page_is_refused(named, tmp_path):
    with pytest.raises(InputError, match="Name the --out folder of a run"):
        Run.read(tmp_path)
    assert "ends in .html" in command("report", named[0], "-o", named[0] / "summary.json", status=2).stderr


def test_a_run_in_progress_shows_its_failure_shares_and_staleness(disturbed):
    run, live = disturbed
    assert (live.status, Run.read(run).status) == ("running", "stopped")
    found = {chart.title: chart for chart in page_of([live]).charts()}
    assert [marker.text for marker in found["Speed"].markers] == ["worker lost", "recovered"]
    shares = drawn(found["Shares"])
    assert all(math.isclose(a + b, 1) for a, b in zip(shares["worker 0"].y, shares["worker 1"].y, strict=True))
    assert sum(found["Staleness"].series[0].values) == pytest.approx(1)
    assert len(found["Staleness"].labels) <= 3
    assert "ROC" in charts(run)
    assert "Recovered from the loss of worker 1" in (run / "report.html").read_text()


def test_a_failed_run_tells_its_cause(rows, tmp_path):
    with pytest.raises(PacelineError, match="diverged") as failure:
        train(rows, tmp_path, optimizer="sgd", lr=1e37)
    notice = page_of([Run.read(tmp_path)]).sections[0].blocks[0]
    assert notice == Notice(f"The run failed.\n{failure.value}", is_bad=True)
    assert "The run failed" in (tmp_path / "report.html").read_text()


def test_a_run_that_has_only_its_settings_can_be_overlaid(named, tmp_path):
    shutil.copy(named[0] / "config.toml", tmp_path)
    assert "is starting. It has no metrics yet." in page_of([Run.read(tmp_path), Run.read(named[0])]).html()


def test_the_time_between_a_stop_and_its_resume_is_left_out():
    events = [
        {"event": name, "time": time}
        for name, time in (("start", 100), ("stop", 110), ("join", 499), ("resume", 500), ("finish", 520))
    ]
    assert list(map(Run("run", {}, [], events, []).elapsed, (99, 104, 499, 503))) == [0, 4, 10, 13]


def test_a_private_run_shows_its_budget_and_bound_but_not_who_took_part(private):
    found, lines = charts(private), json_lines(private / "metrics.jsonl")
    assert drawn(found["Privacy budget"])["spent"].y == [line["epsilon"] for line in lines]
    assert found["Clipping bound"].series[0].y == [line["bound"] for line in lines]
    assert "ROC" in found
    run = Run.read(private)
    run.events.append({"event": "set aside", "time": 0, "round": 1, "client": "St Elsewhere", "reason": "missing"})
    assert "St Elsewhere" not in page_of([run]).html()
    del run.settings["epsilon"]
    assert "St Elsewhere" in page_of([run]).html()


def test_a_report_that_cannot_be_written_does_not_fail_the_run(rows, tmp_path, monkeypatch):
    said = []
    monkeypatch.setattr(HtmlPage, "html", lambda _: 1 / 0)
    assert train(rows, tmp_path, steps=1, observe=lambda _, told: said.append(told))["steps"] == 1
    assert "report.html could not be written" in said[-1]["text"]


@pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on the PATH")
def test_pages_open_in_a_browser_with_no_error_or_request_and_names_stay_text(named, disturbed, private, tmp_path):
    from playwright.sync_api import sync_playwright

    marked_up().save(tmp_path / "markup.html")
    page_of([Run.read(run) for run in (*named, disturbed[0], private)]).save(tmp_path / "overlay.html")
    texts = {run / "report.html": run.name for run in (*named, disturbed[0], private)}
    texts |= {tmp_path / "markup.html": MARKUP, tmp_path / "overlay.html": "<script>, =1+1"}
    with sync_playwright() as playwright:
        page, heard = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE).new_page(), []
        for event in ("console", "pageerror", "dialog", "request"):
            page.on(event, lambda what: heard.append(getattr(what, "url", what)))
        for path, text in texts.items():
            page.goto(path.as_uri())
            assert text in page.inner_text("header")
            assert page.locator("script, img").count() == 0
            for width in (360, 1280):
                page.set_viewport_size({"width": width, "height": 800})
                assert page.evaluate("document.documentElement.scrollWidth") <= width
                assert width / 4 < page.locator("figure svg").first.bounding_box()["width"] < width
    assert len(heard) == len(texts)
    assert all(each.startswith("file:") for each in heard)


def test_pictures_take_names_as_text(tmp_path):
    paths = marked_up().save_charts(tmp_path, ["svg"])
    assert len(set(paths)) == 2
    for path in paths:
        assert not [each for each in ElementTree.parse(path).iter() if each.tag.endswith("script")]


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[5], [1e-9, 2e-9], [0.69314, 0.69315], [1, 256], [1.5, 16], [3, 4e12], [2, 3]])
def test_an_axis_holds_its_values_and_its_ticks_differ(values, log):
    for axis in (Axis(values, log), Axis(values, log, snug=True)):
        assert all(0 <= axis.place(each) <= 100 for each in [*values, *axis.ticks])
        assert 2 <= len(set(map(axis.text, axis.ticks))) == len(axis.ticks) <= 8


def test_a_line_passes_through_its_finite_points():
    figure = svg.figure(LineChart("", [Series("", [0, 1, 2, 3, 4], [0, math.nan, 5, None, 10])]))
    assert 'points="0,100 50,50 100,0"' in figure


def test_tensorboard_reads_the_runs_figures(named):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board, summary = EventAccumulator(str(named[0] / "tensorboard")).Reload(), Run.read(named[0]).summary
    found = {tag: {each.step: each.value for each in board.Scalars(tag)} for tag in board.Tags()["scalars"]}
    assert found["train/loss"] == pytest.approx({line["step"]: line["loss"] for line in Run.read(named[0]).metrics})
    assert found["valid/auc"] == pytest.approx({each["step"]: each["valid"]["auc"] for each in summary["epochs"]})
    assert found["test/auc"] == pytest.approx({summary["steps"]: summary["test"]["auc"]})
    assert not (named[1] / "tensorboard").exists()


def test_a_missing_tensorboard_is_refused_before_training(rows, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(InputError, match=r"pip install -e '\.\[tensorboard\]'"):
        train(rows, tmp_path / "run", tensorboard=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("has_driver", [True, False])
def test_gpus_are_sampled_through_a_mock_of_nvml(named, tmp_path, monkeypatch, has_driver):
    import pynvml

    def unless(fails, result=None):
        if fails:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return result

    for name, mock in {
        "nvmlInit": lambda: unless(not has_driver),
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: 2,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetUtilizationRates": lambda handle: unless(handle == 1, SimpleNamespace(gpu=75)),
        "nvmlDeviceGetMemoryInfo": lambda handle: SimpleNamespace(used=1000 + handle),
    }.items():
        monkeypatch.setattr(pynvml, name, mock)
    folder, sampled, really = RunFolder(tmp_path), threading.Event(), RunFolder.record_timeline
    monkeypatch.setattr(folder, "record_timeline", lambda **line: (really(folder, **line), sampled.set()))
    shutil.copy(named[0] / "config.toml", tmp_path)
    folder.record_processes([this_process("worker", 0, None)])
    (gauges := ResourceMonitor(folder, "cuda")).start()
    assert sampled.wait(DEADLINE_S)
    gauges.close()
    assert 0 < folder.timeline()[0]["memory_bytes"] <= gauges.peak_memory()
    found = {
        title: [set(each.y) for each in chart.series] for title, chart in charts(tmp_path).items() if "GPU" in title
    }
    assert found == ({"GPU use": [{0.75}, set()], "GPU memory": [{1000}, {1001}]} if has_driver else {})


def test_many_series_each_get_a_colour_of_their_own():
    assert len({*colours_of(LineChart("", [Series("", [0], [0])] * 60))}) == 60


def test_a_long_bar_label_is_broken_into_lines_that_fit_a_phone():
    label = "capacity partitions + balancing + communication + memory savings + fault tolerance"
    texts = ElementTree.fromstring(svg.figure(BarChart("", [label], [Bars("", [1234.5])]))).iterfind(".//text[@class]")
    lines = [" ".join(each.itertext()) for each in texts]
    assert " ".join(lines) == f"{label} 1,234"
    assert max(map(len, lines)) <= 36
