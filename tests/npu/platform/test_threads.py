import os
import subprocess
import sys

import pytest

from bench.checkpoints.builders import qwen2_5_vl
from npu.platform.threads import worker_env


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
