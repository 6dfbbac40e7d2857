"""The package as it is shipped, and the rules that its tree keeps."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from paceline.config.schema import SETTINGS

SOURCE = ROOT / "src" / "paceline"
LAYERS = ["cli", "experiments", "runs", "reports", "serving", "federated", "library"]
LAYERS += ["cluster", "jobs", "modules", "training", "ps", "graph", "wire", "dense", "data", "tables", "compiled"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down_the_layers():
    order = [*LAYERS, "settings"]
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == set(order)
    for rank, layer in enumerate(order):
        for path in (SOURCE / layer).glob("*.py"):
            used = {name.split(".")[1] for name in imports(path) if name.startswith("paceline.")}
            assert not used & set(order[:rank]), path


def test_nothing_is_unpickled_but_a_job_from_the_launchers_pipe():
    found = [path for path in SOURCE.rglob("*.py") if re.search(r"pickle|pyobj|torch\.load", path.read_text())]
    assert found == [SOURCE / "modules" / "given.py"]
    # Its one caller takes the serialised job from the pipe that the process inherited from its launcher.
    assert [path.name for path in SOURCE.rglob("*.py") if ".unwrap(" in path.read_text()] == ["roles.py"]


def test_every_setting_is_documented():
    documented = re.findall(r"^\| `(\w+)`", (ROOT / "docs" / "settings.md").read_text(), re.MULTILINE)
    assert sorted(documented) == sorted(SETTINGS)


def test_the_docs_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [(page, *link) for page in pages for link in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text())]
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
