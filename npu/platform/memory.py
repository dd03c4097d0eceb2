"""How much memory the host has for us. Free of torch."""

import os
from collections.abc import Iterator
from pathlib import Path

from npu.platform.cgroups import cgroup_folders, read

# Above memory.high the kernel throttles a process so hard that it looks hung.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


def host_memory_bytes(root: Path = Path("/")) -> int:
    """The physical memory, capped by every cgroup's limit and by a Slurm job's allocation."""
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits(root), *_slurm_limits()])


def _cgroup_limits(root: Path) -> Iterator[int]:
    for folder in cgroup_folders("memory", root):
        limits = [read(folder / name) for name in _LIMIT_FILES]
        # Under v1 this also covers the groups that a container cannot see, such as its pod's.
        for line in read(folder / "memory.stat").splitlines():
            if line.startswith("hierarchical_memory_limit "):
                limits.append(line.split()[1])
        yield from (int(limit) for limit in limits if limit.isdigit())


def _slurm_limits() -> Iterator[int]:
    """Slurm without cgroups polls a job's memory, and kills a job that has too much."""
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    values = (os.environ.get(name, "") for name in names)
    per_node, per_cpu, cpus = (int(value) if value.isdecimal() else 0 for value in values)
    if mebibytes := per_node or per_cpu * cpus:  # 0 stands for all of the node
        yield mebibytes << 20
