"""The limits of memory and CPU, in the files that each kind of host shows a process."""

import os

import pytest

from npu.platform.memory import host_memory_bytes
from npu.platform.threads import cpu_budget

GIB = 1 << 30
V1_UNLIMITED = "9223372036854771712"
JOB = "slurm/uid_1000/job_7"
SCOPE = r"/machine.slice/machine-lxc\x2d1.scope"


def v2(folder=""):
    return [f"30 24 0:26 / /sys/fs/cgroup{folder} rw,nosuid shared:4 - cgroup2 cgroup2 rw"]


def v1(top="/", cpu_folder="cpu,cpuacct"):
    return [
        f"31 24 0:27 {top} /sys/fs/cgroup/memory ro master:9 - cgroup cgroup rw,memory",
        f"32 24 0:28 {top} /sys/fs/cgroup/{cpu_folder} ro - cgroup cgroup rw,cpu,cpuacct",
        f"33 24 0:29 {top} /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset",
    ]


def v1_groups(group):
    return f"4:memory:{group}\n3:cpuset:/\n2:cpu,cpuacct:{group}\n1:name=systemd:/\n0::/"


def v1_limits(group, memory, quota, cpu_folder="cpu,cpuacct"):
    return {
        f"memory/{group}/memory.limit_in_bytes": memory,
        f"{cpu_folder}/{group}/cpu.cfs_quota_us": quota,
        f"{cpu_folder}/{group}/cpu.cfs_period_us": 100000,
    }


# The mounts, the process's groups, the files under /sys/fs/cgroup, and the GiB and cores to find.
HOSTS = {
    "no cgroups": ([], "", {}, 64, 8),
    "v2, no limit": (v2(), "0::/", {"memory.max": "max", "cpu.max": "max 100000"}, 64, 8),
    "v2, above the machine": (
        v2(),
        "0::/",
        {"memory.max": 99 * GIB, "cpu.max": "6400000 100000"},
        64,
        8,
    ),
    "v2, Docker": (v2(), "0::/", {"memory.max": 4 * GIB, "cpu.max": "50000 100000"}, 4, 1),
    "v2, a service in a limited slice": (
        v2(),
        "0::/ml.slice/vigil.service",
        {
            "ml.slice/memory.max": 6 * GIB,
            "ml.slice/cpu.max": "350000 100000",
            "ml.slice/vigil.service/memory.max": 9 * GIB,
            "ml.slice/vigil.service/cpu.max": "600000 100000",
            "ml.slice/other.service/memory.max": GIB,
        },
        6,
        3,
    ),
    "v2, MemoryHigh": (
        v2(),
        "0::/vigil.service",
        {"vigil.service/memory.max": "max", "vigil.service/memory.high": 5 * GIB},
        5,
        8,
    ),
    "v2 beside v1": (v2("/unified"), "0::/a", {"unified/a/memory.max": 3 * GIB}, 3, 8),
    "v1, no limit": (v1(), v1_groups("/"), v1_limits("", V1_UNLIMITED, -1), 64, 8),
    "v1, Docker": (v1("/docker/x"), v1_groups("/docker/x"), v1_limits("", GIB, 200000), 1, 2),
    "v1, a service in a container": (
        v1(SCOPE.replace("\\", r"\134")),
        v1_groups(f"{SCOPE}/vigil.service"),
        v1_limits("", 8 * GIB, -1) | v1_limits("vigil.service", 2 * GIB, 300000),
        2,
        3,
    ),
    "v1, a pod's limit above its container": (
        v1("/kubepods/pod/x"),
        v1_groups("/kubepods/pod/x"),
        v1_limits("", V1_UNLIMITED, -1)
        | {"memory/memory.stat": f"rss 1\nhierarchical_memory_limit {7 * GIB}"},
        7,
        8,
    ),
    "v1, a Slurm step, and a folder that is named the other way round": (
        v1(cpu_folder="cpuacct,cpu"),
        v1_groups(f"/{JOB}/step_0"),
        v1_limits(JOB, 16 * GIB, 400000, "cpuacct,cpu")
        | v1_limits(f"{JOB}/step_0", V1_UNLIMITED, -1, "cpuacct,cpu"),
        16,
        4,
    ),
}


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    """64 GiB and 8 cores."""
    sizes = {"SC_PHYS_PAGES": 64 * GIB // 4096, "SC_PAGE_SIZE": 4096}
    monkeypatch.setattr(os, "sysconf", sizes.get)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("host", HOSTS)
def test_the_tightest_limit_above_the_process_counts(tmp_path, host):
    mounts, groups, limits, gib, cores = HOSTS[host]
    files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
    files["proc/self/cgroup"] = groups
    files["proc/self/mountinfo"] = "\n".join(["24 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert (host_memory_bytes(tmp_path), cpu_budget(tmp_path)) == (gib * GIB, cores)


@pytest.mark.parametrize(
    ("variables", "gib", "cores"),
    [
        ({"MEM_PER_NODE": "8192", "CPUS_ON_NODE": "4"}, 8, 4),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "3"}, 3, 3),
        ({"MEM_PER_NODE": "0", "CPUS_ON_NODE": "128"}, 64, 8),
        ({"MEM_PER_NODE": "", "CPUS_ON_NODE": ""}, 64, 8),
    ],
)
def test_a_slurm_job_keeps_to_its_allocation_without_cgroups(
    tmp_path, monkeypatch, variables, gib, cores
):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (host_memory_bytes(tmp_path), cpu_budget(tmp_path)) == (gib * GIB, cores)
