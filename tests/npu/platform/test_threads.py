import os
import subprocess
import sys

import pytest

from bench.checkpoints.builders import qwen2_5_vl
from npu.platform.threads import cpu_budget, worker_env

V1 = "cpu,cpuacct/cpu.cfs_"


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "600000 100000", "a/cpu.max": "350000 100000"}, 3),
        ("2:cpu,cpuacct:/docker/x", {f"{V1}quota_us": "200000", f"{V1}period_us": "100000"}, 2),
        ("2:cpu,cpuacct:/", {f"{V1}quota_us": "-1", f"{V1}period_us": "100000"}, 8),
    ],
)
def test_the_budget_is_the_affinity_within_every_quota(
    tmp_path, monkeypatch, membership, files, cores
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)))
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (tree | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_budget(tmp_path) == cores


def test_the_operators_settings_stand(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": "5"})
    env = worker_env()
    assert "OMP_NUM_THREADS" not in env
    assert (env["MKL_NUM_THREADS"], env["OMP_WAIT_POLICY"]) == ("5", "PASSIVE")


FORK_SERVER = """
import importlib, os, sys
from npu.platform.preload import preload
from npu.config.spec import read_spec
spec = read_spec(sys.argv[1])
for name in preload(spec):
    importlib.import_module(name)
assert len(os.listdir("/proc/self/task")) == 1, "importing started a thread"
if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

before = set(sys.modules)
from npu.runner.language import LanguageRunner
from npu.runner.vision import VisionRunner
LanguageRunner(spec, num_blocks=1, tick=len).warm_up()
VisionRunner(spec, tick=len).warm_up()
late = [name for name in set(sys.modules) - before if not name.startswith("npu.backends.cpu._")]
assert not late, late
"""


@pytest.mark.parametrize("family", ["idefics3", "qwen2.5-vl"])
def test_a_worker_forked_after_the_preload_has_nothing_slow_to_import(
    family, tiny_idefics, tmp_path
):
    folder = tiny_idefics if family == "idefics3" else qwen2_5_vl(tmp_path)
    command = [sys.executable, "-c", FORK_SERVER, folder]
    subprocess.run(command, env=os.environ | worker_env(), check=True)
