"""The tests of the kernels again, on builds with AddressSanitizer.

Every instruction set that this CPU has is built, and AVX-512 is emulated if it lacks that.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from unittest import mock

import pytest

from npu.backends.cpu.builds import supported_instruction_sets

pytestmark = pytest.mark.heavy

HERE = Path(__file__).parent
ROOT = HERE.parents[3]
EMULATION = ["-include", HERE / "avx512_emulation.h", "-Wno-psabi"]
# avx512_vnni has the matmuls of the first and the attention of the second.
EMULATED = {"avx512_bf16": [*EMULATION, "-DEMULATE_BF16"], "avx512": EMULATION}


def library(name):
    return subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()


def build(folder, names):
    with mock.patch("setuptools.setup"):
        setup = runpy.run_path(ROOT / "setup.py")
    command = ["g++", *setup["FLAGS"], "-O0", "-fsanitize=address", "-shared", "-fPIC"]
    command += [f"-I{sysconfig.get_path('include')}", ROOT / "npu/backends/cpu/kernels/module.cpp"]
    compilers = []
    for name in names:
        is_native = name in supported_instruction_sets()
        flags = setup["INSTRUCTION_SETS"][name] if is_native else [*setup["AVX2"], *EMULATED[name]]
        own = [*flags, f"-DMODULE=_{name}", "-o", folder / f"_{name}.so"]
        compilers.append(subprocess.Popen([*command, *own]))
    assert [compiler.wait(900) for compiler in compilers] == [0] * len(names)


def test_no_kernel_leaves_its_memory_or_strays_from_the_reference(tmp_path):
    if not (supported := supported_instruction_sets()):
        pytest.skip("this CPU lacks AVX2")
    if not shutil.which("g++") or not os.path.isabs(library("libasan.so")):
        pytest.skip("there is no g++ with AddressSanitizer")
    names = {*supported, *EMULATED}
    build(tmp_path, names)
    variables = {
        "SANITIZED_KERNELS": str(tmp_path),
        # libstdc++ too, or the sanitizer cannot find the function that throws.
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    command = [sys.executable, "-m", "pytest", "-xvs", "--noconftest"]
    command += [HERE / "test_kernels.py", HERE / "test_linear.py", HERE / "test_experts.py"]
    command += [HERE / "test_delta_net.py"]
    result = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:6000]
    passed = [line for line in result.stdout.splitlines() if line.endswith("PASSED")]
    assert all(any(f"[{name}-" in line for line in passed) for name in names)
