"""Writing users' text into files that a spreadsheet may open."""

import re


def as_text(cell: str) -> str:
    """Guard what a spreadsheet would run.

    Handles such as @ann and numbers such as +44 stay, so that ids still match.
    """
    is_plain = re.fullmatch(r"@\w[\w.]*|[-+]([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+@]", cell)
    return f"'{cell}" if re.match(r"\s*[-+@=]", cell) and not is_plain else cell
