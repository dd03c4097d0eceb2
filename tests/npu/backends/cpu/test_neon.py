"""The tests of the kernels again, on the NEON build under qemu-user."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

from npu.backends.cpu import builds

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
# ARMv8.2 with the dot product and nothing later, like the Kunpeng 920.
CPU = "neoverse-n1"
KUNPENG_920 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm jscvt"
KUNPENG_920 += " fcma dcpop asimddp asimdfhm"
CORTEX_A72 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
MODULE = """
from tests.npu.backends.cpu.qemu.proxy import Proxy
__getattr__ = Proxy(*{command!r}).function
"""


def neon_extension():
    with mock.patch("setuptools.setup"), mock.patch("platform.machine", lambda: "aarch64"):
        (extension,) = runpy.run_path(ROOT / "setup.py")["kernels"]
    return extension


@pytest.mark.parametrize(("features", "expected"), [(KUNPENG_920, ["neon"]), (CORTEX_A72, [])])
def test_neon_is_chosen_only_with_the_dot_product(monkeypatch, tmp_path, features, expected):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {features}\n")
    monkeypatch.setattr(builds, "Path", lambda _: tmp_path / "cpuinfo")
    assert builds.supported_instruction_sets() == expected
    assert neon_extension().name == "npu.backends.cpu._neon"


@pytest.mark.heavy
def test_every_neon_kernel_matches_the_reference_and_is_batch_invariant(tmp_path):
    if missing := [name for name in (COMPILER, QEMU) if not shutil.which(name)]:
        pytest.skip(f"{missing[0]} is not installed")
    driver = str(tmp_path / "driver")
    command = [COMPILER, *neon_extension().extra_compile_args, "-DMODULE=_neon", "-static"]
    command += [f"-I{HERE / 'qemu'}", f"-I{ROOT / 'npu/backends/cpu/kernels'}"]
    subprocess.run([*command, HERE / "qemu/driver.cpp", "-o", driver], check=True, timeout=900)
    (tmp_path / "_neon.py").write_text(MODULE.format(command=[QEMU, "-cpu", CPU, driver]))

    command = [sys.executable, "-m", "pytest", "-xv", "--noconftest", "-k", "neon"]
    files = [HERE / f"test_{name}.py" for name in ("kernels", "linear", "experts", "delta_net")]
    variables = os.environ | {"SANITIZED_KERNELS": str(tmp_path)}
    result = subprocess.run(
        [*command, *files], env=variables, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:4000]
    passed = [line for line in result.stdout.splitlines() if " PASSED" in line]
    assert all(any(f"{file.name}::" in line for line in passed) for file in files)
