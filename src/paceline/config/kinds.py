"""Parsers of settings' values. Each takes a flag's text or a TOML value, or raises ValueError with what it expects."""

import codecs
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from paceline.storage import as_url, local_path

Kind = Callable[[Any], Any]


def whole(least: int, most: int = 2**63 - 1) -> Kind:
    def read(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9][0-9_]{0,30}\s*", value):
            value = int(value.replace("_", ""))
        if hasattr(value, "__index__") and not isinstance(value, bool):
            value = value.__index__()
        if type(value) is not int or not least <= value <= most:
            limit = f"of at least {least}" if most == 2**63 - 1 else f"from {least} to {most}"
            raise ValueError(f"a whole number {limit}")
        return value

    return read


def number(expected: str, allowed: Callable[[float], bool]) -> Kind:
    def read(value: Any) -> float:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not (math.isfinite(parsed) and allowed(parsed)):
            raise ValueError(expected)
        return parsed

    return read


positive = number("a number above 0", lambda value: value > 0)
not_negative = number("a number of at least 0", lambda value: value >= 0)
share = number("a number above 0 and at most 1", lambda value: 0 < value <= 1)
below_one = number("a number of at least 0 and below 1", lambda value: 0 <= value < 1)
seconds = number("a number of seconds above 0 and at most 1000000", lambda value: 0 < value <= 1e6)
strength = number("a number from 0 to 1e12", lambda value: 0 <= value <= 1e12)
rate = number("a number above 0 and below 1e38", lambda value: 0 < value < 1e38)


def matching(pattern: str, expected: str) -> Kind:
    def read(value: Any) -> str:
        if not isinstance(value, str) or not re.fullmatch(pattern, value.lower()):
            raise ValueError(expected)
        return value.lower()

    return read


def one_of(*words: str) -> Kind:
    return matching("|".join(words), f"one of {', '.join(words)}" if len(words) > 1 else words[0])


def devices(value: Any) -> str:
    listed = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value).replace(" ", "")
    one = r"(cpu|cuda(:[0-9]{1,4})?)"
    return str(matching(rf"auto|{one}(,{one})*", "auto, cpu, cuda or cuda:N, or a list of those")(listed))


def switch(value: Any) -> bool:
    answers = {"true": True, "on": True, "1": True, "false": False, "off": False, "0": False}
    if str(value).lower() not in answers:
        raise ValueError("true or false")
    return answers[str(value).lower()]


def list_of(item: Kind) -> Kind:
    def read(value: Any) -> tuple[Any, ...]:
        items = value.split(",") if isinstance(value, str) else value
        if isinstance(value, str) and re.fullmatch(r"\[[^][]*]", value):  # As TOML and Python write a list.
            items = [each.strip().strip("'\"") for each in value[1:-1].split(",")]
        try:
            return tuple(map(item, items if isinstance(items, list | tuple) else [items]))
        except ValueError as error:
            raise ValueError(f"a list with commas between, each {error}") from None

    return read


def path(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("a path")
    local_path(value)
    # Absolute, so that a run's config.toml repeats it from any folder.
    return "/dev/stdin" if value == "-" else os.path.abspath(os.path.expanduser(value))


def size(value: Any) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) ?(?:([kmgt])i?)?b?", str(value).strip().lower())
    if match is None or not float(match[1]):
        raise ValueError("a count of bytes, such as 512M or 4G")
    return int(float(match[1]) * 1024 ** " kmgt".index(match[2] or " "))


def fanout(value: Any) -> int:
    with suppress(ValueError):
        if count := whole(-1, 10_000)(value):
            return int(count)
    raise ValueError("a whole number from 1 to 10000, or -1 for all")


def compression(value: Any) -> str:
    name, colon, share = str(value).lower().partition(":")
    with suppress(ValueError):
        if name == "topk" and 0 < float(share) <= 1:
            return f"topk:{float(share)}"
    if colon or name not in ("none", "fp16", "int8"):
        raise ValueError("none, fp16, int8, or topk:FRACTION with a fraction above 0 and at most 1")
    return name


def text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("a name")
    return value.strip()


def column_names(value: Any) -> str:
    """One name, or several with commas between. They stay one text, since a name may hold a comma."""
    return text(",".join(map(text, value)) if isinstance(value, list | tuple) else value)


def joined(item: Kind) -> Kind:
    """A list, as one text with commas between."""
    return lambda value: ",".join(list_of(item)(value))


def pair(form: str) -> Kind:
    def read(value: Any) -> str:
        names = [each.strip() for each in str(value).split(":", 1)]
        if len(names) < 2 or not all(names):
            raise ValueError(f"written as {form}")
        return ":".join(names)

    return read


def named_path(value: Any) -> str:
    name, _, file = pair("COLUMN:FILE")(value).partition(":")
    return f"{name}:{location(file)}"


def any_text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError("a text")
    return str(value).strip()


def format_name(names: tuple[str, ...]) -> Kind:
    """Return a parser of format names. CSV, TSV and Parquet all mean `table`, since one data set may mix them."""
    tables, read = ("csv", "tsv", "parquet", "arrow"), one_of("auto", *names)
    return lambda value: "table" if str(value).lower() in tables else read(value)


def character(value: Any) -> str:
    named = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " ", "bar": "|"}
    found = named.get(value.lower(), value) if isinstance(value, str) else ""
    if len(found) != 1 or not found.isascii() or found.isalnum() or found in '"\r\n\0':
        raise ValueError("one character that is no letter, digit or quote; or tab or space")
    return found


def encoding(value: Any) -> str:
    with suppress(LookupError, TypeError, ValueError):
        if b"a,\n".decode(value) == "a,\n":
            return codecs.lookup(value).name
    raise ValueError("an encoding such as cp1250, cp1251 or shift_jis (UTF-8 and UTF-16 need no naming)")


def label_value(value: Any) -> str:
    return text(str(value) if isinstance(value, int | float) else value)


def tagged(tag: str, least: float, most: float) -> Kind:
    def read(value: Any) -> str:
        name, _, figure = str(value).lower().partition(":")
        with suppress(ValueError):
            if name == tag and least <= float(figure) <= most:
                return f"{tag}:{float(figure)}"
        raise ValueError(f"{tag}:X with X from {least:g} to {most:g}")

    return read


def clipping(value: Any) -> str:
    limits = {"fixed": (1e-12, 1e12), "percentile": (0, 100), "adaptive": (0.01, 0.99)}
    if (name := str(value).lower().partition(":")[0]) in limits:
        return str(tagged(name, *limits[name])(value))
    return str(matching("none", "none, fixed:C, percentile:P or adaptive:Q")(value))


def model(*names: str, file: str = "JOB.py") -> Kind:
    named = matching("|".join(names), f"{', '.join(names)} or a {file}")
    return lambda value: path(value) if str(value).endswith(".py") else named(value)


def word_or(words: tuple[str, ...], other: Kind) -> Kind:
    def read(value: Any) -> Any:
        try:
            return value.lower() if isinstance(value, str) and value.lower() in words else other(value)
        except ValueError as error:
            raise ValueError(f"{', '.join(words)}, or {error}") from None

    return read


def location(value: Any) -> str:
    """A path, or a URL in a bucket."""
    return as_url(value) or path(value)


def paths(value: Any) -> tuple[str, ...]:
    return tuple(map(location, value if isinstance(value, list | tuple) else [value]))


def argument(value: Any) -> Any:
    """Text stays text, since only the job's function knows what type it takes."""
    if isinstance(value, list | tuple):
        return tuple(map(argument, value))
    if isinstance(value := value.item() if hasattr(value, "item") else value, str | int | float):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise ValueError("a number, a text, true or false, or a list of those")
