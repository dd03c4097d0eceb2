"""Links what the packages in a folder require, and nothing else, from this Python's environment.

    python .ci/link_dependencies.py SITE_PACKAGES

That spares unpacking torch again, and compiling its modules.
"""

import sys
from importlib.metadata import Distribution, distribution, distributions
from pathlib import Path

from packaging.requirements import Requirement


def link_dependencies(package: Distribution, extras: set[str], folder: Path) -> None:
    for needed in map(Requirement, package.requires or ()):
        marker = needed.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            continue
        dependency = distribution(needed.name)
        for name in {file.parts[0] for file in dependency.files or ()} - {"..", "__pycache__"}:
            if not (folder / name).exists():
                (folder / name).symlink_to(str(dependency.locate_file(name)))
        link_dependencies(dependency, needed.extras, folder)


if __name__ == "__main__":
    for package in list(distributions(path=[sys.argv[1]])):
        link_dependencies(package, set(), Path(sys.argv[1]))
