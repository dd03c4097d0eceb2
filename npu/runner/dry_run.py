"""Builds a model from its files' headers alone, to find missing, misshapen and extra tensors.

`--check` runs this as a process of its own, since the supervisor never loads torch. It reads a
ModelSpec from standard input, and prints what is wrong.
"""

import sys

import msgspec
import torch
from torch import Tensor

from npu.backends.reference import ReferenceBackend
from npu.config.spec import ModelError, ModelSpec
from npu.distributed.shard import Shard
from npu.models.decoder import Decoder
from npu.models.mtp import MtpHead
from npu.runner.vision import build_tower
from npu.weights.loader import Checkpoint

# The readers look at the values of these small tensors.
_INSPECTED = (".bias", ".input_scale", "_offset", "_zero_point")


class _Headers(Checkpoint):
    def _block(self, name: str, rows: range, columns: range, dtype: torch.dtype) -> Tensor:
        if name.endswith(_INSPECTED):
            return super()._block(name, rows, columns, dtype)
        self._unread.discard(name)
        return torch.empty(len(rows), len(columns), dtype=dtype, device="meta")


def check_tensors(spec: ModelSpec) -> None:
    """Raises the ModelError that a worker would."""
    spec = msgspec.structs.replace(spec, quantize_at_load=None, device="cpu")
    backend = ReferenceBackend(_ignore)
    language = _Headers(spec, _ignore, without=spec.vision_tensors)
    model = Decoder(spec, Shard.of(spec), language, backend)
    if spec.text.mtp is not None:
        MtpHead(model, language, backend)
    language.finish()
    if spec.draft is not None:
        check_tensors(msgspec.structs.replace(spec.draft, vision=None))
    if spec.vision is not None:
        vision = _Headers(spec, _ignore, only=spec.vision_tensors)
        build_tower(spec, vision, backend)
        vision.finish()


def _ignore(where: str) -> None:
    pass


if __name__ == "__main__":
    try:
        check_tensors(msgspec.msgpack.decode(sys.stdin.buffer.read(), type=ModelSpec))
    except ModelError as error:
        print(error)
