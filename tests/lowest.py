"""Print the lowest version of each dependency that pyproject.toml allows, as constraints for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
for requirement in project["dependencies"] + extras:
    print("==".join(re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement).groups()))
