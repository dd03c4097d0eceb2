"""How many threads a worker may run, and how they wait. Free of torch."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def cpu_budget(root: Path = Path("/")) -> int:
    """The cores that this process can keep busy: its affinity, within every cgroup quota.

    A quota is rounded down, because a throttled thread stalls its whole team.
    """
    cores = min([len(os.sched_getaffinity(0)), *_quotas(root)])
    return max(1, math.floor(cores))


def worker_env() -> dict[str, str]:
    """What to add to the environment before torch is imported. The operator's settings stand."""
    threads = os.environ.get("OMP_NUM_THREADS", str(cpu_budget()))
    defaults = {
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
        # Workers share cores, so a thread that spins takes the core that its team is waiting for.
        "OMP_WAIT_POLICY": "PASSIVE",
        # numpy's BLAS would start its threads at import, in the fork server.
        "OPENBLAS_NUM_THREADS": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }
    return {name: value for name, value in defaults.items() if name not in os.environ}


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's cgroups and their ancestors."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            match " ".join(_read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)


def _read(path: Path) -> str:
    """A container sees only part of the hierarchy, so an absent file means no limit there."""
    try:
        return path.read_text()
    except (FileNotFoundError, PermissionError):
        return ""
