"""Partition folders, such as `country=de/`, as columns of the files in them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from itertools import takewhile
from urllib.parse import unquote

from paceline.decoding import cleaned
from paceline.object_storage import is_url

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_of(file: str, below: str = "") -> dict[str, str]:
    """Return the name and the value of each such folder in a file's path, as far as it lies below another."""
    inside = file.removeprefix(below) if file.startswith(f"{below}/") else file
    folders = re.findall(r"/([^/=]+)=([^/]*)(?=/)", inside)
    return {_plain(name): "" if value == _NULL else _plain(value) for name, value in folders}


def common_folder(patterns: Sequence[str]) -> str:
    """Return the deepest folder that holds all of DATA. Its own name is the same in every row, and so no column."""
    fixed = [re.sub(r"/[^/]*[*?[].*", "", pattern).rstrip("/").split("/") for pattern in patterns]
    shared = "/".join(names[0] for names in takewhile(lambda names: len({*names}) == 1, zip(*fixed, strict=False)))
    is_file = re.search(r"//.+/[^/=]+\.\w+$", shared) if is_url(shared) else os.path.isfile(shared)
    return shared.rpartition("/")[0] if is_file else shared


def typed_value(text: str) -> int | date | str | None:
    if re.fullmatch(r"-?[0-9]{1,18}", text):
        return int(text)
    with suppress(ValueError):
        return date.fromisoformat(text) if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text) else text or None
    return text


def _plain(quoted: str) -> str:
    text = " ".join(cleaned(os.fsencode(unquote(quoted))).decode().split())
    return str(number) if isinstance(number := typed_value(text), int) else text  # 01 is 1, as Arrow and Spark read it.
