"""privacy.json holds the plan and the rounds spent. A round is recorded there before its result exists."""

import json
import math
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from paceline.errors import InputError
from paceline.federated.privacy import audit
from paceline.federated.privacy.accounting import PrivacyPlan
from paceline.storage import check_format, json_checksum, sync_folder, write_json

FORMAT = 1
NAME = "privacy.json"

_MECHANISM = (
    "rounds_spent times steps_per_round compositions of a Gaussian mechanism with noise_multiplier, on a Poisson "
    "sample of sampling_rate, between data sets that differ by one unit added or removed"
)
_PUBLIC = (
    "The columns, their kinds, the classes, any given scaling, and the counts of clients, rows and groups are public."
)
ASSUMPTIONS = {
    "client": [
        _PUBLIC,
        "The coordinator is trusted: it sees each update, or under secure aggregation their sum, and adds the noise.",
    ],
    "row": [_PUBLIC, "Each site adds the noise itself. A person with k rows is protected only as k units."],
    "group": [_PUBLIC, "Each site adds the noise itself. Each group lies at one site."],
}


class PrivacyLedger:
    """Spent budget is never refunded, whichever checkpoint the run resumes from.

    `first_release_rounds` counts the rounds spent under the first release, which had leaks and did not write this key.
    """

    def __init__(
        self, folder: Path, plan: PrivacyPlan, spent: int = 0, last: int = 0, first_release_rounds: int = 0
    ) -> None:
        self.first_release_rounds = first_release_rounds
        self._folder, self.plan, self.spent, self.last_attempt = folder, plan, spent, last
        self.epsilon = plan.epsilon_after(spent)

    @classmethod
    def open(cls, folder: Path) -> "PrivacyLedger":
        record = read(folder)
        plan = PrivacyPlan(**{each.name: record[each.name] for each in fields(PrivacyPlan) if each.name in record})
        spent = record["rounds_spent"]
        return cls(folder, plan, spent, record["last_attempt"], record.get("first_release_rounds", spent))

    def leaks(self) -> tuple[list[str], list[str]]:
        """Return the first release's leaks that certainly affect this run, and those that may."""
        folder = self._folder.parent if self._folder.is_file() else self._folder
        return audit.find_leaks(folder, self.plan, self.spent) if self.first_release_rounds else ([], [])

    def has_room(self, rounds: int = 1) -> bool:
        return self.spent + rounds <= self.plan.rounds

    def spend(self, attempt: int = 0, rounds: int = 1) -> None:
        assert rounds > 0 and self.has_room(rounds)  # noqa: PT018
        self.spent, self.last_attempt = self.spent + rounds, attempt
        self.epsilon = self.plan.epsilon_after(self.spent)
        self.write()

    def write(self) -> None:
        record = {"format": FORMAT, "epsilon": self.epsilon, "rounds_spent": self.spent, **asdict(self.plan)}
        record |= {"update_noise_multiplier": self.plan.update_multiplier, "last_attempt": self.last_attempt}
        record |= {"first_release_rounds": self.first_release_rounds}
        record |= {"mechanism": _MECHANISM, "assumptions": ASSUMPTIONS[self.plan.unit]}
        write_json(self._folder / NAME, record | {"sha256": json_checksum(record)})
        sync_folder(self._folder)


def read(folder: Path) -> dict[str, Any]:
    file = folder if folder.is_file() else folder / NAME
    try:
        record = dict(json.loads(file.read_bytes()))
    except FileNotFoundError:
        raise InputError(
            f"{file} does not exist, so nothing shows what has been spent. A run without --epsilon has no such "
            "record. If this run had one, restore its latest copy."
        ) from None
    except (ValueError, TypeError, RecursionError):
        record = {"format": FORMAT}
    check_format(file, record.get("format"), FORMAT)
    if record.pop("sha256", None) != json_checksum(record):
        raise InputError(
            f"{file} is damaged or has been edited: it does not match its checksum. Restore the latest copy."
        )
    return record


def verify(folder: Path) -> dict[str, Any]:
    """Recompute epsilon from the record alone. Check it against the budget and the checkpointed rounds."""
    record, ledger = read(folder), PrivacyLedger.open(folder)
    released = max(
        (int(path.name[5:]) for path in folder.glob("checkpoints/step-*") if path.name[5:].isdecimal()), default=0
    )
    checks = {
        "The recorded epsilon is not the recomputed one.": math.isclose(
            record["epsilon"], ledger.epsilon, rel_tol=0.01
        ),
        "The budget is exceeded.": ledger.epsilon <= 1.001 * ledger.plan.epsilon_budget,
        f"A checkpoint is of round {released}, which is not paid for.": released <= ledger.spent,
        "The updates' noise does not leave room for the count's.": math.isclose(
            record["update_noise_multiplier"], ledger.plan.update_multiplier
        ),
    }
    leaks, possible = ledger.leaks()
    problems = [problem for problem, holds in checks.items() if not holds] + leaks
    found = {"recomputed_epsilon": ledger.epsilon, "verified": not problems, "problems": problems, "warnings": possible}
    return record | found
