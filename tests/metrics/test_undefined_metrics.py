"""Experiments and studies in which some runs give a metric that is no number."""

from experimenting import given, toml

JOB = """
import torch
import paceline

def metrics(model, batch):
    return {{"score": float("nan") if {undefined} else model.weight.item()}}

def model():
    made = torch.nn.Linear(1, 1, bias=False)
    made.seed = torch.initial_seed()
    return made

data = torch.utils.data.TensorDataset(torch.ones(8, 1))
job = paceline.Job(
    model=model,
    data=data,
    valid=data,
    metrics=metrics,
    loss=lambda model, batch: -model(batch[0]).mean(),
    optimizer=lambda parameters: torch.optim.SGD(parameters, 1.0),
)
"""
BASE = """
[base]
source = "{}"
epochs = 1
threads = 1
device = "cpu"
batch = 1
"""


def run(command, folder, undefined, before, after):
    (folder / "job.py").write_text(JOB.format(undefined=undefined))
    return given(command, toml(folder, before + BASE.format(folder / "job.py") + after), folder / "out")


def test_a_seed_with_no_number_leaves_its_variant_without_a_mean_or_a_test(tmp_path):
    before, after = 'seeds = 3\nwarm_up = false\nmetrics = ["score"]', "[variants]\nshort = {batch = 4}\nlong = {}"
    results = run("experiment", tmp_path, "model.seed == 1 and model.weight.item() > 5", before, after)
    short, long = (each["metrics"]["score"] for each in results["variants"])
    assert (short["n"], long["mean"], long["against_baseline"]["p"]) == (3, None, None)
    page = (tmp_path / "out/results.md").read_text()
    assert "long: score is NaN or undefined for seed 1" in page
    assert "significantly" not in page


def test_a_trial_with_no_number_fails_and_the_study_goes_on(tmp_path):
    after = '[goal]\nmetric = "score"\nbetter = "higher"\n[search]\nbatch = [1, 2, 8]'
    results = run("tune", tmp_path, "model.weight.item() > 6", "trials = 3", after)
    assert [each["status"] for each in results["trials"]] == ["failed", "finished", "finished"]
    assert "score is NaN" in results["trials"][0]["error"]
    assert results["best"]["settings"] == {"batch": 2}
