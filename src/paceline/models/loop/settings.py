"""The settings of a user's own loop."""

from paceline.config.options import options_class
from paceline.models.pytorch.settings import OF_FILES, ModuleSettings

# A server could not run the script's optimiser, and a standby would have no step to give the body.
_OF_SERVERS = {"servers", "sync", "replicas", "compress_pulls", "min_count", "max_ids", "max_age", "standby"}


@options_class
class LoopSettings(ModuleSettings):
    unused = ModuleSettings.unused | OF_FILES | _OF_SERVERS | {"source", "arg", "from"}
