"""What `import torch_npu` finds in a server under test: an NPU that the CPU simulates.

`torch.device("npu:0")` works, and the operators are the stand-ins behind one real wheel's schemas.
See `tests.npu.simulated.machine` for what steers it.
"""

import json
import os
import sys

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests.npu.backends.ascend import stand_ins, wheels
from tests.npu.simulated import runtime as npu
from tests.npu.simulated import sharing, tensors

__version__ = os.environ["SIMULATED_NPU_VERSION"]

_setup_privateuseone_for_python_backend("npu", npu)
tensors.install()
sharing.install(sys.modules[__name__])
# Each process would take a second to unpack the wheel.
_schemas = json.loads((npu.FOLDER / "schemas.json").read_text())
wheels.schemas = lambda version: _schemas
stand_ins.install(__version__)
torch.distributed.Backend.register_backend("hccl", npu.Hccl, devices=["npu"])
