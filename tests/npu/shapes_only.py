"""A checkpoint that has no files, for models that are too large to fetch."""

import torch

from npu.weights.loader import Checkpoint


class ShapesOnly(Checkpoint):
    """Has whatever is asked for, on the meta device: a model builds from its config files alone."""

    def __init__(self, spec):
        super().__init__(spec, lambda _: None)

    def _is_gptq(self, name):
        """As in published checkpoints, the language model's layers are, and nothing else."""
        in_layer = ".layers." in name and "vision" not in name
        return in_layer and self._spec.quantization is not None

    def _open(self):
        return {}

    def _check(self, name, shape, dtypes):
        return self._dtype if self._dtype in dtypes else dtypes[0]

    def _block(self, name, rows, columns, dtype):
        return torch.empty(len(rows), len(columns), dtype=dtype, device="meta")

    def _int8_bytes(self, name, inputs, rows, form):
        return torch.empty(form.size, dtype=torch.uint8, device="meta")
