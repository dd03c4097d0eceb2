"""A checkpoint's tensors, mapped from its safetensors files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from npu.backends.base import Norm, Projection
from npu.spec import DTYPE_BYTES, ModelError, ModelSpec, weight_files

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)


class Checkpoint:
    """Only what is asked for is ever read. Raises ModelError for a missing or misshapen tensor."""

    def __init__(self, spec: ModelSpec, tick: Callable[[str], None]) -> None:
        self._dtype = spec.dtype
        self._tick = tick
        self._files: dict[str, Any] = {}
        for name in weight_files(spec.folder):
            path = Path(spec.folder) / name
            try:
                file: Any = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {path}: {error}") from None
            self._files.update(dict.fromkeys(file.keys(), file))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Stays a view of the file, shared between processes, unless it is wider than the dtype."""
        if name not in self._files:
            raise ModelError(f"the checkpoint has no tensor {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.shape != shape or tensor.dtype not in _FLOATS:
            raise ModelError(
                f"{name} is {tensor.dtype} {list(tensor.shape)}, "
                f"but config.json implies floats of shape {list(shape)}"
            )
        if tensor.ndim > 1 and tensor.element_size() > DTYPE_BYTES[self._dtype]:
            tensor = tensor.to(getattr(torch, self._dtype))
        self._tick(name)
        return tensor

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Projection:
        weight = self.tensor(f"{name}.weight", outputs, inputs)
        return Projection(weight, self.vector(f"{name}.bias", outputs) if bias else None)

    def rms_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), None, eps)

    def layer_norm(self, name: str, size: int, eps: float) -> Norm:
        return Norm(self.vector(f"{name}.weight", size), self.vector(f"{name}.bias", size), eps)

    def vector(self, name: str, size: int) -> Tensor:
        return self.tensor(name, size).float()
