import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

SHARING = [f"e2e/test_sharing_{n}.py" for n in range(3)]
TREES = [f"e2e/test_{n}.py" for n in range(8)]


@pytest.mark.parametrize("computing", [[], ["npu/test_a.py", "actors/test_b.py"]], ids=len)
def test_each_test_runs_once_and_trees_on_three_workers_of_four(tmp_path, computing):
    files = [*SHARING, *TREES, *computing]
    for name in files:
        (file := tmp_path / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"def test_it({'tiny_server' if name in SHARING else ''}): pass\n")
    fixture = "import pytest\n@pytest.fixture\ndef tiny_server(): pass"
    (tmp_path / "conftest.py").write_text(fixture)
    (tmp_path / "pytest.ini").touch()
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-p", "scheduling", "-v"]
    command += ["--numprocesses=4", "--dist=loadgroup"]
    env = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    report = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | env, text=True, timeout=120
    )

    runs = re.findall(r"\[(gw\d)\].* PASSED tests/(\S+)::", report)
    assert sorted(name for _, name in runs) == sorted(files)
    assert len({worker for worker, name in runs if name in SHARING}) == 1
    assert len({worker for worker, name in runs if name not in computing}) == 3
    assert len({worker for worker, _ in runs}) == 3 + bool(computing)
