"""MkDocs hooks that let the same Markdown work in a clone, on a git host and on the site."""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
COPIES = "repository/"  # A linked file from outside docs/ becomes a page under this folder of the site.

_LINK = re.compile(r"(?<=\]\()[\w./-]+(?=(?:#[\w-]*)?\))")
_FENCE = re.compile(r"(^```.*?^```$)", re.MULTILINE | re.DOTALL)
_LIST_AFTER_TEXT = re.compile(r"(?m)^(?![-*] |\d+\. |\s)(.+:)\n(?=[-*] |1\. )")
_LANGUAGES = {".py": "python", ".toml": "toml", ".yaml": "yaml", ".sbatch": "sh", ".sh": "sh"}


def on_config(config: MkDocsConfig) -> None:
    # Git hosts keep every hyphen of a heading in its anchor, and Python-Markdown would merge them.
    config.mdx_configs["toc"]["slugify"] = lambda title, _: re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")


def on_files(files: Files, config: MkDocsConfig) -> None:
    pending = list(files.documentation_pages())
    while pending:
        file = pending.pop()
        for link in _LINK.findall(file.content_string):
            path = _target(file, link)
            # A missing file gets no page, so the strict build reports the link.
            if _site_path(path) not in files.src_uris and not path.startswith("docs/") and (ROOT / path).exists():
                pending.append(File.generated(config, _site_path(path), content=_as_markdown(path)))
                files.append(pending[-1])


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    def relink(link: re.Match[str]) -> str:
        return posixpath.relpath(_site_path(_target(page.file, link[0])), posixpath.dirname(page.file.src_uri) or ".")

    parts = _FENCE.split(markdown)
    parts[::2] = (_from_github_flavour(_LINK.sub(relink, part)) for part in parts[::2])
    return "".join(parts)


def _from_github_flavour(text: str) -> str:
    """Python-Markdown needs an empty line before a list, and would show the backslash of a pipe in code."""
    text = _LIST_AFTER_TEXT.sub(r"\1\n\n", text)
    return re.sub(r"`[^`\n]*`", lambda code: code[0].replace(r"\|", "|"), text)


def _target(file: File, link: str) -> str:
    """Return where a page's link leads, from the repository's root."""
    source = file.src_uri.removeprefix(COPIES) if file.src_uri.startswith(COPIES) else f"docs/{file.src_uri}"
    return posixpath.normpath(posixpath.join(posixpath.dirname(source), link))


def _site_path(path: str) -> str:
    return path.removeprefix("docs/") if path.startswith("docs/") else f"{COPIES}{path.removesuffix('.md')}.md"


def _as_markdown(path: str) -> str:
    file = ROOT / path
    if file.is_dir():
        names = sorted(each.name for each in file.iterdir() if each.is_file() and not each.name.startswith("."))
        return f"# {path}\n\n" + "".join(f"- [{name}]({file.name}/{name})\n" for name in names)
    if file.suffix == ".md":
        return file.read_text()
    return f"# {path}\n\n```{_LANGUAGES.get(file.suffix, 'text')}\n{file.read_text().rstrip()}\n```\n"
