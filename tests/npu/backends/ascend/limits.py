"""How a stand-in refuses a call."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


class Rejected(RuntimeError):
    """Worded as torch_npu words an operator's refusal of its arguments."""

    def __init__(self, limit):
        super().__init__(f"NPU function error: the call failed, error code is 561002: {limit}")


def require(holds, limit):
    if not holds:
        raise Rejected(limit)
