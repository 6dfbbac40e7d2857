"""The package as it is shipped, and the rules that its tree keeps."""

import ast
import graphlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from functools import cache

import pytest
from support import ROOT

from paceline.jobs import BUILT_IN

SOURCE = ROOT / "src" / "paceline"
LAYERS = ["cli", "experiments", "federated", "models", "runs", "reports", "streaming", "serving", "library"]
LAYERS += ["launch", "cluster", "trainer", "metrics", "ps", "transport", "data", "embedding", "kernels", "config"]
CORE = LAYERS[LAYERS.index("runs") : LAYERS.index("data")]


@cache
def imports(path):
    return [*_imports(path)]


def _imports(path):
    """Those that run. One that is only for the type checker may point up."""
    tree = ast.parse(path.read_text())
    tree.body = [
        node for node in tree.body if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING")
    ]
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(LAYERS)
    for rank, layer in enumerate(LAYERS):
        for path in (SOURCE / layer).rglob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("paceline.")}
            assert not used & set(LAYERS[:rank]), path


def test_no_modules_import_each_other_in_a_circle():
    files = {
        ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCE.rglob("*.py")
    }
    graph = {
        module: {name if name in files else name.rpartition(".")[0] for name in imports(path)} & files.keys()
        for module, path in files.items()
    }
    assert "paceline.federated.rounds" in graph["paceline.federated.round_loop"]
    graphlib.TopologicalSorter(graph).prepare()  # Its CycleError names the modules.


def test_the_core_names_no_job():
    for path in (path for layer in CORE for path in (SOURCE / layer).rglob("*.py")):
        compared = (node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Compare))
        words = {each.value for node in compared for each in ast.walk(node) if isinstance(each, ast.Constant)}
        assert not words & set(BUILT_IN), path


def test_each_class_name_has_one_meaning():
    names = Counter(name for path in SOURCE.rglob("*.py") for name in re.findall(r"(?m)^class (\w+)", path.read_text()))
    # The first release made both paceline.Client and paceline.federated.Client public.
    assert [name for name, count in names.items() if count > 1] == ["Client"]


def test_nothing_is_unpickled_but_what_comes_through_a_pipe_from_a_parent_or_a_fork():
    found = [path for path in SOURCE.rglob("*.py") if re.search(r"pickle|pyobj|\btorch\.load", path.read_text())]
    # A loader is a fork, which hands its batches to its own parent through a pipe, as a DataLoader's does.
    assert sorted(found) == [SOURCE / "cluster" / "running_job.py", SOURCE / "models" / "pytorch" / "loaders.py"]
    # Its one caller takes the serialised job from the pipe that the process inherited from its launcher.
    assert [path.name for path in SOURCE.rglob("*.py") if ".unwrap(" in path.read_text()] == ["roles.py"]


def test_the_docs_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text())]
    assert len(links) > 50
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert anchor in anchors(target) if target.suffix == ".md" else target.exists(), (page, file, anchor)


@pytest.mark.slow
def test_the_built_wheel_trains_and_predicts_outside_the_checkout(rows, tmp_path):
    def python(*arguments, **options):
        return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=tmp_path, text=True, **options)

    shutil.copytree(SOURCE, tmp_path / "tree/src/paceline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "tree")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", "tree")
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", "site", *tmp_path.glob("dist/*.whl"))
    assert (tmp_path / "site/paceline/py.typed").exists()
    installed = {"env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert python("-c", "import paceline; print(paceline.__file__)", **installed).startswith(str(tmp_path / "site"))
    # One worker and one server, which must compile all that they need, with no cache yet.
    job = ["train", "ctr", rows, "--servers", 1, "--epochs", 1, "--out", "run", "--json"]
    assert json.loads(python("site/bin/paceline", *job, **installed))["rows"] == 1050
    assert len(python("site/bin/paceline", "predict", "run", rows, **installed).splitlines()) == 1050


def test_every_dependency_has_a_lowest_version_to_test_on():
    pins = subprocess.check_output([sys.executable, ROOT / "tests/lowest.py"], text=True, timeout=60).split()
    assert all(re.fullmatch(r"[\w-]+==[\d.]+", pin) for pin in pins)
    assert {"beautifulsoup4", "pymetis", "torch", "uvicorn"} <= {pin.split("==")[0] for pin in pins}
