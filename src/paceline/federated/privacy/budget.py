"""The epsilon that all studies together have taken from one site's rows. Epsilons and deltas simply add up.

A study is charged its whole budget before the site's first answer. The charge is tied to the ledger in the site's
--out, so a restart pays nothing more, and a new or emptied --out pays again.
"""

import json
import math
import secrets
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from paceline.errors import InputError, describe_os_error
from paceline.federated.privacy import ledger
from paceline.storage import check_format, json_checksum, sync_folder, write_json
from paceline.temporary import locked

FORMAT = 1

_RECEIPT = "charge.json"


class SiteBudget:
    """`folder` is the site's --out."""

    def __init__(self, file: Path, most: float, folder: Path) -> None:
        self._file, self._most, self._folder = file, most, folder

    def check(self, epsilon: float) -> float:
        """Raise unless there is room for the study. Return what the other studies have spent."""
        studies = self._studies()
        spent = math.fsum(each["epsilon"] for name, each in studies.items() if name != self._charge())
        if spent + epsilon > self._most * (1 + 1e-9):
            raise InputError(
                f"The study asks for epsilon {epsilon:g}, and earlier studies have spent {spent:g} of this site's "
                f"{self._most:g}, as {self._file} shows. Nothing of its rows was sent."
            )
        return spent

    def charge(self, epsilon: float, delta: float, unit: str) -> float:
        """Record the study, once. Return the total of all studies."""
        try:
            with locked(self._file.parent):
                spent, studies, name = self.check(epsilon), self._studies(), self._charge() or secrets.token_hex(8)
                if name not in studies:
                    write_json(self._folder / _RECEIPT, {"charge": name})
                    about = {"time": datetime.now(UTC).isoformat(timespec="seconds"), "out": str(self._folder)}
                    studies[name] = about | {"epsilon": epsilon, "delta": delta, "unit": unit}
                    totals = {key: math.fsum(each[key] for each in studies.values()) for key in ("epsilon", "delta")}
                    record = {"format": FORMAT, **totals, "studies": studies}
                    write_json(self._file, record | {"sha256": json_checksum(record)})
                    sync_folder(self._file.parent)
        except OSError as error:
            raise InputError(
                f"Cannot record the spent budget in {describe_os_error(error)} Give the policy a budget_file in a "
                "folder that can be written."
            ) from None
        return spent + epsilon

    def _charge(self) -> str | None:
        receipt = self._folder / _RECEIPT
        is_charged = receipt.is_file() and (self._folder / ledger.NAME).is_file()
        return str(json.loads(receipt.read_bytes())["charge"]) if is_charged else None

    def _studies(self) -> dict[str, Any]:
        if not self._file.exists():
            return {}
        try:
            record = dict(json.loads(self._file.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            record = {"format": FORMAT}
        check_format(self._file, record.get("format"), FORMAT)
        if record.pop("sha256", None) != json_checksum(record):
            raise InputError(f"{self._file} is damaged or has been edited. Restore the latest copy.")
        return dict(record["studies"])
