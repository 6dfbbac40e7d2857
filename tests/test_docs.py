"""The docs' own `sh` and `python` blocks, run page by page in a scratch folder.

A new block is run unless `NOT_RUN` gives a reason. Its paceline commands are parsed as typed in either case.
`make test` parses every page and runs the cheap ones. `make test-slow` runs those in `COSTLY`.
What a page takes for granted is made first: data files by their suffix, and all else from `FOLDERS` and `EARLIER`.
"""

import ast
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
import torch
from shop import shop
from support import COMMAND, DEADLINE_S, ROOT

import paceline
from paceline.cli.main import paceline as command_line
from paceline.config.catalogue import built_in_settings
from paceline.config.sources import gather
from paceline.data.synthetic import rows_text

NOT_RUN = {
    r"^(make|pip|\. \.venv/|\.venv/)": "it installs, or is what runs this test",
    r"^(vw|tensorboard) ": "it is another product's command",
    r"^(torchrun|srun|sbatch|ssh|scp) |--on (env|ray)": "it needs a launcher or a cluster; see test_launchers.py",
    r"^paceline run ": "it starts a script for each worker; see test_loops.py and test_examples.py",
    r"--device cuda": "it needs a GPU; see tests/gpu",
    r"paceline train fwfm": "it needs the example's package; see test_definitions.py",
    r"s3://": "it needs a bucket; see test_buckets.py",
    r"paceline data fetch": "it downloads; see test_fetching.py",
    r"paceline (federate|cluster) ": "it waits for its peers; see test_sites.py, test_recovery.py and test_library.py",
    r"--(host|listen) |://(?!127\.0\.0\.1:8000/)": "it reaches beyond this test's own server",
}

# Shrinking: a size that is typed is cut down to `MOST`, and a command whose default is long gets `SHORT` too.
ROWS = 600
MOST = {"--rows": ROWS, "--epochs": 1, "--rounds": 2}
SHORT = {
    "demo": f"--rows {ROWS}",
    "train federated": "--rounds 2",
    "train graph": "--epochs 1",
    "experiment": "--seeds 1",
    "tune": "--trials 2",
}
# Most of the cost is in starting clusters. Other tests hold those against one process, so a `train` that has no flags
# but these beside its cluster's shape runs in one.
SHAPE, PLAIN = {"--workers", "--servers"}, {"--batch", "--epochs", "--from", "--holdout", "--lr", "--out", "--test"}

# Folders that pages name without making them, and a file in each.
FOLDERS = dict.fromkeys(("DATA", "train", "rows/train", "logs/day1", "logs/day2"), "part.tsv")
FOLDERS |= dict.fromkeys(("clicks", "days"), "part.csv")
EARLIER = {
    "privacy.md": [
        "paceline data generate federated --rows 6000 --out sites",
        "paceline data generate federated --rows 2000 --seed 1 --files 1 --out unseen",
    ],
    "reports.md": [f"paceline train linear {name}.libsvm --out {name}" for name in ("run", "a", "b", "c")],
    "streams.md": ["paceline data inspect rows.csv"],
    "serving.md": [
        "paceline train ctr rows.csv --label clicked --out run",
        "paceline train ctr day1.csv --label clicked --out runs/day1",
        "paceline train ctr day2.csv --from runs/day1 --out runs/day2",
        "paceline train ctr day3.csv --from runs/day2 --out runs/day3",
    ],
}
# docs/reference is left out, since its blocks are signatures.
PAGES = {
    str(page.relative_to(ROOT)).removeprefix("docs/"): page
    for pattern in ("*.md", "docs/*.md", "docs/tutorials/*.md")
    for page in sorted(ROOT.glob(pattern))
    if re.search("```(sh|python)", page.read_text())
}
# Each of these takes more than about eight seconds.
COSTLY = {"daily.md", "experiments.md", "failures.md", "library.md", "linear.md", "models.md", "moving.md", "onnx.md"}
COSTLY |= {"privacy.md", "recommenders.md", "tutorials/clicks.md", "tutorials/pytorch.md"}
COSTLY |= {"tutorials/federated.md", "tutorials/graphs.md"}


def blocks(text):
    return re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def statements(script):
    """A line that goes on, or a whole loop, is one statement."""
    pending = ""
    for line in script.replace("\\\n", " ").splitlines():
        pending += re.sub(r"(^|\s)#.*", "", line) + "\n"
        if len(re.findall(r"; do\s", pending)) == len(re.findall(r"(?:^|;)\s*done\b", pending, re.MULTILINE)):
            yield from filter(None, [pending.strip()])
            pending = ""
    assert not pending, "A loop does not end."


def commands_in(statement):
    return [shlex.split(each) for each in re.findall(r"(?<![\w/.-])paceline ([^&|;>\n]*)", statement)]


def parsed(words):
    """Return a command's arguments, once its flags and its settings' values have passed."""
    command, name = command_line, "paceline"
    while isinstance(command, click.Group):
        name, command, words = command.resolve_command(click.Context(command), words)
    given = command.make_context(name, list(words)).params
    if name in ("train", "check", "coordinator"):
        settings = {key: value for key, value in given.items() if key in built_in_settings().keys() - {"job"}}
        gather({key: value for key, value in settings.items() if value not in (None, ())}, given["assignments"])
    return given


def shrunk(words):
    pairs = list(zip(["", *words], words, strict=False))
    if words[0] == "train" and {word for word in words if word.startswith("-")} <= SHAPE | PLAIN:
        pairs = [pair for pair in pairs if SHAPE.isdisjoint(pair)]
    cut = [str(min(int(word), MOST[flag])) if flag in MOST else word for flag, word in pairs]
    return cut + (SHORT.get(" ".join(words[:2])) or SHORT.get(words[0], "")).split()


def write_data(path):
    """Write synthetic rows of the kind that the name suggests. Any other name is left for the command to refuse."""
    path, seed = path / FOLDERS.get(str(path), ""), sum(str(path).encode())
    rng = np.random.default_rng(seed)
    if format := {".tsv": "criteo", ".txt": "criteo", ".libsvm": "libsvm", ".vw": "vw"}.get(path.suffix):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"".join(rows_text(format, seed, 0, ROWS)))
    elif path.stem in ("ratings", "queries"):
        names = {"user": "user_id", "item": "movie_id", "tags": "genres", "price": "year", "history": "history"}
        names |= {"clicked": "liked", "bought": "loved", "stars": "rating"}
        table = shop(ROWS, seed).select([*names]).to_pandas().rename(columns=names)
        lists = {name: table[name].map("|".join) for name in ("genres", "history")}
        table.to_parquet(path) if path.suffix == ".parquet" else table.assign(**lists).to_csv(path, index=False)
    elif path.stem == "movie_vectors":
        path.write_text("movie_id,vector\n" + "".join(f"i{number},0.{number}|1.5\n" for number in range(30)))
    elif path.suffix in (".csv", ".parquet"):
        path.parent.mkdir(parents=True, exist_ok=True)
        table = pd.DataFrame({"clicked": rng.integers(2, size=ROWS), "price": rng.random(ROWS)})
        table["user"], table["site"] = (rng.choice(list("abcdefgh"), ROWS) for _ in range(2))
        (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False)
    elif path.name == "fashion-mnist":
        path.mkdir()
        for split in ("train", "t10k"):
            for kind, shape in (("images-idx3", (ROWS, 28, 28)), ("labels-idx1", (ROWS,))):
                head = bytes([0, 0, 8, len(shape)]) + np.array(shape, ">u4").tobytes()
                (path / f"{split}-{kind}-ubyte").write_bytes(head + rng.integers(10, size=shape, dtype="u1").tobytes())


class Reader:
    """Follows one page from its top, in the current folder."""

    def __init__(self, held):
        self._held, self._above, self._address, self._granted = held, {}, None, set()
        items = torch.utils.data.TensorDataset(torch.ones(40, 3), torch.arange(40) % 2)
        self._names = {"paceline": paceline, "np": np, "dataset": items}
        self._names |= {name: torch.nn.Linear(3, 2) for name in ("model", "global_model")}

    def take_for_granted(self, commands):
        self.follow("sh", "\n".join(commands))
        self._granted = {Path(each.split()[-1]) for each in commands}

    def follow(self, language, text):
        assert language in ("sh", "python", "toml", "json", "text", ""), f"Is a block of {language} to be run?"
        self._above[language] = text
        if language == "python":
            self._python(ast.parse(text).body)
        for statement in statements(text) if language == "sh" else ():
            print("$", statement)
            self._shell(statement)

    def _python(self, body):
        """A `with` stays open to the page's end, since later blocks go on inside it."""
        for node in body:
            if not isinstance(node, ast.With):
                exec(ast.unparse(node), self._names)
                continue
            for item in node.items:
                entered = self._held.enter_context(eval(ast.unparse(item.context_expr), self._names))
                self._names[ast.unparse(item.optional_vars or ast.Name("_"))] = entered
            self._python(node.body)

    def _shell(self, statement):
        commands = commands_in(statement)
        arguments = [parsed(words) for words in commands]
        if any(re.search(pattern, statement) for pattern in NOT_RUN):
            return
        for given in arguments:
            self._supply(given)
        if statement.startswith("paceline serve "):
            self._serve(commands[0])
        elif re.fullmatch(r"paceline [^&|;<>$]*", statement):
            assert not command_line.main(shrunk(commands[0]), "paceline", standalone_mode=False), statement
        else:
            self._bash(statement)

    def _supply(self, given):
        """A missing job or config file is the block above, and missing data is made up."""
        if given.get("out") in self._granted:  # The page did not make it, and so may use its name.
            self._granted.remove(given["out"])
            shutil.rmtree(given["out"])
        named = [given.get(key) for key in ("job", "file", "config", "data", "valid", "test")]
        named += [given["model"]] if str(given.get("model")).endswith(".py") else []
        named += [given["pretrained"].partition(":")[2]] if given.get("pretrained") else []
        for path in (Path(each) for some in named if some for each in (some if isinstance(some, tuple) else [some])):
            if path.exists():
                continue
            if path.suffix == ".py":
                path.write_text(self._above["python"])
            elif path.suffix == ".toml":
                small = f"[synthetic]\nrows = {ROWS}\n" * (given.get("file") == path)
                path.write_text(self._above["toml"] + small)
            else:
                write_data(path)

    def _serve(self, words):
        server = subprocess.Popen([*COMMAND, *words, "--port", "0", "--json"], stdout=subprocess.PIPE)
        self._held.enter_context(server)
        self._held.callback(server.kill)
        self._address = json.loads(server.stdout.readline())["address"]

    def _bash(self, statement):
        if "curl " in statement:
            assert self._address, "The page has started no server."
            if not shutil.which("curl"):
                return
            statement = statement.replace("curl ", "curl --fail --noproxy '*' ")
            statement = statement.replace("http://127.0.0.1:8000", self._address)
        subprocess.run(["bash", "-eo", "pipefail", "-c", statement], check=True, timeout=DEADLINE_S)


@pytest.fixture
def reader(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PACELINE_KEYS", str(tmp_path / "own-keys"))
    monkeypatch.setattr(sys, "path", list(sys.path))  # A job's file adds its folder.
    with ExitStack() as held:
        yield Reader(held)


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_examples_parse(name):
    text = PAGES[name].read_text()
    assert 2 * len(blocks(text)) == text.count("```"), "A block is fenced in a way that this test does not see."
    for language, block in blocks(text):
        if language == "python":
            ast.parse(block)
        for statement in statements(block) if language == "sh" else ():
            for words in commands_in(statement):
                parsed(words)


def test_the_lists_name_only_pages_that_have_examples():
    assert COSTLY | EARLIER.keys() <= PAGES.keys()


@pytest.mark.heavy
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name in COSTLY)) for name in PAGES])
def test_a_pages_examples_work(reader, name):
    reader.take_for_granted(EARLIER.get(name, []))
    for block in blocks(PAGES[name].read_text()):
        reader.follow(*block)


@pytest.mark.parametrize(
    ("language", "text", "error"),
    [
        ("sh", "srun --nodes 2 \\\n  paceline train ctr DATA --on env --server 2 --out run", click.NoSuchOption),
        ("sh", "for n in 0 1; do\n paceline train ctr DATA --on env --sync no --out run &\ndone", paceline.InputError),
        ("sh", "paceline cluster enter run", click.UsageError),
        ("sh", "paceline train ctr mistyped --out run", paceline.InputError),
        ("sh", "head missing.csv | cat", subprocess.CalledProcessError),
        ("python", "with open('file', 'w') as file:\n    paceline.lode(file)", AttributeError),
    ],
)
def test_a_wrong_example_fails(reader, language, text, error):
    with pytest.raises(error):
        reader.follow(language, text)
