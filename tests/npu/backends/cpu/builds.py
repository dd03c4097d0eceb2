"""The fixture `native`, which makes back ends of each build of the kernels that can run here."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from npu.backends import cpu
from npu.backends.cpu.backend import CpuBackend
from npu.backends.cpu.builds import INSTRUCTION_SETS, is_built, supported_instruction_sets

DTYPES = ["float32", "bfloat16", "float16"]
# From test_kernels_sanitized.py or test_neon.py: a folder of slow builds that take the place of the
# installed ones.
if SANITIZED := os.environ.get("SANITIZED_KERNELS"):
    cpu.__path__.insert(0, SANITIZED)


@pytest.fixture(params=list(INSTRUCTION_SETS))
def native(request):
    if SANITIZED and not any(Path(SANITIZED).glob(f"_{request.param}.*")):
        pytest.skip(f"{request.param} was not built with the sanitizer")
    if not SANITIZED and request.param not in supported_instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    if not is_built(request.param) and not shutil.which("c++"):
        pytest.skip("there is no compiler to build the kernels with")
    torch.manual_seed(0)
    return lambda dtype="float32": CpuBackend(request.param, dtype, lambda label: None)
