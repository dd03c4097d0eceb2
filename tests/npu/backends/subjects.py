"""Every back end, each where it can run: on its device, over stand-ins, or in an interpreter."""

import dataclasses
import functools
import os
from importlib import import_module
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from npu.backends.accelerator import Accelerator
from npu.backends.ascend import AscendBackend
from npu.backends.cpu.backend import CpuBackend
from npu.backends.cpu.builds import INSTRUCTION_SETS, is_built, supported_instruction_sets
from tests.npu.backends.ascend import stand_ins, wheels

ACCELERATORS = (
    "plain",
    *(f"ascend-{version}" for version in wheels.VERSIONS),
    "ascend-device",
    "cuda-interpreted",
    "cuda-device",
)
SUBJECTS = (*INSTRUCTION_SETS, *ACCELERATORS)
_CPU = torch.device("cpu")


def build(subject, dtype):
    """Skips the test, with the reason, where that cannot be done."""
    match subject.split("-"):
        case ["plain"]:
            return Accelerator(_CPU, dtype, _tick)
        case ["ascend", "device"]:
            return AscendBackend(_npu(), dtype, _tick)
        case ["ascend", version]:
            use_stand_ins(version)
            return AscendBackend(_CPU, dtype, _tick)
        case ["cuda", where]:
            device = _gpu(dtype) if where == "device" else _interpreter()
            return import_module("npu.backends.cuda").CudaBackend(device, dtype, _tick)
    if subject not in supported_instruction_sets():
        pytest.skip(f"this CPU lacks {subject}")
    if not is_built(subject):
        pytest.skip(f"the {subject} kernels are not built")
    return CpuBackend(subject, dtype, _tick)


def use_stand_ins(version):
    if find_spec("torch_npu"):
        pytest.skip("torch_npu is installed, and its operators leave no room for stand-ins")
    if reason := wheels.why_missing(version):
        pytest.skip(reason)
    stand_ins.install(version)
    stand_ins.CALLS.clear()


def _tick(label):
    pass


def _npu():
    if not find_spec("torch_npu") or not import_module("torch_npu").npu.is_available():
        pytest.skip("there is no Ascend NPU with torch_npu")
    return torch.device("npu:0")


def _gpu(dtype):
    if not torch.cuda.is_available():
        pytest.skip("there is no NVIDIA GPU with a CUDA build of torch")
    if os.environ.get("TRITON_INTERPRET") == "1":
        pytest.skip("TRITON_INTERPRET is set")
    if dtype == "bfloat16" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    return torch.device("cuda:0")


def _interpreter():
    pytest.importorskip("triton")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("TRITON_INTERPRET is not set, as on a machine with a GPU")
    _teach_the_interpreter_bfloat16()
    _spare_the_interpreter_idle_work()
    return _CPU


@functools.cache
def _teach_the_interpreter_bfloat16():
    """Its `dot` takes the bits of a bfloat16 for an integer."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def widened(operand):
        if operand.dtype != tl.bfloat16:
            return operand
        return TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    dot = InterpreterBuilder.create_dot
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(
        self, widened(a), widened(b), *rest
    )


@functools.cache
def _spare_the_interpreter_idle_work():
    """It works out whether each integer sum overflows, and then asserts nothing."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
