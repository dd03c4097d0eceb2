"""Finds the control groups that limit this process, under cgroup v1 and v2. Free of torch.

A container's limit is on the top group that it sees. systemd and Slurm put a process deep in the
hierarchy, and the limit may be on any group above it.
"""

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_UNIFIED = ""  # v2 has one hierarchy, which is listed with no controller


def cgroup_folders(controller: str, root: Path) -> Iterator[Path]:
    """This process's groups for a controller such as "cpu", and their visible ancestors."""
    own_groups: dict[str, PurePosixPath] = {}
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own_groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for hierarchy, top, mount_point in _mounts(controller, root):
        if (group := own_groups.get(hierarchy)) is None:
            continue
        below = group.relative_to(top) if group.is_relative_to(top) else PurePosixPath()
        yield from (mount_point / each for each in (below, *below.parents))


def read(path: Path) -> str:
    """A group has files only for its own controllers, so an absent file means no limit there."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except (FileNotFoundError, PermissionError):
        return ""


def _mounts(controller: str, root: Path) -> Iterator[tuple[str, str, Path]]:
    """For each mount that may have the controller: its hierarchy, its top group and its folder."""
    for line in read(root / "proc/self/mountinfo").split("\n"):
        place, _, filesystem = line.partition(" - ")
        match filesystem.split(" "):
            case ["cgroup2", *_]:
                hierarchy = _UNIFIED
            case ["cgroup", *_, options] if controller in options.split(","):
                hierarchy = controller
            case _:
                continue
        top, mount_point = place.split(" ")[3:5]
        # systemd spells a dash as \x2d, and mountinfo spells that backslash in octal.
        yield hierarchy, top.replace("\\134", "\\"), root / mount_point.lstrip("/")
