"""A checkpoint that has no files, for models that are too large to fetch."""

import torch

from npu.quantization.methods import common_name
from npu.weights.loader import Checkpoint


class ShapesOnly(Checkpoint):
    """Has whatever is asked for, on the meta device: a model builds from its config files alone."""

    def __init__(self, spec):
        super().__init__(spec, lambda _: None)

    def __contains__(self, name):
        """As in published checkpoints, the language model's layers alone may be in GPTQ."""
        method, projection = self._spec.quantization, common_name(name.removesuffix(".qweight"))
        return name.endswith(".qweight") and method is not None and method.applies_to(projection)

    def _open(self):
        return {}

    def _check(self, name, shape, dtypes):
        return self._dtype if self._dtype in dtypes else dtypes[0]

    def _block(self, name, rows, columns, dtype):
        return torch.empty(len(rows), len(columns), dtype=dtype, device="meta")

    def _rounded_bytes(self, name, inputs, rows, form):
        return torch.empty(form.size, dtype=torch.uint8, device="meta")

    def _rounded_experts(self, name, experts, form):
        return torch.empty(len(experts), form.size, dtype=torch.uint8, device="meta")
