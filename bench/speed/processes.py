"""The CPU time and the memory of a process and all its descendants, from /proc."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path


def family(pid: int) -> list[int]:
    children = defaultdict(list)
    for folder in _numbered(Path("/proc")):
        if fields := _read(folder / "stat").rpartition(")")[2].split():
            children[int(fields[1])].append(int(folder.name))
    members = [pid]
    for member in members:
        members += children[member]
    return members


def cpu_s(pids: Iterable[int]) -> float:
    """The CPU time of the processes' live threads, from the scheduler's nanosecond counts."""
    files = (each / "schedstat" for pid in pids for each in _numbered(Path(f"/proc/{pid}/task")))
    return sum(int(ns) for file in files for ns in _read(file).split()[:1]) / 1e9


def summed_pss_bytes(pids: Iterable[int]) -> int:
    """The processes' summed PSS, corrected for files that other servers map too.

    PSS would bill part of a library or of the weights to those servers. So a file counts for at
    least the most that any one of these processes holds of it.
    """
    shares: defaultdict[str, int] = defaultdict(int)
    resident: defaultdict[tuple[str, int], int] = defaultdict(int)
    for pid in pids:
        file = ""
        for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
            key, *values = line.split()
            if not key.endswith(":"):
                device, inode = values[2:4]
                file = "" if inode == "0" else f"{device}/{inode}"
            elif key == "Pss:":
                shares[file] += int(values[0])
            elif key == "Rss:" and file:
                resident[file, pid] += int(values[0])
    for (file, _), kilobytes in resident.items():
        shares[file] = max(shares[file], kilobytes)
    return 1024 * sum(shares.values())


def _numbered(folder: Path) -> list[Path]:
    """The folders of processes or of threads. A glob would raise if one ended meanwhile."""
    try:
        return [each for each in folder.iterdir() if each.name.isdigit()]
    except (FileNotFoundError, ProcessLookupError):
        return []


def _read(file: Path) -> str:
    try:
        return file.read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):  # it has ended
        return ""
