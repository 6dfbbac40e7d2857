"""The PyTorch examples against a plain loop, on tiny models built from a config. `make test-models` takes real ones."""

import runpy
import subprocess
import sys
from dataclasses import replace
from functools import cache

import pytest
import torch
from plain import as_arrays, batches_of_run, gap, plain_arrays
from support import COMMAND, DEADLINE_S, ROOT, arrays, assert_close, free_ports, json_lines

import paceline

EXAMPLES = ROOT / "examples" / "pytorch"
BATCH, STEPS = 12, 8


@pytest.fixture(scope="module", autouse=True)
def beside_the_examples():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        yield


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Return a function from an example's name to its arguments for a tiny model."""

    @cache
    def arguments(name):
        if name == "image_classifier":
            return {"width": 4, "rows": 62}
        transformers, folder = pytest.importorskip("transformers"), tmp_path_factory.mktemp(name)
        import sentences
        import tokenizers

        words = ["[PAD]", *sorted({word for pair in sentences.pairs(400) for word in " ".join(pair).split()})]
        splitter = tokenizers.Tokenizer(
            tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "[PAD]")
        )
        splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="[PAD]").save_pretrained(folder)
        torch.manual_seed(0)
        sizes = {"vocab_size": len(words), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        if name == "language_model":
            transformers.GPT2LMHeadModel(
                transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
            ).save_pretrained(folder)
        else:
            transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=32)).save_pretrained(folder)
        return {"name": str(folder), "lr": 0.003}

    return arguments


def job_of(name, arguments):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["job"](**arguments)


@cache
def plainly(name, *arguments):
    """Return the plain loop's model, and the first one."""
    own = job_of(name, dict(arguments))
    if name == "language_model":  # The model's own loss, as a plain loop would use it.
        own = replace(own, loss=lambda model, batch: model(**batch).loss)
    return plain_arrays(own, batches_of_run(own, BATCH, STEPS, shuffle=True)), plain_arrays(own, [])


KILLING = """
import dataclasses, os, runpy, paceline

def job(**arguments):
    own, calls = runpy.run_path({example!r})["job"](**arguments), []

    def loss(model, batch):
        calls.append(paceline.rank())
        if calls.count(1) == 4 and not os.path.exists({mark!r}):
            open({mark!r}, "w"), os.kill(os.getpid(), 9)
        return own.loss(model, batch)

    return dataclasses.replace(own, loss=loss)
"""


def assert_like_a_plain_loop(folder, name, arguments, workers, kills):
    source = EXAMPLES / f"{name}.py"
    if kills:
        (folder / "killing.py").write_text(KILLING.format(example=str(source), mark=str(folder / "mark")))
    options = {"arg": arguments, "batch": BATCH, "steps": STEPS, "workers": workers, "device": "cpu", "quiet": True}
    summary = paceline.train(folder / "killing.py" if kills else source, out=folder / "run", **options)
    found = gap(arrays(folder / "run", "last"), *plainly(name, *arguments.items()))
    print(f"{name}, workers {workers}, kills {kills}: {found:.1e} of the way that the plain loop has come")
    assert found < 2e-3
    assert [each["replayed_steps"] for each in summary["takeovers"]] == [0] * kills


NAMES = ["language_model", "sentence_encoder", "image_classifier"]
CLUSTERS = [(1, False), (2, False), (3, False), (3, True)]


@pytest.mark.heavy
@pytest.mark.parametrize("name", NAMES)
def test_one_process(tmp_path, tiny, name):
    assert_like_a_plain_loop(tmp_path, name, tiny(name), 0, False)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "kills"), CLUSTERS)
@pytest.mark.parametrize("name", NAMES)
def test_a_cluster(tmp_path, tiny, name, workers, kills):
    assert_like_a_plain_loop(tmp_path, name, tiny(name), workers, kills)


@pytest.mark.heavy
def test_the_comparison_sees_a_mean_of_means(tmp_path, tiny):
    own = replace(job_of("language_model", tiny("language_model")), loss=lambda model, batch: model(**batch).loss)
    paceline.train(own, out=tmp_path, batch=BATCH, steps=STEPS, micro_batch=4, quiet=True)
    assert gap(arrays(tmp_path), *plainly("language_model", *tiny("language_model").items())) > 5e-3


@pytest.mark.models
@pytest.mark.parametrize(("workers", "kills"), CLUSTERS)
@pytest.mark.parametrize("name", NAMES[:2])
def test_a_pretrained_model(tmp_path, name, workers, kills):
    assert_like_a_plain_loop(tmp_path, name, {}, workers, kills)


def run(folder, *command):
    folder.mkdir(exist_ok=True)
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True, timeout=DEADLINE_S)
    assert done.returncode == 0, done.stderr


def test_the_change_from_ddp_is_five_lines():
    before, after = (
        (EXAMPLES / f"ddp_{name}.py").read_text().split('"""')[2].splitlines() for name in ("before", "after")
    )
    assert len([line for line in after if line.strip() not in map(str.strip, before)]) == 5


@pytest.fixture(scope="module")
def by_ddp(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ddp")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "--master-port", *free_ports(1)]
    run(folder, "env", "GLOO_SOCKET_IFNAME=lo", *torchrun, EXAMPLES / "ddp_before.py")
    return as_arrays(torch.load(folder / "model.pt"))


KILLED_SCRIPT = """
import os, runpy, sys, paceline

def step(loop, *given, real=paceline.Loop.step, **named):
    if (loop.steps, os.environ["RANK"]) == (10, "0") and not os.path.exists("mark"):
        open("mark", "w"), os.kill(os.getpid(), 9)
    return real(loop, *given, **named)

paceline.Loop.step = step
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_script(folder, name, workers, kills, *arguments):
    (folder / "killing.py").write_text(KILLED_SCRIPT)
    run(folder, *COMMAND, "run", *["killing.py"] * kills, EXAMPLES / name, "--workers", workers, *arguments)
    assert sum(each["event"] == "takeover" for each in json_lines(folder / "run/events.jsonl")) == kills


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "kills"), CLUSTERS)
def test_the_changed_ddp_script_gives_ddps_model(tmp_path, by_ddp, workers, kills):
    run_script(tmp_path, "ddp_after.py", workers, kills)
    assert_close(as_arrays(torch.load(tmp_path / "model.pt")), by_ddp, 1e-4)


@pytest.mark.slow
def test_the_gan_is_the_same_on_workers_of_which_one_is_killed(tmp_path):
    run(tmp_path / "alone", sys.executable, EXAMPLES / "gan.py", "--steps", 30)
    run_script(tmp_path, "gan.py", 2, True, "--steps", 30)
    found, expected = (as_arrays(torch.load(each / "generator.pt")) for each in (tmp_path, tmp_path / "alone"))
    assert_close(found | arrays(tmp_path / "run"), expected | arrays(tmp_path / "alone/run"), 1e-4)


@pytest.mark.slow
def test_mlflow_gets_each_figure_once(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    arguments = {"folder": tmp_path / "mlruns", "rows": 200}
    summary = paceline.train(
        EXAMPLES / "mlflow_logger.py", arg=arguments, out=tmp_path / "run", workers=2, epochs=2, quiet=True
    )
    client = mlflow.MlflowClient((tmp_path / "mlruns").as_uri())
    (tracked,) = client.search_runs(["0"])
    history = [(each.step, each.value) for each in client.get_metric_history(tracked.info.run_id, "valid_auc")]
    assert history == [(each["step"], each["valid"]["auc"]) for each in summary["epochs"]]
    assert (tracked.info.status, tracked.data.metrics["lr"]) == ("FINISHED", 0.1)
