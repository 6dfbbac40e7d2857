"""The manual as a site, and its generated reference."""

import json
import logging
import re

import pytest
import reference
import surface
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort
from support import ROOT

import paceline
from paceline.config.catalogue import built_in_settings


def built(site, **changes):
    build(load_config(str(ROOT / "mkdocs.yml"), site_dir=str(site), **changes))
    return site


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_generated_reference_is_current(name):
    assert (reference.DOCS / name).read_text() == reference.current_text(name), "Run `make docs`."


def test_the_reference_has_every_setting_and_public_name():
    documented = re.findall(r"^\| `(\w+)`", (reference.DOCS / "settings.md").read_text(), re.MULTILINE)
    assert set(documented) == set(built_in_settings())
    words = set(re.findall(r"\w+", (reference.DOCS / "reference" / "python.md").read_text()))
    names = {line.partition("(")[0] for line in surface.python_names("paceline", paceline)}
    assert {name.rpartition(".")[2] for name in names if not surface.is_internal(name)} <= words


def test_the_site_builds_strictly_with_search_and_loads_nothing_from_other_hosts(tmp_path):
    site = built(tmp_path)
    indexed = {each["location"] for each in json.loads((site / "search" / "search_index.json").read_text())["docs"]}
    assert {"tutorials/clicks.html", "settings.html#cluster", "repository/examples/two_towers.py.html"} <= indexed
    for page in site.rglob("*.html"):
        assert not re.search(r'<(script|link|img|iframe)\b[^>]*(src|href)="(\w+:)?//', page.read_text()), page
    for sheet in site.rglob("*.css"):
        assert not re.search(r"""(url\(|@import )['"]?(https?:)?//""", sheet.read_text()), sheet


@pytest.mark.parametrize("link", ["missing.md", "index.md#missing", "../examples/missing.py"])
def test_a_broken_link_fails_the_build(tmp_path, link, caplog):
    (docs := tmp_path / "docs").mkdir()
    (docs / "index.md").write_text(f"# Home\n\n[good](../LICENSE), [bad]({link})\n")
    with caplog.at_level(logging.WARNING), pytest.raises(Abort):
        built(tmp_path / "site", docs_dir=str(docs), nav=["index.md"])
    assert "missing" in caplog.text
    assert "LICENSE.md" not in caplog.text
