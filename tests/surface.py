"""The public surface, a line for each thing that a program may rely on. Run it to write `surface.txt` again."""

import ast
import dataclasses
import inspect
from pathlib import Path

import click

import paceline
from paceline.cli.main import paceline as command
from paceline.config.catalogue import built_in_settings
from paceline.embedding.rules import Rule
from paceline.serving.app import METHODS

SNAPSHOT = Path(__file__).with_suffix(".txt")
# Users are handed these and never make one, so their constructors may change.
HANDED_OUT = {"Client", "Clock", "Cluster", "LocalCopy", "Model", "SparseRows", "Table", "Ticket", "federated.Result"}
# What only paceline or PyTorch reads.
INTERNAL = {f"SparseRows.{name}" for name in ("fields", "groups", "numbers", "positions")}
INTERNAL |= {"nn.Embedding.extra_repr", "nn.EmbeddingBag.extra_repr"}
# Of these classes and modules, only what docs/new-jobs.md names is public.
PLUGINS = {
    "EmbeddingJob": ["defaults", "module"],
    "EmbeddingSettings": [],
    "Inputs": ["by_field", "dropout", "sum_by_row"],
    "Scope": ["FREE", "LAUNCH", "MODEL", "RUN"],
    "Shape": ["dim", "fields", "numbers"],
    "kinds": ["list_of", "one_of", "positive", "switch", "whole"],
}


def python_names(name, value):
    yield name
    if (short := name.removeprefix("paceline.plugins.")) in PLUGINS:
        fields = dataclasses.fields(value) if short == "Inputs" else ()
        yield from (f"{name}.{field.name}" for field in fields if not field.name.startswith("_"))
        yield from (f"{name}.{member}" for member in PLUGINS[short] if getattr(value, member) is not None)
        return
    if inspect.ismodule(value):
        members = value.__all__
    elif inspect.isclass(value) and not issubclass(value, Exception):
        # Of a rule, only the constructor and its fields are for users.
        ours = [each for each in value.__mro__ if each.__module__.startswith("paceline.") and Rule not in each.__mro__]
        members = sorted({member for each in ours for member in vars(each) if not member.startswith("_")})
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        yield from (f"{name}.{field.name}" for field in fields if field.name not in members)
        yield from (f"{name}.{each}" for each in attributes(ours))
    else:
        members = []
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if callable(value) and not is_error and name.removeprefix("paceline.") not in HANDED_OUT:
        yield from parameters(name, value)
    for member in members:
        yield from python_names(f"{name}.{member}", getattr(value, member))


def attributes(classes):
    """Those that an instance is given, which its class does not show."""
    for node in (node for each in classes for node in ast.walk(ast.parse(inspect.getsource(each)))):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) == "self" and not node.attr.startswith("_"):
            yield node.attr


def parameters(name, function):
    """One line each, so that a further optional one only adds a line."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name != "self" and not each.name.startswith("_"):
            where = f"{place}: " if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({where}{each.replace(annotation=each.empty)})"


def command_names(name, command):
    yield name
    for each in command.params:
        yield from (f"{name} {flag}" for flag in (*each.opts, *each.secondary_opts) if isinstance(each, click.Option))
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from command_names(f"{name} {word}", below)


def is_internal(line):
    return line.removeprefix("paceline.").partition("(")[0] in INTERNAL


def lines():
    routes = [f"{method} {path}" for path, methods in METHODS.items() for method in methods]
    settings = [f"setting {name}" for name in built_in_settings()]
    names = [name for name in python_names("paceline", paceline) if not is_internal(name)]
    return sorted({*names, *command_names("$ paceline", command), *routes, *settings})


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in lines()))
