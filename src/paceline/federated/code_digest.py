"""A digest of a job's code, by which sites learn that they train one model. Comments and layout do not count."""

import ast
import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paceline.errors import InputError, describe_os_error

_UNCOUNTED = ("kind", "type_comment")


def code_digest(job_file: str) -> str:
    """Cover the file, and the modules beside it that it imports."""
    first, trees = Path(job_file), dict[Path, Any]()
    waiting = [first]
    while waiting:
        if (path := waiting.pop()) not in trees:
            trees[path] = _canonical(tree := _parsed(path))
            waiting += _local_imports(tree, path.parent, first.parent)
    named = {"" if path == first else str(path.relative_to(first.parent)): tree for path, tree in trees.items()}
    return hashlib.sha256(json.dumps(named, sort_keys=True).encode()).hexdigest()[:16]


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read the job's file {describe_os_error(error)} Check the path.") from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{path} is not valid Python: {error}. Mend it.") from None


def _canonical(node: Any) -> Any:
    """Leave out docstrings, and the empty fields in which versions of Python differ."""
    if isinstance(node, list):
        return [
            _canonical(each)
            for each in node
            if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        ]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: each for name, each in ast.iter_fields(node) if name not in _UNCOUNTED and each not in (None, [])}
    return [type(node).__name__, {name: _canonical(each) for name, each in fields.items()}]


def _local_imports(tree: ast.Module, folder: Path, root: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [folder, *folder.parents][min(node.level - 1, len(folder.parents))] if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            for stem in (base.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)):
                files = stem.with_name(f"{stem.name}.py"), stem / "__init__.py"
                yield from (each for each in files if each.is_file() and each.is_relative_to(root))
