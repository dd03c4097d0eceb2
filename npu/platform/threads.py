"""How many threads a worker may run, and how they wait. Free of torch."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from npu.platform.cgroups import cgroup_folders, read

# The quota and its period, under cgroup v2 and v1.
_QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))


def cpu_budget(root: Path = Path("/")) -> int:
    """The cores that this process can keep busy: its affinity, within every quota.

    A quota is rounded down, because a throttled thread stalls its whole team.
    """
    cores = min([len(os.sched_getaffinity(0)), *_quotas(root)])
    return max(1, math.floor(cores))


def worker_env() -> dict[str, str]:
    """What to add to the environment before torch is imported. The operator's settings win."""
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
    """Yields each CPU quota, in cores."""
    for folder in cgroup_folders("cpu", root):
        for files in _QUOTA_FILES:
            match " ".join(read(folder / name) for name in files).split():
                case [quota, period] if quota.isdigit():
                    yield int(quota) / int(period)
    # Slurm without a task plugin sets neither a cgroup nor an affinity.
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdecimal():
        yield int(allocated)
