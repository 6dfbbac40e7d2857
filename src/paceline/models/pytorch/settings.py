"""The settings of a user's own model. Its code defines the rest."""

from dataclasses import dataclass

from paceline.config import kinds
from paceline.config.kinds import switch
from paceline.config.options import FREE, LAUNCH, setting
from paceline.config.schema import Settings


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ModuleSettings(Settings):
    unused = frozenset({"kernel", "prefetch"})

    source: str | None = setting(None, kinds.path, FREE, "The file that defines the job.")
    check_data: bool = setting(
        True, switch, LAUNCH, "Refuse a worker, or --resume, whose data differs. If off, only lengths are compared.")
# fmt: on
