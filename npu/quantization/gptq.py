"""GPTQ's 8-bit weights, which stay in memory as a checkpoint packs them.

A packed weight is int32 [inputs / 4, outputs], and a word's bytes, lowest first, belong to four
adjacent inputs. The byte `q` of input `k` and output `n` stands for

    (q - zeros[of_input[k], n]) * scales[of_input[k], n]

For the CPU, npu.quantization.int8 cuts it into strips of outputs: [strips, inputs / 4, width].
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from npu.quantization.config import PACKED


@dataclass(frozen=True, slots=True)
class Groups:
    of_input: Tensor  # int32 [inputs]
    zeros: Tensor  # uint8 [groups, outputs]
    scales: Tensor  # float32 [groups, outputs]


def unpack_zeros(words: Tensor, offset: int) -> Tensor:
    """Unpacks the zeros. The offset is added to each byte, so that a stored 255 cannot carry."""
    return words.view(torch.uint8) + offset


def dequantize(words: Tensor, groups: Groups, inputs: slice = slice(None)) -> Tensor:
    """Float32 [inputs, outputs]. `inputs` covers whole words."""
    start, stop, _ = inputs.indices(len(groups.of_input))
    words, outputs = words[..., start // PACKED : stop // PACKED, :], groups.scales.shape[1]
    if words.ndim == 3:
        words = words.transpose(0, 1).flatten(1)[:, :outputs].contiguous()
    packed = words.view(torch.uint8)
    weight = torch.empty(stop - start, outputs, device=words.device)
    weight.view(len(packed), PACKED, -1).copy_(packed.view(len(packed), -1, PACKED).mT)
    group = groups.of_input[inputs]
    weight -= groups.zeros.index_select(0, group)
    return weight.mul_(groups.scales.index_select(0, group))
