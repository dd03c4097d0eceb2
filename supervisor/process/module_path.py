"""How a new Python process finds the modules that this one runs."""

import os
from collections.abc import Mapping
from pathlib import Path


def with_our_modules(variables: Mapping[str, str]) -> dict[str, str]:
    """An environment in which `python -P` finds this Vigil, whatever the current folder holds."""
    path = [str(Path(__file__).parents[2]), *filter(None, [variables.get("PYTHONPATH")])]
    return {**variables, "PYTHONPATH": os.pathsep.join(path)}
