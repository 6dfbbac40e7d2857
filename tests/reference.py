"""The manual's reference pages, made from the code. Run it, or `make docs`, to bring them up to date.

Each page keeps its own introduction, above `MARK`. Nothing here uses click's layout or the repr of a type,
so that the text is the same on every version of Python and of the dependencies.
"""

import ast
import dataclasses
import inspect
import re
import textwrap
from functools import cache
from pathlib import Path

import click
import surface

import paceline
from paceline.cli.job_help import JOBS, default_text, flag_text
from paceline.cli.main import paceline as command_line
from paceline.cli.options import SettingOption, TrainCommand
from paceline.config.catalogue import built_in_settings
from paceline.config.topics import by_topic
from paceline.jobs import BUILT_IN

DOCS = Path(__file__).parents[1] / "docs"
MARK = "<!-- The rest is generated from the code. Change it there, and run `make docs`. -->"


def prose(text):
    """Keep Markdown from reading a placeholder as a tag. Text in backticks is left alone."""
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = (re.sub(r"(?<![\w-])--[a-z][\w-]*", r"`\g<0>`", re.sub(r"<(?=\w)", "&lt;", p)) for p in parts[::2])
    return "".join(parts)


def code(text):
    return f"`{text}`" if text else ""


def table(header, rows):
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def settings_page():
    every = built_in_settings()
    for topic, names in by_topic({name: next(iter(by_job.values())) for name, by_job in every.items()}).items():
        yield f"## {topic}"
        rows = (row for name in names for row in setting_rows(name, every[name]))
        yield table(("Setting and flag", "Jobs", "Default", "Meaning"), rows)


def setting_rows(name, by_job):
    """One row for each way in which the jobs declare it."""
    variants = {}
    for job, info in by_job.items():
        flag = "" if info.flag is None else "<br>" + code(flag_text(name, info))
        variants.setdefault((flag, default_text(info), info.help), []).append(job)
    for (flag, default, help), jobs in variants.items():
        others = [job for job in BUILT_IN if job not in jobs]
        named = ", ".join(jobs) if len(others) > 2 else f"all but {' and '.join(others)}" if others else "all"
        yield code(name) + flag, named, default, prose(help)


def commands_page():
    commands = dict(commands_under("paceline", command_line))
    links = {name: f"[`{name}`](#{name.replace(' ', '-')})" for name in commands}
    yield table(("Command", "Purpose"), ((links[n], prose(c.get_short_help_str(200))) for n, c in commands.items()))
    for name, command in commands.items():
        yield f"## {name}"
        ctx = click.Context(command)
        arguments = [each.make_metavar(ctx) for each in command.params if isinstance(each, click.Argument)]
        yield f"```text\n{' '.join([name, *arguments, '[OPTIONS]'])}\n```"
        yield from (prose(" ".join(each.split())) for each in inspect.cleandoc(command.help).split("\n\n"))
        options = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
        if isinstance(command, TrainCommand):
            options = [each for each in options if not isinstance(each, SettingOption)]
            if name == "paceline train":
                yield table(("Job", "Trains"), ((code(each.word), each.purpose) for each in JOBS.values()))
            yield f"It takes these options, and the job's [settings](../settings.md). `{name} JOB --help` lists both."
        if options:
            yield table(("Option", "Meaning"), map(option_row, options))


def commands_under(name, command):
    if not isinstance(command, click.Group):
        yield name, command
    for word, below in sorted(getattr(command, "commands", {}).items()):
        yield from commands_under(f"{name} {word}", below)


def option_row(option):
    value = option.metavar or "|".join(map(str, getattr(option.type, "choices", ())))
    value = "" if option.is_flag else value or {"i": "N", "f": "X"}.get(option.type.name[0], "VALUE")
    help = re.sub(r"\s*\[default: (.*?)\]", r" Default: \1.", option.help or "").strip()
    help += " Required." * option.required + (f" Default: {option.default}." if option.show_default else "")
    return code(f"{' / '.join([*option.opts, *option.secondary_opts])} {value}".strip()), prose(help.strip())


def python_page():
    names = [line for line in surface.python_names("paceline", paceline) if "(" not in line]
    names = [name for name in dict.fromkeys(names) if not surface.is_internal(name)]
    yield from members_of("paceline", paceline, names, depth=2)


def members_of(parent, owner, names, depth):
    members = [name for name in names if name.rpartition(".")[0] == parent]
    values = {name: getattr(owner, name.rpartition(".")[2], None) for name in members}
    shown = {name: value for name, value in values.items() if has_source(value)}
    if plain := [code(name.rpartition(".")[2]) for name in members if name not in shown]:
        yield f"{'Also' if inspect.ismodule(owner) else 'Attributes'}: {', '.join(plain)}."
    for name, value in shown.items():
        yield f"{'#' * depth} {name if inspect.ismodule(owner) else '.'.join(name.split('.')[-2:])}"
        if call := signature(name, value):
            yield f"```python\n{call}\n```"
        if text := ast.get_docstring(source_of(value)):
            yield re.sub(r"docs/([\w-]+\.md)", r"[\1](../\1)", prose(text))
        yield from members_of(name, value, names, depth + 1)


def has_source(value):
    return inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value) or isinstance(value, property)


@cache
def source_of(value):
    tree = ast.parse(textwrap.dedent(inspect.getsource(value.fget if isinstance(value, property) else value)))
    return tree if inspect.ismodule(value) else tree.body[0]


def signature(name, value):
    """Return how it is called, or nothing for what users do not call."""
    short, returns = name.removeprefix("paceline."), ""
    is_handed_out = short in surface.HANDED_OUT or short.startswith("plugins.")
    if inspect.isroutine(value):
        node = source_of(value)
        parameters, returns = parameters_of(node), " -> " + ast.unparse(node.returns).strip("'")
    elif not inspect.isclass(value) or issubclass(value, Exception) or is_handed_out:
        return ""
    elif dataclasses.is_dataclass(value):
        parameters = fields_of(value)
    else:
        parameters = parameters_of(source_of(value.__init__))
    called = name.rpartition(".")[2]
    line = f"{called}({', '.join(parameters)}){returns}"
    return line if len(line) <= 88 else f"{called}(\n" + "".join(f"    {p},\n" for p in parameters) + f"){returns}"


def parameters_of(function):
    def written(each, default):
        return ast.unparse(each) + ("" if default is None else f" = {ast.unparse(default)}")

    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    found = list(map(written, given.args, defaults))
    found += ["*" + ast.unparse(given.vararg)] if given.vararg else ["*"] * bool(given.kwonlyargs)
    found += map(written, given.kwonlyargs, given.kw_defaults)
    found += ["**" + ast.unparse(given.kwarg)] if given.kwarg else []
    return [each for each in found if each != "self" and not each.startswith("_")]


def fields_of(kind):
    ours = [each for each in reversed(kind.__mro__) if each.__module__.startswith("paceline.")]
    lines = [line for each in ours for line in source_of(each).body]
    written = {each.target.id: ast.unparse(each) for each in lines if isinstance(each, ast.AnnAssign)}
    fields = [each for each in dataclasses.fields(kind) if each.init]
    keywords = [written[each.name] for each in fields if each.kw_only]
    return [written[each.name] for each in fields if not each.kw_only] + ["*"] * bool(keywords) + keywords


PAGES = {"settings.md": settings_page, "reference/commands.md": commands_page, "reference/python.md": python_page}


def current_text(name):
    introduction, mark, _ = (DOCS / name).read_text().partition(MARK)
    assert mark, f"{name} has lost the comment that ends its introduction."
    return "\n\n".join([introduction + MARK, *PAGES[name]()]) + "\n"


if __name__ == "__main__":
    for name in PAGES:
        (DOCS / name).write_text(current_text(name))
