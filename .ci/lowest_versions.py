"""Prints a pin for the lowest version of Python and of each package that pyproject.toml allows."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for each in map(Requirement, [f"python{project['requires-python']}", *project["dependencies"]]):
    lowest = [bound.version for bound in each.specifier if bound.operator == ">="]
    if not lowest:
        raise SystemExit(f"pyproject.toml gives {each.name} no lower bound")
    print(f"{each.name}=={lowest[0]}")
